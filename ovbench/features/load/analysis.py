"""Turn the trials of a load test into rows: one for each host, case and level.

A level is one amount of load: so many users, an arrival rate, or a speed at which a trace is replayed.
A curve is the rows that differ only in their level. An SLO is the user's limits on latency. A row with
`runs_in_worker` is of a local model, and any other is of a server.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.names import case_names
from ovbench.analysis.rows import Row, Values, group_rows, varies
from ovbench.analysis.settings import case_settings, identity_values
from ovbench.features.load.figures import latencies_ms, level_figures
from ovbench.schema.axes import Traits, workload_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Workload
from ovbench.schema.description import Description
from ovbench.schema.load import (
    KV_CACHE_TOKENS,
    MAX_BATCHED_TOKENS,
    Arrival,
    Cache,
    Load,
    LoadTest,
    Request,
)
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, listed
from ovbench.schema.trial import Failure, Trial

# These settings lead, in the order that summary.csv has for them.
_FIRST_SETTINGS = (
    "label",
    "model",
    "device",
    "weights",
    "server",
    "server_version",
    "served_model",
    "server_slots",
    "execution_device",
    "threads",
    "kv_precision",
    "prefix_cache",
    "draft_model",
    "prompt_lookup",
    "assistant_tokens",
    KV_CACHE_TOKENS,
    MAX_BATCHED_TOKENS,
    "properties",
)
KEYS = (
    "curve",
    "level",
    "concurrency",
    "server_slots",
    MAX_BATCHED_TOKENS,
    "slo",
    "meets_slo",
    "overloaded",
    "requests",
    "completed",
    "failed",
    "dropped",
    "mean_in_flight",
    "too_few_samples",
    "highest_within_slo",
    "client_lag_p99_ms",
    "send_delay_p99_ms",
    "connect_p99_ms",
    "counts_estimated",
    "steps_estimated",
    "thinking_estimated",
)
"""The keys that this feature gives to rows, beside those of its metrics."""
# What a line of trials.csv takes from its row, its trial and its request.
_ROW_COLUMNS = ("host", "case", "label", "device", "mode", "max_new_tokens", "concurrency", "rate", "speed")
_TRIAL_COLUMNS = {"process_id", "round", "phase", "started_at"}
_REQUEST_COLUMNS = {
    "outcome",
    "error",
    "due_ms",
    "sent_ms",
    "input_tokens",
    "output_tokens",
    "thinking_tokens",
    "cache",
}
_SLO_NAMES = {"ttft_ms": "TTFT", "first_answer_ms": "the answer's start", "tpot_ms": "TPOT", "e2e_ms": "E2E"}


@dataclass(eq=False, kw_only=True)
class LoadRow(Row):
    """The row of one level of load. It has a trial for each round."""

    load: Load
    workloads: Sequence[Workload]
    """The workloads that its requests take in turn."""

    @property
    def tests(self) -> list[LoadTest]:
        """The results of the rounds in which the level ran to its end."""
        return [trial.payload for trial in self.trials if isinstance(trial.payload, LoadTest)]

    @property
    def failures(self) -> list[Failure]:
        """The failures of the rounds in which the level failed as a whole."""
        return [trial.payload for trial in self.trials if isinstance(trial.payload, Failure)]

    def requests(self, *outcomes: str) -> list[Request]:
        """Return the requests of all rounds that ended with one of these outcomes."""
        requests: list[Request] = []
        for test in self.tests:
            requests += [request for request in test.requests if request.outcome in outcomes]
        return requests

    @property
    def unanswered(self) -> list[Request]:
        """The completed requests that brought nothing but thought."""
        return [request for request in self.requests("completed") if request.is_only_thought]

    @property
    def replayed(self) -> list[tuple[Arrival, Request]]:
        """Pairs of a trace's entry and the request made of it, if that completed with exact token counts."""
        pairs = []
        for test in self.tests:
            for arrival, request in zip(self.load.trace, test.requests, strict=False):
                if request.outcome == "completed" and not request.counts_estimated:
                    pairs.append((arrival, request))
        return pairs

    def trial_lines(self) -> Iterator[Values]:
        """Yield a line of trials.csv for each measured request."""
        for trial in self.trials:
            if isinstance(trial.payload, LoadTest):
                for request, arrival in zip_longest(trial.payload.requests, self.load.trace):
                    yield self._request_line(trial, request, arrival)

    def rename_for_merge(self, result: str, case_name: str) -> None:
        """Rename the row for a report on several results, whose curves must stay apart."""
        super().rename_for_merge(result, case_name)
        self.values["curve"] = content_id(result, self["curve"])

    def _request_line(self, trial: Trial, request: Request, arrival: Arrival | None) -> Values:
        """Make one line of trials.csv. `arrival` is the request's entry in the trace, if there is a trace."""
        workload = self.workloads[request.workload]
        line = {key: self[key] for key in _ROW_COLUMNS}
        line |= {"prompt_id": workload.prompt.id, "max_new_tokens": workload.max_new_tokens}
        line |= trial.model_dump(include=_TRIAL_COLUMNS)
        line |= request.model_dump(include=_REQUEST_COLUMNS)
        if arrival:
            line |= {"trace_line": arrival.line, "max_new_tokens": arrival.output_tokens}
        if request.outcome == "completed":
            line |= latencies_ms(self.load, request)
        return line


def build_load_rows(stored: Stored) -> list[LoadRow]:
    """Make the rows of a stored result, in the order in which its record lists hosts, cases and levels."""
    record = stored.record
    trials_by_ids: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in stored.trials:
        if trial.phase == "measured" and trial.workload_id in record.loads:
            trials_by_ids[trial.host_id, trial.case_id, trial.workload_id].append(trial)
    processes = {trial.process_id: trial.process for trial in stored.trials if trial.process}
    names = case_names(record.cases)
    recorded_ids = [*record.hosts, *record.cases, *record.loads]
    position = {recorded_id: index for index, recorded_id in enumerate(recorded_ids)}

    def record_order(ids: tuple[str, str, str]) -> list[int]:
        return [position[recorded_id] for recorded_id in ids]

    rows = []
    for host_id, case_id, load_id in sorted(trials_by_ids, key=record_order):
        trials = trials_by_ids[host_id, case_id, load_id]
        load = record.loads[load_id]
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
            workloads=[record.workloads[workload_id] for workload_id in load.workload_ids],
        )
        row.workloads = _with_limits_as_sent(row)
        row.values = _row_values(row, names[case_id])
        rows.append(row)
    for curve in curves(rows):
        _mark_highest_within_slo(curve)
    return rows


def _with_limits_as_sent(row: LoadRow) -> Sequence[Workload]:
    """Give the workloads that have the default limit the one that was sent, which leaves room for thought."""
    limits = row.tests[0].max_new_tokens if row.tests else ()
    workloads = []
    for index, workload in enumerate(row.workloads):
        if limits and workload.has_default_length:
            # A short level does not reach every workload.
            limit = limits[index] if index < len(limits) else max(limits)
            workloads.append(workload.model_copy(update={"max_new_tokens": limit}))
        else:
            workloads.append(workload)
    return workloads


def load_rows(analysed: Analysed) -> list[LoadRow]:
    return [row for row in analysed.other_rows if isinstance(row, LoadRow)]


def curves(rows: Iterable[LoadRow]) -> list[list[LoadRow]]:
    """Group the rows that differ only in their level, and sort each group from light to heavy load."""
    return [sorted(curve, key=_amount_of_load) for curve in group_rows(rows, "curve")]


def curve_name(row: LoadRow, all_rows: Sequence[LoadRow]) -> str:
    """Name a row's curve by its host, case and workload, leaving out those that all the rows share.

    A curve by rate says so beside other kinds. The name is empty if nothing sets the curve apart.
    """
    parts = []
    for key in ("host", "case", "workload"):
        if any(other[key] != row[key] for other in all_rows):
            parts.append(row[key])
    if row["rate"] and not all(other["rate"] for other in all_rows):
        parts.append("by rate")
    return ", ".join(parts)


def curve_and_case_name(row: LoadRow, all_rows: Sequence[LoadRow]) -> str:
    """Name a row's curve like `curve_name`, but with its case even if all the rows share that."""
    name = curve_name(row, all_rows)
    if varies(all_rows, "case"):
        return name
    return f"{row['case']}, {name}" if name else str(row["case"])


def level_name(load: Load) -> str:
    if load.speed:
        return f"{load.speed:g}x speed"
    if load.concurrency:
        return counted(load.concurrency, "user")
    return f"{load.rate:g} requests/s"


def level_names(rows: Sequence[LoadRow], detail: Callable[[LoadRow], str] | None = None) -> str:
    """List the rows' levels for a message, each with its `detail` in brackets."""
    if detail:
        return listed([f"{row['level']} ({detail(row)})" for row in rows])
    return listed([row["level"] for row in rows])


def slo_text(slo: Mapping[str, float]) -> str:
    """Put a row's `slo` into words, such as "TTFT within 500 ms for 99% of the requests"."""
    limits = []
    for key, limit_ms in slo.items():
        if key != "attainment":
            limits.append(f"{_SLO_NAMES[key]} within {limit_ms:,g} ms")
    return f"{' and '.join(limits)} for {100 * slo['attainment']:g}% of the requests"


def _amount_of_load(row: LoadRow) -> float:
    amount: float = row["concurrency"] or row["rate"] or row["speed"]
    return amount


def _mark_highest_within_slo(curve: Sequence[LoadRow]) -> None:
    """Mark the heaviest level that meets the SLO. The mark is None in rows that have no SLO."""
    within_slo = [row for row in curve if row["meets_slo"]]
    highest = within_slo[-1] if within_slo else None
    for row in curve:
        if row["slo"] is None:
            row.values["highest_within_slo"] = None
        else:
            row.values["highest_within_slo"] = row is highest


def _row_values(row: LoadRow, case_name: str) -> Values:
    """Gather all that a row shows: its names, settings and figures."""
    load = row.load
    first_workload = row.workloads[0]
    first_trial = row.trials[0]
    shared_traits = _shared_traits(row.workloads)
    # Levels by arrival rate and levels by users cannot be ordered together, so they get separate curves.
    has_no_rate = not load.rate
    curve_id = content_id(first_trial.host_id, first_trial.case_id, load.workload_ids, load.slo, has_no_rate)
    values = {
        **identity_values(row, case_name),
        "workload": first_workload.prompt.id if load.trace else _traffic_name(row.workloads),
        "curve": curve_id,
        "level": level_name(load),
        "concurrency": load.concurrency,
        "rate": load.rate,
        "speed": load.speed,
        **_settings(row),
        "prompt_id": first_workload.prompt.id if len(row.workloads) == 1 else None,
        "mode": first_workload.mode,
        "max_new_tokens": None if load.trace else shared_traits["max_new_tokens"],
        "depth": first_workload.depth,
    }
    for key, value in shared_traits.items():
        values.setdefault(key, value)
    return values | {
        "slo": load.slo.model_dump(exclude_none=True) if load.slo else None,
        "trials": len(row.tests),
        "failed_trials": len(row.trials) - len(row.tests),
        **level_figures(load, row.tests),
        **_resource_use(row),
        **_how_measured(row),
    }


def _shared_traits(workloads: Sequence[Workload]) -> Traits:
    """Give the value of each workload axis, or None where the workloads differ in it."""
    first, *others = map(workload_traits, workloads)
    shared = dict(first)
    for key, value in first.items():
        if any(other[key] != value for other in others):
            shared[key] = None
    return shared


def _traffic_name(workloads: Sequence[Workload]) -> str:
    """Name the mix of workloads that a level sends, such as "3 prompts out=64-128"."""
    first = workloads[0]
    name = first.prompt.id if len(workloads) == 1 else counted(len(workloads), "prompt")
    if first.depth:
        name += f" depth={first.depth}"
    lengths = sorted({workload.max_new_tokens for workload in workloads})
    name += f" out={lengths[0]}"
    if len(lengths) > 1:
        name += f"-{lengths[-1]}"
    if first.thinking is not None:
        name += " thinking on" if first.thinking else " thinking off"
    if first.mode == "eos":
        name += " eos"
    return name


def _settings(row: LoadRow) -> Values:
    """Give the case's settings, with those of the scheduler or the server that batches its requests."""
    description = row.description or Description(backend="")
    slots = description.effective.get("slots")
    settings: Values = dict.fromkeys(_FIRST_SETTINGS)
    settings |= case_settings(row)
    settings["server_slots"] = int(slots) if slots else None
    for key in (KV_CACHE_TOKENS, MAX_BATCHED_TOKENS):
        settings[key] = description.requested.get(key)
    return settings


def _resource_use(row: LoadRow) -> dict[str, float | None]:
    """Give a local model's load time and peak memory, or for a server the CPU use of our client."""
    figures: dict[str, float | None] = dict.fromkeys(("load_s", "peak_rss_mb", "client_cpu_share"))
    if row.runs_in_worker:
        if row.process:
            figures["load_s"] = row.process.load_s
        peaks_mb = [trial.memory.peak_rss_mb for trial in row.trials if trial.memory]
        figures["peak_rss_mb"] = max(peaks_mb, default=None)
        return figures
    readings = [trial.contention for trial in row.trials if trial.contention]
    cpu_s = sum(reading.own_cpu_s for reading in readings)
    wall_s = sum(reading.wall_s for reading in readings)
    if wall_s:
        figures["client_cpu_share"] = cpu_s / wall_s
    return figures


def _how_measured(row: LoadRow) -> Values:
    """Give the conditions that the figures rest on: the clock, the prefix cache, and what was estimated."""
    completed = row.requests("completed")
    # Where a server marked the first token, TPOT is exact even if its later chunks held several tokens.
    unmarked = [request for request in completed if request.first_token_time != "marked"]
    return {
        "clock": row.tests[0].clock if row.tests else None,
        "length_forced_by": row.tests[0].length_forced_by if row.tests else None,
        "cache": _cache_state(completed),
        "counts_estimated": any(request.counts_estimated for request in completed),
        "steps_estimated": any(request.steps_estimated for request in unmarked),
        "thinking_estimated": any(request.thinking_estimated for request in completed),
        "warnings": [],
        "answer": completed[0].answer if completed else None,
    }


def _cache_state(requests: Sequence[Request]) -> Cache:
    """Return "warm" if any request met a warm prefix cache, "cold" if all met a cold one, or else None."""
    states = {request.cache for request in requests}
    if "warm" in states:
        return "warm"
    if states == {"cold"}:
        return "cold"
    return None
