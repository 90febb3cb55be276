"""From trials to load rows: one for each host, Case and level of load."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.analysis.names import Values, case_names
from ovbench.features.load.figures import level_figures
from ovbench.schema.axes import case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.finding import Code, Finding
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Load, LoadTest, Request
from ovbench.schema.machine import Host
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, listed
from ovbench.schema.trial import Process, Trial


@dataclass(frozen=True)
class Level:
    """What a load row is made from."""

    id: str
    host: Host
    case: Case
    load: Load
    workloads: Sequence[Workload]
    trials: Sequence[Trial]
    process: Process | None

    @property
    def tests(self) -> list[LoadTest]:
        return [trial.payload for trial in self.trials if isinstance(trial.payload, LoadTest)]

    @property
    def is_served(self) -> bool:
        return self.case.model.format == "server"

    def requests(self, *outcomes: str) -> list[Request]:
        return [request for test in self.tests for request in test.requests if request.outcome in outcomes]


def level_name(load: Load) -> str:
    return counted(load.concurrency, "user") if load.concurrency else f"{load.rate:g} requests/s"


def levels_of(stored: Stored) -> list[Level]:
    record = stored.record
    grouped: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.phase == "measured" and trial.workload_id in record.loads:
            grouped[trial.host_id, trial.case_id, trial.workload_id].append(trial)
    processes = {trial.process_id: trial.process for trial in stored.trials if trial.process}
    order = {key: index for index, key in enumerate([*record.hosts, *record.cases, *record.loads])}
    return [
        Level(
            content_id(record.started_at, host, case, load),
            record.hosts[host],
            record.cases[case],
            record.loads[load],
            [record.workloads[key] for key in record.loads[load].workload_ids],
            grouped[host, case, load],
            processes.get(grouped[host, case, load][0].process_id),
        )
        for host, case, load in sorted(grouped, key=lambda key: [order[part] for part in key])
    ]


def load_rows(stored: Stored) -> list[Values]:
    levels = levels_of(stored)
    names = case_names(stored.record.cases) if levels else {}
    rows = [_row(level, names) for level in levels]
    for curve in curves(rows):
        within = [row for row in curve if row["meets_slo"]]
        for row in curve:
            row["highest_within_slo"] = None if row["slo"] is None else bool(within) and row is within[-1]
    return rows


def curves(rows: Iterable[Values]) -> list[list[Values]]:
    """Rows that differ only in their level of load, from the lightest to the heaviest."""
    grouped: dict[str, list[Values]] = defaultdict(list)
    for row in rows:
        grouped[row["curve"]].append(row)
    return [sorted(own, key=lambda row: row["concurrency"] or row["rate"]) for own in grouped.values()]


def curve_name(row: Values, among: Sequence[Values]) -> str:
    """By what tells it from the others; empty where there are none."""
    keys = [key for key in ("host", "case", "workload") if any(other[key] != row[key] for other in among)]
    return ", ".join(row[key] for key in keys)


def _row(level: Level, names: Mapping[str, str]) -> Values:
    load, first, trial = level.load, level.workloads[0], level.trials[0]
    completed = level.requests("completed")
    caches = {request.cache for request in completed}
    return {
        "id": level.id,
        "kind": "load",
        "source": "ovbench",
        "host": level.host.name,
        "case": names[trial.case_id],
        "workload": _traffic_name(level.workloads),
        "curve": content_id(trial.host_id, trial.case_id, load.workload_ids, load.slo, not load.rate),
        "level": level_name(load),
        "concurrency": load.concurrency,
        "rate": load.rate,
        **_settings(level),
        "prompt_id": first.prompt.id if len(level.workloads) == 1 else None,
        "mode": first.mode,
        "max_new_tokens": first.max_new_tokens,
        "depth": first.depth,
        "slo": load.slo.model_dump(exclude_none=True) if load.slo else None,
        "trials": len(level.tests),
        "failed_trials": len(level.trials) - len(level.tests),
        **level_figures(load, level.tests),
        **_resources(level),
        "clock": level.tests[0].clock if level.tests else None,
        "length_forced_by": level.tests[0].length_forced_by if level.tests else None,
        "cache": "warm" if "warm" in caches else "cold" if caches == {"cold"} else None,
        "counts_estimated": any(request.counts_estimated for request in completed),
        "steps_estimated": any(
            each.steps_estimated and each.first_token_time != "marked" for each in completed
        ),
        "warnings": [],
        "answer": completed[0].answer if completed else None,
    }


def _traffic_name(workloads: Sequence[Workload]) -> str:
    first = workloads[0]
    words = [
        first.prompt.id if len(workloads) == 1 else counted(len(workloads), "prompt"),
        f"depth={first.depth}" if first.depth else "",
        f"out={first.max_new_tokens}",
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
        "kv_precision": asked["kv_precision"] or ran.effective.get("KV_CACHE_PRECISION"),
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


class Curve:
    def __init__(self, rows: Sequence[Values], levels: Mapping[str, Level], name: str) -> None:
        self.rows = rows
        self.case = levels[rows[0]["id"]].case
        self.is_served = levels[rows[0]["id"]].is_served
        self._levels = levels
        self._prefix = f"{name}: " if name else ""

    def level(self, row: Values) -> Level:
        return self._levels[row["id"]]

    def about(self, code: Code, rows: Sequence[Values], message: str, remedy: str, /, **more: Any) -> Finding:
        return code.about(rows, self._prefix + message, remedy, **more)


def naming(rows: Sequence[Values], detail: Callable[[Values], str] | None = None) -> str:
    return listed([row["level"] + (f" ({detail(row)})" if detail else "") for row in rows])
