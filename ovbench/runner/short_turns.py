"""Which trials of a round can be short, so that the time goes into more processes."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ovbench.analysis.bursts import SLOW
from ovbench.analysis.profiles import SHORT_TOKENS
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.runner.pipeline import pipeline_for
from ovbench.schema.record import Stored
from ovbench.schema.trial import Generation, Trial

Work = tuple[str, str]
"""The ids of a case and of a workload."""

# A cost that comes only now and then needs a few trials to show itself.
_FEWEST_WHOLE_TRIALS = 3
_WORTH_SAVING_S = 1.0
_USUAL_PROCESS_SPREAD = 0.03


def short_work(rows: Sequence[SpeedRow]) -> set[Work]:
    """Find the long work of those cases whose whole trials ran so evenly that a start foretells the rest."""
    short: set[Work] = set()
    for case_rows in group_rows(filter(_can_be_short, rows), "case"):
        if _runs_evenly(case_rows) and not any(map(_has_a_slow_trial, case_rows)):
            short.update((row.case_id, row.workload_id) for row in case_rows)
    return short


def _time_after_the_start_s(trial: Trial) -> float:
    """Say what a short trial would have saved."""
    if trial.phase != "measured" or not isinstance(trial.payload, Generation):
        return 0
    times_ms = trial.payload.step_times_ms[SHORT_TOKENS - 1 :]
    if not times_ms:
        return 0
    return trial.wall_s * (times_ms[-1] - times_ms[0]) / trial.payload.e2e_ms


def _can_be_short(row: SpeedRow) -> bool:
    # A server has no fresh processes to gain.
    if not row.profile or not row.runs_in_worker:
        return False
    is_worth_it = row["tpot_ms"] * (row["output_tokens"] - SHORT_TOKENS) >= 1000 * _WORTH_SAVING_S
    return is_worth_it and pipeline_for(row.model_kind).has_short_trials(row.case, row.workload)


def _runs_evenly(case_rows: Iterable[SpeedRow]) -> bool:
    """Completing the short trials must add no more doubt than the processes' own speeds usually leave."""
    whole_trials = 0
    variance_ratios = []
    for row in case_rows:
        assert row.profile
        calm = [reading for reading in row.readings if "steps" not in reading.lost]
        whole_trials += sum(reading.trial.copy_of is None for reading in calm)
        of_completing = row.profile.scatter**2 / row.profile.processes
        of_processes = _USUAL_PROCESS_SPREAD**2 / (row["processes"] + 1)
        variance_ratios.append(of_completing / of_processes)
    return statistics.fmean(variance_ratios) <= 1 and whole_trials >= _FEWEST_WHOLE_TRIALS


def _has_a_slow_trial(row: SpeedRow) -> bool:
    """A slow trial that was not set aside is the model's own, and whole trials show how often that comes."""
    times_ms = [ms for reading in row.timed if (ms := reading.figures["tpot_ms"])]
    return max(times_ms) > SLOW * min(times_ms)


def expected_round_s(stored: Stored, spent_s: float, short: Collection[Work]) -> float:
    """Guess the time of the next round: that of the past ones, but for the ends of whole trials.

    What was made up for does not count, since that stops when the time is up.
    """
    ends_s: dict[Work, float] = defaultdict(float)
    whole_rounds = defaultdict(set)
    for trial in stored.trials:
        if trial.copy_of:
            continue
        if stored.record.schedule.is_extra(trial.repeat):
            spent_s -= trial.wall_s
        elif (end_s := _time_after_the_start_s(trial)) >= _WORTH_SAVING_S:
            ends_s[trial.case_id, trial.workload_id] += end_s
            whole_rounds[trial.case_id].add(trial.round)
    rounds = max((trial.round for trial in stored.trials), default=1)
    round_s = (spent_s - sum(ends_s.values())) / rounds
    for (case_id, workload_id), end_s in ends_s.items():
        if (case_id, workload_id) not in short:
            round_s += end_s / len(whole_rounds[case_id])
    return round_s
