"""The Runtime of a worker that only asks servers. It imports no OpenVINO."""

from ovbench.backends.openai.backend import ServerBackend
from ovbench.schema.backend import Backend
from ovbench.schema.case import Case
from ovbench.schema.machine import Device


def list_devices() -> list[Device]:
    return []


def check_case(case: Case) -> None:
    """A server's case has no settings of its own."""


def open_backend(case: Case, location: str) -> Backend:
    return ServerBackend(case)
