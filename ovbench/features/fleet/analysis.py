"""Choose the baselines of a fleet's result, which are the cases that the others are compared with.

A fleet runs one sweep on several machines, its hosts. Either each host runs every case, or identical hosts
divide the cases into shares, and each share is one host's assignment.
"""

from collections.abc import Sequence
from dataclasses import replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.part import AnalysisPart
from ovbench.schema.record import Assignment, Stored

_HostAndCase = tuple[str, str]
"""The ids of a host and of a case."""


def _with_baselines(analysed: Analysed, _: Stored) -> Analysed:
    """Make the first host's cases the baselines, or the first case of each share if cases were shared."""
    fleet = analysed.record.fleet
    timed = [(row.trials[0].host_id, row.case_id) for row in analysed.rows if row.readings]
    if fleet is None or not timed:
        return analysed
    if fleet.shared_by:
        baselines = _first_of_each_assignment(timed, fleet.assignments)
    else:
        baselines = _all_of_first_host(timed)
    return replace(analysed, usual_baselines=frozenset(baselines))


def _first_of_each_assignment(
    timed: Sequence[_HostAndCase], assignments: Sequence[Assignment]
) -> list[_HostAndCase]:
    firsts = []
    for assignment in assignments:
        for host_id, case_id in timed:
            if host_id == assignment.host_id and case_id in assignment.case_ids:
                firsts.append((host_id, case_id))
                break
    return firsts


def _all_of_first_host(timed: Sequence[_HostAndCase]) -> list[_HostAndCase]:
    first_host_id, _ = timed[0]
    return [(host_id, case_id) for host_id, case_id in timed if host_id == first_host_id]


PART = AnalysisPart(analyse=_with_baselines)
