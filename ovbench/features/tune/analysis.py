"""The answer of a tuning run. The gain rests on the final rounds alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ovbench.analysis.metrics import headlines
from ovbench.analysis.noise import BUDGET_TOO_SMALL
from ovbench.analysis.rows import Row
from ovbench.analysis.statistics import CONFIDENCE, SpeedUp, ratio_of, speed_up_of
from ovbench.features.tune.candidates import Candidate, Rejection, Yardstick, arithmetic, assess, question
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import RunRecord, Stored, Tuning
from ovbench.schema.text import counted

FEWEST_FINAL_ROUNDS = 4

LOOPING_PROMPTS = Code(
    "looping-prompts",
    "info",
    "figures",
    "In `tune`, the defaults loop on some prompts, which the gain then leaves out. A warning where they loop"
    " on all, since prompt lookup cannot be judged.",
    "Tune on prompts like the application's.",
)


@dataclass(frozen=True)
class Gain:
    speed_up: SpeedUp
    defaults: float
    tuned: float
    rounds: int


@dataclass(frozen=True)
class Tuned:
    tuning: Tuning
    yardstick: Yardstick
    candidates: dict[str, Candidate]
    gains: dict[str, Gain]
    """Of the choice over the defaults, by metric."""
    fault: Rejection | None
    """What the final rounds found wrong with the choice."""
    winner: Literal["tuned", "defaults"] | None
    """None where the run has not come so far."""
    winning_row: Row | None

    @property
    def choice(self) -> Candidate | None:
        return self.candidates[self.tuning.final.chosen_id] if self.tuning.final else None

    @property
    def gain(self) -> Gain | None:
        return self.gains.get(self.tuning.aim.key)


def without_the_search(stored: Stored) -> Stored:
    """What rows and findings are made of. The fastest of many timings is flattered, so those stay out."""
    record, tuning = stored.record, stored.record.tuning
    if not tuning:
        return stored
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


def verdict(stored: Stored, rows: Sequence[Row]) -> Tuned | None:
    """`rows` are those without the search."""
    if not (tuning := stored.record.tuning):
        return None
    yardstick, candidates = assess(stored)
    tuned = Tuned(tuning, yardstick, candidates, {}, None, None, None)
    if not tuning.final:
        is_over = tuning.settled and bool(yardstick.counted)
        return replace(tuned, winner="defaults", winning_row=rows[0]) if is_over else tuned
    usual, ours = (
        [row for row in rows if row.case_id == key]
        for key in (tuning.final.defaults_id, tuning.final.tuned_id)
    )
    tuned = replace(
        tuned, gains=dict(_gains(usual, ours, yardstick, stored.record)), fault=yardstick.fault(ours)
    )
    if not tuned.fault and (not tuned.gain or tuned.gain.speed_up.low is None):
        return tuned
    if not tuned.fault and tuned.gain and tuned.gain.speed_up.verdict == "faster":
        return replace(tuned, winner="tuned", winning_row=ours[0])
    return replace(tuned, winner="defaults", winning_row=usual[0] if usual else None)


def tuning_findings(tuned: Tuned | None, record: RunRecord) -> Iterator[Finding]:
    if not tuned:
        return
    yardstick, rounds = tuned.yardstick, tuned.gain.rounds if tuned.gain else 0
    if yardstick.looping:
        prompts = ", ".join(f'"{row["workload"]}"' for row in yardstick.looping[:4])
        yield LOOPING_PROMPTS.at("info" if yardstick.can_judge_lookup else "warning").finding(
            f"With the defaults, {counted(len(yardstick.looping), 'answer')} looped ({prompts}), "
            "which would flatter prompt lookup. "
            + ("The gain leaves such prompts out." if yardstick.can_judge_lookup else "It was not tried."),
            "Tune on prompts like those that the application will get.",
        )
    cut_short = not tuned.tuning.settled if not tuned.tuning.final else rounds < FEWEST_FINAL_ROUNDS
    if record.status == "complete" and cut_short and yardstick.counted and not tuned.fault:
        yield BUDGET_TOO_SMALL.finding(
            f"The budget allowed {counted(len(tuned.candidates), 'candidate')} and "
            f"{counted(rounds, 'final round')}.",
            "Go on with --resume and a larger --budget, or tune on fewer or shorter prompts.",
            rounds=rounds,
            rounds_needed=FEWEST_FINAL_ROUNDS,
        )


def _gains(
    usual: Sequence[Row], ours: Sequence[Row], yardstick: Yardstick, record: RunRecord
) -> Iterator[tuple[str, Gain]]:
    assert record.tuning
    theirs = {question(row): row for row in usual if question(row) in yardstick.counted}
    alike = [(theirs[question(row)], row) for row in ours if question(row) in theirs]
    for key in dict.fromkeys([record.tuning.aim.key, *headlines()]):
        if pairs := [(a, b) for a, b in alike if a[key] and b[key]]:
            ratio = ratio_of(pairs, key, CONFIDENCE, paired=True, alternated=record.schedule.alternated)
            yield key, Gain(speed_up_of(ratio, key), ratio.a, ratio.b, min(ratio.rounds))
