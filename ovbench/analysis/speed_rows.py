"""From trials to rows of speed: one for each host, case, workload and turn, with its typical figures."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ovbench.analysis.catalogue import main_key, speed_metrics, trial_metrics
from ovbench.analysis.metrics import PROCESS_METRICS, Figures, Metric
from ovbench.analysis.names import case_names, with_turn, workload_names
from ovbench.analysis.part import parts_of
from ovbench.analysis.readings import Readings
from ovbench.analysis.rows import ProcessReading, Sample, SpeedRow, Values
from ovbench.analysis.settings import case_settings, identity_values
from ovbench.analysis.slow_parts import row_key
from ovbench.analysis.statistics import typical
from ovbench.schema.axes import workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure, Generation, Imported, Trial, unresolved_failures


def build_rows(stored: Stored) -> list[SpeedRow]:
    record = stored.record
    by_row: dict[tuple[str, str, str, int], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.workload_id in record.workloads:
            by_row[row_key(trial)].append(trial)
    order = {key: index for index, key in enumerate([*record.hosts, *record.cases, *record.workloads])}
    builder = _RowBuilder(stored)
    rows = []
    for key in sorted(by_row, key=lambda key: (order[key[0]], order[key[1]], order[key[2]], key[3])):
        if row := builder.build(by_row[key]):
            rows.append(row)
    return rows


class _RowBuilder:
    """Holds what the rows of one result share."""

    def __init__(self, stored: Stored) -> None:
        self._record = stored.record
        self._parts = parts_of(stored)
        self._readings = Readings(stored)
        self._case_names = case_names(stored.record.cases)
        self._workload_names = workload_names(stored.record.workloads)
        self._counted_phase = "warm-up" if stored.record.schedule.repeats == 0 else "measured"
        self._trials_by_process: dict[str, list[Trial]] = defaultdict(list)
        for trial in stored.trials:
            self._trials_by_process[trial.process_id].append(trial)
        self._figures_by_process: dict[str, Figures] = {}

    def build(self, trials: Sequence[Trial]) -> SpeedRow | None:
        """Make the row of these trials, unless none was measured and none failed."""
        counted = [trial for trial in trials if trial.phase == self._counted_phase or _has_failed(trial)]
        if not counted:
            return None
        record, first = self._record, counted[0]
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
        row.values = {
            **self._settings(row, first),
            "trials": len(row.readings),
            # Also those that --resume has made up for.
            "failed_trials": sum(map(_has_failed, counted)),
            "processes": len(row.processes),
            **_typical_figures(row),
        }
        row.values |= {**_intervals(row), "disturbed_share": self._readings.disturbed_share(trials)}
        row.values |= {"short_trials": len(row.short), "null_reasons": {}, "warnings": []}
        for part in self._parts:
            row.values |= part.row_values(row)
        return row

    def _read_trials(self, row: SpeedRow, counted: Sequence[Trial]) -> None:
        for trial in unresolved_failures(counted):
            if isinstance(trial.payload, Failure):
                row.failures.append(trial.payload)
        timed = [trial for trial in counted if not _has_failed(trial)]
        short = [trial for trial in row.trials if trial.phase == "short"]
        readings, row.profile = self._readings.of_row([*timed, *short], row.model_kind)
        row.readings = readings[: len(timed)]
        row.short = readings[len(timed) :]
        row.samples = [reading for reading in row.readings if isinstance(reading, Sample)]
        for trial in row.trials:
            if row.samples and trial.phase == "as-written" and isinstance(trial.payload, Generation):
                row.as_written = trial.payload

    def _read_processes(self, row: SpeedRow) -> None:
        readings = [*row.readings, *row.short]
        rounds = {reading.trial.process_id: reading.trial.round for reading in readings}
        for process_id, round_number in rounds.items():
            trials = self._trials_by_process[process_id]
            if process_id not in self._figures_by_process:
                self._figures_by_process[process_id] = _process_figures(trials)
            row.processes.append(ProcessReading(round_number, trials, self._figures_by_process[process_id]))
        if row.processes:
            row.process = next((trial.process for trial in row.processes[0].trials if trial.process), None)

    def _settings(self, row: SpeedRow, first: Trial) -> Values:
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
    figures = {metric.key: metric.formula(trials) for metric in PROCESS_METRICS}
    for trial in trials:
        if isinstance(trial.payload, Imported):
            figures |= trial.payload.figures
    return figures


def _typical_figures(row: SpeedRow) -> Figures:
    figures = {}
    for metric in trial_metrics(row.model_kind):
        by_process = [
            [reading.figures.get(metric.key) for reading in readings]
            for readings in row.readings_by_process(metric)
        ]
        figures[metric.key] = _middle(row, metric, by_process)
    # A worker that only asks for answers loads nothing, and its memory is not the model's.
    processes = row.processes if row.runs_in_worker else []
    for metric in PROCESS_METRICS:
        known = [process.figures[metric.key] for process in processes]
        figures[metric.key] = _middle(row, metric, [[value] for value in known if value is not None])
    return figures


def _middle(row: SpeedRow, metric: Metric, by_process: Sequence[Sequence[float | None]]) -> float | None:
    """Give a row's figure from those of its trials. One that most trials lack, such as a loop, is null."""
    known = []
    for of_trials in by_process:
        if values := [value for value in of_trials if value is not None]:
            known.append(values)
    if not known or 2 * sum(map(len, known)) < sum(map(len, by_process)):
        return None
    if metric.is_timing:
        return typical([row.middle_of_process(metric, values) for values in known])
    return metric.middle([value for values in known for value in values])


def _intervals(row: SpeedRow) -> Values:
    values: Values = {}
    for key, metric in speed_metrics(row.model_kind).items():
        if metric.has_interval or metric.headline:
            values[f"{key}_low"], values[f"{key}_high"] = _interval(row, key)
    main_metric = speed_metrics(row.model_kind)[main_key(row.model_kind)]
    by_process = row.readings_by_process(main_metric)
    if sum(map(len, by_process)) < 2:
        values["interval_basis"] = None
    elif len(by_process) < 2:
        values["interval_basis"] = "single-process" if len(row.processes) == 1 else None
    else:
        values["interval_basis"] = "processes"
    return values


def _interval(row: SpeedRow, key: str) -> tuple[float | None, float | None]:
    """Give Student's interval over the processes, or else the range of a single process's trials.

    Those share its memory layout and its moment, so an interval over them would be too narrow.
    """
    if not row[key]:
        return None, None
    processes = row.by_process(key)
    if (reach := row.reach(key)) is not None:
        middle = typical([process.figure for process in processes])
        return middle / math.exp(reach), middle * math.exp(reach)
    # Where the other processes were set aside, a range would pass for an interval.
    if processes and len(row.processes) == 1 and len(processes[0].of_trials) > 1:
        return min(processes[0].of_trials), max(processes[0].of_trials)
    return None, None
