"""The rounds of a comparison: short ones, and only until its verdicts stand."""

import time
from collections.abc import Callable, Iterator, Sequence

from ovbench.runner.rounds import Rounds
from ovbench.runner.schedule import FEWEST_ROUNDS, time_for_a_process_s
from ovbench.runner.session import PreparedCase, Recorder, Slot
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Stored


class ComparisonRounds(Rounds):
    fewest_cases = 2

    def __init__(
        self,
        plan: Plan,
        cases: Sequence[PreparedCase],
        recorder: Recorder,
        progress: Progress,
        is_decided: Callable[[Stored], bool],
    ) -> None:
        # Taking turns is the point of a comparison, so it may use all the memory.
        super().__init__(plan, cases, recorder, progress, memory_share=1)
        self._is_decided = is_decided
        self._prompts_done = 0
        self._prompts_in_a_pass = 0

    def run(self) -> None:
        if self.plan.rounds is None and self.plan.precision is None:
            self._change_schedule(ends_when_decided=True)
        super().run()

    def _of_this_round(
        self, cases: Sequence[PreparedCase], slots: Sequence[Slot], loading_s: float
    ) -> Iterator[Slot]:
        """End a round between two prompts, once its processes have been measured for long enough.

        The next round goes on from there. The verdict is of all prompts, and gains most from more processes.
        """
        if not self._may_end_early(cases):
            yield from slots
            return
        prompts = _by_prompt(cases[0], slots)
        self._prompts_in_a_pass = len(prompts)
        enough_s = len(cases) * time_for_a_process_s(loading_s / len(cases))
        began = time.monotonic()
        for done in range(1, len(prompts) + 1):
            yield from prompts[self._prompts_done % len(prompts)]
            self._prompts_done += 1
            measuring_s = time.monotonic() - began
            pass_s = (loading_s + measuring_s) * len(prompts) / done
            # An interval needs each prompt twice.
            if done < len(prompts) and measuring_s >= enough_s and 2 * pass_s <= self.clock.limit_s:
                self._keep_to_one_repeat()
                return

    def _may_end_early(self, cases: Sequence[PreparedCase]) -> bool:
        is_free = self.schedule.ends_when_decided and self.plan.repeats is None
        have_the_same_work = all(
            prepared.workloads.keys() == cases[0].workloads.keys() for prepared in self.cases
        )
        are_all_loaded = len(cases) == len(self.cases)
        return is_free and self.schedule.repeats in (None, 1) and have_the_same_work and are_all_loaded

    def _keep_to_one_repeat(self) -> None:
        if self.schedule.repeats is None:
            self._change_schedule(repeats=1)

    def _goes_on(self, finished: int) -> bool:
        if self._prompts_done < self._prompts_in_a_pass:
            return True
        if not super()._goes_on(finished):
            return False
        may_stop_early = self.schedule.ends_when_decided and finished >= FEWEST_ROUNDS
        return not (may_stop_early and self._is_decided(self.recorder.stored))


def _by_prompt(prepared: PreparedCase, slots: Sequence[Slot]) -> list[list[Slot]]:
    """Keep the modes of a prompt together, since one trial may do for both."""
    groups: dict[str, list[Slot]] = {}
    for slot in slots:
        workload = prepared.workloads[slot.workload_id]
        groups.setdefault(workload.model_copy(update={"mode": "fixed"}).id, []).append(slot)
    return list(groups.values())
