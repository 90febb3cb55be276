"""From trials to rows: one per host, Case, Workload and turn, with the typical figures of its trials."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ovbench import registry
from ovbench.analysis.metrics import PROCESS_METRICS, Figures, Metric, speed_metrics, trial_metrics
from ovbench.analysis.names import case_namer, case_names, with_turn, workload_names
from ovbench.analysis.statistics import interval, typical, values_by_process
from ovbench.part import Part
from ovbench.schema.axes import case_traits, workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.machine import Host
from ovbench.schema.model import Kind
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import listed
from ovbench.schema.trial import Failure, Generation, Imported, Process, Trial, unresolved_failures


@dataclass(frozen=True)
class Reading:
    """A trial that gave figures. One that another tool measured has nothing else."""

    trial: Trial
    figures: Figures


@dataclass(frozen=True)
class Sample(Reading):
    generation: Generation


@dataclass
class SpeedRow:
    """`values` is what tables and JSON show; the rest is what it was made from."""

    host: Host
    case_id: str
    case: Case
    workload_id: str
    workload: Workload
    readings: list[Reading] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """Those that are our own generations of a language model."""
    failures: list[Failure] = field(default_factory=list)
    """Those that --resume has not made up for."""
    process: Process | None = None
    """The first one that it was measured in."""
    as_written: Generation | None = None
    """The answer to the prompt itself, where each sample's prompt was made to start differently."""
    values: dict[str, Any] = field(default_factory=dict)

    @property
    def shown(self) -> Generation:
        """The one whose text is shown and judged. Only of a row that has samples."""
        return self.as_written or self.samples[0].generation

    @property
    def kind(self) -> Kind:
        return self.case.model.kind

    @property
    def measured(self) -> list[Reading]:
        """The readings that we made ourselves."""
        return [one for one in self.readings if not isinstance(one.trial.payload, Imported)]

    @property
    def description(self) -> Description | None:
        return self.process.description if self.process else None

    @cached_property
    def work(self) -> tuple[str, int]:
        """By content, not by the stored key: two chats call their first conversation the same."""
        return self.workload.id, self["turn"]

    @property
    def is_served(self) -> bool:
        return self.case.model.format == "server"

    @property
    def ran_on_cpu(self) -> bool:
        return bool((self["execution_device"] or self["device"]) == "CPU")

    @property
    def repetition_unit(self) -> str:
        return "word" if self["repetition_basis"] == "text" else "token"

    def __getitem__(self, key: str) -> Any:
        """Null where the key is one of another kind of model."""
        return self.values.get(key)


def build_rows(stored: Stored) -> list[SpeedRow]:
    record = stored.record
    grouped: dict[tuple[str, str, str, int], list[Trial]] = defaultdict(list)
    counted = "warm-up" if record.schedule.repeats == 0 else "measured"
    for trial in stored.trials:
        if trial.workload_id in record.workloads and (
            trial.phase == counted or trial.payload.kind == "failure"
        ):
            grouped[trial.host_id, trial.case_id, trial.workload_id, trial.turn].append(trial)
    order = {key: index for index, key in enumerate([*record.hosts, *record.cases, *record.workloads])}
    names = case_names(record.cases) | workload_names(record.workloads)
    processes: dict[str, list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        processes[trial.process_id].append(trial)
    keys = sorted(grouped, key=lambda key: (*map(order.__getitem__, key[:3]), key[3]))
    written = {
        (trial.host_id, trial.case_id, trial.workload_id, trial.turn): trial.payload
        for trial in stored.trials
        if trial.phase == "as-written" and isinstance(trial.payload, Generation)
    }
    parts, process = registry.parts(stored), functools.cache(lambda key: _process(processes[key]))
    rows = [_build_row(record, grouped[key], names, process, parts) for key in keys]
    for key, row in zip(keys, rows, strict=True):
        row.as_written = written.get(key) if row.samples else None
        for part in parts:
            row.values |= part.row_values(row)
    return rows


def group_rows(rows: Iterable[SpeedRow], *keys: str) -> list[list[SpeedRow]]:
    """Rows that agree in the given values, in order of first appearance."""
    groups: dict[tuple[object, ...], list[SpeedRow]] = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def one_mode(rows: Iterable[SpeedRow]) -> list[SpeedRow]:
    """Fixed mode where there are both: its outputs are equally long, and hold the other mode's tokens."""
    alike = group_rows(rows, "host", "case", "workload")
    return [min(own, key=lambda row: row["mode"] != "fixed") for own in alike]


def varies(rows: Iterable[SpeedRow], key: str) -> bool:
    return len({row[key] for row in rows}) > 1


class _Process(NamedTuple):
    loading: Process | None
    figures: Figures


def _build_row(
    record: RunRecord,
    trials: Sequence[Trial],
    names: Mapping[str, str],
    processes: Callable[[str], _Process],
    parts: Sequence[Part],
) -> SpeedRow:
    first = trials[0]
    case, workload = record.cases[first.case_id], record.workloads[first.workload_id]
    row = SpeedRow(record.hosts[first.host_id], first.case_id, case, first.workload_id, workload)
    row.failures = [one.payload for one in unresolved_failures(trials) if isinstance(one.payload, Failure)]
    for trial in trials:
        if isinstance(trial.payload, Generation):
            row.samples.append(Sample(trial, figures_of(trial, parts), trial.payload))
            row.readings.append(row.samples[-1])
        elif not isinstance(trial.payload, Failure):
            row.readings.append(
                Reading(trial, dict.fromkeys(speed_metrics(row.kind)) | figures_of(trial, parts))
            )
    by_process: dict[str, list[Reading]] = defaultdict(list)
    for reading in row.readings:
        by_process[reading.trial.process_id].append(reading)
    own = list(map(processes, by_process))
    row.process = own[0].loading if own else None
    row.values = {
        "id": content_id(record.started_at, first.host_id, first.case_id, first.workload_id, first.turn),
        "kind": "speed",
        "source": getattr(first.payload, "source", "ovbench"),
        "host": row.host.name,
        "case": names[first.case_id],
        "workload": with_turn(names[first.workload_id], workload, first.turn),
        **_settings(row, first.turn),
        "trials": len(row.readings),
        # Also those that --resume has made up for.
        "failed_trials": sum(isinstance(trial.payload, Failure) for trial in trials),
        "processes": len(own),
        **_middles(
            trial_metrics(row.kind), [[one.figures for one in readings] for readings in by_process.values()]
        ),
        # The worker that asks a server loads nothing, and its memory is not the model's.
        **_middles(PROCESS_METRICS, [] if row.is_served else [[one.figures] for one in own]),
    }
    row.values |= {**_intervals(row, own), "null_reasons": {}, "warnings": []}
    return row


def figures_of(trial: Trial, parts: Sequence[Part]) -> Figures:
    return next(filter(None, (part.figures(trial) for part in parts)), {})


def _process(trials: Sequence[Trial]) -> _Process:
    figures = {metric.key: metric.formula(trials) for metric in PROCESS_METRICS}
    for trial in trials:
        figures |= trial.payload.figures if isinstance(trial.payload, Imported) else {}
    return _Process(next((trial.process for trial in trials if trial.process), None), figures)


def _settings(row: SpeedRow, turn: int) -> dict[str, Any]:
    """As asked for; what was left to the runtime, as it chose."""
    case, ran = row.case, row.description or Description(backend="")
    asked = {
        key: value for key, value in case_traits(case).items() if key.islower() and key not in case.properties
    }
    if row.is_served:
        asked = dict.fromkeys(asked) | {key: asked[key] for key in ("device", "prefix_cache")}
    return {
        "label": case.label,
        "model": case.model.source,
        **asked,
        "weights": case.model.weights,
        "execution_device": ",".join(ran.execution_devices) or None,
        "threads": case.threads or ran.threads,
        "attention": ran.attention or asked["attention"],
        "kv_precision": asked["kv_precision"] or ran.used("KV_CACHE_PRECISION"),
        "inference_precision": ran.effective.get("INFERENCE_PRECISION_HINT"),
        "size_mb": case.model.size_mb,
        "properties": case.properties,
        "server": ran.server.kind if ran.server else None,
        "server_version": ran.server.version if ran.server else None,
        "served_model": ran.server.model.name if ran.server else None,
        "prompt_id": row.workload.prompt.id,
        "turn": turn,
        "mode": row.workload.mode,
        **workload_traits(row.workload),
    }


def _intervals(row: SpeedRow, processes: Sequence[_Process]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key in (metric.key for metric in trial_metrics(row.kind) if metric.has_interval):
        values[f"{key}_low"], values[f"{key}_high"] = interval(
            values_by_process(row, key) if row[key] else ()
        )
    for key in (metric.key for metric in PROCESS_METRICS if metric.has_interval):
        figures = [[figure] for one in processes if row[key] and (figure := one.figures[key])]
        values[f"{key}_low"], values[f"{key}_high"] = interval(figures)
    basis = "processes" if row["processes"] > 1 else "single-process"
    return values | {"interval_basis": basis if row["trials"] > 1 else None}


def _middles(metrics: Iterable[Metric], by_process: Sequence[Sequence[Figures]]) -> Figures:
    """A figure that most trials lack, such as a loop, is null for the row."""
    middles: Figures = {}
    for metric in metrics:
        known = [[value for one in own if (value := one.get(metric.key)) is not None] for own in by_process]
        every = [value for own in known for value in own]
        if not every or 2 * len(every) < sum(map(len, by_process)):
            middles[metric.key] = None
        elif metric.unit in ("ms", "tokens/s", "items/s"):
            middles[metric.key] = typical(list(filter(None, known)))
        else:
            middles[metric.key] = metric.middle(every)
    return middles


def naming(rows: Sequence[SpeedRow], detail: Callable[[SpeedRow], str] | None = None) -> str:
    several_cases = varies(rows, "case") or varies(rows, "host")
    full, short = (case_namer((row.values for row in rows), short=short) for short in (False, True))
    by_name: dict[tuple[str, str, str], SpeedRow] = {}
    for row in rows:
        by_name.setdefault((row["workload"], row["host"], row["case"]), row)
    # A label that all have is said once.
    return listed(
        f'"{row["workload"]}"'
        + (f" on {(short if number else full)(row.values)}" if several_cases else "")
        + (f" ({detail(row)})" if detail else "")
        for number, row in enumerate(by_name.values())
    )
