"""Errors that a user is meant to read. Each says the cause, then the fix."""

import re

_LOCATION = re.compile(r"^(?:Exception from|Check '.*' failed at|\[[\d:]+\]) \S+:\d+:\s*", re.MULTILINE)
_LONGEST = 600


class OvbenchError(Exception):
    """The work was started and could not be finished."""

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
    """The model keeps no KV cache inside."""


class UnsupportedGgufError(BrokenModelError):
    """The GGUF file is whole, but OpenVINO GenAI cannot load it."""


class UnavailableError(OvbenchError):
    """This backend, device or setting cannot give what was asked. The figure is null, for this reason."""


class TooLongError(InputError):
    """More tokens than the model or the device holds."""


class InputWarning(UserWarning):
    """Something in a user's file was guessed or left out. The command line shows it as a note."""


class GuessedEncodingWarning(InputWarning):
    """A file is not Unicode, so its encoding was guessed."""


def gist(error: BaseException) -> str:
    text = " ".join((_LOCATION.sub("", str(error)).strip() or str(error) or type(error).__name__).split())
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


_KINDS = {
    kind.__name__: kind
    for kind in (
        OvbenchError,
        InputError,
        BrokenModelError,
        StatelessModelError,
        UnsupportedGgufError,
        TooLongError,
        UnavailableError,
    )
}


def pack_error(error: Exception) -> dict[str, str]:
    if isinstance(error, OvbenchError):
        return {"kind": type(error).__name__, "cause": error.cause, "fix": error.fix}
    return {"kind": OvbenchError.__name__, "cause": gist(error), "fix": ""}


def unpack_error(packed: dict[str, str]) -> OvbenchError:
    return _KINDS.get(packed["kind"], OvbenchError)(packed["cause"], packed["fix"])
