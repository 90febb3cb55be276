"""The formats of llm_bench's reports, and the entries that an imported result is assembled from."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, Field, NonNegativeFloat, NonNegativeInt, ValidationError

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDS
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord, Schedule, Stored
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN, Imported, Phase, Trial

Size = Annotated[int, Field(ge=0, lt=2**50)]
Width = Annotated[int, Field(gt=0, lt=2**31)]
# A time that is next to nothing would give a speed without end.
Time = Annotated[float, Field(ge=0, lt=1e12), AfterValidator(lambda time: time if time > 1e-12 else 0.0)]
Model = TypeVar("Model", bound=BaseModel)
Value = TypeVar("Value")
UNSTATED: dict[str, Scalar | None] = dict.fromkeys(("prefix_cache", "compile_cache", "prompt_lookup"))
"""Settings for which a Case has a default, and of which no other tool's file tells."""
AS_WRITTEN = "Give the report as the tool wrote it."
PRECISION_FOLDER = re.compile(
    r"(?:(?:OV|PT)_)?FP(?:16|32)(?:-(?:INT[48]\w*|4BIT_\w+))?|INT[48]|INT8_(?:quantized|compressed_weights)"
    r"|PT_compressed_weights|GPTQ_INT4-FP(?:16|32)"
)


class Iteration(Frozen):
    """A field has the name of its key in the JSON report. Times are in ms unless they say otherwise."""

    iteration: NonNegativeInt
    """0 is the warm-up."""
    model: str
    framework: str = ""
    device: str
    precision: str = ""
    """The name of a folder on the model's path."""
    num_beams: Width = 1
    batch_size: Width
    prompt_idx: NonNegativeInt
    """In a chat, the turn."""
    chat_idx: NonNegativeInt | None = None
    has_vision: bool = False
    """No column says so, but the log and the legend of the CSV report do."""

    input_size: Size
    """Over the whole batch. In a chat, only what this turn added."""
    output_size: Size
    """Over the whole batch."""
    infer_count: Size | None = None
    generation_time: Time
    """In seconds."""
    latency: Time | None = None
    first_latency: Time | None = None
    """In a chat, divided by `input_size`, as is `first_infer_latency`."""
    second_avg_latency: Time | None = None
    first_infer_latency: Time | None = None
    second_infer_avg_latency: Time | None = None
    tokenization_time: Time | None = None
    detokenization_time: Time | None = None
    result_md5: tuple[str, ...] = ()
    start: str = ""
    end: str = ""
    max_rss_mem: NonNegativeFloat | None = None
    max_increase_rss_mem: NonNegativeFloat | None = None

    compile_time: Time | None = None
    """In seconds. It and the rest stand only in the first line of a process."""
    initial_rss_mem: NonNegativeFloat | None = None
    compile_max_rss_mem: NonNegativeFloat | None = None
    compile_max_increase_rss_mem: NonNegativeFloat | None = None

    @property
    def outputs(self) -> float:
        """The tokens of one sequence."""
        return self.output_size / self.batch_size

    @property
    def steps(self) -> float:
        """With prompt lookup, `infer_count` is the number of steps. In a batch it is far more."""
        return min(self.infer_count or self.outputs, self.outputs)


Run = list[Iteration]
"""The lines of one process."""


def column_name(field: str) -> str:
    """The heading of an Iteration's field in the CSV report."""
    if field in ("generation_time", "compile_time"):
        return field.replace("compile", "pretrain") + "(s)"
    if field.endswith("latency"):
        return field.replace("first", "1st").replace("second", "2nd") + "(ms)"
    return f"{field}(MiB)" if field.endswith("_mem") else field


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
        raise InputError(f"{place}: {key} is missing.", AS_WRITTEN)
    problem = error["msg"].removeprefix("Input ").split(",")[0]
    raise InputError(f'{place}: {key} is "{excerpt(str(error["input"]))}", but {problem}.', AS_WRITTEN)


def no_generation(cause: str) -> InputError:
    return InputError(
        f"{cause}, and only reports of text generation can be read.",
        "For speech, embedding or reranking, measure with `ovbench llm-bench` and the same flags, and give "
        "its result folder.",
    )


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
