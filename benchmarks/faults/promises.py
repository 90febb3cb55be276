"""What has to hold after any fault. Each check raises AssertionError."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.scenes import CACHE, HUB_CACHE, HUB_ID, OUT, TEMPORARY, Command, ScoringStage
from ovbench.models.source import MODEL_XML
from ovbench.report.results import read_results
from ovbench.schema.trial import Generation, Trial
from ovbench.store.reader import RUN_FILE, TRIALS_FILE, read_store

# An orphan has this long to notice. Only its own thread can end it, and that needs the interpreter's lock.
LINGERING_S = 60
_LITTER = ("**/*.draft", "**/.ovbench-scratch-*", f"{CACHE}/staging/*", f"{TEMPORARY}/*")
_ENDINGS = {".png": b"IEND\xaeB`\x82", ".html": b"</html>", ".csv": b"", ".md": b""}

Slot = tuple[str, str, int, int]


@dataclass(frozen=True)
class Outcome:
    """What a scene leaves when nothing goes wrong."""

    tokens: dict[Slot, object]
    export: dict[str, bytes]

    @classmethod
    def of(cls, stage: ScoringStage) -> "Outcome":
        tokens = {_slot(trial): _tokens(trial) for trial in _measured(stage)}
        return cls(tokens, next(map(_content, _models(stage)), {}))


@dataclass(frozen=True)
class Finished:
    """The work that is done at some moment."""

    trials: bytes
    files: dict[Path, int]
    """Of downloads and exports, with the times that they were written."""

    @classmethod
    def of(cls, stage: ScoringStage) -> "Finished":
        path = stage.folder / OUT / TRIALS_FILE
        lines = path.read_bytes() if path.exists() else b""
        files = [*stage.folder.glob(f"{CACHE}/exports/*/*"), *_downloads(stage)]
        return cls(lines[: lines.rfind(b"\n") + 1], {file: file.stat().st_mtime_ns for file in files})


def nothing_is_lost(stage: ScoringStage, before: Finished) -> None:
    now = Finished.of(stage)
    assert now.trials.startswith(before.trials), "a stored trial is gone"
    assert before.files.items() <= now.files.items(), "a download or an export is gone, or was made again"


def nothing_half_made_passes(stage: ScoringStage, whole: Outcome) -> None:
    served = stage.props.hub.repositories[HUB_ID].files
    for file in _downloads(stage):
        assert file.read_bytes() == served[file.name], f"the download of {file.name} is damaged"
    for folder in _models(stage):
        assert _content(folder) == whole.export, f"{folder.name} looks like a model, and is not whole"
    for file in (stage.folder / OUT).rglob("*"):
        if file.suffix in _ENDINGS:
            assert file.read_bytes().rstrip().endswith(_ENDINGS[file.suffix]), f"{file.name} is cut short"
    trials = _measured(stage)
    assert max(Counter(_stored_slots(stage)).values(), default=1) == 1, "a trial is doubled"
    good = {_slot(trial): _tokens(trial) for trial in trials if _tokens(trial)}
    assert good.items() <= whole.tokens.items(), "a trial has other tokens"
    if (stage.folder / OUT / RUN_FILE).exists() and read_results(stage.folder / OUT).ok:
        assert good == whole.tokens, "the run passes for complete, and is not"


def no_process_is_left(stage: ScoringStage) -> float:
    """Returns how long the last one lingered."""
    started = time.monotonic()
    while left := stage.processes():
        assert time.monotonic() - started < LINGERING_S, f"{len(left)} processes are left"
        time.sleep(0.02)
    return time.monotonic() - started


def it_explains_itself(command: Command) -> None:
    said = command.said
    assert "Traceback" not in said, "it shows a traceback"
    assert "--debug" not in said, "it did not expect this error"


def it_is_complete(stage: ScoringStage, whole: Outcome, *, failures_allowed: int) -> int:
    """Returns how many trials are stored as failed."""
    trials = _measured(stage)
    assert set(_stored_slots(stage)) == whole.tokens.keys(), "trials are missing"
    failures = sum(not _tokens(trial) for trial in trials)
    assert failures <= failures_allowed, f"{failures} trials failed"
    if trials:
        assert read_store(stage.folder / OUT).record.status == "complete"
    else:
        assert (stage.folder / OUT / MODEL_XML).exists(), "there is no model"
    litter = [path.relative_to(stage.folder) for pattern in _LITTER for path in stage.folder.glob(pattern)]
    assert not litter, f"left behind: {litter}"
    return failures


def _measured(stage: ScoringStage) -> list[Trial]:
    out = stage.folder / OUT
    trials = read_store(out).trials if (out / RUN_FILE).exists() else ()
    return [trial for trial in trials if trial.phase == "measured"]


def _stored_slots(stage: ScoringStage) -> list[Slot]:
    """Of the file's own lines, since the reader counts a doubled one once. A failure may be made up for."""
    trials = map(Trial.model_validate_json, Finished.of(stage).trials.splitlines())
    return [_slot(trial) for trial in trials if trial.phase == "measured" and _tokens(trial)]


def _slot(trial: Trial) -> Slot:
    return trial.case_id, trial.workload_id, trial.round, trial.repeat


def _tokens(trial: Trial) -> object:
    return trial.payload.outputs[0].token_ids if isinstance(trial.payload, Generation) else None


def _downloads(stage: ScoringStage) -> list[Path]:
    return list(stage.folder.glob(f"{HUB_CACHE}/*/snapshots/*/*"))


def _models(stage: ScoringStage) -> list[Path]:
    delivered = [stage.folder / OUT] if (stage.folder / OUT / MODEL_XML).exists() else []
    return [*stage.folder.glob(f"{CACHE}/exports/*"), *delivered]


def _content(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir()}
