"""Read a result folder, and notice where it is damaged, cut short or mixed up with another.

The record of the run (its plan, cases and schedule) is in run.json, and its trials are in trials.jsonl.
A finding is a note for the report. Format 1 is the first version of these files.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import ValidationError

from ovbench.schema.errors import InputError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import FORMAT_VERSION, RunRecord, Stored
from ovbench.schema.text import require_whole_characters
from ovbench.schema.trial import Failure, Trial
from ovbench.store.lost_trials import count_lost_trials
from ovbench.store.validity import check_record, check_trial

RUN_FILE = "run.json"
NEWER_RUN_FILE = "run.newer.json"
"""The file that takes the place of a run.json which another program held open."""
TRIALS_FILE = "trials.jsonl"

HALF_WRITTEN_TRIAL = Code(
    "half-written-trial",
    severity="warning",
    symptom="fails",
    cause="The run was killed while it was writing a trial. That trial is left out.",
    cure="Nothing needs to be done, since the other trials are whole.",
)
FILE_HELD = Code(
    "file-held",
    severity="info",
    symptom="fails",
    cause="On Windows, another program held `run.json` open, so the record was written to `run.newer.json`. "
    "ovbench reads that one in its place.",
    cure="Nothing is lost. Keep both files, or close that program and rename the newer one to `run.json`.",
)


def read_store(folder: Path) -> Stored:
    """Read a folder's record and trials. Harmless damage becomes a finding, and any other an InputError."""
    record = read_record(folder / RUN_FILE)
    if (folder / NEWER_RUN_FILE).is_file():
        message = f"Another program held {RUN_FILE} open, so this run's record is in {NEWER_RUN_FILE}."
        record = _with_finding(record, FILE_HELD.finding(message))

    path = folder / TRIALS_FILE
    try:
        trials, half_written_line = _read_trials(path, record)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Copy the whole result folder.") from None
    if half_written_line is not None:
        message = f"The last line of {TRIALS_FILE} was cut off while it was being written, and is left out."
        record = _with_finding(record, HALF_WRITTEN_TRIAL.finding(message, line=half_written_line))

    trials = _without_duplicates(trials)
    if _holds_trials_of_another_run(trials, record):
        raise InputError(
            f"{path} holds trials of another run than its {RUN_FILE}.",
            "Restore this run's own file. To see two runs together, give both folders to `ovbench report`.",
        )
    return Stored(record, tuple(trials), count_lost_trials(trials, record))


def read_record(path: Path) -> RunRecord:
    """Read and check the run.json at `path`, or the newer file beside it if there is one."""
    newer = path.with_name(NEWER_RUN_FILE)
    try:
        file = newer if newer.is_file() else path
        data = json.loads(file.read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this ovbench reads up to {FORMAT_VERSION}.",
                "Upgrade ovbench to open it.",
            )
        require_whole_characters(data)
        record = RunRecord.model_validate(data)
        check_record(record)
        return record
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path.parent} is not a result folder: it has no {RUN_FILE}.",
            "Give the folder that `ovbench run` named when it finished, or several, as in results/*.",
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {_reason(error)}.", "Restore it from a copy.") from None


def _read_trials(path: Path, record: RunRecord) -> tuple[list[Trial], int | None]:
    """Return the file's trials, and the number of its last line if that was only half written."""
    trials = []
    half_written_line = None
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                trial = Trial.model_validate_json(line.decode("utf-8-sig"))
                check_trial(trial, record)
                trials.append(trial)
            except ValueError as error:
                if not _is_half_written(line, error):
                    raise InputError(
                        f"{path}, line {number} is damaged: {_reason(error)}.",
                        "Restore the file, or delete that line to read the other trials.",
                    ) from None
                half_written_line = number
    return trials, half_written_line


def _is_half_written(line: bytes, error: ValueError) -> bool:
    """Tell whether a kill cut this line off. It then has no line end, and is no whole JSON."""
    if b"\n" in line or b"\r" in line:
        return False
    if isinstance(error, UnicodeDecodeError):
        # The cut can fall inside a character.
        return True
    return isinstance(error, ValidationError) and error.errors()[0]["type"] == "json_invalid"


def _reason(error: Exception) -> str:
    """Word an error for a message. Of pydantic's list, give only the first, with the path of its field."""
    if isinstance(error, UnicodeDecodeError):
        return "it is not saved as UTF-8"
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    field_path = ".".join(str(step) for step in first["loc"])
    if not field_path:
        return first["msg"]
    return f"{field_path} {first['msg']}"


def _with_finding(record: RunRecord, finding: Finding) -> RunRecord:
    return record.model_copy(update={"findings": (*record.findings, finding)})


def _without_duplicates(trials: Iterable[Trial]) -> list[Trial]:
    """Drop each trial that equals an earlier one."""
    kept = []
    # Only trials with the same place in the schedule can be equal, which saves comparing all pairs.
    by_place: dict[object, list[Trial]] = defaultdict(list)
    for trial in trials:
        earlier = by_place[trial.schedule_key]
        if trial not in earlier:
            earlier.append(trial)
            kept.append(trial)
    return kept


def _holds_trials_of_another_run(trials: Sequence[Trial], record: RunRecord) -> bool:
    if any(trial.run_id not in (None, record.run_id) for trial in trials):
        return True

    # A trial of format 1 does not name its run. But no run measures one thing twice, or outside its time.
    unnamed = [trial for trial in trials if trial.run_id is None]
    if not unnamed:
        return False
    if _has_a_repeated_measurement(unnamed):
        return True
    if record.fleet:
        # A fleet's hosts have their own clocks.
        return False
    # One trial within the run's time is enough, since the clock may have been reset during the run.
    return not any(_began_during_run(trial, record) for trial in unnamed)


def _has_a_repeated_measurement(trials: Iterable[Trial]) -> bool:
    """Tell whether two measured trials that did not fail have the same place in the schedule."""
    counts = Counter(
        trial.schedule_key
        for trial in trials
        if trial.phase == "measured" and not isinstance(trial.payload, Failure)
    )
    return any(count > 1 for count in counts.values())


def _began_during_run(trial: Trial, record: RunRecord) -> bool:
    if trial.started_at < record.started_at:
        return False
    return not record.finished_at or trial.started_at <= record.finished_at
