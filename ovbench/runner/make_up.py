"""Measure what a process still lacks before it ends: what a burst has spoilt, and more of a short TTFT."""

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

# Enough to wait out most bursts. A longer round has more to make up for.
_PATIENCE_S, _SHARE_OF_A_ROUND = 3.0, 0.25
_MOST_TRIES = 15
# A trial has many steps but one first token, and a short wait scatters most.
_ENOUGH_WAITING_MS, _ENOUGH_WAITS = 100.0, 3
# The steps after a first token show whether the machine was calm.
_TOKENS_FOR_A_WAIT = 4


@dataclass
class _Calm:
    """What one process has of one workload, or of one of its turns."""

    has_a_wait: bool = False
    has_a_start: bool = False
    has_steps: bool = False
    tries: int = 0
    best_wait_ms: float = 0

    def add(self, entry: JudgedTrial, *, has_a_measure: bool) -> None:
        # In a row's first process there is nothing to hold a trial against, so only the counters can tell.
        doubts_the_wait = not has_a_measure and entry.has_other_work_for(entry.wait_ms / 2)
        doubts_the_steps = not has_a_measure and entry.has_other_work_for(entry.measured_ms)
        if "wait" not in entry.lost and not doubts_the_wait:
            self.has_a_wait = True
        slow_at_the_start = entry.slow_steps[:START_STEPS]
        is_long_enough = entry.trial.phase == "measured" or len(slow_at_the_start) == START_STEPS
        if is_long_enough and is_calm_enough(slow_at_the_start) and not doubts_the_wait:
            self.has_a_start = True
        if "steps" not in entry.lost and not doubts_the_steps and entry.trial.phase == "measured":
            self.has_steps = True
        self.tries += 1
        self.best_wait_ms = entry.best_wait_ms

    @property
    def has_enough_waits(self) -> bool:
        """Whether one first token was calm, and enough were tried. The others need not be calm."""
        has_tried_enough = self.tries >= _ENOUGH_WAITS or self.tries * self.best_wait_ms >= _ENOUGH_WAITING_MS
        return self.has_a_wait and has_tried_enough


def make_up(
    sessions: Sequence[CaseSession],
    repeats: int,
    short: Collection[Work],
    shuffler: random.Random,
    must_stop: Callable[[], bool],
) -> None:
    """Let the cases take more turns until each has enough that is calm, or until the time for that is up."""
    round_s = sum(_seconds(session.trials) for session in sessions)
    left_s = max(_PATIENCE_S, _SHARE_OF_A_ROUND * round_s)
    for repeat in range(repeats + 1, repeats + 1 + _MOST_TRIES):
        calm = _calm_by_workload(sessions)
        has_measured = False
        for workload_id, by_process in calm.items():
            for session in shuffler.sample(sessions, len(sessions)):
                if must_stop():
                    left_s = 0
                before = len(session.trials)
                turns = by_process.get(session.process_id, [])
                is_short = (session.prepared.case_id, workload_id) in short
                _add_to(session, Slot(workload_id, repeat), turns, left_s, is_short=is_short)
                left_s -= _seconds(session.trials[before:])
                has_measured |= len(session.trials) > before
        if not has_measured or left_s <= 0:
            return


def _calm_by_workload(sessions: Sequence[CaseSession]) -> dict[str, dict[str, list[_Calm]]]:
    """Say for each workload and process what is calm, turn by turn."""
    process_ids = {session.process_id for session in sessions}
    case_ids = {session.prepared.case_id for session in sessions}
    stored = sessions[0].recorder.stored
    trials = [trial for trial in stored.trials if trial.case_id in case_ids]
    judged = find_slow_parts(stored.record, trials, parts_of(stored)[0].timing)
    seen_before = {row_key(entry.trial) for entry in judged if entry.trial.process_id not in process_ids}
    by_turn: dict[tuple[str, str, int], _Calm] = defaultdict(_Calm)
    for entry in judged:
        trial = entry.trial
        if trial.process_id in process_ids:
            calm = by_turn[trial.workload_id, trial.process_id, trial.turn]
            calm.add(entry, has_a_measure=row_key(trial) in seen_before)
    by_workload: dict[str, dict[str, list[_Calm]]] = defaultdict(dict)
    for (workload_id, process_id, _), calm in by_turn.items():
        by_workload[workload_id].setdefault(process_id, []).append(calm)
    return by_workload


def _add_to(
    session: CaseSession, slot: Slot, turns: Sequence[_Calm], left_s: float, *, is_short: bool
) -> None:
    """Run the shortest trial that gives what is lacking, if anything is."""
    if not session.loaded or any(trial.payload.kind == "failure" for trial in session.trials) or not turns:
        return
    pipeline = pipeline_for(session.prepared.case.model.kind)
    # Also where nothing is lacking or the time is up, so that rows of the same work stay equal.
    if same := pipeline.same_trials(session, slot):
        session.record_copies(same, slot)
        return
    if left_s <= 0:
        return
    has_steps = all(turn.has_steps for turn in turns)
    workload = session.prepared.workloads[slot.workload_id]
    if (has_steps or is_short) and pipeline.has_short_trials(session.prepared.case, workload):
        (calm,) = turns
        if not calm.has_a_start:
            pipeline.run_short(session, slot, SHORT_TOKENS)
        elif not calm.has_enough_waits:
            pipeline.run_short(session, slot, _TOKENS_FOR_A_WAIT)
        return
    if has_steps and all(turn.has_a_wait for turn in turns):
        return
    # It took that long while it was disturbed, and would take about half of that now.
    if sum(trial.wall_s for trial in session.trials_of(slot.workload_id, 1)) / 2 <= left_s:
        pipeline.run_trial(session, slot)


def _seconds(trials: Sequence[Trial]) -> float:
    return sum(trial.wall_s for trial in trials if trial.copy_of is None)
