"""Which of the scored cases to ship: the fastest whose output is sound and whose loss is within the limit."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ovbench.analysis.case_summaries import CaseSummary, compare_summaries
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Row
from ovbench.analysis.statistics import widened_confidence
from ovbench.features.quality.analysis import quality_of
from ovbench.features.quality.change import Change, change_by_way_of, change_from, change_from_reference
from ovbench.report.subject import Subject
from ovbench.schema.finding import spoils_output
from ovbench.schema.record import Aim

SPEED_KEY = "decode_tok_s"
# A larger lead is no tie, even where too few rounds were run to show it.
_LARGEST_TIE = 1.1
_MOSTLY_REPEATS = 0.5


@dataclass(frozen=True, eq=False)
class Choice:
    """A case that could be shipped."""

    name: str
    short_name: str
    row: Row
    scores: Row | None
    summary: CaseSummary | None = None
    """None where nothing was timed."""
    loss: Change | None = None
    fault: str | None = None
    """What rules it out, other than its loss."""
    flaws: Sequence[str] = ()
    """What is wrong with each of its bad answers."""

    @property
    def speed(self) -> float:
        return (self.summary and self.summary.figure(SPEED_KEY)) or 0.0

    @property
    def size_mb(self) -> float:
        return self.row["size_mb"] or math.inf

    def is_within(self, limit: float) -> bool:
        return self.loss is not None and self.loss.share <= limit


@dataclass(frozen=True)
class Recommendation:
    choices: Sequence[Choice]
    limit: float
    best: Choice
    """The one that scored best. Without a reference, each loss is from it."""
    has_reference: bool
    allowed: Sequence[Choice]
    """Those without a fault and with a loss within the limit, the fastest first."""

    @property
    def is_timed(self) -> bool:
        return any(choice.summary for choice in self.choices)

    @cached_property
    def undecided(self) -> list[Choice]:
        """The fastest of the allowed cases, and each that is not surely slower."""
        undecided = list(self.allowed[:1])
        for rival in self.allowed[1:]:
            lead = speed_against(self.allowed[0], rival, widened_confidence(len(self.allowed) - 1))
            if lead is None or lead.verdict != "faster":
                undecided.append(rival)
        return undecided

    @property
    def level(self) -> list[Choice]:
        """The cases whose speeds cannot be told apart from the highest."""
        return [choice for choice in self.undecided if _LARGEST_TIE * choice.speed >= self.allowed[0].speed]

    @property
    def chosen(self) -> Choice | None:
        return min(self.level, key=lambda choice: choice.size_mb, default=None)


def recommend(subject: Subject) -> Recommendation | None:
    """Give None where there is nothing to choose between."""
    # A tuning run has an answer of its own.
    if subject.analysed.record.tuning:
        return None
    choices = _on_one_text(_choices(subject))
    scored = {choice: choice.scores for choice in choices if choice.scores}
    if len(scored) < 2:
        return None
    best = min(scored, key=lambda choice: scored[choice]["bits_per_byte"])
    with_reference = [scores for scores in scored.values() if scores["reference_perplexity"]]
    has_reference = len({scores["reference"] for scores in with_reference}) == 1
    judged = []
    for choice in choices:
        loss = None
        if choice.scores and has_reference:
            loss = change_from_reference(choice.scores) or change_by_way_of(choice.scores, with_reference[0])
        elif choice.scores:
            loss = change_from(choice.scores, scored[best])
        fault = _fault(subject, choice) or choice.fault
        judged.append(replace(choice, loss=loss, fault=fault, flaws=_flaws(subject, choice)))
    limit = _limit(subject)
    judged = _with_avoidable_flaws_as_faults(judged, limit)
    allowed = [choice for choice in judged if not choice.fault and choice.is_within(limit)]
    allowed.sort(key=lambda choice: choice.speed, reverse=True)
    return Recommendation(judged, limit, judged[choices.index(best)], has_reference, allowed)


def speed_against(choice: Choice, other: Choice, confidence: float) -> Comparison | None:
    if not choice.summary or not other.summary:
        return None
    return compare_summaries(other.summary, choice.summary, SPEED_KEY, confidence)


def _limit(subject: Subject) -> float:
    """Of results that were merged, the strictest limit holds."""
    plans = [result.record.plan for result in subject.analysed.results.values()]
    stored = [plan.max_quality_loss for plan in plans if plan and plan.max_quality_loss]
    return subject.max_quality_loss or min(stored, default=Aim().max_quality_loss)


def _choices(subject: Subject) -> list[Choice]:
    timed = _timed_choices(subject)
    scored = _scored_choices(subject)
    used_scores = [choice.scores.place for choice in timed if choice.scores]
    if len(used_scores) < 2:
        return scored
    # A case that cannot be ranked may still have the best score, from which the losses are measured.
    others = [choice for choice in scored if choice.row.place not in used_scores]
    return timed + [replace(choice, fault="was not timed like the others") for choice in others]


def _timed_choices(subject: Subject) -> list[Choice]:
    choices = []
    for summary in subject.summaries:
        if summary.ranked:
            scores = quality_of(subject.analysed, summary, "perplexity")
            choices.append(Choice(summary.name, summary.short_name, summary.first, scores, summary))
    return choices


def _scored_choices(subject: Subject) -> list[Choice]:
    rows = [row for row in subject.analysed.of_kind("quality") if row["perplexity"]]
    name = case_namer(rows)
    short_name = case_namer(rows, short=True)
    return [Choice(name(row), short_name(row), row, row) for row in rows]


def _on_one_text(choices: Sequence[Choice]) -> list[Choice]:
    """Scores compare only on one text, so those on any but the most used one do not count."""
    texts = Counter(choice.scores["text_id"] for choice in choices if choice.scores)
    kept = []
    for choice in choices:
        is_of_another = choice.scores and choice.scores["text_id"] != texts.most_common(1)[0][0]
        kept.append(replace(choice, scores=None) if is_of_another else choice)
    return kept


def _fault(subject: Subject, choice: Choice) -> str | None:
    if choice.row.place in subject.faulty:
        return "fails or gives wrong output"
    rows = subject.analysed.rows_of_case(choice.row)
    if codes := [code for row in rows for code in row["warnings"] if spoils_output(code)]:
        return f"gives wrong output ({codes[0]})"
    return None


def _flaws(subject: Subject, choice: Choice) -> list[str]:
    """Name what is wrong with each answer. Both modes give the same one, so it counts once."""
    flaws = {}
    for row in subject.analysed.rows_of_case(choice.row):
        answer = row["workload"], row["turn"]
        if row["answer_loop_period"]:
            flaws[answer] = "loops"
        elif (row["answer_repeat_4gram"] or 0) > _MOSTLY_REPEATS:
            flaws[answer] = "repeats itself"
        elif row["valid_share"] is not None and row["valid_share"] < 1:
            flaws[answer] = "gives invalid JSON"
    return list(flaws.values())


def _with_avoidable_flaws_as_faults(choices: Sequence[Choice], limit: float) -> list[Choice]:
    """As many bad answers as every good case has are the model's, and rule out none of them."""
    good = [choice for choice in choices if not choice.fault and choice.is_within(limit)]
    fewest = min(len(choice.flaws) for choice in good or choices)
    judged = []
    for choice in choices:
        has_more = not choice.fault and len(choice.flaws) > fewest
        judged.append(replace(choice, fault=choice.flaws[0]) if has_more else choice)
    return judged
