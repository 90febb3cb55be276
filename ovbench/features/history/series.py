"""Line up the measurements of a history over time.

A measurement is one case on one host in one result. A `Track` holds those of the same case on the same
machine, and a `Series` follows one figure through a track. All lists of measurements are sorted by time.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbench.analysis.identity import Identity, identity_names
from ovbench.analysis.metrics import Metric
from ovbench.analysis.names import host_names, with_turn, workload_names
from ovbench.features.history.results import Figure, History, Measurement, day_numbers, is_later_day
from ovbench.schema.base import content_id
from ovbench.schema.case import Workload
from ovbench.schema.machine import Host
from ovbench.schema.model import LANGUAGE_KINDS

FEWEST_RESULTS = 4
"""The shortest series in which a step can show."""


class Machine(NamedTuple):
    """The hosts whose results belong in one track.

    CI names its hosts anew each night, so hosts with the same processor count as one unless `name` is set.
    """

    cpu: str | None
    logical_cores: int | None
    name: str | None = None

    def matches(self, host: Host) -> bool:
        has_same_processor = self.cpu == host.cpu and self.logical_cores == host.logical_cores
        return has_same_processor and self.name in (None, host.name)


@dataclass(frozen=True, eq=False)
class Track:
    """One case on one machine, over time."""

    host: str
    """The name that is shown for the machine, which is that of its newest host."""
    case: str
    """The name that is shown for the case."""
    machine: Machine
    measurements: list[Measurement]

    @property
    def name(self) -> str:
        return f"{self.case} on {self.host}"

    @property
    def newest(self) -> Measurement:
        return self.measurements[-1]


@dataclass(frozen=True, eq=False)
class Series:
    """One figure of a track, such as the TTFT of one prompt, over time."""

    track: Track
    figure: Figure
    workload: str | None
    """The name of the workload, or None for a figure of the whole case."""
    mode: str | None
    """The workload's mode (fixed or eos), if it is one of a language model."""
    measurements: list[Measurement]
    """The track's measurements that have this figure."""

    @property
    def metric(self) -> Metric:
        return self.figure.metric

    @property
    def values(self) -> list[float]:
        return [measurement.figures[self.figure] for measurement in self.measurements]

    @property
    def days(self) -> list[int]:
        """The day of each measurement, where only the days with a measurement are counted, from 1."""
        return day_numbers(measurement.time for measurement in self.measurements)

    @property
    def json_identity(self) -> dict[str, str | None]:
        """The keys by which --json says which series is meant."""
        return {
            "metric": self.metric.key,
            "host": self.track.host,
            "case": self.track.case,
            "workload": self.workload,
            "mode": self.mode,
        }


def tracks_of(history: History) -> list[Track]:
    """Group the measurements by case and by machine, and give each group names that tell it apart."""
    measurements_by_identity: dict[Identity, list[Measurement]] = defaultdict(list)
    for measurement in history.measurements:
        measurements_by_identity[measurement.identity].append(measurement)

    newest_cases = {}
    measurements_by_track: dict[tuple[str, Machine], list[Measurement]] = defaultdict(list)
    for identity, measurements in measurements_by_identity.items():
        case_key = content_id(identity.model, dict(identity.settings))
        newest_cases[case_key] = (identity, measurements[-1].case)
        separate_names = _hosts_with_own_track(measurements)
        for measurement in measurements:
            host = measurement.host
            name = host.name if host.name in separate_names else None
            machine = Machine(host.cpu, host.logical_cores, name)
            measurements_by_track[case_key, machine].append(measurement)

    case_names = identity_names(newest_cases)
    newest_hosts = [measurements[-1].host for measurements in measurements_by_track.values()]
    names_by_host_id = host_names({host.id: host for host in newest_hosts})
    tracks = []
    for (case_key, machine), measurements in measurements_by_track.items():
        host_name = names_by_host_id[measurements[-1].host.id]
        tracks.append(Track(host_name, case_names[case_key], machine, measurements))
    return tracks


def series_of(tracks: Sequence[Track], workloads: Mapping[str, Workload]) -> list[Series]:
    """Return a series for each figure of each track. The keys of `workloads` are the figures' `work_id`."""
    names = workload_names(workloads)
    all_series = []
    for track in tracks:
        has_modes = track.newest.case.model.kind in LANGUAGE_KINDS
        measurements_by_figure: dict[Figure, list[Measurement]] = defaultdict(list)
        for measurement in track.measurements:
            for figure in measurement.figures:
                measurements_by_figure[figure].append(measurement)
        for figure, measurements in measurements_by_figure.items():
            name = mode = None
            if workload := workloads.get(figure.work_id):
                name = with_turn(names[figure.work_id], workload, figure.turn)
                mode = workload.mode if has_modes else None
            all_series.append(Series(track, figure, name, mode, measurements))
    return all_series


def _hosts_with_own_track(measurements: Sequence[Measurement]) -> set[str]:
    """Name the hosts of one case that are lasting machines, and not CI runners of a single job.

    A host is lasting if its first result also holds another host with the same processor, as in a fleet. It
    is also lasting if it has run the same work often enough for a series, either over more than one day or
    during a time in which another host with the same processor ran.
    """
    measurements_by_host: dict[tuple[Machine, str], list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        host = measurement.host
        measurements_by_host[Machine(host.cpu, host.logical_cores), host.name].append(measurement)
    times = [measurement.time for measurement in measurements]

    names = set()
    for (processor, name), host_measurements in measurements_by_host.items():
        first = host_measurements[0]
        last = host_measurements[-1]
        meanwhile = measurements[bisect_left(times, first.time) : bisect_right(times, last.time)]
        on_like_hosts = [other for other in meanwhile if processor.matches(other.host)]
        on_other_hosts = [other for other in on_like_hosts if other.host.name != name]
        shares_a_result = any(other.folder == first.folder for other in on_other_hosts)
        is_no_single_job = bool(on_other_hosts) or is_later_day(first.time, last.time)
        runs_by_work = Counter(measurement.work for measurement in host_measurements)
        has_a_series = max(runs_by_work.values()) >= FEWEST_RESULTS
        if shares_a_result or (is_no_single_job and has_a_series):
            names.add(name)
    return names
