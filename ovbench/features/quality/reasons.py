"""The recommendation in words."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ovbench.analysis.statistics import widened_confidence
from ovbench.features.quality.recommendation import (
    SPEED_KEY,
    Choice,
    Recommendation,
    recommend,
    speed_against,
)
from ovbench.report.ranking import gain_in_words, obstacle_to_ranking
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject


def recommendation_statements(subject: Subject) -> Iterator[Statement]:
    if recommendation := recommend(subject):
        for reason in _reasons(subject, recommendation):
            yield Statement(Rank.RECOMMENDATION, reason, question="Which case should be shipped?")


def recommendation_json(subject: Subject) -> dict[str, Any]:
    if not (recommendation := recommend(subject)):
        return {"recommendation": None}
    chosen = recommendation.chosen
    values = {
        "case": chosen and chosen.row["case"],
        "host": chosen and chosen.row["host"],
        "reasons": list(_reasons(subject, recommendation)),
        "max_quality_loss": recommendation.limit,
    }
    return {"recommendation": values}


def title_of(recommendation: Recommendation) -> str:
    if chosen := recommendation.chosen:
        return f"Ship {chosen.short_name}: {_merit(recommendation)}"
    return f"No case has {_demands(recommendation)}"


def _reasons(subject: Subject, recommendation: Recommendation) -> Iterator[str]:
    if chosen := recommendation.chosen:
        yield f"Ship {chosen.name}: it is {_merit(recommendation)}."
        yield from _gain_and_loss(subject, recommendation, chosen)
        yield from _against_the_allowed(recommendation, chosen)
    else:
        yield f"None can be recommended: no case has {_demands(recommendation)}."
    yield from _ruled_out(recommendation)


def _demands(recommendation: Recommendation) -> str:
    yardstick = "the reference's" if recommendation.has_reference else "the best"
    demand = f"a perplexity within {100 * recommendation.limit:g}% of {yardstick}"
    return f"sound output and {demand}" if recommendation.best.standing else demand


def _merit(recommendation: Recommendation) -> str:
    if len(recommendation.allowed) == 1:
        place = "the only case"
    elif not recommendation.best.standing:
        place = "the smallest case"
    elif len(recommendation.level) > 1 or _obstacle(recommendation):
        place = "the best choice"
    else:
        place = "the fastest case"
    return f"{place} with {_demands(recommendation)}"


def _obstacle(recommendation: Recommendation) -> str | None:
    standings = [choice.standing for choice in recommendation.allowed if choice.standing]
    return obstacle_to_ranking(standings, SPEED_KEY) if len(standings) > 1 else None


def _gain_and_loss(subject: Subject, recommendation: Recommendation, chosen: Choice) -> Iterator[str]:
    best, loss = recommendation.best, chosen.loss
    assert loss
    comparison = speed_against(chosen, best, subject.confidence)
    if chosen is not best and comparison and chosen.standing and best.standing:
        gain = gain_in_words(chosen.standing, best.standing, comparison)
        than = "the reference" if recommendation.has_reference else ""
        yield f"Against {best.short_name}, it {gain}, for {loss.in_words(than)}."
    elif chosen is not best or recommendation.has_reference:
        yield f"It has {loss.in_words(_yardstick(recommendation))}."
    if loss.high is not None and loss.high > recommendation.limit:
        yield "That interval reaches past the limit, which a longer --text would settle."


def _yardstick(recommendation: Recommendation) -> str:
    return "the reference" if recommendation.has_reference else recommendation.best.short_name


def _against_the_allowed(recommendation: Recommendation, chosen: Choice) -> Iterator[str]:
    if not chosen.standing:
        yield "Speed and answers were not compared."
        return
    others = [choice for choice in recommendation.allowed if choice is not chosen]
    confidence = widened_confidence(len(others) or 1)
    level = [choice for choice in recommendation.level if choice is not chosen]
    if level and (comparison := speed_against(chosen, level[0], confidence)):
        rival = level[0]
        advantage = "is smaller than" if chosen.size_mb < rival.size_mb else "is no larger than"
        yield (
            f"It {advantage} {rival.short_name}, and their speeds cannot be told apart "
            f"({comparison.speed_up:.2f} times as fast, {comparison.interval_in_words})."
        )
    smallest = min(recommendation.allowed, key=lambda choice: choice.size_mb)
    if smallest.size_mb < chosen.size_mb and (comparison := speed_against(smallest, chosen, confidence)):
        yield f"{smallest.short_name} is smaller, but has {comparison.speed_up:.2f} times the speed."
    if obstacle := _obstacle(recommendation):
        yield f"The speeds are not certain, since {obstacle}."


def _ruled_out(recommendation: Recommendation) -> Iterator[str]:
    """Cases that share a score and a fault are named together, the fastest first."""
    names_by_reason = defaultdict(list)
    for choice in sorted(recommendation.choices, key=lambda choice: choice.speed, reverse=True):
        reasons = [choice.fault] if choice.fault else []
        if not choice.loss:
            reasons.append("has no score on that text")
        elif not choice.is_within(recommendation.limit):
            reasons.append(f"has {choice.loss.in_words(_yardstick(recommendation))}")
        if reasons:
            names_by_reason[" and ".join(reasons)].append(choice.short_name)
    for reason, names in list(names_by_reason.items())[:MOST_NAMED]:
        verdict = "are ruled out: each" if len(names) > 1 else "is ruled out: it"
        yield f"{joined_names(names)} {verdict} {reason}."
