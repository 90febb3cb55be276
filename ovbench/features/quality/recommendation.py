"""Decide which of the scored cases to ship: the fastest with sound output and a loss within the limit.

A case's loss is its rise in perplexity over the reference model, or else over the case that scored best.
The limit is --max-quality-loss. A `Subject` is the analysed result that a report is about. A row's `place`
is its host and its case. A case is ranked by speed if it was timed on all the work that the cases share.
"""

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
from ovbench.features.quality.change import (
    Change,
    change_from,
    change_from_reference,
    change_from_reference_through,
)
from ovbench.report.subject import Subject
from ovbench.schema.finding import spoils_output
from ovbench.schema.record import Aim

SPEED_KEY = "decode_tok_s"
# A larger ratio of speeds is no tie, even where too few rounds were run to show it.
_LARGEST_TIED_RATIO = 1.1
# An answer repeats itself if more than this share of its 4-grams are repeats.
_MOST_REPEATED_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Candidate:
    """A case that could be shipped."""

    name: str
    short_name: str
    row: Row
    """The case's first speed row, or its quality row if it is not ranked by speed."""
    scores: Row | None
    """The case's quality row, or None if it has no perplexity on the text that is compared."""
    summary: CaseSummary | None = None
    """The case's timings, or None if it is not ranked by speed."""
    loss: Change | None = None
    fault: str | None = None
    """What rules it out other than its loss, worded to follow "it"."""
    flaws: Sequence[str] = ()
    """What is wrong with each of its bad answers, such as "loops"."""

    @property
    def speed(self) -> float:
        """The decode speed, or 0 if it is not known."""
        if not self.summary:
            return 0.0
        return self.summary.figure(SPEED_KEY) or 0.0

    @property
    def size_mb(self) -> float:
        """The model's size, or infinity if it is not known."""
        return self.row["size_mb"] or math.inf

    def is_within(self, limit: float) -> bool:
        """Tell whether the loss is known and no greater than `limit`."""
        return self.loss is not None and self.loss.share <= limit


@dataclass(frozen=True)
class Recommendation:
    """The judged candidates, narrowed in steps: `allowed`, `not_surely_slower`, `tied` and `chosen`."""

    candidates: Sequence[Candidate]
    limit: float
    best: Candidate
    """The candidate that scored best. Without a reference, each loss is measured from it."""
    has_reference: bool
    allowed: Sequence[Candidate]
    """The candidates without a fault and with a loss within the limit, the fastest first."""
    confidence: float
    """The level at which speeds are compared."""

    @property
    def is_timed(self) -> bool:
        return any(candidate.summary for candidate in self.candidates)

    @cached_property
    def not_surely_slower(self) -> list[Candidate]:
        """The fastest allowed candidate, and each other one that the timings do not show to be slower."""
        if not self.allowed:
            return []
        fastest, *rivals = self.allowed
        kept = [fastest]
        for rival in rivals:
            lead = compare_speeds(fastest, rival, self.confidence)
            if lead is None or lead.verdict != "faster":
                kept.append(rival)
        return kept

    @property
    def tied(self) -> list[Candidate]:
        """The candidates that are not surely slower than the fastest, and are also close to it in speed."""
        if not self.allowed:
            return []
        top_speed = self.allowed[0].speed
        return [rival for rival in self.not_surely_slower if _LARGEST_TIED_RATIO * rival.speed >= top_speed]

    @property
    def chosen(self) -> Candidate | None:
        """The candidate to ship, which is the smallest of the tied ones, or None if none is allowed."""
        return min(self.tied, key=lambda candidate: candidate.size_mb, default=None)


def recommend(subject: Subject) -> Recommendation | None:
    """Judge the cases of a result. Return None for a tuning run, or unless two were scored on one text."""
    # `ovbench tune` makes its own recommendation.
    if subject.analysed.record.tuning:
        return None
    candidates = _without_scores_on_other_texts(_candidates(subject))
    scores_of = {candidate: candidate.scores for candidate in candidates if candidate.scores}
    if len(scores_of) < 2:
        return None
    best = min(scores_of, key=lambda candidate: scores_of[candidate]["bits_per_byte"])
    referenced_rows = [scores for scores in scores_of.values() if scores["reference_perplexity"]]
    references = {scores["reference"] for scores in referenced_rows}
    # Merged results can have different references, and then none of them is used.
    has_reference = len(references) == 1

    judged = []
    for candidate in candidates:
        if not candidate.scores:
            loss = None
        elif has_reference:
            loss = _loss_from_reference(candidate.scores, referenced_rows[0])
        else:
            loss = change_from(candidate.scores, scores_of[best])
        fault = _output_fault(subject, candidate) or candidate.fault
        flaws = _answer_flaws(subject, candidate)
        judged.append(replace(candidate, loss=loss, fault=fault, flaws=flaws))

    limit = _loss_limit(subject)
    judged = _rule_out_avoidable_flaws(judged, limit)
    judged_best = judged[candidates.index(best)]
    allowed = fastest_first(_allowed(judged, limit))
    # The comparisons with all rivals hold together, and none is decided that the table calls inconclusive.
    rival_count = max(len(allowed) - 1, 1)
    confidence = max(widened_confidence(rival_count), subject.confidence)
    return Recommendation(judged, limit, judged_best, has_reference, allowed, confidence)


def fastest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.speed, reverse=True)


def compare_speeds(candidate: Candidate, base: Candidate, confidence: float) -> Comparison | None:
    """Return the speed-up of `candidate` over `base`, or None unless both were timed on the same work."""
    if not candidate.summary or not base.summary:
        return None
    return compare_summaries(base.summary, candidate.summary, SPEED_KEY, confidence)


def _allowed(candidates: Sequence[Candidate], limit: float) -> list[Candidate]:
    return [candidate for candidate in candidates if not candidate.fault and candidate.is_within(limit)]


def _loss_from_reference(scores: Row, referenced_row: Row) -> Change:
    """Return a case's own change from the reference, or else estimate it through a row that has one."""
    return change_from_reference(scores) or change_from_reference_through(scores, referenced_row)


def _loss_limit(subject: Subject) -> float:
    """Return the limit that the report was given, or else the strictest that a merged result stores."""
    if subject.max_quality_loss:
        return subject.max_quality_loss
    stored_limits = []
    for result in subject.analysed.results.values():
        plan = result.record.plan
        if plan and plan.max_quality_loss:
            stored_limits.append(plan.max_quality_loss)
    return min(stored_limits, default=Aim().max_quality_loss)


def _candidates(subject: Subject) -> list[Candidate]:
    """List the cases to choose from: with their timings if two timed cases have scores, else without."""
    timed = _timed_candidates(subject)
    scored = _scored_candidates(subject)
    used_places = [candidate.scores.place for candidate in timed if candidate.scores]
    if len(used_places) < 2:
        return scored
    # A case that cannot be ranked may still have the best score, from which the losses are measured.
    unranked = []
    for candidate in scored:
        if candidate.row.place not in used_places:
            unranked.append(replace(candidate, fault="was not timed like the others"))
    return timed + unranked


def _timed_candidates(subject: Subject) -> list[Candidate]:
    candidates = []
    for summary in subject.summaries:
        if summary.ranked:
            scores = quality_of(subject.analysed, summary, "perplexity")
            candidates.append(Candidate(summary.name, summary.short_name, summary.first, scores, summary))
    return candidates


def _scored_candidates(subject: Subject) -> list[Candidate]:
    rows = [row for row in subject.analysed.of_kind("quality") if row["perplexity"]]
    name_of = case_namer(rows)
    short_name_of = case_namer(rows, short=True)
    return [Candidate(name_of(row), short_name_of(row), row=row, scores=row) for row in rows]


def _without_scores_on_other_texts(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Drop the scores on any text but the most used one, since scores compare only on one text."""
    text_counts = Counter(candidate.scores["text_id"] for candidate in candidates if candidate.scores)
    main_text_id = max(text_counts, key=lambda text_id: text_counts[text_id], default=None)
    kept = []
    for candidate in candidates:
        if candidate.scores and candidate.scores["text_id"] != main_text_id:
            kept.append(replace(candidate, scores=None))
        else:
            kept.append(candidate)
    return kept


def _output_fault(subject: Subject, candidate: Candidate) -> str | None:
    """Say which finding rules a candidate out, or return None if none does."""
    if candidate.row.place in subject.places_with_errors:
        return "fails or gives wrong output"
    for row in subject.analysed.rows_of_case(candidate.row):
        for code in row["warnings"]:
            if spoils_output(code):
                return f"gives wrong output ({code})"
    return None


def _answer_flaws(subject: Subject, candidate: Candidate) -> list[str]:
    """Name what is wrong with each bad answer. A prompt that was run in both stop modes counts once."""
    flaws = {}
    for row in subject.analysed.rows_of_case(candidate.row):
        answer_key = (row["workload"], row["turn"])
        if row["answer_loop_period"]:
            flaws[answer_key] = "loops"
        elif (row["answer_repeat_4gram"] or 0) > _MOST_REPEATED_SHARE:
            flaws[answer_key] = "repeats itself"
        elif row["valid_share"] is not None and row["valid_share"] < 1:
            flaws[answer_key] = "gives invalid JSON"
    return list(flaws.values())


def _rule_out_avoidable_flaws(candidates: Sequence[Candidate], limit: float) -> list[Candidate]:
    """Give a fault to each candidate that has more bad answers than the allowed one with the fewest.

    Bad answers that every allowed case has are the model's own, and rule out none of them.
    """
    compared = _allowed(candidates, limit) or candidates
    fewest_flaws = min(len(candidate.flaws) for candidate in compared)
    judged = []
    for candidate in candidates:
        if not candidate.fault and len(candidate.flaws) > fewest_flaws:
            judged.append(replace(candidate, fault=candidate.flaws[0]))
        else:
            judged.append(candidate)
    return judged
