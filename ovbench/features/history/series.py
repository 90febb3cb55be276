"""From the results under a folder to series: one figure of one case, workload and host, over time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ovbench.analysis.analysed import Analysed, analyse
from ovbench.analysis.differences import setup_facts
from ovbench.analysis.matching import rows_by_work
from ovbench.analysis.names import Values, case_names, host_names, with_turn, workload_names
from ovbench.schema.axes import RECIPE_KEYS, case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import bends_timings
from ovbench.schema.machine import Host
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.progress import Progress
from ovbench.schema.text import listed
from ovbench.store.listing import named_folder
from ovbench.store.reader import RUN_FILE, TRIALS_FILE, read_record, read_store

SPEEDS = ("decode_tok_s", "latency_ms", "ttft_ms")
METRICS = (*SPEEDS, "peak_rss_mb", "perplexity", "acc")
_AS_RUN = ("weights", "execution_device", "threads", "attention", "kv_precision", "server_version")


@dataclass(frozen=True)
class Measurement:
    """One case on one host in one result. It holds no trial, so that thousands fit in memory."""

    folder: Path
    time: datetime
    host: Host
    case: Case
    case_key: str
    facts: dict[str, str]
    """All that may explain a change."""


class Point(NamedTuple):
    of: Measurement
    value: float


@dataclass(frozen=True)
class Series:
    host: str
    case: str
    workload: str | None
    """None for a figure of the whole case."""
    mode: str | None
    metric: str
    points: list[Point]


class _Figure(NamedTuple):
    metric: str
    of: str = ""
    turn: int = 1


class History:
    def __init__(self, folder: Path, since: str | None, progress: Progress) -> None:
        self.results: dict[Path, datetime] = {}
        self.passed_over: dict[Path, str] = {}
        self._points: list[tuple[_Figure, Point]] = []
        self._workloads: dict[str, Workload] = {}
        start, seen = _start_of(since, folder), set()
        folders = sorted({path.parent for name in (RUN_FILE, TRIALS_FILE) for path in folder.rglob(name)})
        for number, each in enumerate(folders):
            progress.status(f"reading result {number + 1:,} of {len(folders):,}", number, len(folders))
            try:
                stored = read_store(each)
                time = _time_of(stored.record.started_at, each)
            except InputError as error:
                self.passed_over[each] = error.cause
                continue
            # A copy would count as a night without noise.
            if time >= start and (run := (time, *stored.record.cases, *stored.record.hosts)) not in seen:
                seen.add(run)
                self.results[each] = time
                self._add(each, time, analyse(stored))
        self.results = dict(sorted(self.results.items(), key=lambda result: result[1]))
        self._points.sort(key=lambda pair: pair[1].of.time)

    def series(self) -> list[Series]:
        every = list({id(point.of): point.of for _, point in self._points}.values())
        host_keys = _host_keys(every)
        hosts = host_names(dict(host_keys.values()))
        cases = case_names({one.case_key: one.case for one in every})
        workloads = workload_names(self._workloads)
        grouped: dict[tuple[str, str, _Figure], list[Point]] = defaultdict(list)
        for figure, point in self._points:
            grouped[host_keys[point.of.host.name, point.of.host.cpu][0], point.of.case_key, figure].append(
                point
            )
        found = []
        for (host, case, figure), points in grouped.items():
            name = mode = None
            if workload := self._workloads.get(figure.of):
                name = with_turn(workloads[figure.of], workload, figure.turn)
                mode = workload.mode if points[0].of.case.model.kind in LANGUAGE_KINDS else None
            found.append(Series(hosts[host], cases[case], name, mode, figure.metric, points))
        return found

    def _add(self, folder: Path, time: datetime, analysed: Analysed) -> None:
        keys, hosts = _case_keys(analysed), {host.name: host for host in analysed.record.hosts.values()}
        rows_of: dict[tuple[str, str], list[Values]] = defaultdict(list)
        for row in (*(row.values for row in analysed.rows if row.measured), *analysed.of_kind("quality")):
            rows_of[row["host"], row["case"]].append(row)
        for (host, case), rows in rows_of.items():
            facts = _facts(analysed, hosts[host], rows)
            measurement = Measurement(folder, time, hosts[host], analysed.case_of(rows[0]), keys[case], facts)
            for figure, value in dict(self._figures(analysed, rows)).items():
                if value:
                    self._points.append((figure, Point(measurement, value)))

    def _figures(self, analysed: Analysed, rows: Sequence[Values]) -> Iterator[tuple[_Figure, float | None]]:
        speed_rows = analysed.rows_of_case(rows[0]) if rows[0]["kind"] == "speed" else []
        for work, row in rows_by_work(speed_rows).items():
            workload_key = f"{work.content} {work.twin}"
            self._workloads[workload_key] = row.workload
            for metric in SPEEDS:
                yield _Figure(metric, workload_key, work.turn), row[metric]
        yield _Figure("peak_rss_mb"), max(row.get("peak_rss_mb") or 0 for row in rows)
        # A score compares only with one of the same text, or of the same items.
        for scores in (row for row in rows if row["kind"] == "quality"):
            yield _Figure("perplexity", scores["text_id"]), scores["perplexity"]
            if task := scores["acc_task"]:
                items = scores["tasks"][task].get("items")
                # Zero has no logarithm, so it counts as half an item.
                yield _Figure("acc", f"{task} {items}"), scores["acc"] or (items and 0.5 / items)


def _case_keys(analysed: Analysed) -> dict[str, str]:
    """By name. A case is its label and the settings that were asked for, whatever its files hold."""
    plan, keys = analysed.record.plan, {}
    for key, case in analysed.record.cases.items():
        traits = case_traits(case)
        of_model = {name: traits.pop(name, None) for name in ("weights", *RECIPE_KEYS)}
        asked = {name: value for name, value in traits.items() if value}
        keys[analysed.case_names[key]] = content_id(case.label, asked, bool(plan and plan.duration)), of_model
    uses = Counter(settings for settings, _ in keys.values())

    def is_chosen(settings: str, weights: object) -> bool:
        # int8 is what a run exports unasked.
        return weights != "int8" and bool(uses[settings] > 1 or (plan and plan.weights))

    return {
        name: content_id(settings, of_model) if is_chosen(settings, of_model["weights"]) else settings
        for name, (settings, of_model) in keys.items()
    }


def _host_keys(every: Sequence[Measurement]) -> dict[tuple[str, str | None], tuple[str, Host]]:
    """CI gives its machines a new name each night, so one that is alone and seen once goes by its kind."""
    folders: dict[tuple[str, str | None], set[Path]] = defaultdict(set)
    names: dict[Path, set[str]] = defaultdict(set)
    for one in every:
        folders[one.host.name, one.host.cpu].add(one.folder)
        names[one.folder].add(one.host.name)
    keys = {}
    for one in every:
        host = one.host
        is_nameless = len(folders[host.name, host.cpu]) == len(names[one.folder]) == 1
        keys[host.name, host.cpu] = (
            content_id(host.logical_cores if is_nameless else host.name, host.cpu),
            host,
        )
    return keys


def _facts(analysed: Analysed, host: Host, rows: Sequence[Values]) -> dict[str, str]:
    case, record = analysed.case_of(rows[0]), analysed.record
    used = {
        trial.environment_id: record.environments[trial.environment_id]
        for trial in analysed.trials
        if record.hosts[trial.host_id] is host and analysed.case_names[trial.case_id] == rows[0]["case"]
    }
    warnings = {code for row in rows for code in row["warnings"] if bends_timings(code)}
    facts = {
        "model": case.model.source,
        "model files": (case.model.content_hash or "")[:12],
        "model revision": (case.model.revision or "")[:12],
        "tokenizer": rows[-1].get("tokenizer_id"),
        **{key.replace("_", " "): rows[0].get(key) for key in (*_AS_RUN, *RECIPE_KEYS)},
        **setup_facts([host], used.values()),
        "workloads": listed(dict.fromkeys(row["workload"] for row in rows if "workload" in row), 8),
        "warnings": ", ".join(sorted(warnings)),
    }
    return {key: str(value) for key, value in facts.items() if value not in (None, "")}


def _time_of(text: str, folder: Path) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{folder} does not say when it ran.") from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _start_of(since: str | None, folder: Path) -> datetime:
    if since is None:
        return datetime.min.replace(tzinfo=UTC)
    # A result's folder may be named by its date.
    for result in (folder / since, named_folder(Path(since))):
        if (result / RUN_FILE).is_file():
            return _time_of(read_record(result / RUN_FILE).started_at, result)
    try:
        return _time_of(since, folder)
    except InputError:
        raise InputError(
            f'--since "{since}" is no result and no date.',
            "Give a result's folder, or a date such as 2026-12-01.",
        ) from None
