"""Time the probes of the cases that fit, with the ordinary runner."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ovbench.analysis.analyse import analyse
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import headlines
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.features.estimate.fit import Fit
from ovbench.host.memory import available_bytes
from ovbench.models.source import Source
from ovbench.runner.expand import stand_in_for
from ovbench.runner.rounds import Rounds
from ovbench.runner.run import Run
from ovbench.runner.schedule import USUAL_ROUNDS, default_limit_s
from ovbench.runner.session import PreparedCase, Recorder
from ovbench.runner.together import groups_of
from ovbench.schema.case import Case
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress


def time_probes(run: Run, fits: Sequence[Fit], probes: Sequence[Source]) -> Analysed:
    """Give a run the probes in place of its cases, and export and measure them."""
    workload_ids_by_case: dict[str, list[str]] = defaultdict(list)
    cases = {}
    for fit in fits:
        for probe in probes:
            case = _probe_case(fit, probe)
            cases[case.id] = case
            workload_ids_by_case[case.id].append(fit.workload.id)
    expansion = run.expansion
    expansion.sources |= {probe.typed: probe for probe in probes}
    expansion.cases = [(case, tuple(workload_ids_by_case[key])) for key, case in cases.items()]
    expansion.skips = []
    run.prepare()
    # Not `run.start`, after which an interruption would advise to resume in a folder that is gone by then.
    run.writer.start(run.scheduled_record())
    run.measure(_ProbeRounds)
    run.finish()
    return analyse(run.recorder.stored)


def probe_rows(fit: Fit, probes: Sequence[Source], rows: Sequence[SpeedRow]) -> list[SpeedRow]:
    """Pick the rows that were measured for one case and workload, in the order of the probes."""
    rows_by_probe = {}
    for row in rows:
        if row.workload_id == fit.workload.id and _settings(row.case) == _settings(fit.case):
            rows_by_probe[row.case.model.source] = row
    return [rows_by_probe[probe.typed] for probe in probes if probe.typed in rows_by_probe]


def _probe_case(fit: Fit, probe: Source) -> Case:
    return fit.case.model_copy(update={"label": probe.name, "model": stand_in_for(probe, fit.probe_recipe)})


def _settings(case: Case) -> Hashable:
    """Return what a case has in common with its probes, and with no other case."""
    assert case.model.recipe
    return case.model.recipe.weights, case.device, case.threads, tuple(case.properties.items())


class _ProbeRounds(Rounds):
    """Rounds in which the probes of one case take turns, and share the time of one case."""

    def __init__(
        self, plan: Plan, cases: Sequence[PreparedCase], recorder: Recorder, progress: Progress
    ) -> None:
        super().__init__(plan, cases, recorder, progress, memory_share=1)
        self.clock.limit_s = default_limit_s(len(self._probes_by_case()))

    def _probes_by_case(self) -> list[list[PreparedCase]]:
        probes_by_settings = defaultdict(list)
        for prepared in self.cases:
            probes_by_settings[_settings(prepared.case)].append(prepared)
        return list(probes_by_settings.values())

    def _groups(self, shuffler: random.Random) -> list[list[PreparedCase]]:
        """Load the probes of one case together, since a drift between them would be multiplied."""
        probes_by_case = self._probes_by_case()
        shuffler.shuffle(probes_by_case)
        groups = []
        for probes in probes_by_case:
            groups += groups_of(probes, available_bytes(), self._memory_share)
        return groups

    def _needs_another_round(self, finished: int) -> bool:
        """Go on past the usual time if other work has left a figure without an interval."""
        if super()._needs_another_round(finished):
            return True
        rows = build_rows(self.recorder.stored)
        return finished < USUAL_ROUNDS and any(_lacks_an_interval(row) for row in rows)


def _lacks_an_interval(row: SpeedRow) -> bool:
    keys = [key for key in headlines(row.model_kind) if row[key]]
    return any(row.half_width(key) is None for key in keys)
