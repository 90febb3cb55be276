"""Work out the verdict of a tuning run from its stored trials.

A search times and scores candidates, each a set of changes to the default settings, and chooses one. Final
rounds then measure that choice against the defaults afresh. The gain rests on the final rounds alone.
The two finalists are the choice and the defaults, which get new case ids for those rounds.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.noise import BUDGET_TOO_SMALL
from ovbench.analysis.rows import SpeedRow
from ovbench.features.tune.candidates import Baseline, Candidate, Rejection, arithmetic, assess, prompt_turn
from ovbench.schema.finding import Code, Finding, Severity
from ovbench.schema.record import Final, RunRecord, Stored, Tuning
from ovbench.schema.text import counted

FEWEST_FINAL_ROUNDS = 4
_MOST_NAMED_PROMPTS = 4

LOOPING_PROMPTS = Code(
    "looping-prompts",
    severity="info",
    symptom="figures",
    cause="With the default settings, the model loops on some of the prompts of `tune`, so the gain leaves "
    "those out. If it loops on all of them, this is a warning, and prompt lookup is not tried.",
    cure="Tune on prompts like those that the application will get.",
)


@dataclass(frozen=True)
class Tuned:
    """The outcome of a tuning run, as far as it has come."""

    tuning: Tuning
    baseline: Baseline
    candidates: dict[str, Candidate]
    """The candidates that the search tried, by case id."""
    gains: dict[str, Comparison] = field(default_factory=dict)
    """The choice compared with the defaults in the final rounds, by metric."""
    fault: Rejection | None = None
    """What the final rounds found wrong with the choice."""
    winner: Literal["tuned", "defaults"] | None = None
    """The settings to use, or None if the run has not come far enough to tell."""
    winning_row: SpeedRow | None = None
    """A row that was measured with the winner's settings."""

    @property
    def choice(self) -> Candidate | None:
        """The candidate that went into the final rounds, if they have begun."""
        if not self.tuning.final:
            return None
        return self.candidates[self.tuning.final.chosen_id]

    @property
    def gain(self) -> Comparison | None:
        """The final rounds' comparison in the metric that the user wants to improve."""
        return self.gains.get(self.tuning.aim.key)

    def search_speed_up(self, candidate: Candidate) -> float | None:
        """Return how many times as fast as the defaults a candidate seemed in the search, if it was timed."""
        if not candidate.gains:
            return None
        defaults = self.candidates[self.tuning.defaults_id]
        return math.exp(statistics.fmean(candidate.gains) - statistics.fmean(defaults.gains))

    def search_ranking(self) -> list[Candidate]:
        """Sort the candidates by how fast they seemed in the search, with the untimed ones last."""
        return sorted(
            self.candidates.values(), key=lambda candidate: self.search_speed_up(candidate) or 0, reverse=True
        )


def without_the_search(stored: Stored) -> Stored:
    """Keep only the trials that rows and findings are made of: the final rounds, or else the defaults.

    The fastest of many noisy timings is biased, so the search's timings stay out. Its quality scores are
    kept, and go to the finalists that they hold for.
    """
    record = stored.record
    tuning = record.tuning
    assert tuning
    if tuning.final:
        shown_ids = {tuning.final.defaults_id, tuning.final.tuned_id}
        score_owners = _score_owners(stored, tuning.defaults_id, tuning.final)
    else:
        shown_ids = {tuning.defaults_id}
        score_owners = {tuning.defaults_id: tuning.defaults_id}

    trials = []
    for trial in stored.trials:
        is_score = trial.workload_id in record.exams
        if is_score and trial.case_id in score_owners:
            trials.append(trial.model_copy(update={"case_id": score_owners[trial.case_id]}))
        elif not is_score and trial.case_id in shown_ids:
            trials.append(trial)
    model_findings = [finding for finding in record.model_findings if shown_ids & set(finding.case_ids)]
    return Stored(record.model_copy(update={"model_findings": tuple(model_findings)}), tuple(trials))


def _score_owners(stored: Stored, defaults_id: str, final: Final) -> dict[str, str]:
    """Map the search's case ids to those of the finalists that their quality scores hold for.

    A score holds for all the candidates that agree in `arithmetic`, the changes that can move a probability.
    """
    _, candidates = assess(stored)
    chosen_arithmetic = arithmetic(candidates[final.chosen_id].changes)
    owners = {}
    for case_id, candidate in candidates.items():
        if arithmetic(candidate.changes) == chosen_arithmetic:
            owners[case_id] = final.tuned_id
    owners[defaults_id] = final.defaults_id
    return owners


def outcome_of(stored: Stored, rows: Sequence[SpeedRow]) -> Tuned:
    """Decide the winner. `stored` has every trial, and `rows` are made from `without_the_search`.

    The choice wins only if the final rounds show it to be faster, and find no fault with it. There is no
    winner if the search was cut short before any final round, or if those rounds are too few for an interval.
    """
    tuning = stored.record.tuning
    assert tuning
    baseline, candidates = assess(stored)
    tuned = Tuned(tuning, baseline, candidates)
    if not tuning.final:
        if tuning.settled and baseline.counted:
            # The search ended without a challenger.
            return replace(tuned, winner="defaults", winning_row=rows[0])
        return tuned

    default_rows = [row for row in rows if row.case_id == tuning.final.defaults_id]
    tuned_rows = [row for row in rows if row.case_id == tuning.final.tuned_id]
    gains = _final_gains(default_rows, tuned_rows, baseline, tuning.aim.key)
    tuned = replace(tuned, gains=gains, fault=baseline.fault(tuned_rows))
    if not tuned.fault:
        if not tuned.gain or tuned.gain.half_width is None:
            # There are too few rounds for an interval, and so for a verdict.
            return tuned
        if tuned.gain.verdict == "faster":
            return replace(tuned, winner="tuned", winning_row=tuned_rows[0])
    winning_row = default_rows[0] if default_rows else None
    return replace(tuned, winner="defaults", winning_row=winning_row)


def _final_gains(
    default_rows: Sequence[SpeedRow], tuned_rows: Sequence[SpeedRow], baseline: Baseline, aim_key: str
) -> dict[str, Comparison]:
    """Compare the two finalists on the prompts that count, in the aim's metric and each headline metric."""
    defaults_by_turn = {prompt_turn(row): row for row in default_rows}
    row_pairs = []
    for tuned_row in tuned_rows:
        turn = prompt_turn(tuned_row)
        if turn in baseline.counted and turn in defaults_by_turn:
            row_pairs.append((defaults_by_turn[turn], tuned_row))
    gains = {}
    for key in dict.fromkeys([aim_key, *headlines()]):
        measured_pairs = [(before, after) for before, after in row_pairs if before[key] and after[key]]
        if measured_pairs:
            gains[key] = compare_rows(measured_pairs, key)
    return gains


def tuning_findings(tuned: Tuned, record: RunRecord) -> Iterator[Finding]:
    """Report the prompts on which the defaults loop, and a budget that ended the run too early."""
    if tuned.baseline.looping:
        yield _looping_prompts(tuned.baseline)
    rounds = min(tuned.gain.rounds) if tuned.gain else 0
    was_cut_short = not tuned.tuning.settled
    if tuned.tuning.final:
        was_cut_short = rounds < FEWEST_FINAL_ROUNDS
    if record.status == "complete" and was_cut_short and tuned.baseline.counted and not tuned.fault:
        yield BUDGET_TOO_SMALL.finding(
            f"The budget allowed {counted(len(tuned.candidates), 'candidate')} and "
            f"{counted(rounds, 'final round')}.",
            rounds=rounds,
            rounds_needed=FEWEST_FINAL_ROUNDS,
        )


def _looping_prompts(baseline: Baseline) -> Finding:
    severity: Severity
    if baseline.can_judge_lookup:
        severity = "info"
        consequence = "The gain leaves such prompts out."
    else:
        severity = "warning"
        consequence = "It was not tried."
    answers = counted(len(baseline.looping), "answer")
    prompts = ", ".join(f'"{row["workload"]}"' for row in baseline.looping[:_MOST_NAMED_PROMPTS])
    return LOOPING_PROMPTS.with_severity(severity).finding(
        f"With the defaults, {answers} looped ({prompts}), which would flatter prompt lookup. {consequence}"
    )
