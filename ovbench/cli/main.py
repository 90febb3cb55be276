"""The entry point. It finds and runs the command, and turns an error into a message and an exit code."""

import atexit
import gc
import inspect
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from cyclopts import App, CycloptsError, Group, Parameter

from ovbench import registry
from ovbench.cli.option_group import spell_out_switches
from ovbench.cli.options import command_line
from ovbench.schema.errors import InputError, InputWarning, OvbenchError
from ovbench.schema.text import printable
from ovbench.schema.version import __version__

EXIT_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class _HelpPlace(NamedTuple):
    group: Group
    order: int
    """The position of a command within its group."""


def app_with(names: Iterable[str]) -> App:
    """Build the cyclopts app with these commands. Only their modules are imported."""
    app = App(
        name="ovbench",
        help="Benchmark LLMs on OpenVINO GenAI: how fast a model is, and whether its output is sane.",
        version=__version__,
        help_epilogue="With --debug, an error shows its traceback.",
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=False),
        exit_on_error=False,
        print_error=False,
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    places = _places_in_help()
    for name in names:
        group, order = places[name]
        command = registry.load(registry.commands()[name])
        if isinstance(command, App):
            # The command has subcommands, as `ovbench cache` does.
            command.group = group
            command.sort_key = order
            app.command(command)
        else:
            usage = " ".join(["Usage: ovbench", name, *_positional_names(command), "[OPTIONS]"])
            app.command(command, name=name, group=group, sort_key=order, usage=usage)
    for flag in ("--help", "--version"):
        # They are listed in the last group, "Other commands".
        app[flag].group = places["completion"].group
    return app


def _places_in_help() -> dict[str, _HelpPlace]:
    """Return where --help lists each command, by the command's name."""
    places = {}
    for number, (title, names) in enumerate(registry.HELP_GROUPS.items()):
        group = Group(title, sort_key=number)
        for order, name in enumerate(names):
            places[name] = _HelpPlace(group, order)
    return places


def completion(shell: Literal["bash", "zsh", "fish"], /) -> int:
    """Print the script with which a shell completes ovbench's commands and options.

    Parameters
    ----------
    shell
        Your shell.
    """
    print(app_with(registry.commands()).generate_completion(shell=shell))
    return 0


def _positional_names(command: Callable[..., int]) -> Iterator[str]:
    """Yield the names of a command's positional arguments for its usage line, such as "MODEL..."."""
    for parameter in inspect.signature(command).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            continue
        # In Annotated[Path, Parameter(name="DIR")], the cyclopts Parameter is the first of these.
        annotations = getattr(parameter.annotation, "__metadata__", ())
        if annotations:
            cyclopts_names = annotations[0].name
            name = cyclopts_names[0]
        else:
            name = parameter.name.upper()
        # A name such as "A B" already shows how many arguments there are.
        if parameter.kind == parameter.VAR_POSITIONAL and name.isalpha():
            name += "..."
        yield name


@contextmanager
def _input_warnings_as_notes() -> Iterator[None]:
    """Show a warning about an input file as a note, and only once however often the file is read."""
    shown_messages: set[str] = set()
    show_other_warning = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, InputWarning):
            show_other_warning(message, category, *args, **kwargs)
        elif str(message) not in shown_messages:
            shown_messages.add(str(message))
            print(f"note: {printable(str(message))}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


@_input_warnings_as_notes()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return the exit code."""
    _prepare_process()
    typed = list(sys.argv[1:] if argv is None else argv)
    command_line.set(("ovbench", *typed))
    words = [word for word in typed if word != "--debug"]
    try:
        return _run_command(words)
    except CycloptsError as error:
        command = _command_name(words)
        help_line = f"ovbench {command} --help" if command else "ovbench --help"
        return _report_error(InputError(str(error), f"See `{help_line}`."))
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", [])
        print("\n".join(["Interrupted.", *notes]), file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception as error:
        if "--debug" in typed:
            raise
        return _report_error(error)


def _run_command(words: list[str]) -> int:
    command = _command_name(words)
    if command == "llm-bench":
        # Scripts written for llm_bench rely on how argparse reads flags, so cyclopts is bypassed.
        llm_bench = registry.load(registry.commands()[command])
        return int(llm_bench(*words[1:]))
    # Without a known command, the help or the error has to list them all.
    app = app_with([command]) if command else app_with(registry.commands())
    if command and words[1:] == ["--help"]:
        # Parsing the arguments first would take a third of the time that --help needs.
        app.help_print([command])
        return 0
    exit_code = app(spell_out_switches(words))
    return int(exit_code or 0)


def _command_name(words: Sequence[str]) -> str | None:
    """Return the first word if it is one of our commands."""
    if words and words[0] in registry.commands():
        return words[0]
    return None


def _prepare_process() -> None:
    # Nearly all our objects come from imports and trials, and none is garbage. So the garbage collector runs
    # rarely, and skips them at exit. Searching them took 0.6 s a run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # A job scheduler's stop request is handled like Ctrl-C: finished trials stay, children end.
    # SIGINT is set too, since a shell starts its background jobs with SIGINT ignored.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _report_error(error: Exception) -> int:
    """Print an error without a traceback, and return its exit code."""
    from ovbench.cli.advice import for_running_command
    from ovbench.cli.console import print_text
    from ovbench.models.disk import is_disk_full

    if isinstance(error, BrokenPipeError):
        # The reader has left, as `| head` does. Keep Python from complaining again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    notes = getattr(error, "__notes__", [])
    if isinstance(error, OSError) and is_disk_full(error):
        error = OvbenchError(
            f"cannot write to {error.filename or 'a disk'}: {error.strerror or error}.",
            "Make room there. Temporary files go where TMPDIR points.",
        )
    elif not isinstance(error, OvbenchError):
        error = OvbenchError(f"{type(error).__name__}: {error}", "Run again with --debug for the traceback.")
    error.fix = for_running_command(error.fix)
    print_text("\n".join([f"error: {error}", *notes]), stderr=True)
    return error.exit_code
