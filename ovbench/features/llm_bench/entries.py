"""From another tool's measurements to a store. What its file does not say stays unknown."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDS
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord, Schedule, Stored
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN, Imported, Phase, Trial

Model = TypeVar("Model", bound=BaseModel)
Value = TypeVar("Value")
UNSTATED: dict[str, Scalar | None] = dict.fromkeys(("prefix_cache", "compile_cache", "prompt_lookup"))
"""Settings for which a Case has a default, and of which no other tool's file tells."""
AS_WRITTEN = "Give the report as the tool wrote it."


@dataclass(frozen=True)
class Entry:
    """One timed generation."""

    case: Case
    workload: Workload
    payload: Imported
    run: int = 1
    """Which of the file's processes it ran in."""
    turn: int = 1
    phase: Phase = "measured"
    started_at: str = ""
    host: Host = field(default_factory=lambda: Host(name=UNKNOWN))
    environment: Environment = field(default_factory=lambda: Environment(versions={}))


def assemble(entries: Sequence[Entry], file_id: str) -> Stored:
    trials: list[Trial] = []
    cases, workloads, hosts, environments = {}, {}, {}, {}
    repeats: Counter[tuple[object, ...]] = Counter()
    rounds: dict[str, dict[int, int]] = {}
    for entry in entries:
        # A name is all that is known of the model, so two files' cases are never taken for one.
        case_id, workload_id = content_id(file_id, entry.case), entry.workload.id
        host_id, environment_id = entry.host.id, entry.environment.id
        cases[case_id], workloads[workload_id] = entry.case, entry.workload
        hosts[host_id], environments[environment_id] = entry.host, entry.environment
        own_rounds = rounds.setdefault(case_id, {})
        slot = (case_id, workload_id, entry.turn, entry.run, entry.phase)
        repeats[slot] += 1
        trials.append(
            Trial(
                case_id=case_id,
                workload_id=workload_id,
                turn=entry.turn,
                host_id=host_id,
                environment_id=environment_id,
                process_id=content_id(case_id, entry.run),
                round=own_rounds.setdefault(entry.run, len(own_rounds) + 1),
                repeat=repeats[slot],
                phase=entry.phase,
                started_at=iso_time(entry.started_at),
                payload=entry.payload,
            )
        )
    record = RunRecord(
        status="complete",
        started_at=min(trial.started_at for trial in trials),
        schedule=Schedule(
            rounds=max(map(len, rounds.values())),
            repeats=max((trial.repeat for trial in trials if trial.phase == "measured"), default=0),
        ),
        hosts=hosts,
        environments=environments,
        cases=cases,
        workloads=workloads,
    )
    return Stored(record, tuple(trials))


def validated(
    kind: type[Model], values: Mapping[str, object], place: str, name: Callable[[str], str] = str
) -> Model:
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = name(str(error["loc"][0]))
    if error["type"] == "missing":
        raise InputError(
            f"{place}: {key} is missing.", f"{AS_WRITTEN} Only reports of text generation can be read."
        )
    problem = error["msg"].removeprefix("Input ").split(",")[0]
    raise InputError(f'{place}: {key} is "{excerpt(str(error["input"]))}", but {problem}.', AS_WRITTEN)


def check_count(measurements: int, path: Path) -> None:
    if measurements > MAX_RECORDS:
        raise InputError(
            f"{path} holds more than {MAX_RECORDS:,} measurements.", "Split it into smaller files."
        )


def known(values: Mapping[str, Value | None]) -> dict[str, Value]:
    return {key: value for key, value in values.items() if value is not None}


def iso_time(text: str) -> str:
    """A date that a spreadsheet has reformatted is not guessed at: 01/02 is two different days."""
    try:
        return datetime.fromisoformat(text).isoformat() if text[4:5] == "-" and ":" in text else UNKNOWN
    except ValueError:
        return UNKNOWN
