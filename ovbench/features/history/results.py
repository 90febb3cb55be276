"""Read many result folders, and keep of each only what a history needs, so that thousands fit in memory.

What is kept is a `Measurement` for each case and host of a result. A headline is one of the main speed
metrics, such as TTFT or decode speed.
"""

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
from ovbench.features.profile.command import Setup, setup_of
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

Command = str
"""An id of what a run was asked for, whichever files its labels stood for. A nightly job keeps its id."""
_MOST_LISTED_WORKLOADS = 8
_HALF_A_DAY = timedelta(hours=12)
_EARLIEST = datetime.min.replace(tzinfo=UTC)


class Figure(NamedTuple):
    """Something that is followed over time within a case, such as the TTFT of one prompt."""

    metric: Metric
    work_id: str = ""
    """The id of a workload, or of the text or the items that were scored. It is empty for the whole case."""
    turn: int = 1


@dataclass(frozen=True, eq=False)
class Measurement:
    """One case on one host in one result."""

    folder: Path
    time: datetime
    """When the result's run started."""
    command: Command | None
    """The id of the run's command, or None for a result without a plan, such as a chat."""
    host: Host
    case: Case
    identity: Identity
    """What makes it the same case in another result."""
    work: frozenset[str]
    """The ids of all that its run was to measure or score."""
    figures: dict[Figure, float]
    outputs: dict[Figure, OutputState]
    """How sound the model's output was, for each figure that is a speed."""
    facts: dict[str, str]
    """All that may explain a change, such as versions and settings."""
    noise: list[str]
    """The codes of its warnings about a noisy machine or unsteady timings."""
    faults: list[Finding]
    """The findings that fail the gate of --fail-slower, such as a failed case."""
    setups: dict[Figure, Setup | None]
    """What `profile` needs to run each speed's work again, where it can."""


class Unreadable(NamedTuple):
    """A result that could not be read. Its time and command are None unless its run.json could."""

    folder: Path
    reason: str
    time: datetime | None
    command: Command | None


class _ReadRun(NamedTuple):
    """The folder from which a run was read, and how far the run had come there."""

    folder: Path
    trial_count: int


class History:
    """All that is kept of the result folders whose runs began at `start` or later, sorted by time."""

    def __init__(self, folders: Sequence[Path], start: datetime, progress: Progress) -> None:
        self.results: dict[Path, datetime] = {}
        """The start of each result, by its folder."""
        self.measurements: list[Measurement] = []
        self.workloads: dict[str, Workload] = {}
        """The workload of each speed, by the `work_id` of its Figure."""
        self.unreadable: list[Unreadable] = []
        self._start = start
        self._read_runs: dict[tuple[object, ...], _ReadRun] = {}
        for index, folder in enumerate(folders):
            progress.status(f"reading result {index + 1:,} of {len(folders):,}", index, len(folders))
            self._read(folder)
        self.results = dict(sorted(self.results.items(), key=lambda folder_and_time: folder_and_time[1]))
        self.measurements.sort(key=lambda measurement: measurement.time)

    def _read(self, folder: Path) -> None:
        """Add one result, unless it is too old, is a profile, or is a copy of one that has been added."""
        try:
            stored = read_store(folder)
            time = _parse_time(stored.record.started_at, folder)
        except InputError as error:
            self._note_unreadable(folder, error.cause)
            return
        if time < self._start or stored.record.is_profile:
            return
        # A copied folder would count as another night with exactly the same figures, and so hide the noise.
        # Of several copies of a run, the one with the most trials is kept.
        run_key = (time, *stored.record.cases, *stored.record.hosts)
        if other_copy := self._read_runs.get(run_key):
            if len(stored.trials) <= other_copy.trial_count:
                return
            self._remove(other_copy.folder)
        self._read_runs[run_key] = _ReadRun(folder, len(stored.trials))
        self.results[folder] = time
        self._add_measurements(folder, time, analyse(stored))

    def _remove(self, folder: Path) -> None:
        del self.results[folder]
        self.measurements = [measurement for measurement in self.measurements if measurement.folder != folder]

    def _note_unreadable(self, folder: Path, reason: str) -> None:
        """List a result as unreadable, unless it is known to be older than the start."""
        try:
            record = read_record(folder / RUN_FILE)
            result = Unreadable(folder, reason, _parse_time(record.started_at, folder), _command_of(record))
        except InputError:
            result = Unreadable(folder, reason, time=None, command=None)
        # A result cannot have run after its folder was last changed.
        latest_possible_time = result.time or datetime.fromtimestamp(folder.stat().st_mtime, UTC)
        if latest_possible_time >= self._start:
            self.unreadable.append(result)

    def _add_measurements(self, folder: Path, time: datetime, analysed: Analysed) -> None:
        """Add a measurement for each case and host of one result."""
        record = analysed.record
        faults = gate_findings(analysed.findings)
        rows_by_host_and_case: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in analysed.all_rows:
            rows_by_host_and_case[row.trials[0].host_id, row.case_id].append(row)
        if faults:
            # A run that broke off may not have come to a case at all.
            reached_case_ids = {row.case_id for row in analysed.all_rows}
            for case_id in record.cases.keys() - reached_case_ids:
                first_host_id = next(iter(record.hosts))
                rows_by_host_and_case[first_host_id, case_id] = []

        command = _command_of(record)
        case_identities = identities(record)
        work = frozenset([*record.workloads, *record.exams, *record.loads])
        for (host_id, case_id), rows in rows_by_host_and_case.items():
            speed_rows = _rows_by_speed_figure(rows)
            for figure, speed_row in speed_rows.items():
                self.workloads[figure.work_id] = speed_row.workload
            speeds = {figure: row[figure.metric.key] for figure, row in speed_rows.items()}
            measurement = Measurement(
                folder=folder,
                time=time,
                command=command,
                host=record.hosts[host_id],
                case=record.cases[case_id],
                identity=case_identities[case_id],
                work=work,
                figures=speeds | _memory_and_scores(rows),
                outputs={figure: OutputState.of(row) for figure, row in speed_rows.items()},
                facts=_facts(rows),
                noise=_noise_codes(rows),
                faults=_faults_about(rows, faults),
                setups={figure: setup_of(row) for figure, row in speed_rows.items()},
            )
            self.measurements.append(measurement)


def is_later_day(earlier: datetime, later: datetime) -> bool:
    """Tell whether two times are half a day or more apart, whatever their dates."""
    return later - earlier >= _HALF_A_DAY


def day_numbers(times: Iterable[datetime]) -> list[int]:
    """Number the days of sorted times from 1, and skip the days without a result.

    A day begins with its first result and not at midnight, which a nightly job may cross.
    """
    numbers = []
    day = 0
    day_start = _EARLIEST
    for time in times:
        if is_later_day(day_start, time):
            day += 1
            day_start = time
        numbers.append(day)
    return numbers


def parse_since(since: str | None, folder: Path) -> datetime:
    """Return the time that --since names by a result or a date, or the earliest possible time without it.

    A result is looked for first, in `folder` and as typed, since its name may be a date.
    """
    if since is None:
        return _EARLIEST
    for result_folder in (folder / since, named_folder(Path(since))):
        run_file = result_folder / RUN_FILE
        if run_file.is_file():
            return _parse_time(read_record(run_file).started_at, result_folder)
    try:
        return _parse_time(since, folder)
    except InputError:
        raise InputError(
            f'--since "{since}" is no result and no date.',
            "Give a result's folder, or a date such as 2026-12-01.",
        ) from None


def _rows_by_speed_figure(case_rows: Sequence[Row]) -> dict[Figure, SpeedRow]:
    """Return the row behind each headline that ovbench itself measured, for each workload and turn."""
    speed_rows = [row for row in case_rows if isinstance(row, SpeedRow)]
    rows_by_figure = {}
    for work, row in rows_by_work(speed_rows).items():
        # `content` is a hash of what the model was sent, so that renaming a prompt does not break its series.
        # `twin` tells apart the workloads that have the same content.
        work_id = f"{work.content} {work.twin}"
        for key in headlines(row.model_kind):
            if row.measured and row[key]:
                metric = speed_metrics(row.model_kind)[key]
                rows_by_figure[Figure(metric, work_id, work.turn)] = row
    return rows_by_figure


def _memory_and_scores(case_rows: Sequence[Row]) -> dict[Figure, float]:
    """Return a case's peak memory, perplexity and accuracy, as far as it has them."""
    peaks_mb = [row["peak_rss_mb"] or 0 for row in case_rows if isinstance(row, SpeedRow)]
    figures = {Figure(metric_of("peak_rss_mb")): max(peaks_mb, default=0)}
    for row in case_rows:
        if row.kind != "quality":
            continue
        # A score compares only with one of the same text, or of the same items.
        figures[Figure(metric_of("perplexity"), row["text_id"])] = row["perplexity"]
        if task := row["acc_task"]:
            item_count = row["tasks"][task].get("items")
            accuracy = row["acc"]
            if not accuracy and item_count:
                # Steps are found on logarithms. Zero has none, so it counts as half an item.
                accuracy = 0.5 / item_count
            figures[Figure(metric_of("acc"), f"{task} {item_count}")] = accuracy
    return {figure: value for figure, value in figures.items() if value}


def _facts(case_rows: Sequence[Row]) -> dict[str, str]:
    """Return all that may explain a change of a case's figures, as texts by name."""
    if not case_rows:
        return {}
    workloads = dict.fromkeys(row["workload"] for row in case_rows if row["workload"])
    timing_warnings: set[str] = set()
    for row in case_rows:
        timing_warnings.update(code for code in row["warnings"] if bends_timings(code))
    more_facts = {
        "tokenizer": case_rows[-1].get("tokenizer_id"),
        "workloads": listed(workloads, _MOST_LISTED_WORKLOADS),
        "warnings": ", ".join(sorted(timing_warnings)),
    }
    return case_facts(case_rows) | {name: text for name, text in more_facts.items() if text}


def _noise_codes(case_rows: Sequence[Row]) -> list[str]:
    names = []
    for code in (NOISY_MACHINE, UNSTABLE_TIMING):
        if any(row.has(code) for row in case_rows):
            names.append(code.name)
    return names


def _faults_about(case_rows: Sequence[Row], faults: Sequence[Finding]) -> list[Finding]:
    """Choose the findings that are about one of these rows, or about the whole run."""
    row_ids = {row.id for row in case_rows}
    return [fault for fault in faults if not fault.rows or row_ids.intersection(fault.rows)]


def _command_of(record: RunRecord) -> Command | None:
    """Hash a run's plan, or return None if it has none. A labelled model counts only by its label."""
    if record.plan is None:
        return None
    models = []
    for argument in record.plan.models:
        label, _ = split_label(argument)
        models.append(label or argument)
    options = record.plan.model_dump(mode="json", exclude={"models"}, exclude_defaults=True)
    return content_id(tuple(models), options)


def _parse_time(text: str, folder: Path) -> datetime:
    """Parse an ISO time into UTC, which is also what one without a zone means. `folder` is for the error."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{folder} does not say when it ran.") from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
