"""Read many results, and keep of each only what a history needs, so that thousands fit in memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ovbench.analysis.analyse import analyse
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import headlines, metric_of, speed_metrics
from ovbench.analysis.differences import case_facts
from ovbench.analysis.gate import OutputState, gate_findings
from ovbench.analysis.identity import Identity, identities
from ovbench.analysis.metrics import Metric
from ovbench.analysis.noise import NOISY_MACHINE, UNSTABLE_TIMING
from ovbench.analysis.rows import Row, SpeedRow
from ovbench.analysis.same_work import rows_by_work
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding, bends_timings
from ovbench.schema.machine import Host
from ovbench.schema.plan import split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.schema.text import listed
from ovbench.store.listing import named_folder
from ovbench.store.reader import RUN_FILE, read_record, read_store

_MOST_LISTED_WORKLOADS = 8
Command = str
"""An id of what a run was asked for, whichever files its labels stood for."""
_HALF_A_DAY = timedelta(hours=12)
_EARLIEST = datetime.min.replace(tzinfo=UTC)


class Figure(NamedTuple):
    """What is followed over time within a case."""

    metric: Metric
    of: str = ""
    """The id of a workload, or of the text or the items that were scored."""
    turn: int = 1


@dataclass(frozen=True, eq=False)
class Measurement:
    """One case on one host in one result."""

    folder: Path
    time: datetime
    command: Command | None
    host: Host
    case: Case
    identity: Identity
    work: frozenset[str]
    """The ids of all that its run was to measure or score."""
    figures: dict[Figure, float]
    outputs: dict[Figure, OutputState]
    facts: dict[str, str]
    """All that may explain a change."""
    noise: list[str]
    """The codes of its warnings about a noisy machine or unsteady timings."""
    faults: list[Finding]
    """The findings that fail a gate."""


class Unreadable(NamedTuple):
    folder: Path
    reason: str
    time: datetime | None
    command: Command | None


class History:
    def __init__(self, folders: Sequence[Path], start: datetime, progress: Progress) -> None:
        self.results: dict[Path, datetime] = {}
        self.measurements: list[Measurement] = []
        self.workloads: dict[str, Workload] = {}
        self.unreadable: list[Unreadable] = []
        self._start = start
        self._runs: dict[tuple[object, ...], tuple[Path, int]] = {}
        for number, folder in enumerate(folders):
            progress.status(f"reading result {number + 1:,} of {len(folders):,}", number, len(folders))
            self._read(folder)
        self.results = dict(sorted(self.results.items(), key=lambda result: result[1]))
        self.measurements.sort(key=lambda measurement: measurement.time)

    def _read(self, folder: Path) -> None:
        try:
            stored = read_store(folder)
            time = _time_of(stored.record.started_at, folder)
        except InputError as error:
            self._note_unreadable(folder, error.cause)
            return
        if time < self._start:
            return
        # A copy would count as a night without noise. The one that has come furthest stands for the run.
        run = (time, *stored.record.cases, *stored.record.hosts)
        if run in self._runs:
            twin, twin_trials = self._runs[run]
            if len(stored.trials) <= twin_trials:
                return
            del self.results[twin]
            self.measurements = [
                measurement for measurement in self.measurements if measurement.folder != twin
            ]
        self._runs[run] = folder, len(stored.trials)
        self.results[folder] = time
        self._add(folder, time, analyse(stored))

    def _note_unreadable(self, folder: Path, reason: str) -> None:
        try:
            record = read_record(folder / RUN_FILE)
            found = Unreadable(folder, reason, _time_of(record.started_at, folder), _command_of(record))
        except InputError:
            found = Unreadable(folder, reason, None, None)
        # A result cannot have run after its folder was last changed.
        latest = found.time or datetime.fromtimestamp(folder.stat().st_mtime, UTC)
        if latest >= self._start:
            self.unreadable.append(found)

    def _add(self, folder: Path, time: datetime, analysed: Analysed) -> None:
        record = analysed.record
        faults = gate_findings(analysed.findings)
        rows_by_case: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in analysed.all_rows:
            rows_by_case[row.trials[0].host_id, row.case_id].append(row)
        if faults:
            # A run that broke off may not have come to a case at all.
            for case_id in record.cases.keys() - {row.case_id for row in analysed.all_rows}:
                rows_by_case[next(iter(record.hosts)), case_id] = []
        case_identities = identities(record)
        work = frozenset([*record.workloads, *record.exams, *record.loads])
        for (host_id, case_id), rows in rows_by_case.items():
            row_ids = {row.id for row in rows}
            speeds = self._speeds(rows)
            measurement = Measurement(
                folder=folder,
                time=time,
                command=_command_of(record),
                host=record.hosts[host_id],
                case=record.cases[case_id],
                identity=case_identities[case_id],
                work=work,
                figures={figure: row[figure.metric.key] for figure, row in speeds.items()}
                | _of_the_case(rows),
                outputs={figure: OutputState.of(row) for figure, row in speeds.items()},
                facts=_facts(rows) if rows else {},
                noise=[
                    code.name
                    for code in (NOISY_MACHINE, UNSTABLE_TIMING)
                    if any(row.has(code) for row in rows)
                ],
                faults=[fault for fault in faults if not fault.rows or row_ids.intersection(fault.rows)],
            )
            self.measurements.append(measurement)

    def _speeds(self, rows: Sequence[Row]) -> dict[Figure, SpeedRow]:
        """Give the row of each headline figure and workload."""
        timed = [row for row in rows if isinstance(row, SpeedRow)]
        speeds = {}
        for work, row in rows_by_work(timed).items():
            workload_id = f"{work.content} {work.twin}"
            for key in headlines(row.model_kind):
                if row.measured and row[key]:
                    self.workloads[workload_id] = row.workload
                    speeds[Figure(speed_metrics(row.model_kind)[key], workload_id, work.turn)] = row
        return speeds


def is_later_day(earlier: datetime, later: datetime) -> bool:
    return later - earlier >= _HALF_A_DAY


def day_numbers(times: Iterable[datetime]) -> list[int]:
    """Number the days of sorted times. A day begins with its first result, as a job may cross midnight."""
    numbers = []
    day, day_began = 0, _EARLIEST
    for time in times:
        if is_later_day(day_began, time):
            day, day_began = day + 1, time
        numbers.append(day)
    return numbers


def start_of(since: str | None, folder: Path) -> datetime:
    """Read --since. A result's folder may be named by its date, so a folder goes first."""
    if since is None:
        return _EARLIEST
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


def _of_the_case(rows: Sequence[Row]) -> dict[Figure, float]:
    peaks = [row["peak_rss_mb"] or 0 for row in rows if isinstance(row, SpeedRow)]
    figures = {Figure(metric_of("peak_rss_mb")): max(peaks, default=0)}
    for row in rows:
        if row.kind != "quality":
            continue
        # A score compares only with one of the same text, or of the same items.
        figures[Figure(metric_of("perplexity"), row["text_id"])] = row["perplexity"]
        if task := row["acc_task"]:
            items = row["tasks"][task].get("items")
            # Zero has no logarithm, so it counts as half an item.
            figures[Figure(metric_of("acc"), f"{task} {items}")] = row["acc"] or (items and 0.5 / items)
    return {figure: value for figure, value in figures.items() if value}


def _facts(rows: Sequence[Row]) -> dict[str, str]:
    workloads = dict.fromkeys(row["workload"] for row in rows if row["workload"])
    warnings = {code for row in rows for code in row["warnings"] if bends_timings(code)}
    facts = {
        "tokenizer": rows[-1].get("tokenizer_id"),
        "workloads": listed(workloads, _MOST_LISTED_WORKLOADS),
        "warnings": ", ".join(sorted(warnings)),
    }
    return case_facts(rows) | {key: value for key, value in facts.items() if value}


def _command_of(record: RunRecord) -> Command | None:
    if record.plan is None:
        return None
    models = tuple(split_label(argument)[0] or argument for argument in record.plan.models)
    options = record.plan.model_dump(mode="json", exclude={"models"}, exclude_defaults=True)
    return content_id(models, options)


def _time_of(text: str, folder: Path) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{folder} does not say when it ran.") from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
