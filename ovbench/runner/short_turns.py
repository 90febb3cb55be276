"""Decide which trials of a round can be short, so that the time goes into more processes.

A short trial generates only the "start" of an answer, its first SHORT_TOKENS tokens. The analysis completes
it from the row's profile, which says how whole trials went on after their start. A row holds the trials of
one workload (a prompt with its lengths) on one case (a model with its settings), from all rounds, and has a
reading for each trial. The "tail" of a whole trial is what comes after its start.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ovbench.analysis.bursts import SLOW
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.runner.pipeline import pipeline_for
from ovbench.schema.record import Stored
from ovbench.schema.trial import Generation, Trial

# A model may be slow only now and then, which takes a few whole trials to notice.
_FEWEST_WHOLE_TRIALS = 3
_WORTH_SAVING_S = 1.0
_USUAL_PROCESS_SPREAD = 0.03


class Work(NamedTuple):
    """One workload on one case."""

    case_id: str
    workload_id: str


def short_work(rows: Sequence[SpeedRow]) -> set[Work]:
    """Find the workloads that can get short trials: long ones, on cases whose starts predict the tails."""
    short: set[Work] = set()
    candidates = [row for row in rows if _can_be_short(row)]
    for case_rows in group_rows(candidates, "case"):
        if _runs_evenly(case_rows) and not any(_has_a_slow_trial(row) for row in case_rows):
            short.update(Work(row.case_id, row.workload_id) for row in case_rows)
    return short


def _tail_s(trial: Trial) -> float:
    """Say how much of a whole trial's time a short trial would have saved."""
    if trial.phase != "measured" or not isinstance(trial.payload, Generation):
        return 0
    # Each time counts from the beginning. The first of these is that of the start's last token.
    later_times_ms = trial.payload.step_times_ms[SHORT_TOKENS - 1 :]
    if not later_times_ms:
        return 0
    after_start_ms = later_times_ms[-1] - later_times_ms[0]
    return trial.wall_s * after_start_ms / trial.payload.e2e_ms


def _can_be_short(row: SpeedRow) -> bool:
    """Tell whether short trials are possible for a row, and would save enough time to be worth it."""
    # For a model on a server, the time that is saved would buy no fresh processes.
    if not row.profile or not row.runs_in_worker:
        return False
    skipped_tokens = row["output_tokens"] - SHORT_TOKENS
    saved_ms = row["tpot_ms"] * skipped_tokens
    if saved_ms < 1000 * _WORTH_SAVING_S:
        return False
    return pipeline_for(row.model_kind).has_short_trials(row.case, row.workload)


def _runs_evenly(case_rows: Iterable[SpeedRow]) -> bool:
    """Tell whether a case has enough undisturbed whole trials, and they agree well with their starts.

    Completing short trials must add no more variance than the processes' own speeds usually leave.
    """
    whole_trials = 0
    variance_ratios = []
    for row in case_rows:
        assert row.profile
        for reading in row.readings:
            if "steps" not in reading.lost and reading.trial.copy_of is None:
                whole_trials += 1
        completion_variance = row.profile.scatter**2 / row.profile.processes
        # The next round adds one process.
        process_variance = _USUAL_PROCESS_SPREAD**2 / (row["processes"] + 1)
        variance_ratios.append(completion_variance / process_variance)
    return statistics.fmean(variance_ratios) <= 1 and whole_trials >= _FEWEST_WHOLE_TRIALS


def _has_a_slow_trial(row: SpeedRow) -> bool:
    """Tell whether one trial took much longer per token than another, even without what was disturbed.

    Such slowness is the model's own, and only whole trials show how often it comes.
    """
    tpots_ms = []
    for reading in row.timed:
        if tpot_ms := reading.figures["tpot_ms"]:
            tpots_ms.append(tpot_ms)
    return max(tpots_ms) > SLOW * min(tpots_ms)


def expected_round_s(stored: Stored, spent_s: float, short: Collection[Work]) -> float:
    """Estimate the time of the next round from that of the past ones, which took `spent_s` together.

    The tails of long trials, after their start, count only for the work that is not in `short`. Extra trials
    that made up for disturbed ones do not count, since those stop when the time is up.
    """
    tails_s: dict[Work, float] = defaultdict(float)
    rounds_with_tails: dict[str, set[int]] = defaultdict(set)
    for trial in stored.trials:
        if trial.copy_of:
            continue
        if stored.record.schedule.is_extra(trial.repeat):
            spent_s -= trial.wall_s
            continue
        tail_s = _tail_s(trial)
        if tail_s >= _WORTH_SAVING_S:
            tails_s[Work(trial.case_id, trial.workload_id)] += tail_s
            rounds_with_tails[trial.case_id].add(trial.round)

    rounds = max((trial.round for trial in stored.trials), default=1)
    round_s = (spent_s - sum(tails_s.values())) / rounds
    for work, tail_s in tails_s.items():
        if work not in short:
            round_s += tail_s / len(rounds_with_tails[work.case_id])
    return round_s
