"""The commands that faults are done to, each in an empty folder with its own caches."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.faults.stepped import kind_of
from tests.models.mock_hub import MockHub

HUB_ID = "acme/tiny"
PATIENCE_S = 900
# All under the working directory, whose name has a space and Chinese in it.
OUT, CACHE, HUB_CACHE, TEMPORARY = "结果 out", "缓存 cache", "hub", "tmp"
_TRIALS = ("-p", "one two", "--mode", "fixed", "--max-new-tokens", "16", "--rounds", "1")


@dataclass(frozen=True)
class Scene:
    name: str
    command: str
    real: bool
    """Otherwise the runtime and the exporter are the tests' scripted ones."""
    downloads: bool = True
    """And exports."""


RUN = Scene("scripted run", "run", real=False, downloads=False)
SWEEP = Scene("scripted sweep", "run", real=False)
EXPORT = Scene("scripted export", "export", real=False)
REAL_RUN = Scene("real run", "run", real=True, downloads=False)
REAL_EXPORT = Scene("real export", "export", real=True)


@dataclass(frozen=True)
class Step:
    number: int
    what: str
    lasts_s: float
    """Until the next one."""
    children: frozenset[str]
    """Those that are running before it."""


@dataclass(frozen=True)
class Props:
    """What all scenes have in common."""

    hub: MockHub
    ir: Path
    logs: Path
    disk: Path
    """Where the commands work."""
    fillable: bool
    """It is a small file system, to be filled for real."""


@contextlib.contextmanager
def props_from(hf_folder: Path, ir: Path, small_disk: Path | None = None) -> Iterator[Props]:
    with MockHub() as hub, tempfile.TemporaryDirectory() as temporary:
        hub.add(HUB_ID, hf_folder)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        # Without the source's tokenizer, from which the scripted one would differ.
        sources = shutil.ignore_patterns("tokenizer*.json", "*.jinja", "ovbench_export.json")
        ir = shutil.copytree(ir, Path(temporary, "模型 ir"), ignore=sources)
        try:
            yield Props(hub, ir, Path(temporary), small_disk or Path(temporary), bool(small_disk))
        finally:
            hub.shutdown()


class ScoringStage:
    """One folder, in which a scene is played with a fault and then once more."""

    def __init__(self, scene: Scene, props: Props, folder: Path) -> None:
        self.scene, self.props, self.folder = scene, props, folder
        self.commands: list[Command] = []

    def start(self, *words: str, report: bool = False) -> "Command":
        """By default the scene's command. The report takes longer than all the rest, so it is optional."""
        variables = {
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder / TEMPORARY)),
            "OVBENCH_CACHE": str(self.folder / CACHE),
            "HF_HUB_CACHE": str(self.folder / HUB_CACHE),
            "HF_ENDPOINT": self.props.hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "PYTHONIOENCODING": "utf-8",
        }
        if not self.scene.real:
            variables |= {"SCRIPTED_IR": str(self.props.ir), "SCRIPTED_PAUSE_S": "0.02"}
        if self.scene.command == "run" and not report:
            variables["SKIP_REPORT"] = "1"
        log = self.props.logs / f"{len(self.commands)}.log"
        self.commands.append(Command(words or self.words, self.folder, variables, log))
        return self.commands[-1]

    @property
    def words(self) -> tuple[str, ...]:
        out = ("--out", str(self.folder / OUT))
        if self.scene.command == "export":
            return ("export", HUB_ID, *out)
        if self.scene.real:
            return ("run", str(self.props.ir), *_TRIALS, "--repeats", "20", *out)
        slowly = ("--set", "PAUSE_S=0.05", "--compile-cache", "cold")
        first = HUB_ID if self.scene.downloads else f"first={self.props.ir}"
        return ("run", first, str(self.props.ir), *_TRIALS, *slowly, *out)

    def processes(self) -> list[psutil.Process]:
        """All that work in this folder, whoever their parent is by now."""
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.folder)]

    def children(self) -> dict[str, list[psutil.Process]]:
        """Of the first command, by what they are."""
        found: dict[str, list[psutil.Process]] = {}
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.commands[0].pid).children():
                found.setdefault(kind_of(child.cmdline()), []).append(child)
        return found


@contextlib.contextmanager
def staged(scene: Scene, props: Props) -> Iterator[ScoringStage]:
    with tempfile.TemporaryDirectory(prefix="工作 ", dir=props.disk) as folder:
        stage = ScoringStage(scene, props, Path(folder).resolve())
        (stage.folder / TEMPORARY).mkdir()
        try:
            yield stage
        finally:
            for process in stage.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for command in stage.commands:
                command.finish()


class Command(subprocess.Popen[bytes]):
    """It stands still before each step, until `go` or `finish`."""

    def __init__(self, words: tuple[str, ...], folder: Path, variables: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("wb") as said:
            super().__init__(
                [sys.executable, "-m", "benchmarks.faults.stepped", *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=said,
                cwd=folder,
                env=os.environ | variables,
            )
        # A command that hangs is a failed fault, not the end of the run.
        self._watchdog = threading.Timer(PATIENCE_S, self.kill)
        self._watchdog.daemon = True
        self._watchdog.start()
        self._free = threading.Thread(target=self._ignore_steps, daemon=True)

    @property
    def said(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def next_step(self) -> str:
        """Empty once it has ended."""
        assert self.stdout
        return self.stdout.readline().decode().strip()

    def go(self, answer: bytes = b"\n") -> None:
        assert self.stdin
        with contextlib.suppress(OSError):
            os.write(self.stdin.fileno(), answer)

    def release(self) -> None:
        """It no longer waits at any step."""
        assert self.stdin
        if not self.stdin.closed:
            self.stdin.close()
            self._free.start()

    def finish(self) -> int:
        self.release()
        self.wait()
        self._watchdog.cancel()
        return self.returncode

    def until(self, condition: Callable[[], object]) -> bool:
        """False if it ends first."""
        while self.poll() is None:
            if condition():
                return True
            time.sleep(0.01)
        return False

    def _ignore_steps(self) -> None:
        assert self.stdout
        with self.stdout:
            self.stdout.read()
