"""The types and small helpers that the readers and writers of other tools' reports share.

An `Iteration` is one line of a report of llm_bench. An `Entry` is one timed generation of any tool in our own
terms, and `assemble` makes a result out of entries.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord, Schedule, Stored
from ovbench.schema.trial import UNKNOWN, Imported, Phase, Trial


def _zero_if_tiny(time: float) -> float:
    """Take a time that is next to nothing for 0, since dividing by it could give an infinite speed."""
    return time if time > 1e-12 else 0.0


Size = Annotated[int, Field(ge=0, lt=2**50)]
Width = Annotated[int, Field(gt=0, lt=2**31)]
"""The number of beams, or of sequences in a batch."""
Time = Annotated[float, Field(ge=0, lt=1e12), AfterValidator(_zero_if_tiny)]
Value = TypeVar("Value")
UNSTATED: dict[str, Scalar | None] = dict.fromkeys(("prefix_cache", "compile_cache", "prompt_lookup"))
"""Null row values for the settings that no other tool's file states, though a Case has a default for them."""
PRECISION_FOLDER = re.compile(
    r"(?:(?:OV|PT)_)?FP(?:16|32)(?:-(?:INT[48]\w*|4BIT_\w+))?|INT[48]|INT8_(?:quantized|compressed_weights)"
    r"|PT_compressed_weights|GPTQ_INT4-FP(?:16|32)"
)
"""The folder names on a model's path that llm_bench takes for its precision, such as FP16."""
MD5 = re.compile(r"[0-9a-f]{32}")
MISSING_NUMBER = -1
"""What llm_bench writes in place of a figure that it does not have."""
TIME_FIELDS = ("generation_time", "latency", "first_latency", "second_avg_latency")
LOAD_FIELDS = ("compile_time", "compile_max_rss_mem")
NUMBER_FIELDS = (
    "iteration",
    "num_beams",
    "batch_size",
    "prompt_idx",
    "chat_idx",
    "input_size",
    "output_size",
    *TIME_FIELDS,
    "infer_count",
    "tokenization_time",
    "compile_time",
    "max_rss_mem",
    "compile_max_rss_mem",
)
TEXT_FIELDS = ("model", "framework", "device", "precision", "start")
IMPORTED_FIELDS = (*NUMBER_FIELDS, *TEXT_FIELDS, "result_md5")
"""The fields of an Iteration that are read from a CSV or JSON report. The others are only written."""


class Iteration(Frozen):
    """One line of a report of llm_bench: one generation, or one turn of a chat.

    A field has the name of its key in the JSON report. Times are in ms unless they say otherwise.
    """

    iteration: NonNegativeInt
    """The number of the repetition, where 0 is the warm-up."""
    model: str
    framework: str = ""
    device: str
    precision: str = ""
    """The name of a folder on the model's path."""
    num_beams: Width = 1
    batch_size: Width
    prompt_idx: NonNegativeInt
    """The index of the prompt or, in a chat, of the turn."""
    chat_idx: NonNegativeInt | None = None
    has_vision: bool = False
    """Whether a vision task ran. No column says so, but the log and the legend of the CSV report do."""

    input_size: Size
    """The input tokens of the whole batch. In a chat, only those that this turn added."""
    output_size: Size
    """The output tokens of the whole batch."""
    infer_count: Size | None = None
    generation_time: Time
    """The time of the whole call, in seconds."""
    latency: Time | None = None
    """The time of the whole call, divided by the output tokens of one sequence."""
    first_latency: Time | None = None
    """The time to the first token. In a chat it is divided by `input_size`, as is `first_infer_latency`."""
    second_avg_latency: Time | None = None
    """The mean time of the tokens after the first."""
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
    """The load time in seconds. Only the first line of a process has it and the fields below."""
    initial_rss_mem: NonNegativeFloat | None = None
    compile_max_rss_mem: NonNegativeFloat | None = None
    compile_max_increase_rss_mem: NonNegativeFloat | None = None

    @property
    def outputs(self) -> float:
        """The number of output tokens of one sequence."""
        return self.output_size / self.batch_size

    @property
    def steps(self) -> float:
        """The number of generation steps, which is at most one for each token of a sequence.

        llm_bench's `infer_count` grows with the batch, hence the limit.
        """
        return min(self.infer_count or self.outputs, self.outputs)


Run = list[Iteration]
"""The lines that one process of llm_bench wrote."""


def column_name(field: str) -> str:
    """Return the heading that a field of an Iteration has in the CSV report."""
    if field in ("generation_time", "compile_time"):
        return field.replace("compile", "pretrain") + "(s)"
    if field.endswith("latency"):
        return field.replace("first", "1st").replace("second", "2nd") + "(ms)"
    if field.endswith("_mem"):
        return f"{field}(MiB)"
    return field


@dataclass(frozen=True)
class Entry:
    """One timed generation from another tool's report, which becomes one trial."""

    case: Case
    workload: Workload
    payload: Imported
    run: int = 1
    """The number of the process that it ran in, counted within the file."""
    turn: int = 1
    phase: Phase = "measured"
    started_at: str = ""
    host: Host = field(default_factory=lambda: Host(name=UNKNOWN))
    environment: Environment = field(default_factory=lambda: Environment(versions={}))


def assemble(entries: Sequence[Entry], file_id: str) -> Stored:
    """Make a result with one trial for each entry. Each process that measured a case counts as a round of it.

    `file_id` is a hash of the file that the entries were read from.
    """
    trials: list[Trial] = []
    cases: dict[str, Case] = {}
    workloads: dict[str, Workload] = {}
    hosts: dict[str, Host] = {}
    environments: dict[str, Environment] = {}
    repeats: Counter[tuple[object, ...]] = Counter()
    round_numbers_by_case: dict[str, dict[int, int]] = {}
    for entry in entries:
        # A name is all that is known of the model, so two files' cases are never taken for one.
        case_id = content_id(file_id, entry.case)
        round_by_run = round_numbers_by_case.setdefault(case_id, {})
        if entry.run not in round_by_run:
            round_by_run[entry.run] = len(round_by_run) + 1
        workload_id = entry.workload.id
        slot = (case_id, workload_id, entry.turn, entry.run, entry.phase)
        repeats[slot] += 1
        trial = Trial(
            case_id=case_id,
            workload_id=workload_id,
            turn=entry.turn,
            host_id=entry.host.id,
            environment_id=entry.environment.id,
            process_id=content_id(case_id, entry.run),
            round=round_by_run[entry.run],
            repeat=repeats[slot],
            phase=entry.phase,
            started_at=iso_time(entry.started_at),
            payload=entry.payload,
        )
        trials.append(trial)
        cases[case_id] = entry.case
        workloads[workload_id] = entry.workload
        hosts[trial.host_id] = entry.host
        environments[trial.environment_id] = entry.environment

    measured_repeats = [trial.repeat for trial in trials if trial.phase == "measured"]
    schedule = Schedule(rounds=max(trial.round for trial in trials), repeats=max(measured_repeats, default=0))
    record = RunRecord(
        status="complete",
        started_at=min(trial.started_at for trial in trials),
        schedule=schedule,
        hosts=hosts,
        environments=environments,
        cases=cases,
        workloads=workloads,
    )
    return Stored(record, tuple(trials))


def without_none(values: Mapping[str, Value | None]) -> dict[str, Value]:
    return {key: value for key, value in values.items() if value is not None}


def iso_time(text: str) -> str:
    """Normalize an ISO date and time, and return UNKNOWN for any other text.

    A date that a spreadsheet has reformatted is not guessed at: 01/02 is two different days.
    """
    starts_with_year = text[4:5] == "-"
    if not starts_with_year or ":" not in text:
        return UNKNOWN
    try:
        return datetime.fromisoformat(text).isoformat()
    except ValueError:
        return UNKNOWN
