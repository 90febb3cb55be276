"""Run extra trials before a round's processes end, to make up for what other work on the machine has spoilt.

Each process should have, for each workload, a calm (undisturbed) measurement of

- the "wait", which is the time to the first token (TTFT),
- the "start", which is the first few decode steps, and
- the "steps" of a whole answer, unless the workload gets only short trials, which end after the start.

A short wait is also measured a few more times, since it scatters most.

A workload is a prompt with its lengths, and a session holds one case (a model with its settings) in a
process. A row is all the trials of one workload on one case. `JudgedTrial.lost` names the spans of a trial
that were too disturbed to count.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ovbench.analysis.bursts import is_calm_enough
from ovbench.analysis.part import parts_of
from ovbench.analysis.profiles import SHORT_TOKENS, START_STEPS
from ovbench.analysis.slow_parts import JudgedTrial, find_slow_parts, row_key
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.session import CaseSession, Slot
from ovbench.runner.short_turns import Work
from ovbench.schema.trial import Trial

# Extra trials get at least the time to wait out most bursts of other work. A longer round has more to make up
# for, so it gets a share of its own time.
_LEAST_TIME_S = 3.0
_SHARE_OF_A_ROUND = 0.25
_MOST_TRIES = 15
# A trial has many steps but one first token. That is measured until either of these amounts is reached.
_ENOUGH_WAITING_MS = 100.0
_ENOUGH_WAITS = 3
# The steps after a first token show whether the machine was calm.
_TOKENS_FOR_A_WAIT = 4


@dataclass
class _Coverage:
    """What one process has measured undisturbed of one workload, or of one turn of a conversation."""

    has_calm_wait: bool = False
    has_calm_start: bool = False
    has_calm_steps: bool = False
    tries: int = 0
    best_wait_ms: float = 0

    def add(self, judged: JudgedTrial, *, has_earlier_process: bool) -> None:
        """Count one more trial. `has_earlier_process` says whether its row has trials of another process."""
        is_wait_doubtful = False
        are_steps_doubtful = False
        if not has_earlier_process:
            # There is no trial to compare it with, so only the system's CPU counters can show a disturbance.
            is_wait_doubtful = judged.has_other_work_for(judged.wait_ms / 2)
            are_steps_doubtful = judged.has_other_work_for(judged.measured_ms)

        is_whole_trial = judged.trial.phase == "measured"
        slow_start_steps = judged.slow_steps[:START_STEPS]
        has_whole_start = is_whole_trial or len(slow_start_steps) == START_STEPS
        if "wait" not in judged.lost and not is_wait_doubtful:
            self.has_calm_wait = True
        if has_whole_start and is_calm_enough(slow_start_steps) and not is_wait_doubtful:
            self.has_calm_start = True
        if is_whole_trial and "steps" not in judged.lost and not are_steps_doubtful:
            self.has_calm_steps = True
        self.tries += 1
        self.best_wait_ms = judged.best_wait_ms

    @property
    def has_enough_waits(self) -> bool:
        """Tell whether enough first tokens were measured, of which at least one was calm."""
        if not self.has_calm_wait:
            return False
        return self.tries >= _ENOUGH_WAITS or self.tries * self.best_wait_ms >= _ENOUGH_WAITING_MS


def make_up(
    sessions: Sequence[CaseSession],
    repeats: int,
    short_work: Collection[Work],
    shuffler: random.Random,
    must_stop: Callable[[], bool],
) -> None:
    """Run extra trials of the loaded cases until each has enough calm ones, or the time for that is up.

    The extra trials are numbered on from `repeats`. `short_work` is what needs no whole trial in this round.
    """
    round_s = sum(_wall_s(session.trials) for session in sessions)
    left_s = max(_LEAST_TIME_S, _SHARE_OF_A_ROUND * round_s)
    first_extra = repeats + 1
    for repeat in range(first_extra, first_extra + _MOST_TRIES):
        has_new_trials = False
        for workload_id, by_process in _find_coverage(sessions).items():
            for session in shuffler.sample(sessions, len(sessions)):
                if must_stop():
                    left_s = 0
                count_before = len(session.trials)
                turns = by_process.get(session.process_id, [])
                is_short = Work(session.prepared.case_id, workload_id) in short_work
                _measure_what_is_lacking(session, Slot(workload_id, repeat), turns, left_s, is_short=is_short)
                if new_trials := session.trials[count_before:]:
                    left_s -= _wall_s(new_trials)
                    has_new_trials = True
        if not has_new_trials or left_s <= 0:
            return


def _find_coverage(sessions: Sequence[CaseSession]) -> dict[str, dict[str, list[_Coverage]]]:
    """Judge the sessions' trials. Return the coverage of each turn, by workload id and then by process id."""
    process_ids = {session.process_id for session in sessions}
    case_ids = {session.prepared.case_id for session in sessions}
    stored = sessions[0].recorder.stored
    trials = [trial for trial in stored.trials if trial.case_id in case_ids]
    # The first part of the analysis is the pipeline's, which knows how to read a trial's times.
    timing_of = parts_of(stored)[0].timing
    judged_trials = find_slow_parts(stored.record, trials, timing_of)
    earlier_rows = {
        row_key(judged.trial) for judged in judged_trials if judged.trial.process_id not in process_ids
    }

    by_turn: dict[tuple[str, str, int], _Coverage] = defaultdict(_Coverage)
    for judged in judged_trials:
        trial = judged.trial
        if trial.process_id in process_ids:
            coverage = by_turn[trial.workload_id, trial.process_id, trial.turn]
            coverage.add(judged, has_earlier_process=row_key(trial) in earlier_rows)

    by_workload: dict[str, dict[str, list[_Coverage]]] = defaultdict(dict)
    for (workload_id, process_id, _), coverage in by_turn.items():
        by_workload[workload_id].setdefault(process_id, []).append(coverage)
    return by_workload


def _measure_what_is_lacking(
    session: CaseSession, slot: Slot, turns: Sequence[_Coverage], left_s: float, *, is_short: bool
) -> None:
    """Run the shortest trial that gives what the turns of a workload lack, if they lack anything."""
    has_failed = any(trial.payload.kind == "failure" for trial in session.trials)
    if not session.loaded or has_failed or not turns:
        return
    pipeline = pipeline_for(session.prepared.case.model.kind)
    # Two workloads that are the same work share their trials. They have to stay equal, so a trial is copied
    # even if nothing is lacking or the time is up.
    if same_trials := pipeline.same_trials(session, slot):
        session.record_copies(same_trials, slot)
        return
    if left_s <= 0:
        return

    has_calm_steps = all(turn.has_calm_steps for turn in turns)
    workload = session.prepared.workloads[slot.workload_id]
    if (has_calm_steps or is_short) and pipeline.has_short_trials(session.prepared.case, workload):
        # A conversation has no short trials, so there is one turn.
        (coverage,) = turns
        if not coverage.has_calm_start:
            pipeline.run_short(session, slot, SHORT_TOKENS)
        elif not coverage.has_enough_waits:
            pipeline.run_short(session, slot, _TOKENS_FOR_A_WAIT)
        return

    if has_calm_steps and all(turn.has_calm_wait for turn in turns):
        return
    # The first repeat was disturbed, and a calm one is expected to take about half of its time.
    disturbed_s = sum(trial.wall_s for trial in session.trials_of(slot.workload_id, repeat=1))
    if disturbed_s / 2 <= left_s:
        pipeline.run_trial(session, slot)


def _wall_s(trials: Sequence[Trial]) -> float:
    """Add up the time that these trials took. A copy of another trial took none."""
    return sum(trial.wall_s for trial in trials if trial.copy_of is None)
