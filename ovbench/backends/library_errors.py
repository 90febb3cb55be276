"""OpenVINO's exceptions, without the C++ source locations that they are wrapped in."""

import re

_LOCATION = re.compile(r"^(?:Exception from|Check '.*' failed at) \S+:\d+:\s*", re.MULTILINE)
_LONGEST = 600


def gist(error: BaseException) -> str:
    text = " ".join((_LOCATION.sub("", str(error)).strip() or str(error) or type(error).__name__).split())
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
