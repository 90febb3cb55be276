"""The entry point: commands, exit codes, and errors without tracebacks."""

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
from typing import Any, Literal

from cyclopts import App, CycloptsError, Group, Parameter

from ovbench import registry
from ovbench.cli.option_group import spell_out_switches
from ovbench.cli.options import command_line
from ovbench.schema.errors import InputError, InputWarning, OvbenchError
from ovbench.schema.text import printable
from ovbench.schema.version import __version__

EXIT_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def app_with(names: Iterable[str]) -> App:
    """Only these commands are imported."""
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
            command.group, command.sort_key = group, order
            app.command(command)
        else:
            usage = f"Usage: ovbench {' '.join([name, *_arguments(command)])} [OPTIONS]"
            app.command(command, name=name, group=group, sort_key=order, usage=usage)
    for flag in ("--help", "--version"):
        app[flag].group = places["completion"][0]
    return app


def _places_in_help() -> dict[str, tuple[Group, int]]:
    places: dict[str, tuple[Group, int]] = {}
    for number, (title, names) in enumerate(registry.HELP_GROUPS.items()):
        group = Group(title, sort_key=number)
        places |= {name: (group, order) for order, name in enumerate(names)}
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


def _arguments(command: Callable[..., int]) -> Iterator[str]:
    for one in inspect.signature(command).parameters.values():
        if one.kind in (one.POSITIONAL_ONLY, one.VAR_POSITIONAL):
            settings = getattr(one.annotation, "__metadata__", ())
            name = settings[0].name[0] if settings else one.name.upper()
            yield name + "..." * (one.kind == one.VAR_POSITIONAL and name.isalpha())


@contextmanager
def _input_notes() -> Iterator[None]:
    """Shows a warning about a file as a note, once however often the file is read."""
    said: set[str] = set()
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, InputWarning):
            show_others(message, category, *place, **more)
        elif str(message) not in said:
            said.add(str(message))
            print(f"note: {printable(str(message))}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


@_input_notes()
def main(argv: Sequence[str] | None = None) -> int:
    _prepare_process()
    typed = list(sys.argv[1:] if argv is None else argv)
    command_line.set(("ovbench", *typed))
    words = [word for word in typed if word != "--debug"]
    try:
        if words[:1] == ["llm-bench"]:
            # Scripts written for it count on argparse's ways, which cyclopts does not have.
            return int(registry.load(registry.commands()["llm-bench"])(*words[1:]))
        if words[1:] == ["--help"] and _named(words):
            # Without parsing first, which would take a third of the time.
            app_with(_named(words)).help_print(_named(words))
            return 0
        return int(app_with(_named(words) or registry.commands())(spell_out_switches(words)) or 0)
    except CycloptsError as error:
        return _fail(InputError(str(error), f"See `{' '.join(['ovbench', *_named(words), '--help'])}`."))
    except KeyboardInterrupt as interrupt:
        print("\n".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]), file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception as error:
        if "--debug" in typed:
            raise
        return _fail(error)


def _prepare_process() -> None:
    # Imports and trials are nearly all of our objects, and none is garbage. Searching them took 0.6 s a run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # A job scheduler's stop request is handled like Ctrl-C: finished trials stay, children end.
    # SIGINT too, since a shell starts its background jobs with that ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _named(words: Sequence[str]) -> list[str]:
    return [word for word in words[:1] if word in registry.commands()]


def _fail(error: Exception) -> int:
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
    print_text("\n".join([f"error: {error}", *notes]), stderr=True)
    return error.exit_code
