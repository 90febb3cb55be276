"""Which of the scored cases to ship: the fastest whose output is sound and whose loss is within the limit."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Row
from ovbench.analysis.standings import Standing, compare_standings
from ovbench.analysis.statistics import widened_confidence
from ovbench.features.quality.analysis import quality_of
from ovbench.features.quality.change import Change, change_from, change_from_reference
from ovbench.report.subject import Subject
from ovbench.schema.finding import spoils_output
from ovbench.schema.record import Aim

SPEED_KEY = "decode_tok_s"


@dataclass(frozen=True, eq=False)
class Choice:
    """A case that could be shipped."""

    name: str
    short_name: str
    row: Row
    scores: Row | None
    standing: Standing | None = None
    """None where nothing was timed."""
    loss: Change | None = None
    fault: str | None = None
    """What is wrong with its output."""

    @property
    def speed(self) -> float:
        return (self.standing and self.standing.figure(SPEED_KEY)) or 0.0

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
    """Those with sound output and a loss within the limit, the fastest first."""
    level: Sequence[Choice]
    """The fastest of those, and each that is not surely slower."""

    @property
    def chosen(self) -> Choice | None:
        return min(self.level, key=lambda choice: choice.size_mb, default=None)


def recommend(subject: Subject) -> Recommendation | None:
    """Give None where there is nothing to choose between."""
    # A tuning run has an answer of its own.
    if subject.analysed.record.tuning:
        return None
    choices = _on_one_text(_timed_choices(subject) or _untimed_choices(subject))
    scored = {choice: choice.scores for choice in choices if choice.scores}
    if len(scored) < 2:
        return None
    best = min(scored, key=lambda choice: scored[choice]["bits_per_byte"])
    references = {scores["reference_perplexity"] and scores["reference"] for scores in scored.values()}
    has_reference = len(references) == 1 and None not in references
    judged = {}
    for choice in choices:
        loss = None
        if choice.scores and has_reference:
            loss = change_from_reference(choice.scores)
        elif choice.scores:
            loss = change_from(choice.scores, scored[best])
        judged[choice] = replace(choice, loss=loss, fault=_fault(subject, choice, best))
    limit = _limit(subject)
    allowed = [choice for choice in judged.values() if not choice.fault and choice.is_within(limit)]
    allowed.sort(key=lambda choice: choice.speed, reverse=True)
    level = _level_with_the_fastest(allowed)
    return Recommendation(list(judged.values()), limit, judged[best], has_reference, allowed, level)


def speed_against(choice: Choice, other: Choice, confidence: float) -> Comparison | None:
    if not choice.standing or not other.standing:
        return None
    return compare_standings(other.standing, choice.standing, SPEED_KEY, confidence)


def _limit(subject: Subject) -> float:
    plans = [result.record.plan for result in subject.analysed.results.values()]
    asked = [subject.max_quality_loss, *(plan.max_quality_loss for plan in plans if plan)]
    return next(filter(None, asked), Aim().max_quality_loss)


def _timed_choices(subject: Subject) -> list[Choice]:
    choices = []
    for standing in subject.standings:
        if standing.ranked:
            scores = quality_of(subject.analysed, standing, "perplexity")
            choices.append(Choice(standing.name, standing.short_name, standing.first, scores, standing))
    return choices if sum(choice.scores is not None for choice in choices) > 1 else []


def _untimed_choices(subject: Subject) -> list[Choice]:
    rows = [row for row in subject.analysed.of_kind("quality") if row["perplexity"]]
    name, short_name = case_namer(rows), case_namer(rows, short=True)
    return [Choice(name(row), short_name(row), row, row) for row in rows]


def _on_one_text(choices: Sequence[Choice]) -> list[Choice]:
    """Scores compare only on one text, so those on any but the most used one do not count."""
    texts = Counter(choice.scores["text_id"] for choice in choices if choice.scores)
    kept = []
    for choice in choices:
        is_of_another = choice.scores and choice.scores["text_id"] != texts.most_common(1)[0][0]
        kept.append(replace(choice, scores=None) if is_of_another else choice)
    return kept


def _fault(subject: Subject, choice: Choice, best: Choice) -> str | None:
    if choice.row.place in subject.faulty:
        return "fails or gives wrong output"
    rows = subject.analysed.rows_of_case(choice.row)
    if codes := [code for row in rows for code in row["warnings"] if spoils_output(code)]:
        return f"gives wrong output ({codes[0]})"
    # A loop that the best case has too lies with the model, not with what the cases differ in.
    if _looping_work(subject, choice) - _looping_work(subject, best):
        return "loops"
    return None


def _looping_work(subject: Subject, choice: Choice) -> set[tuple[str, int]]:
    rows = subject.analysed.rows_of_case(choice.row)
    return {(row["workload"], row["turn"]) for row in rows if row["answer_loop_period"]}


def _level_with_the_fastest(by_speed: Sequence[Choice]) -> list[Choice]:
    level = list(by_speed[:1])
    for rival in by_speed[1:]:
        lead = speed_against(by_speed[0], rival, widened_confidence(len(by_speed) - 1))
        if lead is None or lead.verdict != "faster":
            level.append(rival)
    return level
