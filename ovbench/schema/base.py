"""The base class of every stored or transmitted type, and the ids that are made from content."""

import hashlib
import json

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable pydantic model that refuses unknown keys, NaN and infinity."""

    # Validators are built on first use: a command pays only for the types that it touches.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def content_id(*parts: object) -> str:
    """Return a short id that is the same for the same content, on any machine."""
    canonical = json.dumps(parts, sort_keys=True, default=_as_json)
    return hashlib.sha256(canonical.encode()).hexdigest()[:12]


def _as_json(value: Frozen) -> object:
    # Leaving defaults out keeps ids stable when a later release adds an optional field.
    return value.model_dump(mode="json", exclude_defaults=True)
