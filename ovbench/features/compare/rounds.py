"""Schedule the rounds of a comparison: short ones, and only until it is decided.

A round loads each case in a fresh process, and lets the cases take turns through slots. A slot is one repeat
of one workload. A verdict gains most from more processes, so a round may cover only some of the prompts, and
the next round goes on from there. A "pass" is the rounds that it takes to run every prompt once.
"""

import time
from collections.abc import Callable, Iterator, Sequence

from ovbench.runner.rounds import Rounds
from ovbench.runner.schedule import FEWEST_ROUNDS, time_for_a_process_s
from ovbench.runner.session import PreparedCase, Recorder, Slot
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Stored


class ComparisonRounds(Rounds):
    """Rounds that may end between two prompts, and that stop once `is_decided` says so."""

    fewest_cases = 2

    def __init__(
        self,
        plan: Plan,
        cases: Sequence[PreparedCase],
        recorder: Recorder,
        progress: Progress,
        is_decided: Callable[[Stored], bool],
    ) -> None:
        # The cases can take turns only while all are loaded, so a comparison may use all the memory.
        super().__init__(plan, cases, recorder, progress, memory_share=1)
        self._is_decided = is_decided
        self._prompts_done = 0  # Over all rounds.
        self._prompts_in_a_pass = 0  # It stays 0 unless rounds may end early.

    def run(self) -> None:
        """Run all rounds. They stop early only if the user asked for no number of them and no precision."""
        if self.plan.rounds is None and self.plan.precision is None:
            self._change_schedule(ends_when_decided=True)
        super().run()

    def _slots_of_round(
        self, cases: Sequence[PreparedCase], slots: Sequence[Slot], loading_s: float
    ) -> Iterator[Slot]:
        """Yield this round's slots, and stop between two prompts once it has measured for long enough.

        The caller runs each slot before it asks for the next. `loading_s` is how long all cases took to load.
        """
        if not self._may_end_round_early(cases):
            yield from slots
            return
        slots_by_prompt = _group_by_prompt(cases[0], slots)
        prompt_count = len(slots_by_prompt)
        self._prompts_in_a_pass = prompt_count
        loading_per_case_s = loading_s / len(cases)
        enough_s = len(cases) * time_for_a_process_s(loading_per_case_s)
        started = time.monotonic()
        for done_in_round in range(1, prompt_count + 1):
            yield from slots_by_prompt[self._prompts_done % prompt_count]
            self._prompts_done += 1
            measuring_s = time.monotonic() - started
            expected_pass_s = (loading_s + measuring_s) * prompt_count / done_in_round
            # A confidence interval needs each prompt twice.
            two_passes_fit = 2 * expected_pass_s <= self.clock.limit_s
            if done_in_round < prompt_count and measuring_s >= enough_s and two_passes_fit:
                self._keep_to_one_repeat()
                return

    def _may_end_round_early(self, loaded_cases: Sequence[PreparedCase]) -> bool:
        """Tell whether the user left the amount open, and all cases run the same prompts side by side."""
        if not self.schedule.ends_when_decided or self.plan.repeats is not None:
            return False
        if self.schedule.repeats not in (None, 1):
            return False
        if len(loaded_cases) != len(self.cases):
            return False
        workload_ids = loaded_cases[0].workloads.keys()
        return all(prepared.workloads.keys() == workload_ids for prepared in self.cases)

    def _keep_to_one_repeat(self) -> None:
        if self.schedule.repeats is None:
            self._change_schedule(repeats=1)

    def _needs_another_round(self, finished: int) -> bool:
        """Tell whether another round follows the `finished` ones. The first pass is always completed."""
        if self._prompts_done < self._prompts_in_a_pass:
            return True
        if not super()._needs_another_round(finished):
            return False
        may_stop_early = self.schedule.ends_when_decided and finished >= FEWEST_ROUNDS
        return not (may_stop_early and self._is_decided(self.recorder.stored))


def _group_by_prompt(prepared: PreparedCase, slots: Sequence[Slot]) -> list[list[Slot]]:
    """Group the slots whose workloads differ only in mode (fixed or eos), since one trial may serve both."""
    groups: dict[str, list[Slot]] = {}
    for slot in slots:
        workload = prepared.workloads[slot.workload_id]
        id_without_mode = workload.model_copy(update={"mode": "fixed"}).id
        groups.setdefault(id_without_mode, []).append(slot)
    return list(groups.values())
