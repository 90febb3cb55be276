"""Errors that a user is meant to read. Each says the cause, then the fix."""

import re

# The source file and line with which OpenVINO begins its messages.
_LOCATION = re.compile(r"^(?:Exception from|Check '.*' failed at|\[[\d:]+\]) \S+:\d+:\s*", re.MULTILINE)
_LONGEST_MESSAGE = 600


class OvbenchError(Exception):
    """The base of our errors. Raised as it is, it means that work was started and could not be finished."""

    exit_code = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}" if self.fix else self.cause


class InputError(OvbenchError):
    """Bad usage or input, refused before anything is measured."""

    exit_code = 2


class BrokenModelError(InputError):
    """The model's files cannot be run."""


class StatelessModelError(BrokenModelError):
    """The model was exported without state, so it does not hold its own KV cache."""


class UnsupportedGgufError(BrokenModelError):
    """The GGUF file is whole, but OpenVINO GenAI cannot load it."""


class UnavailableError(OvbenchError):
    """This backend, device or setting cannot give what was asked. The figure is then reported as null."""


class TooLongError(InputError):
    """More tokens than the model or the device holds."""


class InputWarning(UserWarning):
    """Something in a user's file was guessed or left out. The command line shows it as a note."""


class GuessedEncodingWarning(InputWarning):
    """A file is not Unicode, so its encoding was guessed."""


def short_message(error: BaseException) -> str:
    """Return any exception's message on one line, without source locations, and cut short if it is long."""
    message = _LOCATION.sub("", str(error)).strip()
    if not message:
        message = str(error) or type(error).__name__
    line = " ".join(message.split())
    if len(line) <= _LONGEST_MESSAGE:
        return line
    return line[: _LONGEST_MESSAGE - len("...")] + "..."


# The errors that keep their class when they are sent from one process to another.
_SENT_CLASSES = (
    OvbenchError,
    InputError,
    BrokenModelError,
    StatelessModelError,
    UnsupportedGgufError,
    TooLongError,
    UnavailableError,
)
_CLASSES_BY_NAME = {error_class.__name__: error_class for error_class in _SENT_CLASSES}


def pack_error(error: Exception) -> dict[str, str]:
    """Turn an error into JSON values for another process. One that is not ours becomes an OvbenchError."""
    if isinstance(error, OvbenchError):
        return {"kind": type(error).__name__, "cause": error.cause, "fix": error.fix}
    return {"kind": OvbenchError.__name__, "cause": short_message(error), "fix": ""}


def unpack_error(packed: dict[str, str]) -> OvbenchError:
    """Rebuild the error that `pack_error` packed. A class not in `_SENT_CLASSES` becomes OvbenchError."""
    error_class = _CLASSES_BY_NAME.get(packed["kind"], OvbenchError)
    return error_class(packed["cause"], packed["fix"])
