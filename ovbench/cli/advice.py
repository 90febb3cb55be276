"""Fit advice to the running command. Advice is the remedy of a finding, or the fix of an error.

The code that gives advice is shared by all commands that run a model, and names the options of `ovbench run`.
"""

import functools
import re
from collections.abc import Callable, Collection

from cyclopts import App

from ovbench import registry
from ovbench.cli.options import command_line
from ovbench.schema.text import listed

# These run a model with only some options of `run`. Other commands have them all, or show stored results.
_NARROWER_COMMANDS = ("chat", "estimate", "load", "profile", "quality", "tune")
OPTION = r"(?<![\w-])--[a-z][\w-]*"
# Such as "--batch, --beams or --max-new-tokens", and "--batch 1 and --beams 1".
_LIST_ITEM = rf"{OPTION}(?: \d+)?"
_OPTION_LIST = re.compile(rf"{_LIST_ITEM}(?:, {_LIST_ITEM})* (or|and) {_LIST_ITEM}")
_WHOLE_COMMAND = re.compile(r"(ovbench [^`\n]*)")


def for_running_command(advice: str) -> str:
    """Fit advice to the command that the user typed."""
    typed = command_line.get(())
    command = typed[1] if len(typed) > 1 else None
    if command not in _NARROWER_COMMANDS or "--" not in advice:
        return advice
    return for_options(advice, options_of(command))


def for_options(advice: str, options: Collection[str], reword: Callable[[str], str] = str) -> str:
    """Fit advice to a command that has these options. `reword` first gives options the names that it uses.

    A lacking option is taken out of any list that has another. Where it stays, a sentence says whose it is.
    """
    lacking = options_of("run") - set(options)
    pieces = []
    still_named = []
    for piece in _WHOLE_COMMAND.split(advice):
        if _WHOLE_COMMAND.fullmatch(piece):
            # Its options are its own.
            pieces.append(piece)
            continue
        shortened = _OPTION_LIST.sub(lambda match: _list_without(lacking, match), reword(piece))
        pieces.append(shortened)
        still_named += [option for option in re.findall(OPTION, shortened) if option in lacking]
    fitted = "".join(pieces)
    if not still_named:
        return fitted
    names = listed(dict.fromkeys(still_named))
    return f"{fitted}\nThis command lacks {names}, which `ovbench run` has."


def _list_without(lacking: Collection[str], option_list: re.Match[str]) -> str:
    """Write a list of options again without the lacking ones, unless that would leave none."""
    items = re.findall(_LIST_ITEM, option_list[0])
    kept = [item for item in items if item.split()[0] not in lacking]
    if not kept:
        return option_list[0]
    *all_but_last, last = kept
    if not all_but_last:
        return str(last)
    conjunction = option_list[1]
    return f"{', '.join(all_but_last)} {conjunction} {last}"


@functools.cache
def options_of(command: str) -> frozenset[str]:
    function = registry.load(registry.commands()[command])
    names: set[str] = set()
    for argument in App(default_command=function).assemble_argument_collection():
        names.update(argument.names)
    return frozenset(names)
