"""The faults. Each gets a command that stands before a step, and returns whether it struck."""

import contextlib
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from benchmarks.faults.scenes import HUB_ID, Command, ScoringStage
from benchmarks.faults.stepped import DISK_IS_FULL

_SILENCE_S = 5
_ROOM_LEFT_BYTES = (0, 0, 4096, 100_000, 3_000_000)


@dataclass(frozen=True)
class Blow:
    stage: ScoringStage
    command: Command
    delay_s: float
    """After the step. With none, the fault comes before it."""
    chance: random.Random

    def wait(self) -> None:
        if self.delay_s:
            self.command.release()
            time.sleep(self.delay_s)


@dataclass(frozen=True)
class Harm:
    name: str
    strike: Callable[[Blow], bool]
    exit_codes: tuple[int, ...] | None
    """What the command may end with. None where it has no say."""
    child: str | None = None
    """It has to be running."""
    from_the_start: bool = False
    reaches_report: bool = False
    failed_trials: int = 0
    removes_exports: bool = False


def _kill_parent(blow: Blow) -> bool:
    blow.wait()
    alive = blow.command.poll() is None
    blow.command.kill()
    return alive


def _interrupt(blow: Blow) -> bool:
    blow.wait()
    blow.command.send_signal(signal.SIGINT)
    return blow.command.finish() != 0


def _kill_child(kind: str) -> Callable[[Blow], bool]:
    def strike(blow: Blow) -> bool:
        blow.wait()
        with contextlib.suppress(psutil.Error, KeyError):
            blow.chance.choice(blow.stage.children()[kind]).kill()
            return True
        return False

    return strike


def _fill_disk(blow: Blow) -> bool:
    if blow.stage.props.fillable:
        blow.wait()
        with _ballast(blow.stage, blow.chance.choice(_ROOM_LEFT_BYTES)):
            return blow.command.finish() != 0
    blow.command.go(DISK_IS_FULL)
    return blow.command.finish() != 0


@contextlib.contextmanager
def _ballast(stage: ScoringStage, room_left_bytes: int) -> Iterator[None]:
    path = stage.folder / "ballast"
    with contextlib.suppress(OSError):
        path.write_bytes(bytes(max(0, shutil.disk_usage(stage.folder).free - room_left_bytes)))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _cut_download(blow: Blow) -> bool:
    repository = blow.stage.props.hub.repositories[HUB_ID]
    repository.cut.add(blow.chance.choice(sorted(repository.files)))
    try:
        return blow.command.finish() != 0
    finally:
        repository.cut.clear()


def _rival(*words: str) -> Callable[[Blow], bool]:
    def strike(blow: Blow) -> bool:
        """The first command stands still until the second has ended, or waits for it."""
        rival = blow.stage.start(*words)
        rival.release()
        last = ("", time.monotonic())

        def is_waiting() -> bool:
            # For a download it waits without a word.
            nonlocal last
            if (said := rival.said) != last[0]:
                last = (said, time.monotonic())
            return "waiting for" in said or time.monotonic() - last[1] > _SILENCE_S

        rival.until(is_waiting)
        blow.command.release()
        assert rival.finish() == 0, f"the second command failed: {rival.said}"
        return True

    return strike


KILL_WORKER = Harm("kill the worker", _kill_child("worker"), (0, 1), child="worker", failed_trials=1)
KILL_EXPORTER = Harm("kill the exporter", _kill_child("exporter"), (0, 1), child="exporter")
KILL_PARENT = Harm("kill the parent", _kill_parent, None, reaches_report=True)
INTERRUPT = Harm("Ctrl-C", _interrupt, (130, -signal.SIGINT), reaches_report=True)
FILL_DISK = Harm("fill the disk", _fill_disk, (1, 2), reaches_report=True)
CUT_DOWNLOAD = Harm("cut a download", _cut_download, (1,), from_the_start=True)
SECOND_EXPORT = Harm("a second export", _rival("export", HUB_ID), (0,))
CLEAR_CACHE = Harm("clear the cache", _rival("cache", "clear"), (0, 1, 2), removes_exports=True)
