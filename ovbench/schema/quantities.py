"""Shares and durations, as people write them."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from ovbench.schema.input_limits import MAX_DAYS

_NUMBER = r"\d+(?:\.\d+)?"
_DURATION = re.compile(rf"(?:({_NUMBER})h)?(?:({_NUMBER})m(?:in)?)?(?:({_NUMBER})s?)?")


def _share(value: object) -> object:
    if isinstance(value, str) and (found := re.fullmatch(rf"({_NUMBER}) ?%", value.strip())):
        value = float(found[1]) / 100
    elif isinstance(value, str) and re.fullmatch(_NUMBER, value):
        value = float(value)
    # A bare 3 could mean 3% or 300%.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
        raise ValueError("should be a percentage above 0% and below 100%, such as 5%")
    return value


def _seconds(value: object) -> object:
    if not isinstance(value, str | bool):
        return value
    found = _DURATION.fullmatch(str(value).replace(" ", "").lower())
    if not found or not any(found.groups()):
        raise ValueError("should be a time such as 90s, 10m or 1h30m")
    return sum(float(part or 0) * unit for part, unit in zip(found.groups(), (3600, 60, 1), strict=True))


def _within_days(seconds: float) -> float:
    if seconds > MAX_DAYS * 86400:
        raise ValueError(f"should be {MAX_DAYS} days at most")
    return seconds


Share = Annotated[float, BeforeValidator(_share)]
Seconds = Annotated[float, Field(gt=0), AfterValidator(_within_days), BeforeValidator(_seconds)]
