"""Build the rows of speed from a result's trials: one for each host, case, workload and turn.

A row gets the settings of its case and workload, the average of each figure over its trials, and confidence
intervals. readings.py gives each trial's figures as a "reading", without the time that the machine disturbed.
A "short" trial generated only the start of its answer, and a "whole" one all of it. `parts` are the hooks
through which the result's pipeline and optional features add values.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from ovbench.analysis.catalogue import main_key, speed_metrics, trial_metrics
from ovbench.analysis.metrics import PROCESS_METRICS, Figures, Metric, process_of
from ovbench.analysis.names import case_names, with_turn, workload_names
from ovbench.analysis.part import parts_of
from ovbench.analysis.readings import Readings
from ovbench.analysis.rows import GenerationReading, ProcessReading, SpeedRow, Values
from ovbench.analysis.settings import case_settings, identity_values
from ovbench.analysis.slow_parts import row_key
from ovbench.analysis.statistics import typical
from ovbench.schema.axes import workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure, Generation, Imported, Trial, unresolved_failures


def build_rows(stored: Stored) -> list[SpeedRow]:
    """Return the rows in the order in which the record lists its hosts, cases and workloads."""
    record = stored.record
    trials_by_row: dict[tuple[str, str, str, int], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.workload_id in record.workloads:
            trials_by_row[row_key(trial)].append(trial)
    all_ids = [*record.hosts, *record.cases, *record.workloads]
    positions = {listed_id: position for position, listed_id in enumerate(all_ids)}

    def order(row_trials: Sequence[Trial]) -> tuple[int, int, int, int]:
        first = row_trials[0]
        return positions[first.host_id], positions[first.case_id], positions[first.workload_id], first.turn

    builder = _RowBuilder(stored)
    rows = []
    for row_trials in sorted(trials_by_row.values(), key=order):
        if row := builder.build(row_trials):
            rows.append(row)
    return rows


class _RowBuilder:
    """Builds the rows of one result, and holds what they share."""

    def __init__(self, stored: Stored) -> None:
        self._record = stored.record
        self._parts = parts_of(stored)
        self._readings = Readings(stored)
        self._case_names = case_names(stored.record.cases)
        self._workload_names = workload_names(stored.record.workloads)
        # A run with 0 repeats has nothing but its warm-up, which then gives the figures.
        self._counted_phase = "warm-up" if stored.record.schedule.repeats == 0 else "measured"
        self._trials_by_process: dict[str, list[Trial]] = defaultdict(list)
        for trial in stored.trials:
            self._trials_by_process[trial.process_id].append(trial)
        self._figures_by_process: dict[str, Figures] = {}

    def build(self, trials: Sequence[Trial]) -> SpeedRow | None:
        """Make the row of these trials, or return None if none was measured and none failed."""
        counted = [trial for trial in trials if trial.phase == self._counted_phase or _has_failed(trial)]
        if not counted:
            return None
        record = self._record
        first = counted[0]
        row = SpeedRow(
            id=content_id(record.started_at, first.host_id, first.case_id, first.workload_id, first.turn),
            kind="speed",
            record=record,
            host=record.hosts[first.host_id],
            case_id=first.case_id,
            case=record.cases[first.case_id],
            trials=trials,
            workload_id=first.workload_id,
            workload=record.workloads[first.workload_id],
        )
        self._read_trials(row, counted)
        self._read_processes(row)
        failed = [trial for trial in counted if _has_failed(trial)]
        row.values = {
            **self._settings(row, first),
            "trials": len(row.readings),
            # Unlike `row.failures`, this includes failed trials that --resume has since run again.
            "failed_trials": len(failed),
            "processes": len(row.processes),
            **_average_figures(row),
        }
        # This is a second step, since the intervals read the figures above from the row.
        row.values |= {
            **_intervals(row),
            "disturbed_share": self._readings.disturbed_share(trials),
            "short_trials": len(row.short),
            "null_reasons": {},
            "warnings": [],
        }
        for part in self._parts:
            row.values |= part.row_values(row)
        return row

    def _read_trials(self, row: SpeedRow, counted: Sequence[Trial]) -> None:
        """Fill in the row's failures, its readings of each kind, and its profile."""
        for trial in unresolved_failures(counted):
            if isinstance(trial.payload, Failure):
                row.failures.append(trial.payload)
        whole = [trial for trial in counted if not _has_failed(trial)]
        short = [trial for trial in row.trials if trial.phase == "short"]
        readings, row.profile = self._readings.of_row([*whole, *short], row.model_kind)
        row.readings = readings[: len(whole)]
        row.short = readings[len(whole) :]
        row.samples = [reading for reading in row.readings if isinstance(reading, GenerationReading)]
        for trial in row.trials:
            if row.samples and trial.phase == "as-written" and isinstance(trial.payload, Generation):
                row.as_written = trial.payload

    def _read_processes(self, row: SpeedRow) -> None:
        """Fill in the processes that the row was measured in, each with figures such as its load time."""
        readings = [*row.readings, *row.short]
        rounds = {reading.trial.process_id: reading.trial.round for reading in readings}
        for process_id, round_number in rounds.items():
            trials = self._trials_by_process[process_id]
            if process_id not in self._figures_by_process:
                self._figures_by_process[process_id] = _process_figures(trials)
            figures = self._figures_by_process[process_id]
            row.processes.append(ProcessReading(round_number, trials, figures))
        if row.processes:
            row.process = process_of(row.processes[0].trials)

    def _settings(self, row: SpeedRow, first: Trial) -> Values:
        """Return the values that say what was run. `first` is the row's first trial that counts."""
        source = first.payload.source if isinstance(first.payload, Imported) else "ovbench"
        return {
            **identity_values(row, self._case_names[row.case_id], source),
            "workload": with_turn(self._workload_names[row.workload_id], row.workload, first.turn),
            **case_settings(row),
            "prompt_id": row.workload.prompt.id,
            "turn": first.turn,
            "mode": row.workload.mode,
            **workload_traits(row.workload),
        }


def _has_failed(trial: Trial) -> bool:
    return isinstance(trial.payload, Failure)


def _process_figures(trials: Sequence[Trial]) -> Figures:
    """Return the figures of one process from all its trials. Any that another tool reported override them."""
    figures = {metric.key: metric.formula(trials) for metric in PROCESS_METRICS}
    for trial in trials:
        if isinstance(trial.payload, Imported):
            figures |= trial.payload.figures
    return figures


def _average_figures(row: SpeedRow) -> Figures:
    """Return the row's figure for each metric of a trial and of a process."""
    figures = {}
    for metric in trial_metrics(row.model_kind):
        by_process = []
        for readings in row.readings_by_process(metric):
            by_process.append([reading.figures.get(metric.key) for reading in readings])
        figures[metric.key] = _average(row, metric, by_process)
    # A worker that only asks a server for answers loads nothing, and its memory is not the model's.
    processes = row.processes if row.runs_in_worker else []
    for metric in PROCESS_METRICS:
        values = [process.figures[metric.key] for process in processes]
        by_process = [[value] for value in values if value is not None]
        figures[metric.key] = _average(row, metric, by_process)
    return figures


def _average(row: SpeedRow, metric: Metric, by_process: Sequence[Sequence[float | None]]) -> float | None:
    """Return a row's figure from those of its trials, which come in one list for each process.

    A figure that most trials lack, such as the length of a loop in the output, is None.
    """
    known_by_process = []
    all_known = []
    for trial_figures in by_process:
        known = [figure for figure in trial_figures if figure is not None]
        if known:
            known_by_process.append(known)
            all_known += known
    trial_count = sum(len(trial_figures) for trial_figures in by_process)
    if not all_known or len(all_known) < trial_count / 2:
        return None
    if metric.is_timing:
        return typical([row.middle_of_process(metric, known) for known in known_by_process])
    return metric.middle(all_known)


def _intervals(row: SpeedRow) -> Values:
    """Return KEY_low and KEY_high for each metric that has an interval, and "interval_basis"."""
    values: Values = {}
    for key, metric in speed_metrics(row.model_kind).items():
        if metric.has_interval or metric.headline:
            values[f"{key}_low"], values[f"{key}_high"] = _interval(row, key)
    values["interval_basis"] = _interval_basis(row)
    return values


def _interval_basis(row: SpeedRow) -> str | None:
    """Say what the main figure's interval rests on. None means that it has no interval."""
    main_metric = speed_metrics(row.model_kind)[main_key(row.model_kind)]
    by_process = row.readings_by_process(main_metric)
    if len(by_process) > 1:
        return "processes"
    if len(row.processes) == 1 and by_process and len(by_process[0]) > 1:
        return "single-process"
    return None


def _interval(row: SpeedRow, key: str) -> tuple[float | None, float | None]:
    """Return the ends of Student's interval over the processes, or the range of a single process's trials.

    The trials of one process share a memory layout and a state of the machine, so a confidence interval over
    them would be too narrow. Both ends are None where there is neither an interval nor a range.
    """
    if not row[key]:
        return None, None
    processes = row.by_process(key)
    half_width = row.half_width(key)
    if half_width is not None:
        middle = typical([process.figure for process in processes])
        return middle / math.exp(half_width), middle * math.exp(half_width)
    # Where other processes ran but were too disturbed to count, a range would pass for an interval.
    if processes and len(row.processes) == 1:
        trial_figures = processes[0].of_trials
        if len(trial_figures) > 1:
            return min(trial_figures), max(trial_figures)
    return None, None
