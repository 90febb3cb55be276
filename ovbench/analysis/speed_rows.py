"""From trials to rows of speed: one for each host, case, workload and turn, with its typical figures."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ovbench.analysis.catalogue import speed_metrics, trial_metrics
from ovbench.analysis.metrics import PROCESS_METRICS, Figures, Metric
from ovbench.analysis.names import case_names, with_turn, workload_names
from ovbench.analysis.part import AnalysisPart, parts_of
from ovbench.analysis.rows import ProcessReading, Reading, Sample, SpeedRow, Values
from ovbench.analysis.settings import case_settings, identity_values
from ovbench.analysis.statistics import interval, typical
from ovbench.schema.axes import workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure, Generation, Imported, Trial, unresolved_failures


def build_rows(stored: Stored) -> list[SpeedRow]:
    record = stored.record
    by_row: dict[tuple[str, str, str, int], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.workload_id in record.workloads:
            by_row[trial.host_id, trial.case_id, trial.workload_id, trial.turn].append(trial)
    order = {key: index for index, key in enumerate([*record.hosts, *record.cases, *record.workloads])}
    builder = _RowBuilder(stored)
    rows = []
    for key in sorted(by_row, key=lambda key: (order[key[0]], order[key[1]], order[key[2]], key[3])):
        if row := builder.build(by_row[key]):
            rows.append(row)
    return rows


def figures_of(trial: Trial, parts: Sequence[AnalysisPart]) -> Figures:
    """Ask the parts for a trial's figures, until one knows its kind."""
    for part in parts:
        if figures := part.figures(trial):
            return figures
    return {}


class _RowBuilder:
    """Holds what the rows of one result share."""

    def __init__(self, stored: Stored) -> None:
        self._record = stored.record
        self._parts = parts_of(stored)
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
        row.values |= {**_intervals(row), "null_reasons": {}, "warnings": []}
        for part in self._parts:
            row.values |= part.row_values(row)
        return row

    def _read_trials(self, row: SpeedRow, counted: Sequence[Trial]) -> None:
        for trial in unresolved_failures(counted):
            if isinstance(trial.payload, Failure):
                row.failures.append(trial.payload)
        for trial in counted:
            if isinstance(trial.payload, Generation):
                sample = Sample(trial, figures_of(trial, self._parts), trial.payload)
                row.samples.append(sample)
                row.readings.append(sample)
            elif not _has_failed(trial):
                unknown = dict.fromkeys(speed_metrics(row.model_kind))
                row.readings.append(Reading(trial, unknown | figures_of(trial, self._parts)))
        for trial in row.trials:
            if row.samples and trial.phase == "as-written" and isinstance(trial.payload, Generation):
                row.as_written = trial.payload

    def _read_processes(self, row: SpeedRow) -> None:
        rounds = {reading.trial.process_id: reading.trial.round for reading in row.readings}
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
    of_trials: dict[str, list[Figures]] = defaultdict(list)
    for reading in row.readings:
        of_trials[reading.trial.process_id].append(reading.figures)
    # A worker that only asks for answers loads nothing, and its memory is not the model's.
    of_processes = [[process.figures] for process in row.processes if row.runs_in_worker]
    figures = {metric.key: _middle(metric, of_trials.values()) for metric in trial_metrics(row.model_kind)}
    return figures | {metric.key: _middle(metric, of_processes) for metric in PROCESS_METRICS}


def _middle(metric: Metric, by_process: Collection[Sequence[Figures]]) -> float | None:
    """Give a row's figure from those of its trials. One that most trials lack, such as a loop, is null."""
    known = []
    for trials in by_process:
        if values := [value for figures in trials if (value := figures.get(metric.key)) is not None]:
            known.append(values)
    if not known or 2 * sum(map(len, known)) < sum(map(len, by_process)):
        return None
    if metric.is_timing:
        return typical(known)
    return metric.middle([value for values in known for value in values])


def _intervals(row: SpeedRow) -> Values:
    values: Values = {}
    for key, metric in speed_metrics(row.model_kind).items():
        if metric.has_interval or metric.headline:
            by_process = [figures for _, figures in row.by_process(key)] if row[key] else []
            values[f"{key}_low"], values[f"{key}_high"] = interval(by_process)
    if len(row.readings) < 2:
        values["interval_basis"] = None
    elif len(row.processes) < 2:
        values["interval_basis"] = "single-process"
    else:
        values["interval_basis"] = "processes"
    return values
