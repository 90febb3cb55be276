"""The types of a row, which holds the figures of one case on one host.

A `SpeedRow` is for one workload. Other packages derive more kinds from `Row`, for one level of load or for a
case's quality scores. A `Reading` is one trial with its figures. Time that is "set aside" was slowed down by
other work on the machine, and is left out of the figures. A "short" trial generated only the start of its
answer, and the rest is estimated from whole ones. A metric's "span" is the part of a trial that it times:
the "wait" for the first token, or the later "steps".
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ovbench.analysis.catalogue import is_key, speed_metrics
from ovbench.analysis.metrics import PROCESS_METRICS, Figures, Metric, Span
from ovbench.analysis.profiles import Profile
from ovbench.analysis.statistics import CONFIDENCE, geometric_median, log_mean_half_width, typical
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
    """A row of any kind. Tables and JSON show its `values`. The other fields say where those came from."""

    id: str
    kind: str
    """The kind of row, such as "speed", "quality" or "load"."""
    record: RunRecord
    """The record of the run that measured this row."""
    host: Host
    case_id: str
    case: Case
    trials: Sequence[Trial]
    process: Process | None = None
    """The first worker process that it was measured in."""
    is_copied_to_speed_rows: bool = False
    """Whether its values are copied into the rows of speed of its case, which then stand for it."""
    values: Values = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        """Return a value, or None for a key of another kind of row. A key that no row can have raises."""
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
        """What the runtime reported about the loaded model, such as its device and its threads."""
        return self.process.description if self.process else None

    @property
    def runs_in_worker(self) -> bool:
        """Whether our own worker process held the model, which is false for a server's."""
        return self.case.model.runs_in_worker

    @property
    def is_imported(self) -> bool:
        """Whether another tool measured it, so that only the lengths of its prompt and output are known."""
        return bool(self.values["source"] != "ovbench")

    def has(self, code: Code) -> bool:
        """Tell whether a warning or an error of this kind concerns the row."""
        return code.name in self.values["warnings"]

    def trial_lines(self) -> Iterable[Values]:
        """Return its lines of trials.csv. A subclass has some if its trials are not those of one workload."""
        return ()

    def rename_for_merge(self, result: str, case_name: str) -> None:
        """Store the name of the row's result, and the name that its case has among several merged results."""
        self.values.update(case=case_name, result=result)


RowT = TypeVar("RowT", bound=Row)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A trial with its figures. For one that another tool measured, all else keeps its default."""

    trial: Trial
    figures: Figures
    """The figures without the time that was set aside."""
    is_cleaned: bool = False
    """Whether it was searched for disturbances."""
    set_aside_ms: float = 0
    extra_work_s: float = 0
    """The CPU time of other processes and the hypervisor, beyond what they use in an undisturbed trial."""
    is_explained: bool = False
    """Whether the system's counters show the cause of what was set aside."""
    lost: frozenset[Span] = frozenset()
    """The spans ("wait", "steps") that give no figures, since they were too disturbed or too short."""


@dataclass(frozen=True, kw_only=True)
class GenerationReading(Reading):
    """A reading of a text that we had a language model generate."""

    generation: Generation
    """The generation as it was measured, with nothing set aside."""


class ProcessFigure(NamedTuple):
    """What one process gave for one figure."""

    round: int
    figure: float
    """The average of `of_trials`."""
    of_trials: Sequence[float]
    """The figure of each of its trials."""


class ProcessReading(NamedTuple):
    """A process that measured a row, with its trials of all workloads and figures such as `load_s`."""

    round: int
    trials: Sequence[Trial]
    figures: Figures


@dataclass(eq=False, kw_only=True)
class SpeedRow(Row):
    """The row of one workload, or of one turn of a conversation."""

    workload_id: str
    workload: Workload
    readings: list[Reading] = field(default_factory=list)
    """The readings of its successful whole trials, whether we or another tool measured them."""
    samples: list[GenerationReading] = field(default_factory=list)
    """The readings that are our own generations of a language model."""
    short: list[Reading] = field(default_factory=list)
    """The readings of its short trials. They count only for timings, and are completed by `profile`."""
    profile: Profile | None = None
    failures: list[Failure] = field(default_factory=list)
    """The failures that --resume has not made up for."""
    processes: list[ProcessReading] = field(default_factory=list)
    as_written: Generation | None = None
    """The answer to the unchanged prompt, where the timed ones began with a number to defeat a cache."""

    @property
    def shown(self) -> Generation:
        """The generation whose text is shown and judged. Only a row with samples has one."""
        return self.as_written or self.samples[0].generation

    @property
    def measured(self) -> list[Reading]:
        """The same as `readings`, but empty if the row was imported from another tool."""
        return [] if self.is_imported else self.readings

    @property
    def timed(self) -> list[Reading]:
        """The readings that we made ourselves, whole or short."""
        return [*self.measured, *self.short]

    @property
    def is_cleaned(self) -> bool:
        """Whether its trials were searched for disturbances, and those were set aside."""
        return any(reading.is_cleaned for reading in self.readings)

    @cached_property
    def work(self) -> tuple[str, int]:
        """The id of its workload's content, and its turn.

        The stored `workload_id` would not do, since two chats give their first conversation the same one.
        """
        return self.workload.id, self["turn"]

    @cached_property
    def process_ids(self) -> frozenset[str]:
        return frozenset(reading.trial.process_id for reading in self.readings)

    @property
    def ran_on_cpu(self) -> bool:
        device: str | None = self["execution_device"] or self["device"]
        return device == "CPU"

    @property
    def repetition_unit(self) -> str:
        """What its figures of repetition count. That is words where a server sent no token ids."""
        return "word" if self["repetition_basis"] == "text" else "token"

    def readings_by_process(self, metric: Metric) -> list[list[Reading]]:
        """Return the readings that count for this figure, in one list for each process.

        Short trials count only for a figure that times a span, and no trial counts for a span that it lost.
        """
        readings = self.readings
        if metric.span:
            readings = [*readings, *self.short]
        grouped = defaultdict(list)
        for reading in readings:
            if metric.span not in reading.lost:
                grouped[reading.trial.process_id].append(reading)
        return list(grouped.values())

    def middle_of_process(self, metric: Metric, values: Sequence[float]) -> float:
        """Average the figures of one process's trials.

        That is usually their median, which resists disturbances. Steps that were already cleaned of those get
        the geometric mean, since a median would only hide a stall of the model's own that few trials have.
        """
        if self.is_cleaned and metric.span == "steps":
            return typical(values)
        return geometric_median(values)

    def half_width_from_short_trials(self, key: str, confidence: float) -> float:
        """Return the part of `half_width` that comes from completing short trials, which is 0 if none was."""
        metric = speed_metrics(self.model_kind)[key]
        has_completed = any("steps" not in reading.lost for reading in self.short)
        if metric.span != "steps" or not has_completed or not self.profile:
            return 0
        process_count = len(self.readings_by_process(metric))
        return self.profile.half_width(process_count, confidence)

    def half_width(self, key: str, confidence: float = CONFIDENCE) -> float | None:
        """Return the half-width of a figure's confidence interval, as a logarithm.

        Return None if fewer than two processes have the figure.
        """
        figures = [process.figure for process in self.by_process(key)]
        if len(figures) < 2:
            return None
        between_processes = log_mean_half_width(figures, confidence)
        return math.hypot(between_processes, self.half_width_from_short_trials(key, confidence))

    def by_process(self, key: str) -> list[ProcessFigure]:
        """Return a timing as each process measured it. Those in which it is unknown or 0 are left out."""
        process_figures = []
        if key in _PROCESS_KEYS:
            for process in self.processes:
                if figure := process.figures[key]:
                    process_figures.append(ProcessFigure(process.round, figure, [figure]))
            return process_figures
        metric = speed_metrics(self.model_kind)[key]
        for readings in self.readings_by_process(metric):
            trial_figures = [reading.figures[key] for reading in readings]
            known = [value for value in trial_figures if value]
            if known:
                figure = self.middle_of_process(metric, known)
                process_figures.append(ProcessFigure(readings[0].trial.round, figure, known))
        return process_figures


def group_rows(rows: Iterable[RowT], *keys: str) -> list[list[RowT]]:
    """Group the rows that have the same values under these keys, in order of first appearance."""
    groups: dict[tuple[object, ...], list[RowT]] = defaultdict(list)
    for row in rows:
        values = tuple(row[key] for key in keys)
        groups[values].append(row)
    return list(groups.values())


def one_row_per_workload(rows: Iterable[SpeedRow]) -> list[SpeedRow]:
    """Keep one row for each host, case and workload, which is that of fixed mode where both modes ran.

    Fixed mode forces all outputs to the same length, and they begin with the tokens that eos mode gives.
    """
    groups = group_rows(rows, "host", "case", "workload")
    return [first_preferring_fixed(group) for group in groups]


def answering_rows(rows: Iterable[SpeedRow]) -> list[SpeedRow]:
    """Keep one row for each host, case and workload, which is that of eos mode where both modes ran.

    Only eos mode lets a reasoning model think for as long as it needs.
    """
    groups = group_rows(rows, "host", "case", "workload")
    return [min(group, key=lambda row: row["mode"] != "eos") for group in groups]


def workloads_vary(rows: Iterable[SpeedRow], key: str) -> bool:
    """Tell whether the plan swept this workload axis. A limit that was raised for thought is no sweep."""
    return len({getattr(row.workload, key) for row in rows}) > 1


def first_preferring_fixed(rows: Iterable[SpeedRow]) -> SpeedRow:
    """Return the first row of fixed mode, or else the first row."""
    return min(rows, key=lambda row: row["mode"] != "fixed")


def varies(rows: Iterable[Row], key: str) -> bool:
    """Tell whether the rows have more than one value under this key."""
    return len({row[key] for row in rows}) > 1


def any_has(rows: Iterable[Row], key: str) -> bool:
    """Tell whether some row has a value for `key` that is not null, zero or empty."""
    return any(row[key] for row in rows)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
