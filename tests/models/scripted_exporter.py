"""Stands in for the exporting process, to fail in ways that the real one cannot be made to.

It copies the IR in SCRIPTED_IR and then does what SCRIPTED_FAULT says.
"""

import errno
import os
import shutil
import sys
import time
from pathlib import Path

from ovbench.models.export import Event, Job
from ovbench.models.exporter import child
from ovbench.schema.errors import InputError


def copy_in_halves(source: str, target: str) -> None:
    """With SCRIPTED_PAUSE_S, a kill is likely to meet a file that is half written."""
    content = Path(source).read_bytes()
    with Path(target).open("wb") as file:
        for half in (content[: len(content) // 2], content[len(content) // 2 :]):
            file.write(half)
            file.flush()
            time.sleep(float(os.environ.get("SCRIPTED_PAUSE_S", "0")))


def export(job: Job, tell: child.Tell) -> Event:
    fault = os.environ.get("SCRIPTED_FAULT")
    tell(Event(kind="stage", text="converting"))
    print("library noise")
    if fault == "unsupported":
        raise InputError("unsupported architecture")
    if fault == "further-repository":
        from huggingface_hub import model_info

        model_info("acme/code")
    if job.check_only:
        return Event(kind="done", recipe=job.recipe)
    shutil.copytree(os.environ["SCRIPTED_IR"], job.output, copy_function=copy_in_halves)
    if fault == "crash":
        os._exit(3)
    if fault == "exception":
        raise RuntimeError("Exception from src/core.cpp:1:\nno such operation")
    if fault == "disk-full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if fault == "cut":
        os.truncate(job.output / "openvino_model.bin", 1000)
    return Event(kind="done", recipe=job.recipe)


if __name__ == "__main__":
    child.export = export
    sys.exit(child.main())
