"""A row: the figures of one case on one host, for one workload, one level of load, or its scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ovbench.analysis.catalogue import is_key, speed_metrics
from ovbench.analysis.metrics import PROCESS_METRICS, Figures, Metric, Span
from ovbench.analysis.profiles import Profile
from ovbench.analysis.statistics import CONFIDENCE, geometric_median, mean_reach, typical
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.finding import Code
from ovbench.schema.machine import Host
from ovbench.schema.model import Kind
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Failure, Generation, Process, Trial

Values = dict[str, Any]
"""Figures and settings by their keys, as --json shows them."""
_PROCESS_KEYS = {metric.key for metric in PROCESS_METRICS}


@dataclass(eq=False, kw_only=True)
class Row:
    """`values` is what tables and JSON show. The other fields say whose they are, and what they came from."""

    id: str
    kind: str
    record: RunRecord
    """The record of the run that measured this row."""
    host: Host
    case_id: str
    case: Case
    trials: Sequence[Trial]
    process: Process | None = None
    """The first one that it was measured in."""
    stands_in_speed_rows: bool = False
    """Whether its values are copied into the rows of speed of its case, which then stand for it."""
    values: Values = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        """Give a value, or None for a key of another kind of row. A key that no row can have raises."""
        if key in self.values:
            return self.values[key]
        if is_key(key):
            return None
        raise KeyError(f"no row has the key {key!r}")

    # Python would otherwise try to loop over a row by asking for the key 0.
    __iter__ = None

    def get(self, key: str) -> Any:
        """Look up a key that a user chose. It may be an OpenVINO property, which only some cases set."""
        return self.values.get(key, self.case.properties.get(key))

    @property
    def keys(self) -> list[str]:
        """The keys for which `get` has a value."""
        return [*self.values, *self.case.properties]

    @property
    def place(self) -> tuple[str, str]:
        """The names of its host and its case."""
        return self.values["host"], self.values["case"]

    @property
    def model_kind(self) -> Kind:
        return self.case.model.kind

    @property
    def description(self) -> Description | None:
        return self.process.description if self.process else None

    @property
    def runs_in_worker(self) -> bool:
        return self.case.model.runs_in_worker

    @property
    def is_imported(self) -> bool:
        """Whether another tool measured it, so that only the lengths of its prompt and output are known."""
        return bool(self.values["source"] != "ovbench")

    def has(self, code: Code) -> bool:
        """Tell whether a warning or an error of this kind concerns the row."""
        return code.name in self.values["warnings"]

    def trial_lines(self) -> Iterable[Values]:
        """Give lines for trials.csv, where its trials are not those of a single workload."""
        return ()

    def join(self, result: str, case_name: str) -> None:
        """Take the names that the row has among several results."""
        self.values.update(case=case_name, result=result)


RowT = TypeVar("RowT", bound=Row)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A trial that gave figures. One that another tool measured has nothing else."""

    trial: Trial
    figures: Figures
    """Without what was set aside."""
    is_cleaned: bool = False
    """Whether it was searched for disturbances."""
    set_aside_ms: float = 0
    extra_work_s: float = 0
    """The CPU time that others took, beyond what they take beside a calm trial."""
    is_explained: bool = False
    """Whether the system's counters show the cause of what was set aside."""
    lost: frozenset[Span] = frozenset()
    """The spans that were too disturbed to give their figures."""


@dataclass(frozen=True, kw_only=True)
class Sample(Reading):
    generation: Generation
    """As it was measured."""


class ProcessFigure(NamedTuple):
    """What one process gave for one figure."""

    round: int
    figure: float
    of_trials: Sequence[float]


class ProcessReading(NamedTuple):
    """A process in which a row was measured, with all its trials and the figures of the whole."""

    round: int
    trials: Sequence[Trial]
    figures: Figures


@dataclass(eq=False, kw_only=True)
class SpeedRow(Row):
    """The row of one workload, or of one turn of a conversation."""

    workload_id: str
    workload: Workload
    readings: list[Reading] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """The readings that are our own generations of a language model."""
    short: list[Reading] = field(default_factory=list)
    """Its short trials. They count only for timings, and are completed by the profile."""
    profile: Profile | None = None
    failures: list[Failure] = field(default_factory=list)
    """Those that --resume has not made up for."""
    processes: list[ProcessReading] = field(default_factory=list)
    as_written: Generation | None = None
    """The answer to the prompt itself, where each sample's prompt was made to start differently."""

    @property
    def shown(self) -> Generation:
        """The generation whose text is shown and judged. Only a row with samples has one."""
        return self.as_written or self.samples[0].generation

    @property
    def measured(self) -> list[Reading]:
        """The readings that we made ourselves."""
        return [] if self.is_imported else self.readings

    @property
    def timed(self) -> list[Reading]:
        """The readings that we made ourselves, whole or short."""
        return [*self.measured, *self.short]

    @property
    def is_cleaned(self) -> bool:
        return any(reading.is_cleaned for reading in self.readings)

    @cached_property
    def work(self) -> tuple[str, int]:
        """Its workload by content, not by the stored key: two chats call their first conversation alike."""
        return self.workload.id, self["turn"]

    @cached_property
    def process_ids(self) -> frozenset[str]:
        return frozenset(reading.trial.process_id for reading in self.readings)

    @property
    def ran_on_cpu(self) -> bool:
        return bool((self["execution_device"] or self["device"]) == "CPU")

    @property
    def repetition_unit(self) -> str:
        return "word" if self["repetition_basis"] == "text" else "token"

    def readings_by_process(self, metric: Metric) -> list[list[Reading]]:
        """Group the readings that count for this figure."""
        readings = self.readings
        if metric.span:
            readings = [*readings, *self.short]
        grouped = defaultdict(list)
        for reading in readings:
            if metric.span not in reading.lost:
                grouped[reading.trial.process_id].append(reading)
        return list(grouped.values())

    def middle_of_process(self, metric: Metric, values: Sequence[float]) -> float:
        """Take the median, which resists disturbances, or the mean of steps that were cleaned of them.

        There a median would only hide a stall of the model's own that few trials have.
        """
        if self.is_cleaned and metric.span == "steps":
            return typical(values)
        return geometric_median(values)

    def reach_of_completing(self, key: str, confidence: float) -> float:
        """Say how far a figure may be off because its short trials were completed, as a logarithm."""
        metric = speed_metrics(self.model_kind)[key]
        has_completed = any("steps" not in reading.lost for reading in self.short)
        if metric.span != "steps" or not has_completed or not self.profile:
            return 0
        return self.profile.reach(len(self.readings_by_process(metric)), confidence)

    def reach(self, key: str, confidence: float = CONFIDENCE) -> float | None:
        """Give half of a figure's interval, as a logarithm. That takes two processes."""
        figures = [process.figure for process in self.by_process(key)]
        if len(figures) < 2:
            return None
        return math.hypot(mean_reach(figures, confidence), self.reach_of_completing(key, confidence))

    def by_process(self, key: str) -> list[ProcessFigure]:
        """Give the samples of a timing: one for each process that has it."""
        samples = []
        if key in _PROCESS_KEYS:
            for process in self.processes:
                if figure := process.figures[key]:
                    samples.append(ProcessFigure(process.round, figure, [figure]))
            return samples
        metric = speed_metrics(self.model_kind)[key]
        for readings in self.readings_by_process(metric):
            if values := [value for reading in readings if (value := reading.figures[key])]:
                figure = self.middle_of_process(metric, values)
                samples.append(ProcessFigure(readings[0].trial.round, figure, values))
        return samples


def group_rows(rows: Iterable[RowT], *keys: str) -> list[list[RowT]]:
    """Group the rows that agree in the given values, in order of first appearance."""
    groups: dict[tuple[object, ...], list[RowT]] = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def one_mode(rows: Iterable[SpeedRow]) -> list[SpeedRow]:
    """Keep fixed mode where both ran: its outputs are equally long, and hold the other mode's tokens."""
    alike = group_rows(rows, "host", "case", "workload")
    return [min(modes, key=lambda row: row["mode"] != "fixed") for modes in alike]


def varies(rows: Iterable[Row], key: str) -> bool:
    return len({row[key] for row in rows}) > 1


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
