"""From trials to load rows: one for each host, Case and level of load."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ovbench.analysis.names import Values, case_names
from ovbench.features.load.figures import level_figures
from ovbench.schema.axes import case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Arrival, Load, LoadTest, Request
from ovbench.schema.machine import Host
from ovbench.schema.record import Stored
from ovbench.schema.text import counted
from ovbench.schema.trial import Failure, Process, Trial

RowT = TypeVar("RowT", Values, "Level")


@dataclass(frozen=True, eq=False)
class Level:
    """The trials of one case at one level of load. Its `values` are the row."""

    id: str
    host: Host
    case: Case
    case_name: str
    load: Load
    workloads: Sequence[Workload]
    trials: Sequence[Trial]
    process: Process | None

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    @property
    def tests(self) -> list[LoadTest]:
        return [trial.payload for trial in self.trials if isinstance(trial.payload, LoadTest)]

    @property
    def failures(self) -> list[Failure]:
        return [trial.payload for trial in self.trials if isinstance(trial.payload, Failure)]

    @property
    def is_served(self) -> bool:
        return self.case.model.format == "server"

    def requests(self, *outcomes: str) -> list[Request]:
        return [request for test in self.tests for request in test.requests if request.outcome in outcomes]

    @property
    def replayed(self) -> list[tuple[Arrival, Request]]:
        """The completed requests of a trace whose tokens were counted, each with what its line asked for."""
        pairs = (pair for test in self.tests for pair in zip(self.load.trace, test.requests, strict=False))
        return [
            (asked, got) for asked, got in pairs if got.outcome == "completed" and not got.counts_estimated
        ]

    @cached_property
    def values(self) -> Values:
        load, first, trial = self.load, self.workloads[0], self.trials[0]
        completed = self.requests("completed")
        caches = {request.cache for request in completed}
        has_one_length = not load.trace and len({workload.max_new_tokens for workload in self.workloads}) == 1
        return {
            "id": self.id,
            "kind": "load",
            "source": "ovbench",
            "host": self.host.name,
            "case": self.case_name,
            "workload": first.prompt.id if load.trace else _traffic_name(self.workloads),
            "curve": content_id(trial.host_id, trial.case_id, load.workload_ids, load.slo, not load.rate),
            "level": level_name(load),
            "concurrency": load.concurrency,
            "rate": load.rate,
            "speed": load.speed,
            **_settings(self),
            "prompt_id": first.prompt.id if len(self.workloads) == 1 else None,
            "mode": first.mode,
            "max_new_tokens": first.max_new_tokens if has_one_length else None,
            "depth": first.depth,
            "slo": load.slo.model_dump(exclude_none=True) if load.slo else None,
            "trials": len(self.tests),
            "failed_trials": len(self.trials) - len(self.tests),
            **level_figures(load, self.tests),
            **_resources(self),
            "clock": self.tests[0].clock if self.tests else None,
            "length_forced_by": self.tests[0].length_forced_by if self.tests else None,
            "cache": "warm" if "warm" in caches else "cold" if caches == {"cold"} else None,
            "counts_estimated": any(request.counts_estimated for request in completed),
            "steps_estimated": any(
                each.steps_estimated and each.first_token_time != "marked" for each in completed
            ),
            "warnings": [],
            "answer": completed[0].answer if completed else None,
        }


def level_name(load: Load) -> str:
    if load.speed:
        return f"{load.speed:g}x speed"
    return counted(load.concurrency, "user") if load.concurrency else f"{load.rate:g} requests/s"


def levels_of(stored: Stored) -> list[Level]:
    record = stored.record
    grouped: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.phase == "measured" and trial.workload_id in record.loads:
            grouped[trial.host_id, trial.case_id, trial.workload_id].append(trial)
    processes = {trial.process_id: trial.process for trial in stored.trials if trial.process}
    names = case_names(record.cases)
    order = {key: index for index, key in enumerate([*record.hosts, *record.cases, *record.loads])}
    return [
        Level(
            content_id(record.started_at, host, case, load),
            record.hosts[host],
            record.cases[case],
            names[case],
            record.loads[load],
            [record.workloads[key] for key in record.loads[load].workload_ids],
            grouped[host, case, load],
            processes.get(grouped[host, case, load][0].process_id),
        )
        for host, case, load in sorted(grouped, key=lambda key: [order[part] for part in key])
    ]


def load_rows(levels: Sequence[Level]) -> list[Values]:
    rows = [level.values for level in levels]
    for curve in curves(rows):
        within = [row for row in curve if row["meets_slo"]]
        for row in curve:
            row["highest_within_slo"] = None if row["slo"] is None else bool(within) and row is within[-1]
    return rows


def curves(rows: Iterable[RowT]) -> list[list[RowT]]:
    """Rows that differ only in their level of load, from the lightest to the heaviest."""
    grouped: dict[str, list[RowT]] = defaultdict(list)
    for row in rows:
        grouped[row["curve"]].append(row)
    return [
        sorted(own, key=lambda row: row["concurrency"] or row["rate"] or row["speed"])
        for own in grouped.values()
    ]


def curve_name(row: RowT, among: Sequence[RowT]) -> str:
    """By what tells it from the others; empty where there are none."""
    keys = [key for key in ("host", "case", "workload") if any(other[key] != row[key] for other in among)]
    return ", ".join(row[key] for key in keys)


def _traffic_name(workloads: Sequence[Workload]) -> str:
    first = workloads[0]
    lengths = sorted({workload.max_new_tokens for workload in workloads})
    words = [
        first.prompt.id if len(workloads) == 1 else counted(len(workloads), "prompt"),
        f"depth={first.depth}" if first.depth else "",
        f"out={lengths[0]}" if len(lengths) == 1 else f"out={lengths[0]}-{lengths[-1]}",
        "eos" if first.mode == "eos" else "",
    ]
    return " ".join(filter(None, words))


def _settings(level: Level) -> dict[str, Any]:
    """As asked for; what was left to the runtime, as it chose."""
    case, ran = level.case, level.process.description if level.process else Description(backend="")
    asked = case_traits(case)
    return {
        "label": case.label,
        "model": case.model.source,
        "device": case.device,
        "weights": case.model.weights,
        "server": ran.server.kind if ran.server else None,
        "server_version": ran.server.version if ran.server else None,
        "served_model": ran.server.model.name if ran.server else None,
        "server_slots": int(slots) if (slots := ran.effective.get("slots")) else None,
        "execution_device": ",".join(ran.execution_devices) or None,
        "threads": case.threads or ran.threads,
        "kv_precision": asked["kv_precision"] or ran.used("KV_CACHE_PRECISION"),
        **{key: asked[key] for key in ("prefix_cache", "draft_model", "prompt_lookup", "assistant_tokens")},
        **{key: ran.requested.get(key) for key in (KV_CACHE_TOKENS, MAX_BATCHED_TOKENS)},
        "properties": case.properties,
    }


def _resources(level: Level) -> dict[str, float | None]:
    """Before a server, the worker is only the client."""
    readings = [trial.contention for trial in level.trials if trial.contention]
    cpu_s, wall_s = sum(each.own_cpu_s for each in readings), sum(each.wall_s for each in readings)
    peaks = [trial.memory.peak_rss_mb for trial in level.trials if trial.memory]
    local = not level.is_served
    return {
        "load_s": level.process.load_s if local and level.process else None,
        "peak_rss_mb": max(peaks, default=None) if local else None,
        "client_cpu_share": cpu_s / wall_s if wall_s and not local else None,
    }
