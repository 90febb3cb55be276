"""Which cases of a fleet's result the others are compared with."""

from dataclasses import replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.part import AnalysisPart
from ovbench.schema.record import Stored


def _with_baselines(analysed: Analysed, _: Stored) -> Analysed:
    """Set hosts against the first host. Where they shared the cases, each share has its own baseline."""
    fleet = analysed.record.fleet
    timed = [(row.trials[0].host_id, row.case_id) for row in analysed.rows if row.readings]
    if fleet is None or not timed:
        return analysed
    if fleet.shared_by:
        baselines = []
        for assignment in fleet.assignments:
            assigned = {(assignment.host_id, case_id) for case_id in assignment.case_ids}
            baselines += [place for place in timed if place in assigned][:1]
    else:
        first_host = timed[0][0]
        baselines = [place for place in timed if place[0] == first_host]
    return replace(analysed, usual_baselines=frozenset(baselines))


PART = AnalysisPart(analyse=_with_baselines)
