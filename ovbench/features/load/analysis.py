"""From trials to load rows: one for each host, case and level of load."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.names import case_names
from ovbench.analysis.rows import Row, Values
from ovbench.analysis.settings import case_settings, identity_values
from ovbench.features.load.figures import latencies_ms, level_figures
from ovbench.schema.axes import Traits, workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Workload
from ovbench.schema.description import Description
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Arrival, Load, LoadTest, Request
from ovbench.schema.record import Stored
from ovbench.schema.text import counted
from ovbench.schema.trial import Failure, Trial

# These settings lead, in the order that summary.csv has for them.
_FIRST_SETTINGS = (
    *("label", "model", "device", "weights", "server", "server_version", "served_model", "server_slots"),
    *("execution_device", "threads", "kv_precision", "prefix_cache", "draft_model", "prompt_lookup"),
    *("assistant_tokens", KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, "properties"),
)
KEYS = (
    *("curve", "level", "concurrency", "server_slots", MAX_BATCHED_TOKENS, "slo", "meets_slo", "overloaded"),
    *(
        "requests",
        "completed",
        "failed",
        "dropped",
        "mean_in_flight",
        "too_few_samples",
        "highest_within_slo",
    ),
    *("client_lag_p99_ms", "send_delay_p99_ms", "connect_p99_ms", "counts_estimated", "steps_estimated"),
)
_IN_EACH_LINE = ("host", "case", "label", "device", "mode", "max_new_tokens", "concurrency", "rate", "speed")
_OF_A_REQUEST = {"outcome", "error", "due_ms", "sent_ms", "input_tokens", "output_tokens", "cache"}


@dataclass(eq=False, kw_only=True)
class LoadRow(Row):
    """The row of one level of load."""

    load: Load
    workloads: Sequence[Workload]

    @property
    def tests(self) -> list[LoadTest]:
        return [trial.payload for trial in self.trials if isinstance(trial.payload, LoadTest)]

    @property
    def failures(self) -> list[Failure]:
        return [trial.payload for trial in self.trials if isinstance(trial.payload, Failure)]

    def requests(self, *outcomes: str) -> list[Request]:
        return [request for test in self.tests for request in test.requests if request.outcome in outcomes]

    @property
    def replayed(self) -> list[tuple[Arrival, Request]]:
        """The completed requests of a trace whose tokens were counted, each with what its line asked for."""
        pairs = (pair for test in self.tests for pair in zip(self.load.trace, test.requests, strict=False))
        return [
            (asked, got) for asked, got in pairs if got.outcome == "completed" and not got.counts_estimated
        ]

    def trial_lines(self) -> Iterator[Values]:
        """Give a line for each measured request."""
        for trial in self.trials:
            if isinstance(trial.payload, LoadTest):
                for request, asked in zip_longest(trial.payload.requests, self.load.trace):
                    yield self._request_line(trial, request, asked)

    def join(self, result: str, case_name: str) -> None:
        super().join(result, case_name)
        self.values["curve"] = content_id(result, self["curve"])

    def _request_line(self, trial: Trial, request: Request, asked: Arrival | None) -> Values:
        workload = self.workloads[request.workload]
        line = {key: self[key] for key in _IN_EACH_LINE}
        line |= {"prompt_id": workload.prompt.id, "max_new_tokens": workload.max_new_tokens}
        line |= trial.model_dump(include={"process_id", "round", "phase", "started_at"})
        line |= request.model_dump(include=_OF_A_REQUEST)
        if asked:
            line |= {"trace_line": asked.line, "max_new_tokens": asked.output_tokens}
        if request.outcome == "completed":
            line |= latencies_ms(self.load, request)
        return line


def level_name(load: Load) -> str:
    if load.speed:
        return f"{load.speed:g}x speed"
    return counted(load.concurrency, "user") if load.concurrency else f"{load.rate:g} requests/s"


def build_load_rows(stored: Stored) -> list[LoadRow]:
    record = stored.record
    grouped: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.phase == "measured" and trial.workload_id in record.loads:
            grouped[trial.host_id, trial.case_id, trial.workload_id].append(trial)
    processes = {trial.process_id: trial.process for trial in stored.trials if trial.process}
    names = case_names(record.cases)
    order = {key: index for index, key in enumerate([*record.hosts, *record.cases, *record.loads])}
    rows = []
    for host_id, case_id, load_id in sorted(grouped, key=lambda key: [order[part] for part in key]):
        trials, load = grouped[host_id, case_id, load_id], record.loads[load_id]
        row = LoadRow(
            id=content_id(record.started_at, host_id, case_id, load_id),
            kind="load",
            record=record,
            host=record.hosts[host_id],
            case_id=case_id,
            case=record.cases[case_id],
            trials=trials,
            process=processes.get(trials[0].process_id),
            load=load,
            workloads=[record.workloads[key] for key in load.workload_ids],
        )
        row.values = _values(row, names[case_id])
        rows.append(row)
    for curve in curves(rows):
        _mark_highest_within_slo(curve)
    return rows


def load_rows(analysed: Analysed) -> list[LoadRow]:
    return [row for row in analysed.other_rows if isinstance(row, LoadRow)]


def curves(rows: Iterable[LoadRow]) -> list[list[LoadRow]]:
    """Rows that differ only in their level of load, from the lightest to the heaviest."""
    grouped: dict[str, list[LoadRow]] = defaultdict(list)
    for row in rows:
        grouped[row["curve"]].append(row)
    return [
        sorted(own, key=lambda row: row["concurrency"] or row["rate"] or row["speed"])
        for own in grouped.values()
    ]


def curve_name(row: LoadRow, among: Sequence[LoadRow]) -> str:
    """By what tells it from the others; empty where there are none."""
    keys = [key for key in ("host", "case", "workload") if any(other[key] != row[key] for other in among)]
    return ", ".join(row[key] for key in keys)


def _mark_highest_within_slo(curve: Sequence[LoadRow]) -> None:
    within = [row for row in curve if row["meets_slo"]]
    for row in curve:
        row.values["highest_within_slo"] = None if row["slo"] is None else row in within[-1:]


def _values(row: LoadRow, case_name: str) -> Values:
    load, first, trial = row.load, row.workloads[0], row.trials[0]
    shared_traits = _shared_traits(row.workloads)
    values = {
        **identity_values(row, case_name),
        "workload": first.prompt.id if load.trace else _traffic_name(row.workloads),
        "curve": content_id(trial.host_id, trial.case_id, load.workload_ids, load.slo, not load.rate),
        "level": level_name(load),
        "concurrency": load.concurrency,
        "rate": load.rate,
        "speed": load.speed,
        **_settings(row),
        "prompt_id": first.prompt.id if len(row.workloads) == 1 else None,
        "mode": first.mode,
        "max_new_tokens": None if load.trace else shared_traits["max_new_tokens"],
        "depth": first.depth,
    }
    values |= {key: value for key, value in shared_traits.items() if key not in values}
    return values | {
        "slo": load.slo.model_dump(exclude_none=True) if load.slo else None,
        "trials": len(row.tests),
        "failed_trials": len(row.trials) - len(row.tests),
        **level_figures(load, row.tests),
        **_resources(row),
        **_method(row),
    }


def _shared_traits(workloads: Sequence[Workload]) -> Traits:
    """Give the value of each axis, or None where the requests differ in it."""
    first, *others = map(workload_traits, workloads)
    return {
        key: value if all(other[key] == value for other in others) else None for key, value in first.items()
    }


def _method(row: LoadRow) -> Values:
    completed = row.requests("completed")
    caches = {request.cache for request in completed}
    cache = None
    if "warm" in caches:
        cache = "warm"
    elif caches == {"cold"}:
        cache = "cold"
    unmarked = [request for request in completed if request.first_token_time != "marked"]
    return {
        "clock": row.tests[0].clock if row.tests else None,
        "length_forced_by": row.tests[0].length_forced_by if row.tests else None,
        "cache": cache,
        "counts_estimated": any(request.counts_estimated for request in completed),
        "steps_estimated": any(request.steps_estimated for request in unmarked),
        "warnings": [],
        "answer": completed[0].answer if completed else None,
    }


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


def _settings(row: LoadRow) -> Values:
    ran = row.description or Description(backend="")
    slots = ran.effective.get("slots")
    settings = case_settings(row) | {"server_slots": int(slots) if slots else None}
    settings |= {key: ran.requested.get(key) for key in (KV_CACHE_TOKENS, MAX_BATCHED_TOKENS)}
    return dict.fromkeys(_FIRST_SETTINGS) | settings


def _resources(level: LoadRow) -> dict[str, float | None]:
    """Before a server, the worker is only the client."""
    readings = [trial.contention for trial in level.trials if trial.contention]
    cpu_s, wall_s = sum(each.own_cpu_s for each in readings), sum(each.wall_s for each in readings)
    peaks = [trial.memory.peak_rss_mb for trial in level.trials if trial.memory]
    local = level.runs_in_worker
    return {
        "load_s": level.process.load_s if local and level.process else None,
        "peak_rss_mb": max(peaks, default=None) if local else None,
        "client_cpu_share": cpu_s / wall_s if wall_s and not local else None,
    }
