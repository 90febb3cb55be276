"""From trials to rows: one per host, Case, Workload and turn, with medians over its measured trials."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ovbench.analysis.metrics import GENERATION_METRICS, PROCESS_METRICS, Figures, Metric, generation_figures
from ovbench.analysis.names import case_names, workload_names
from ovbench.schema.backend import Description
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Failure, Generation, Trial


@dataclass(frozen=True)
class Sample:
    """A trial that gave a generation, with its figures."""

    trial: Trial
    generation: Generation
    figures: Figures


@dataclass
class Row:
    """`values` is what tables and JSON show; the rest is what it was made from."""

    case_id: str
    case: Case
    workload: Workload
    samples: list[Sample] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    description: Description | None = None
    values: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]


def build_rows(stored: Stored) -> list[Row]:
    record = stored.record
    grouped: dict[tuple[str, str, str, int], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.phase == "measured":
            grouped[trial.host_id, trial.case_id, trial.workload_id, trial.turn].append(trial)
    case_order = {case_id: index for index, case_id in enumerate(record.cases)}
    workload_order = {workload_id: index for index, workload_id in enumerate(record.workloads)}
    names = case_names(record.cases) | workload_names(record.workloads)
    processes = _process_figures(stored)
    keys = sorted(grouped, key=lambda key: (key[0], case_order[key[1]], workload_order[key[2]], key[3]))
    return [_build_row(record, grouped[key], names, processes) for key in keys]


def group_rows(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    """Rows that agree in the given values, in order of first appearance."""
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def varies(rows: Iterable[Row], key: str) -> bool:
    return len({row[key] for row in rows}) > 1


def _build_row(
    record: RunRecord, trials: Sequence[Trial], names: Mapping[str, str], processes: Mapping[str, Figures]
) -> Row:
    first = trials[0]
    row = Row(first.case_id, record.cases[first.case_id], record.workloads[first.workload_id])
    for trial in trials:
        if isinstance(trial.payload, Failure):
            row.failures.append(trial.payload)
        else:
            row.samples.append(Sample(trial, trial.payload, generation_figures(trial.payload)))
    process_ids = list(dict.fromkeys(sample.trial.process_id for sample in row.samples))
    if process_ids and process_ids[0] in record.processes:
        row.description = record.processes[process_ids[0]].description
    row.values = {
        "id": content_id(first.host_id, first.case_id, first.workload_id, first.turn),
        "host": record.hosts[first.host_id].name,
        "case": names[first.case_id],
        "workload": names[first.workload_id]
        + (f" turn {first.turn}" if row.workload.is_conversation else ""),
        **_settings(row, first.turn),
        "trials": len(row.samples),
        "failed_trials": len(row.failures),
        "processes": len(process_ids),
        **_middles(GENERATION_METRICS, [sample.figures for sample in row.samples]),
        **_middles(PROCESS_METRICS, [processes[process_id] for process_id in process_ids]),
        **_outcome(row),
    }
    return row


def _settings(row: Row, turn: int) -> dict[str, Any]:
    case, workload, ran = row.case, row.workload, row.description
    return {
        "label": case.label,
        "model": case.model.source,
        "device": case.device,
        "execution_device": ",".join(ran.execution_devices) or None if ran else None,
        "weights": case.model.weights,
        "threads": case.threads or (ran.threads if ran else None),
        "attention": ran.attention if ran else None,
        "batch": workload.batch,
        "prompt_id": workload.prompt.id,
        "turn": turn,
        "mode": workload.mode,
        "max_new_tokens": workload.max_new_tokens,
    }


def _outcome(row: Row) -> dict[str, Any]:
    if not row.samples:
        return dict.fromkeys(("finish_reason", "cache", "streamed", "clock", "templated", "text", "answer"))
    generation = row.samples[0].generation
    return {
        "finish_reason": statistics.mode(
            sample.generation.outputs[0].finish_reason for sample in row.samples
        ),
        "cache": "warm" if any(sample.generation.cache == "warm" for sample in row.samples) else "cold",
        "streamed": generation.streamed,
        "clock": generation.clock,
        "templated": generation.templated,
        "text": generation.outputs[0].text,
        "answer": generation.outputs[0].answer,
    }


def _middles(metrics: Iterable[Metric], figures: Sequence[Figures]) -> Figures:
    """A figure that most trials lack, such as a loop, is null for the row."""
    middles: Figures = {}
    for metric in metrics:
        known = [value for one in figures if (value := one.get(metric.key)) is not None]
        middles[metric.key] = metric.middle(known) if known and 2 * len(known) >= len(figures) else None
    return middles


def _process_figures(stored: Stored) -> dict[str, Figures]:
    figures: dict[str, Figures] = defaultdict(dict)
    for process_id, process in stored.record.processes.items():
        figures[process_id]["load_s"] = process.load_s
    for trial in stored.trials:
        own = figures[trial.process_id]
        if isinstance(trial.payload, Generation):
            own.setdefault("first_request_ttft_ms", next(iter(trial.payload.step_times_ms), None))
        if trial.memory:
            own["peak_rss_mb"] = trial.memory.process_peak_rss_mb
    return figures
