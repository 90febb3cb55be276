"""What a history lacks: figures that a command no longer gives, and faults that still stand."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from pathlib import Path

from ovbench.analysis.identity import Identity
from ovbench.features.history.results import Command, Figure, Measurement
from ovbench.features.history.series import Series, Track


class Commands:
    """The measurements of a history, by the commands that made them."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self._by_command: dict[Command, list[Measurement]] = defaultdict(list)
        self._speeds_by_result: dict[Path, set[tuple[Identity, Figure]]] = defaultdict(set)
        for measurement in measurements:
            self._speeds_by_result[measurement.folder] |= _speeds(measurement)
            if measurement.command:
                self._by_command[measurement.command].append(measurement)

    def has_run_since(self, command: Command, time: datetime) -> bool:
        return command in self._by_command and self._by_command[command][-1].time > time

    def newer_result_without(self, series: Series) -> Path | None:
        """Find the newest result that should have gone on with a series, if none has."""
        last = series.measurements[-1]
        newer = [later for later in self._successors(last) if series.track.machine.is_host(later.host)]
        if not newer or any((last.identity, series.figure) in _speeds(later) for later in newer):
            return None
        return max(newer, key=lambda later: later.time).folder

    def _successors(self, earlier: Measurement) -> Iterator[Measurement]:
        """Yield the later measurements of its command, and of a new one that took over some of its work."""
        for command, measurements in self._by_command.items():
            if command == earlier.command:
                yield from takewhile(lambda later: later.time > earlier.time, reversed(measurements))
            elif measurements[0].time > earlier.time:
                work = self._speeds_by_result[earlier.folder]
                yield from (later for later in measurements if not work.isdisjoint(_speeds(later)))


def _speeds(measurement: Measurement) -> set[tuple[Identity, Figure]]:
    return {(measurement.identity, figure) for figure in measurement.outputs}


def unresolved_faults(track: Track) -> Iterator[Measurement]:
    """Yield the faulty measurements whose command has not run again, and whose work was not done later."""
    later_commands: set[Command] = set()
    later_work: set[str] = set()
    for measurement in reversed(track.measurements):
        is_redone = measurement.command in later_commands or (
            bool(later_work) and measurement.work <= later_work
        )
        if measurement.faults and not is_redone:
            yield measurement
        if measurement.command:
            later_commands.add(measurement.command)
        later_work |= measurement.work
