"""From measurements to series: one figure of one case, workload and machine, over time."""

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


class Machine(NamedTuple):
    """CI names its machines anew each night, so a machine goes by its kind where that is enough."""

    cpu: str | None
    logical_cores: int | None
    name: str | None = None

    def is_host(self, host: Host) -> bool:
        return self._replace(name=None) == _kind_of(host) and self.name in (None, host.name)


@dataclass(frozen=True, eq=False)
class Track:
    """One case on one machine, over time."""

    host: str
    case: str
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
    track: Track
    figure: Figure
    workload: str | None
    """This is None for a figure of the whole case."""
    mode: str | None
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
        return day_numbers(measurement.time for measurement in self.measurements)

    @property
    def keys(self) -> dict[str, str | None]:
        """Say whose it is, for --json."""
        place = {"host": self.track.host, "case": self.track.case}
        return {"metric": self.metric.key, **place, "workload": self.workload, "mode": self.mode}


def tracks_of(history: History) -> list[Track]:
    by_identity: dict[Identity, list[Measurement]] = defaultdict(list)
    for measurement in history.measurements:
        by_identity[measurement.identity].append(measurement)
    grouped: dict[tuple[str, Machine], list[Measurement]] = defaultdict(list)
    cases = {}
    for identity, measurements in by_identity.items():
        case_key = content_id(identity.model, dict(identity.settings))
        cases[case_key] = identity, measurements[-1].case
        named = _names_that_count(measurements)
        for measurement in measurements:
            host = measurement.host
            machine = _kind_of(host)._replace(name=host.name if host.name in named else None)
            grouped[case_key, machine].append(measurement)
    case_names = identity_names(cases)
    newest_hosts = {measurements[-1].host.id: measurements[-1].host for measurements in grouped.values()}
    names = host_names(newest_hosts)
    return [
        Track(names[measurements[-1].host.id], case_names[case_key], machine, measurements)
        for (case_key, machine), measurements in grouped.items()
    ]


def series_of(tracks: Sequence[Track], workloads: Mapping[str, Workload]) -> list[Series]:
    names = workload_names(workloads)
    found = []
    for track in tracks:
        by_figure: dict[Figure, list[Measurement]] = defaultdict(list)
        for measurement in track.measurements:
            for figure in measurement.figures:
                by_figure[figure].append(measurement)
        for figure, measurements in by_figure.items():
            name = mode = None
            if workload := workloads.get(figure.of):
                name = with_turn(names[figure.of], workload, figure.turn)
                mode = workload.mode if track.newest.case.model.kind in LANGUAGE_KINDS else None
            found.append(Series(track, figure, name, mode, measurements))
    return found


def _kind_of(host: Host) -> Machine:
    return Machine(host.cpu, host.logical_cores)


def _names_that_count(measurements: Sequence[Measurement]) -> set[str]:
    """Find the hosts whose name is more than a CI runner's of one job, and that need series of their own."""
    by_host: dict[tuple[Machine, str], list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        by_host[_kind_of(measurement.host), measurement.host.name].append(measurement)
    times = [measurement.time for measurement in measurements]
    named = set()
    for (kind, name), of_host in by_host.items():
        first, last = of_host[0].time, of_host[-1].time
        meanwhile = measurements[bisect_left(times, first) : bisect_right(times, last)]
        company = [other for other in meanwhile if kind.is_host(other.host) and other.host.name != name]
        shares_a_result = any(other.folder == of_host[0].folder for other in company)
        is_lasting = bool(company) or is_later_day(first, last)
        most_of_one_work = max(Counter(measurement.work for measurement in of_host).values())
        if shares_a_result or (is_lasting and most_of_one_work >= FEWEST_RESULTS):
            named.add(name)
    return named
