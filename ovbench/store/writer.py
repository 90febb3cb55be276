"""Write a result folder, so that whatever ends the run, every finished trial is in it."""

import abc
import contextlib
import json
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ovbench.host.privacy import Scrubber
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Trial
from ovbench.store.reader import RUN_FILE, TRIALS_FILE, read_store

_LOCK_FILE = ".lock"
DERIVED_NAMES = (
    "summary.csv",
    "trials.csv",
    "summary.md",
    "summary.json",
    "summary.xlsx",
    "report.html",
    "plots",
)


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


class Writer(abc.ABC):
    """Takes a run's record and trials, and passes them on without this machine's secrets."""

    record: RunRecord

    def __init__(self) -> None:
        self._scrubber = Scrubber()

    def start(self, record: RunRecord) -> None:
        self.record = record
        self.update()

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        self._put_record(self._scrubber.data(self.record.model_dump(mode="json")))

    def append(self, trial: Trial) -> None:
        self._put_trial(self._scrubber.data(trial.model_dump(mode="json")))

    @abc.abstractmethod
    def _put_record(self, data: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def _put_trial(self, data: dict[str, Any]) -> None: ...


class ResultWriter(Writer):
    """The only writer of a folder. Get one from `claim_folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def start(self, record: RunRecord) -> None:
        with disk_errors(self.folder):
            (self.folder / TRIALS_FILE).touch()
        super().start(record)

    def reopen(self) -> Stored | None:
        """What an earlier run left here, made ready to be added to."""
        if not (self.folder / RUN_FILE).exists():
            return None
        with disk_errors(self.folder), (self.folder / TRIALS_FILE).open("r+b") as file:
            content = file.read()
            whole = content.rfind(b"\n") + 1
            try:
                Trial.model_validate_json(content[whole:])
                file.write(b"\n")
            except ValueError:
                file.truncate(whole)
        stored = read_store(self.folder)
        self.record = stored.record
        return stored

    def _put_record(self, data: dict[str, Any]) -> None:
        with disk_errors(self.folder):
            write_atomically(self.folder / RUN_FILE, json.dumps(data, indent=1, ensure_ascii=False) + "\n")

    def _put_trial(self, data: dict[str, Any]) -> None:
        # ASCII only: some readers of JSON lines also split at U+2028.
        line = json.dumps(data, separators=(",", ":")) + "\n"
        with disk_errors(self.folder):
            _append_whole(self.folder / TRIALS_FILE, line.encode())


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to {folder}: {error.strerror}."
        raise OvbenchError(cause, "Make room there, or check that disk.") from error


@contextlib.contextmanager
def claim_folder(out: Path | None, name: str, *, resume: bool = False) -> Iterator[ResultWriter]:
    """Take `out`, or a new folder under results/. If nothing gets written, nothing is left behind."""
    if resume and out is None:
        raise InputError("--resume does not know which run to finish.", "Add --out with that run's folder.")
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
        taken = [name for name in (RUN_FILE, TRIALS_FILE, *DERIVED_NAMES) if has_content(folder / name)]
        if taken and not (resume and RUN_FILE in taken):
            raise InputError(
                f"{folder} already holds results ({taken[0]}).",
                "Choose another --out, or add --resume to finish that run.",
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
    return Path("results", f"{datetime.now():%Y%m%d-%H%M%S}-{_file_name(name)}")


def has_content(path: Path) -> bool:
    return path.is_dir() or (path.exists() and path.stat().st_size > 0)


def _numbered(wanted: Path) -> Path:
    wanted.parent.mkdir(parents=True, exist_ok=True)
    candidates = (
        wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted for number in count(1)
    )
    while True:
        folder = next(candidates)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60] or "run"
