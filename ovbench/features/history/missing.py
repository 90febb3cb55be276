"""Find what a history lacks: figures that a command no longer gives, and failures that still stand.

A measurement is one case on one host in one result. Its `command` is an id of what that run was asked for, so
the runs of one nightly job share it. A track is one case on one machine over time, and a series is one figure
of a track. All lists of measurements are sorted by time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from pathlib import Path

from ovbench.analysis.identity import Identity
from ovbench.features.history.results import Command, Figure, Measurement
from ovbench.features.history.series import Series, Track

_Speed = tuple[Identity, Figure]
"""One speed figure of one case, as it is recognised from result to result."""


class Commands:
    """The measurements of a history, by the commands that made them."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self._by_command: dict[Command, list[Measurement]] = defaultdict(list)
        self._speeds_by_result: dict[Path, set[_Speed]] = defaultdict(set)
        for measurement in measurements:
            self._speeds_by_result[measurement.folder] |= _speeds_of(measurement)
            if measurement.command:
                self._by_command[measurement.command].append(measurement)

    def has_run_since(self, command: Command, time: datetime) -> bool:
        if command not in self._by_command:
            return False
        return self._by_command[command][-1].time > time

    def newer_result_without(self, series: Series) -> Path | None:
        """Return the folder of the newest result that should have continued a series, if none did.

        Return None if some later result on its machine has the figure, or if none was meant to have it.
        """
        last = series.measurements[-1]
        machine = series.track.machine
        successors = [later for later in self._successors(last) if machine.matches(later.host)]
        if not successors:
            return None
        speed = (last.identity, series.figure)
        if any(speed in _speeds_of(later) for later in successors):
            return None
        return max(successors, key=lambda later: later.time).folder

    def _successors(self, earlier: Measurement) -> Iterator[Measurement]:
        """Yield the later measurements of the same command, and of new commands that took over its work.

        A command is new if it first ran after `earlier`. Its measurements count only if they have one of the
        speed figures of the earlier result.
        """
        earlier_speeds = self._speeds_by_result[earlier.folder]
        for command, measurements in self._by_command.items():
            is_new_command = measurements[0].time > earlier.time
            if command == earlier.command:
                yield from takewhile(lambda later: later.time > earlier.time, reversed(measurements))
            elif is_new_command:
                for later in measurements:
                    if earlier_speeds & _speeds_of(later):
                        yield later


def _speeds_of(measurement: Measurement) -> set[_Speed]:
    # `outputs` has a key for each speed figure, and none for memory or scores.
    return {(measurement.identity, figure) for figure in measurement.outputs}


def unresolved_faults(track: Track) -> Iterator[Measurement]:
    """Yield, newest first, the failed or unfinished measurements of a track that nothing has made up for.

    A failure is made up for once its command has run again, or later runs were given all of its workloads.
    """
    later_commands: set[Command] = set()
    later_work: set[str] = set()
    for measurement in reversed(track.measurements):
        command_ran_again = measurement.command in later_commands
        work_was_redone = bool(later_work) and measurement.work.issubset(later_work)
        if measurement.faults and not command_ran_again and not work_was_redone:
            yield measurement
        if measurement.command:
            later_commands.add(measurement.command)
        later_work |= measurement.work
