"""The commands and their options, as cyclopts knows them."""

from dataclasses import dataclass

from ovbench import registry
from ovbench.cli.main import app_with

app = app_with(registry.commands())


@dataclass(frozen=True)
class Option:
    names: tuple[str, ...]
    value: str
    help: str


def commands(parent=app, words=()):
    """The name and the cyclopts App of each command, in the order of --help."""
    for name in parent:
        if not name.startswith("-"):
            command = parent[name]
            inner = dict(commands(command, (*words, name)))
            yield from (inner or {" ".join((*words, name)): command}).items()


def option_groups(command):
    """By heading. Arguments, and options of no group, come first and under ""."""
    groups = {"": []}
    arguments = command.assemble_argument_collection(
        default_parameter=app.default_parameter, parse_docstring=True
    )
    for argument in arguments:
        if argument.show:
            group = argument.parameter.group[0].name
            groups.setdefault("" if group in ("Arguments", "Parameters") else group, []).append(
                _option(argument)
            )
    return {heading: tuple(options) for heading, options in groups.items() if options}


def _option(argument):
    text = " ".join((argument.parameter.help or "").split())
    if argument.is_positional_only() or argument.is_var_positional():
        return Option((argument.name,), "", text)
    value = argument.parameter.metavar or "|".join(argument.get_choices() or ()) or "VALUE"
    return Option(argument.names, "" if argument.is_flag() else value, text)
