"""From trials to rows: one per host, Case, Workload and turn, with medians over its measured trials."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ovbench.analysis.intervals import interval, values_by_process
from ovbench.analysis.limits import distance_from_limits
from ovbench.analysis.metrics import (
    METRICS,
    PROCESS_METRICS,
    RESOURCE_METRICS,
    TRIAL_METRICS,
    Figures,
    Metric,
    estimated_keys,
    gaps_ms,
    repetition_figures,
    trial_figures,
)
from ovbench.analysis.names import case_names, with_turn, workload_names
from ovbench.analysis.traits import case_traits, workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.imported import Imported
from ovbench.schema.machine import Host
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Failure, Generation, Process, Trial, standing_failures

INTERVAL_KEYS = ("ttft_ms", "tpot_ms", "decode_tok_s", "total_tok_s")


@dataclass(frozen=True)
class Reading:
    """A trial that gave figures. One that another tool measured has nothing else."""

    trial: Trial
    figures: Figures


@dataclass(frozen=True)
class Sample(Reading):
    generation: Generation


@dataclass
class Row:
    """`values` is what tables and JSON show; the rest is what it was made from."""

    host: Host
    case_id: str
    case: Case
    workload_id: str
    workload: Workload
    readings: list[Reading] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """The readings that we made ourselves."""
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
        return self.values[key]


def build_rows(stored: Stored) -> list[Row]:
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
    processes = _processes(stored)
    keys = sorted(grouped, key=lambda key: (*map(order.__getitem__, key[:3]), key[3]))
    written = {
        (trial.host_id, trial.case_id, trial.workload_id, trial.turn): trial.payload
        for trial in stored.trials
        if trial.phase == "as-written" and isinstance(trial.payload, Generation)
    }
    return [_build_row(record, grouped[key], names, processes, written.get(key)) for key in keys]


def group_rows(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    """Rows that agree in the given values, in order of first appearance."""
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def one_mode(rows: Iterable[Row]) -> list[Row]:
    """Fixed mode where there are both: its outputs are equally long, and hold the other mode's tokens."""
    alike = group_rows(rows, "host", "case", "workload")
    return [min(own, key=lambda row: row["mode"] != "fixed") for own in alike]


def varies(rows: Iterable[Row], key: str) -> bool:
    return len({row[key] for row in rows}) > 1


@dataclass
class _Process:
    loading: Process | None = None
    figures: Figures = field(default_factory=dict)


def _build_row(
    record: RunRecord,
    trials: Sequence[Trial],
    names: Mapping[str, str],
    processes: Mapping[str, _Process],
    as_written: Generation | None,
) -> Row:
    first = trials[0]
    case, workload = record.cases[first.case_id], record.workloads[first.workload_id]
    row = Row(record.hosts[first.host_id], first.case_id, case, first.workload_id, workload)
    row.failures = [
        trial.payload for trial in standing_failures(trials) if isinstance(trial.payload, Failure)
    ]
    source = "ovbench"
    for trial in trials:
        if isinstance(trial.payload, Imported):
            source = trial.payload.source
            row.readings.append(Reading(trial, dict.fromkeys(METRICS) | trial.payload.figures))
        elif isinstance(trial.payload, Generation):
            row.samples.append(Sample(trial, trial_figures(trial, trial.payload), trial.payload))
            row.readings.append(row.samples[-1])
    own = [processes[key] for key in dict.fromkeys(reading.trial.process_id for reading in row.readings)]
    row.process = own[0].loading if own else None
    row.as_written = as_written if row.samples else None
    row.values = {
        "id": content_id(record.started_at, first.host_id, first.case_id, first.workload_id, first.turn),
        "kind": "speed",
        "source": source,
        "host": row.host.name,
        "case": names[first.case_id],
        "workload": with_turn(names[first.workload_id], workload, first.turn),
        **_settings(row, first.turn),
        "trials": len(row.readings),
        "failed_trials": sum(isinstance(trial.payload, Failure) for trial in trials),
        "processes": len(own),
        **_middles(TRIAL_METRICS, [reading.figures for reading in row.readings]),
        **_middles(PROCESS_METRICS, [process.figures for process in own]),
        **(repetition_figures(row.as_written) if row.as_written else {}),
    }
    row.values |= {**_intervals(row), "null_reasons": _null_reasons(row), "warnings": [], **_outcome(row)}
    row.values |= _method(row)
    infers_in = row.description.effective.get("INFERENCE_PRECISION_HINT") if row.description else None
    row.values |= distance_from_limits(row.values, row.case, row.host, infers_in)
    if row.readings and isinstance(payload := row.readings[0].trial.payload, Imported):
        row.values |= payload.row_values
    return row


def _settings(row: Row, turn: int) -> dict[str, Any]:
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
        "kv_precision": asked["kv_precision"] or ran.effective.get("KV_CACHE_PRECISION"),
        "properties": case.properties,
        "server": ran.server.kind if ran.server else None,
        "server_version": ran.server.version if ran.server else None,
        "served_model": ran.server.model.name if ran.server else None,
        "prompt_id": row.workload.prompt.id,
        "turn": turn,
        "mode": row.workload.mode,
        **workload_traits(row.workload),
    }


def _intervals(row: Row) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key in INTERVAL_KEYS:
        values[f"{key}_low"], values[f"{key}_high"] = interval(values_by_process(row, key), row[key])
    basis = "processes" if row["processes"] > 1 else "single-process"
    return values | {"interval_basis": basis if row["trials"] > 1 else None}


def _null_reasons(row: Row) -> dict[str, str]:
    if row["source"] != "ovbench":
        return {key: f"{row['source']} does not report it" for key in METRICS if row[key] is None}
    reasons = {
        "device_memory_mb": "it ran on the CPU"
        if row.ran_on_cpu
        else "the device's plugin does not report it",
        "joules_per_token": (row.process and row.process.energy_unavailable)
        or "the energy counter did not move",
    }
    if row.is_served:
        reasons = {
            metric.key: "a server does not report it" for metric in (*RESOURCE_METRICS, *PROCESS_METRICS)
        }
        reasons["tokenize_ms"] = "the server does it, within the time to first token"
        exchanges = [each.generation.exchange for each in row.samples if each.generation.exchange]
        if any(each.first_token_time == "unseen" for each in exchanges):
            reasons |= dict.fromkeys(
                ("ttft_ms", "tpot_ms"), "the server does not tell when the first token came"
            )
        if not all(gaps_ms(each.generation) for each in row.samples) and (row["output_tokens"] or 0) > 1:
            reasons |= dict.fromkeys(
                ("itl_p50_ms", "itl_p99_ms"), "the server's chunks were not single tokens"
            )
    return {
        key: reason if row.samples else "no trial finished"
        for key, reason in reasons.items()
        if row[key] is None
    }


def _outcome(row: Row) -> dict[str, Any]:
    if not row.samples:
        return dict.fromkeys(("finish_reason", "cache", "streamed", "clock", "templated", "text", "answer"))
    generation, caches = row.shown, {sample.generation.cache for sample in row.samples}
    return {
        "finish_reason": statistics.mode(
            sample.generation.outputs[0].finish_reason for sample in row.samples
        ),
        "cache": next(state for state in ("warm", None, "cold") if state in caches),
        "streamed": generation.streamed,
        "clock": generation.clock,
        "templated": generation.templated,
        "text": generation.outputs[0].text,
        "answer": generation.outputs[0].answer,
    }


def _method(row: Row) -> dict[str, Any]:
    """What a reader must know before setting these figures beside another row's."""
    if not row.samples:
        return {"endpoint": None, "length_forced_by": None, "repetition_basis": None, "estimates": []}
    exchange = row.samples[0].generation.exchange
    own_way = "ignore_eos" if row.workload.mode == "fixed" else None
    lacks_ids = any(sample.generation.outputs[0].token_ids is None for sample in row.samples)
    return {
        "endpoint": exchange.endpoint if exchange else None,
        "length_forced_by": exchange.length_forced_by if exchange else own_way,
        "repetition_basis": "text" if lacks_ids else "tokens",
        "estimates": _estimates(row),
    }


def _estimates(row: Row) -> list[str]:
    keys = {key for sample in row.samples for key in estimated_keys(sample.generation)}
    return [key for key in METRICS if key in keys and row[key] is not None]


def _middles(metrics: Iterable[Metric], figures: Sequence[Figures]) -> Figures:
    """A figure that most trials lack, such as a loop, is null for the row."""
    middles: Figures = {}
    for metric in metrics:
        known = [value for one in figures if (value := one.get(metric.key)) is not None]
        middles[metric.key] = metric.middle(known) if known and 2 * len(known) >= len(figures) else None
    return middles


def _processes(stored: Stored) -> dict[str, _Process]:
    processes: dict[str, _Process] = defaultdict(_Process)
    for trial in stored.trials:
        own = processes[trial.process_id]
        own.loading = trial.process or own.loading
        # The worker that asks a server loads nothing, and its memory is not the model's.
        if stored.record.cases[trial.case_id].model.format == "server":
            continue
        if loading := trial.process:
            own.figures["load_s"] = loading.load_s
            if loading.memory:
                own.figures["load_peak_rss_mb"] = loading.memory.peak_rss_mb
                own.figures["load_rss_increase_mb"] = (
                    loading.memory.rss_after_mb - loading.memory.rss_before_mb
                )
        if isinstance(trial.payload, Imported):
            own.figures |= trial.payload.figures
        if isinstance(trial.payload, Generation):
            own.figures.setdefault("first_request_ttft_ms", next(iter(trial.payload.step_times_ms), None))
        if trial.memory:
            own.figures["peak_rss_mb"] = trial.memory.process_peak_rss_mb
            if own.loading and own.loading.memory:
                added_mb = trial.memory.peak_rss_mb - own.loading.memory.rss_after_mb
                earlier_mb = own.figures.get("generation_rss_increase_mb") or 0
                own.figures["generation_rss_increase_mb"] = max(added_mb, earlier_mb)
    return processes
