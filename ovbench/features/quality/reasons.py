"""The recommendation in words."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.statistics import widened_confidence
from ovbench.features.quality.change import Change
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
        if chosen.flaws:
            yield f"It {chosen.flaws[0]}, but no case within that limit has fewer bad answers."
        yield from _gain_and_loss(subject, recommendation, chosen)
        yield from _against_the_allowed(recommendation, chosen)
    else:
        yield f"None can be recommended: no case has {_demands(recommendation)}."
    yield from _ruled_out(recommendation)
    yield from _scope(subject, recommendation)


def _demands(recommendation: Recommendation) -> str:
    yardstick = "the reference's" if recommendation.has_reference else "the best"
    demand = f"a perplexity within {100 * recommendation.limit:g}% of {yardstick}"
    if not recommendation.is_timed:
        return demand
    if recommendation.chosen and recommendation.chosen.flaws:
        return demand
    return f"sound output and {demand}"


def _merit(recommendation: Recommendation) -> str:
    chosen = recommendation.chosen
    if chosen and chosen.flaws:
        place = "the best choice"
    elif len(recommendation.allowed) == 1:
        place = "the only case"
    elif not recommendation.is_timed:
        place = "the smallest case"
    elif len(recommendation.undecided) > 1 or _obstacle(recommendation):
        place = "the best choice"
    else:
        place = "the fastest case"
    return f"{place} with {_demands(recommendation)}"


def _obstacle(recommendation: Recommendation) -> str | None:
    summaries = [choice.summary for choice in recommendation.allowed if choice.summary]
    return obstacle_to_ranking(summaries, SPEED_KEY) if len(summaries) > 1 else None


def _gain_and_loss(subject: Subject, recommendation: Recommendation, chosen: Choice) -> Iterator[str]:
    best, loss = recommendation.best, chosen.loss
    assert loss
    comparison = speed_against(chosen, best, subject.confidence)
    if chosen is not best and comparison and chosen.summary and best.summary:
        gain = gain_in_words(chosen.summary, best.summary, comparison)
        than = "the reference" if recommendation.has_reference else ""
        yield f"Against {best.short_name}, it {gain}, for {loss.in_words(than)}."
    elif chosen is not best or recommendation.has_reference:
        yield f"It has {loss.in_words(_yardstick(recommendation))}."
    if loss.high is not None and loss.high > recommendation.limit:
        yield "That interval reaches past the limit, which a longer --text would settle."


def _yardstick(recommendation: Recommendation) -> str:
    return "the reference" if recommendation.has_reference else recommendation.best.short_name


def _against_the_allowed(recommendation: Recommendation, chosen: Choice) -> Iterator[str]:
    if not chosen.summary:
        yield "Speed and answers were not compared."
        return
    others = [choice for choice in recommendation.allowed if choice is not chosen]
    confidence = widened_confidence(len(others) or 1)
    level = [choice for choice in recommendation.level if choice is not chosen]
    behind = [choice for choice in recommendation.undecided if choice not in recommendation.level]
    if level and (comparison := speed_against(chosen, level[0], confidence)):
        yield f"{_tie(chosen, level[0])} cannot be told apart ({_with_interval(comparison)})."
    elif behind and (comparison := speed_against(chosen, behind[0], confidence)):
        yield (
            f"Its lead over {behind[0].short_name} is not certain ({_with_interval(comparison)}), "
            "which more --rounds would settle."
        )
    smallest = min(recommendation.allowed, key=lambda choice: choice.size_mb)
    is_smaller = smallest.size_mb < chosen.size_mb < math.inf
    if is_smaller and smallest not in behind and (comparison := speed_against(smallest, chosen, confidence)):
        yield f"{smallest.short_name} is smaller, but has {comparison.speed_up:.2f} times the speed."
    if obstacle := _obstacle(recommendation):
        yield f"The speeds are not certain, since {obstacle}."


def _tie(chosen: Choice, rival: Choice) -> str:
    if chosen.size_mb < rival.size_mb < math.inf:
        return f"It is smaller than {rival.short_name}, and their speeds"
    return f"Its speed and that of {rival.short_name}"


def _with_interval(comparison: Comparison) -> str:
    return f"{comparison.speed_up:.2f} times as fast, {comparison.interval_in_words}"


def _ruled_out(recommendation: Recommendation) -> Iterator[str]:
    """Cases that share a score and a fault are named together, the fastest first."""
    names_by_reason = defaultdict(list)
    for choice in sorted(recommendation.choices, key=lambda choice: choice.speed, reverse=True):
        reasons = [choice.fault] if choice.fault else []
        if not choice.loss:
            reasons.append("has no score on that text")
        elif not choice.is_within(recommendation.limit):
            reasons.append(_excess(recommendation, choice.loss))
        if reasons:
            names_by_reason[" and ".join(reasons)].append(choice.short_name)
    for reason, names in list(names_by_reason.items())[:MOST_NAMED]:
        verdict = "are ruled out: each" if len(names) > 1 else "is ruled out: it"
        yield f"{joined_names(names)} {verdict} {reason}."


def _excess(recommendation: Recommendation, loss: Change) -> str:
    words = f"has {loss.in_words(_yardstick(recommendation))}"
    if round(loss.share, 3) <= recommendation.limit:
        words += ", just over the limit"
    if loss.low is not None and loss.low <= recommendation.limit:
        words += ", though a longer --text might show it to be within the limit"
    return words


def _scope(subject: Subject, recommendation: Recommendation) -> Iterator[str]:
    if len({choice.row["host"] for choice in recommendation.choices if choice.summary}) > 1:
        yield "The cases ran on different machines. To choose for one, give report --where host=NAME."
    if subject.analysed.selection:
        yield f"Only the rows with {' and '.join(subject.analysed.selection)} were considered."
