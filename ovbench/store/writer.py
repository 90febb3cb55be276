"""Write a result folder, so that whatever ends the run, every finished trial is in it.

The record of the run (its plan, cases and status) is written anew to run.json at each change. Each trial is
appended to trials.jsonl. Start reading at `claim_folder`.
"""

import abc
import contextlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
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
_LONGEST_SLUG = 60
# Python puts these into a file name for bytes that are not UTF-8.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Writer(abc.ABC):
    """A destination for a run's record and trials. The home directory is replaced by ~ in both."""

    record: RunRecord

    def start(self, record: RunRecord) -> None:
        self.record = record
        self.update()

    def update(self, **changes: object) -> None:
        """Change these fields of the record, and write it out."""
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
        """Write the record. Until the first call of this, nothing in the folder is changed."""
        if not self._started:
            with disk_errors(self.folder):
                _end_with_a_whole_line(self.folder / TRIALS_FILE)
            self._started = True
        super().start(record)

    def reopen(self) -> Stored | None:
        """Read what an earlier run left here, and get ready to add to it. Return None if there is nothing."""
        if not (self.folder / RUN_FILE).exists():
            return None
        stored = read_store(self.folder)
        # The reader adds these findings about the present state of the files. They must not be stored.
        findings = tuple(
            finding for finding in stored.record.findings if not finding.is_of(HALF_WRITTEN_TRIAL, FILE_HELD)
        )
        self.record = stored.record.model_copy(update={"findings": findings})
        self._run_id = self.record.run_id or self._run_id
        self._trial_count = len(stored.trials)
        return replace(stored, record=self.record)

    def _put_record(self, data: dict[str, Any]) -> None:
        """Write run.json, or a newer file beside it while another program holds that one open."""
        data |= {"format_version": FORMAT_VERSION, "run_id": self._run_id, "trial_count": self._trial_count}
        content = json.dumps(data, indent=1, ensure_ascii=False) + "\n"
        run_file = self.folder / RUN_FILE
        newer_file = self.folder / NEWER_RUN_FILE
        with disk_errors(self.folder):
            if newer_file.exists():
                # Readers prefer the newer file, so it has to stay up to date until it can be moved.
                write_atomically(newer_file, content)
                with contextlib.suppress(PermissionError):
                    newer_file.replace(run_file)
                return
            try:
                write_atomically(run_file, content)
            except HeldError:
                write_atomically(newer_file, content)

    def _put_trial(self, data: dict[str, Any]) -> None:
        # ASCII only: some readers of JSON lines also split at U+2028.
        line = json.dumps(data | {"run_id": self._run_id}, separators=(",", ":")) + "\n"
        path = self.folder / TRIALS_FILE
        with disk_errors(self.folder):
            patiently(path, lambda: _append_whole(path, line.encode()))
        self._trial_count += 1


@contextlib.contextmanager
def claim_folder(out: Path | None, name: str, *, resume: bool = False) -> Iterator[ResultWriter]:
    """Lock a result folder for this command, and yield its writer.

    The folder is `out`, or else a new one under results/ that is named by the time and `name`.
    If nothing gets written, nothing is left behind.
    """
    wanted = _wanted_folder(out, name, resume=resume)
    try:
        new_folders = [path for path in (wanted, *wanted.parents) if not path.exists()]
        folder = wanted if out else _make_numbered_folder(wanted)
        if folder != wanted:
            # The wanted name was taken, so only the numbered folder is ours to remove.
            new_folders = [folder]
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
        _refuse_to_overwrite(folder, resume=resume)
        yield ResultWriter(folder)
    finally:
        # Remove the lock's file while we hold the lock, since afterwards it might be the next command's.
        # On Windows that fails, and releasing the lock removes the file.
        with contextlib.suppress(OSError):
            (folder / _LOCK_FILE).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for path in new_folders:
                path.rmdir()  # Fails, as it should, on a folder with anything in it.


def _wanted_folder(out: Path | None, name: str, *, resume: bool) -> Path:
    if out is None:
        if resume:
            raise InputError(
                "--resume does not know which run to finish.", "Add --out with that run's folder."
            )
        wanted = _default_folder(name)
    elif resume:
        wanted = named_folder(out)
    else:
        wanted = out
    if _SURROGATE.search(str(wanted)):
        raise InputError(f"the name {wanted} is not UTF-8, so it cannot be stored.", "Choose another --out.")
    return wanted


def _refuse_to_overwrite(folder: Path, *, resume: bool) -> None:
    """Refuse a folder with results or report files in it, except for those of the run that is resumed."""
    # A run that is killed as it starts leaves an empty trials file.
    result_files = [name for name in (RUN_FILE, TRIALS_FILE) if _has_content(folder / name)]
    if resume and RUN_FILE in result_files:
        ReportFiles(folder).refuse_foreign(ALWAYS_WRITTEN)
        return
    if result_files:
        raise InputError(
            f"{folder} already holds results ({result_files[0]}).",
            "Choose another --out, or add --resume to finish that run.",
        )
    for name in DERIVED_NAMES:
        if os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} would be written over.", "Choose another --out, or move that away."
            )


def new_folder(name: str) -> Path:
    """Make a new folder under results/, named by the time and `name`."""
    return _make_numbered_folder(_default_folder(name))


def _default_folder(name: str) -> Path:
    slug = re.sub(r"[^\w.-]+", "-", name).strip("-.")
    slug = slug[:_LONGEST_SLUG] or "run"
    return Path("results", f"{datetime.now():%Y%m%d-%H%M%S}-{slug}")


def _has_content(path: Path) -> bool:
    """Tell whether anything but an empty file is at this path."""
    if path.is_symlink() or path.is_dir():
        return True
    return path.exists() and path.stat().st_size > 0


def _make_numbered_folder(wanted: Path) -> Path:
    """Make the folder, with a number after its name if that is taken."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    folder = wanted
    numbers = itertools.count(2)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")
        else:
            return folder


def _append_whole(path: Path, line: bytes) -> None:
    """Append a line, and take back what was written of it if that fails.

    Otherwise, once a full disk has room again, the next trial would be joined to the half line. In a fleet,
    other hosts go on sending trials after such a failure.
    """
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
    """Make the file ready to be appended to: create it, end a whole last line, or cut off half of one."""
    with path.open("a+b") as file:
        file.seek(0)
        earlier_lines, newline, last_line = file.read().rpartition(b"\n")
        try:
            json.loads(last_line)
            file.write(b"\n")
        except ValueError:
            file.truncate(len(earlier_lines + newline))


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn an OSError in the block into an error for the user, which says that `folder` cannot be written."""
    try:
        yield
    except OSError as error:
        cause = f"cannot write to {folder}: {error.strerror}."
        fix = "Close it there." if isinstance(error, HeldError) else "Make room there, or check that disk."
        raise OvbenchError(cause, fix) from error
