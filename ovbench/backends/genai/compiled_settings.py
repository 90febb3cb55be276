"""The settings that the device really chose. LLMPipeline shows them only by printing them while it loads."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_LOG_LEVEL, _INFO = "OPENVINO_LOG_LEVEL", "2"
_SETTING = re.compile(r"^ {2,}([A-Z][A-Z0-9_]+): (\S.*?)\s*$", re.MULTILINE)
# To fuse or fix a LoRA adapter, GenAI first compiles small models of its own.
_HELPER_MODEL = re.compile(
    r"^Model: Infer Request Signature Cache.*?(?=^Model: |\Z)", re.MULTILINE | re.DOTALL
)
_UNINFORMATIVE = {"SUPPORTED_PROPERTIES", "NETWORK_NAME", "LOG_LEVEL", "PERF_COUNT"}
_STDOUT = 1


@contextmanager
def recording_settings() -> Iterator[dict[str, str]]:
    """Yields a dict that is filled when the block ends; it stays empty if the runtime printed nothing."""
    settings: dict[str, str] = {}
    level, stdout = os.environ.get(_LOG_LEVEL), os.dup(_STDOUT)
    with tempfile.TemporaryFile() as printed:
        os.environ[_LOG_LEVEL] = _INFO
        os.dup2(printed.fileno(), _STDOUT)
        try:
            yield settings
        finally:
            os.dup2(stdout, _STDOUT)
            os.close(stdout)
            if level is None:
                del os.environ[_LOG_LEVEL]
            else:
                os.environ[_LOG_LEVEL] = level
        printed.seek(0)
        for key, value in _SETTING.findall(_HELPER_MODEL.sub("", printed.read().decode(errors="replace"))):
            if key not in _UNINFORMATIVE:
                settings.setdefault(key, value)
