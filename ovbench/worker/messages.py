"""The JSON lines between supervisor and worker.

Down:  {"call": NAME, "arguments": {...}}  or  {"cancel": true}
Up:    any number of {"text": PIECE}, then {"result": ...} or {"error": {"kind", "cause", "fix"}}
"""

import json
from typing import IO, Any

from pydantic_core import to_jsonable_python

from ovbench.backends.library_errors import gist
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError, TooLongError, UnavailableError

_KINDS = {
    kind.__name__: kind
    for kind in (OvbenchError, InputError, BrokenModelError, TooLongError, UnavailableError)
}


def send(pipe: IO[bytes], **message: Any) -> None:
    pipe.write(json.dumps(message, default=to_jsonable_python).encode() + b"\n")
    pipe.flush()


def pack_error(error: Exception) -> dict[str, str]:
    if isinstance(error, OvbenchError):
        return {"kind": type(error).__name__, "cause": error.cause, "fix": error.fix}
    return {"kind": OvbenchError.__name__, "cause": gist(error), "fix": ""}


def unpack_error(packed: dict[str, str]) -> OvbenchError:
    return _KINDS.get(packed["kind"], OvbenchError)(packed["cause"], packed["fix"])
