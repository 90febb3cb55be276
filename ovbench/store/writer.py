"""Write a result folder, so that whatever ends the run, every finished trial is in it."""

import abc
import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ovbench.host.files import HeldError, patiently, write_atomically
from ovbench.host.privacy import without_home
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.record import FORMAT_VERSION, RunRecord, Stored
from ovbench.schema.trial import Trial
from ovbench.store.listing import named_folder
from ovbench.store.reader import (
    FILE_HELD,
    HALF_WRITTEN_TRIAL,
    NEWER_RUN_FILE,
    RUN_FILE,
    TRIALS_FILE,
    read_store,
)
from ovbench.store.report_files import ALWAYS_WRITTEN, DERIVED_NAMES, ReportFiles

_LOCK_FILE = ".ovbench.lock"


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Writer(abc.ABC):
    """Takes a run's record and trials, and passes them on without this machine's home directory."""

    record: RunRecord

    def start(self, record: RunRecord) -> None:
        self.record = record
        self.update()

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        self._put_record(without_home(self.record.model_dump(mode="json")))

    def append(self, trial: Trial) -> None:
        self._put_trial(without_home(trial.model_dump(mode="json")))

    @abc.abstractmethod
    def _put_record(self, data: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def _put_trial(self, data: dict[str, Any]) -> None: ...


class ResultWriter(Writer):
    """The only writer of a folder. Get one from `claim_folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._run_id = uuid.uuid4().hex[:12]
        self._trial_count = 0
        self._started = False

    def start(self, record: RunRecord) -> None:
        """Until this call, nothing in the folder is changed."""
        if not self._started:
            with disk_errors(self.folder):
                _end_with_a_whole_line(self.folder / TRIALS_FILE)
            self._started = True
        super().start(record)

    def reopen(self) -> Stored | None:
        """What an earlier run left here, to be added to."""
        if not (self.folder / RUN_FILE).exists():
            return None
        stored = read_store(self.folder)
        findings = tuple(
            finding for finding in stored.record.findings if not finding.is_of(HALF_WRITTEN_TRIAL, FILE_HELD)
        )
        self.record = stored.record.model_copy(update={"findings": findings})
        self._run_id, self._trial_count = self.record.run_id or self._run_id, len(stored.trials)
        return replace(stored, record=self.record)

    def _put_record(self, data: dict[str, Any]) -> None:
        data |= {"format_version": FORMAT_VERSION, "run_id": self._run_id, "trial_count": self._trial_count}
        with disk_errors(self.folder):
            content, newer = (
                json.dumps(data, indent=1, ensure_ascii=False) + "\n",
                self.folder / NEWER_RUN_FILE,
            )
            if newer.exists():
                write_atomically(newer, content)
                with contextlib.suppress(PermissionError):
                    newer.replace(self.folder / RUN_FILE)
                return
            try:
                write_atomically(self.folder / RUN_FILE, content)
            except HeldError:
                write_atomically(newer, content)

    def _put_trial(self, data: dict[str, Any]) -> None:
        # ASCII only: some readers of JSON lines also split at U+2028.
        line = json.dumps(data | {"run_id": self._run_id}, separators=(",", ":")) + "\n"
        with disk_errors(self.folder):
            patiently(path := self.folder / TRIALS_FILE, lambda: _append_whole(path, line.encode()))
        self._trial_count += 1


@contextlib.contextmanager
def claim_folder(out: Path | None, name: str, *, resume: bool = False) -> Iterator[ResultWriter]:
    """Take `out`, or a new folder under results/. If nothing gets written, nothing is left behind."""
    if resume and out is None:
        raise InputError("--resume does not know which run to finish.", "Add --out with that run's folder.")
    out = named_folder(out) if out and resume else out
    wanted = out or _default_folder(name)
    if re.search(r"[\ud800-\udfff]", str(wanted)):
        raise InputError(f"the name {wanted} is not UTF-8, so it cannot be stored.", "Choose another --out.")
    try:
        created = [parent for parent in (wanted, *wanted.parents) if not parent.exists()]
        folder = wanted if out else _numbered(wanted)
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK_FILE)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"another ovbench command is writing to {wanted}.", "Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"cannot write results to {wanted}: {reason}.", "Give --out a folder that you can write to."
        ) from None
    try:
        # A run that is killed as it starts leaves an empty trials file.
        taken = [name for name in (RUN_FILE, TRIALS_FILE) if _has_content(folder / name)]
        if taken and not (resume and RUN_FILE in taken):
            raise InputError(
                f"{folder} already holds results ({taken[0]}).",
                "Choose another --out, or add --resume to finish that run.",
            )
        if resume and taken:
            ReportFiles(folder).refuse_foreign(ALWAYS_WRITTEN)
        elif clash := next((name for name in DERIVED_NAMES if os.path.lexists(folder / name)), None):
            raise InputError(
                f"{folder / clash} would be written over.", "Choose another --out, or move that away."
            )
        yield ResultWriter(folder)
    finally:
        # While it is held, or else it might be the next command's by now. On Windows, releasing removes it.
        with contextlib.suppress(OSError):
            (folder / _LOCK_FILE).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for made in created if folder == wanted else [folder]:
                made.rmdir()  # Fails, as it should, on a folder with anything in it.


def new_folder(name: str) -> Path:
    return _numbered(_default_folder(name))


def _default_folder(name: str) -> Path:
    slug = re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60] or "run"
    return Path("results", f"{datetime.now():%Y%m%d-%H%M%S}-{slug}")


def _has_content(path: Path) -> bool:
    return path.is_symlink() or path.is_dir() or (path.exists() and path.stat().st_size > 0)


def _numbered(wanted: Path) -> Path:
    """Make the folder, with a number after its name if that is taken."""
    folder, numbers = wanted, count(2)
    wanted.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")


def _append_whole(path: Path, line: bytes) -> None:
    """Half a line is taken back: with room again, another host's trial would be joined to it."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def _end_with_a_whole_line(path: Path) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        before, newline, last = file.read().rpartition(b"\n")
        try:
            json.loads(last)
            file.write(b"\n")
        except ValueError:
            file.truncate(len(before + newline))


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to {folder}: {error.strerror}."
        fix = "Close it there." if isinstance(error, HeldError) else "Make room there, or check that disk."
        raise OvbenchError(cause, fix) from error
