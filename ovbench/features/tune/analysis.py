"""The answer of a tuning run. The gain rests on the final rounds alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.noise import BUDGET_TOO_SMALL
from ovbench.analysis.rows import SpeedRow
from ovbench.features.tune.candidates import Baseline, Candidate, Rejection, arithmetic, assess, prompt_turn
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import RunRecord, Stored, Tuning
from ovbench.schema.text import counted

FEWEST_FINAL_ROUNDS = 4

LOOPING_PROMPTS = Code(
    "looping-prompts",
    "info",
    "figures",
    "With the default settings, the model loops on some of the prompts of `tune`, so the gain leaves those "
    "out. If it loops on all of them, this is a warning, and prompt lookup is not tried.",
    "Tune on prompts like those that the application will get.",
)


@dataclass(frozen=True)
class Tuned:
    tuning: Tuning
    baseline: Baseline
    candidates: dict[str, Candidate]
    gains: dict[str, Comparison] = field(default_factory=dict)
    """Of the choice over the defaults, by metric."""
    fault: Rejection | None = None
    """What the final rounds found wrong with the choice."""
    winner: Literal["tuned", "defaults"] | None = None
    """None where the run has not come so far."""
    winning_row: SpeedRow | None = None

    @property
    def choice(self) -> Candidate | None:
        return self.candidates[self.tuning.final.chosen_id] if self.tuning.final else None

    @property
    def gain(self) -> Comparison | None:
        return self.gains.get(self.tuning.aim.key)


def without_the_search(stored: Stored) -> Stored:
    """What rows and findings are made of. The fastest of many timings is flattered, so those stay out."""
    record, tuning = stored.record, stored.record.tuning
    assert tuning
    shown, scored_as = {tuning.defaults_id}, {tuning.defaults_id: tuning.defaults_id}
    if final := tuning.final:
        candidates = assess(stored)[1]
        chosen = arithmetic(candidates[final.chosen_id].changes)
        shown = {final.defaults_id, final.tuned_id}
        scored_as = {
            key: final.tuned_id for key, one in candidates.items() if arithmetic(one.changes) == chosen
        }
        scored_as[tuning.defaults_id] = final.defaults_id
    trials = [
        trial.model_copy(update={"case_id": scored_as[trial.case_id]}) if is_score else trial
        for trial in stored.trials
        for is_score in [trial.workload_id in record.exams]
        if trial.case_id in (scored_as if is_score else shown)
    ]
    about_shown = tuple(each for each in record.model_findings if shown.intersection(each.case_ids))
    return Stored(record.model_copy(update={"model_findings": about_shown}), tuple(trials))


def outcome_of(stored: Stored, rows: Sequence[SpeedRow]) -> Tuned:
    """`rows` are those without the search."""
    tuning = stored.record.tuning
    assert tuning
    baseline, candidates = assess(stored)
    tuned = Tuned(tuning, baseline, candidates)
    if not tuning.final:
        is_over = tuning.settled and bool(baseline.counted)
        return replace(tuned, winner="defaults", winning_row=rows[0]) if is_over else tuned
    usual = [row for row in rows if row.case_id == tuning.final.defaults_id]
    ours = [row for row in rows if row.case_id == tuning.final.tuned_id]
    gains = dict(_gains(usual, ours, baseline, tuning.aim.key))
    tuned = replace(tuned, gains=gains, fault=baseline.fault(ours))
    if not tuned.fault:
        if not tuned.gain or tuned.gain.reach is None:
            return tuned
        if tuned.gain.verdict == "faster":
            return replace(tuned, winner="tuned", winning_row=ours[0])
    return replace(tuned, winner="defaults", winning_row=usual[0] if usual else None)


def tuning_findings(tuned: Tuned, record: RunRecord) -> Iterator[Finding]:
    baseline, rounds = tuned.baseline, min(tuned.gain.rounds) if tuned.gain else 0
    if baseline.looping:
        prompts = ", ".join(f'"{row["workload"]}"' for row in baseline.looping[:4])
        yield LOOPING_PROMPTS.at("info" if baseline.can_judge_lookup else "warning").finding(
            f"With the defaults, {counted(len(baseline.looping), 'answer')} looped ({prompts}), "
            "which would flatter prompt lookup. "
            + ("The gain leaves such prompts out." if baseline.can_judge_lookup else "It was not tried."),
        )
    cut_short = not tuned.tuning.settled if not tuned.tuning.final else rounds < FEWEST_FINAL_ROUNDS
    if record.status == "complete" and cut_short and baseline.counted and not tuned.fault:
        yield BUDGET_TOO_SMALL.finding(
            f"The budget allowed {counted(len(tuned.candidates), 'candidate')} and "
            f"{counted(rounds, 'final round')}.",
            rounds=rounds,
            rounds_needed=FEWEST_FINAL_ROUNDS,
        )


def _gains(
    usual: Sequence[SpeedRow], ours: Sequence[SpeedRow], baseline: Baseline, aim_key: str
) -> Iterator[tuple[str, Comparison]]:
    theirs = {prompt_turn(row): row for row in usual if prompt_turn(row) in baseline.counted}
    alike = [(theirs[prompt_turn(row)], row) for row in ours if prompt_turn(row) in theirs]
    for key in dict.fromkeys([aim_key, *headlines()]):
        if pairs := [(a, b) for a, b in alike if a[key] and b[key]]:
            yield key, compare_rows(pairs, key)
