"""Put the recommendation of which case to ship into sentences, for the conclusion, the JSON and a chart.

A candidate is a case that could be shipped, and its loss is its rise in perplexity. It is allowed if that
loss is within the limit and it has no fault. `chosen` is the candidate to ship, and `best` scored best.
A fault rules a candidate out. Its `flaws` are its bad answers, which do so only if another has fewer.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ovbench.analysis.comparison import Comparison
from ovbench.features.quality.change import Change
from ovbench.features.quality.recommendation import (
    SPEED_KEY,
    Candidate,
    Recommendation,
    compare_speeds,
    fastest_first,
    recommend,
)
from ovbench.report.ranking import gain_in_words, obstacle_to_ranking
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject


def recommendation_statements(subject: Subject) -> Iterator[Statement]:
    """Yield the recommendation for a report's conclusion, one sentence at a time, if there is one."""
    if recommendation := recommend(subject):
        for reason in _reasons(subject, recommendation):
            yield Statement(Rank.RECOMMENDATION, reason, question="Which case should be shipped?")


def recommendation_json(subject: Subject) -> dict[str, Any]:
    """Return the "recommendation" entry of --json. Its case and host are null if no case is allowed."""
    recommendation = recommend(subject)
    if not recommendation:
        return {"recommendation": None}
    values: dict[str, Any] = {
        "case": None,
        "host": None,
        "reasons": list(_reasons(subject, recommendation)),
        "max_quality_loss": recommendation.limit,
    }
    if chosen := recommendation.chosen:
        values["case"] = chosen.row["case"]
        values["host"] = chosen.row["host"]
    return {"recommendation": values}


def recommendation_title(recommendation: Recommendation) -> str:
    """Sum the recommendation up in one line, for the title of a chart."""
    if chosen := recommendation.chosen:
        return f"Ship {chosen.short_name}: {_why_chosen(recommendation, chosen)}"
    return f"No case has {_requirements(recommendation)}"


def _reasons(subject: Subject, recommendation: Recommendation) -> Iterator[str]:
    """Yield every sentence of the recommendation, the verdict first."""
    if chosen := recommendation.chosen:
        yield f"Ship {chosen.name}: it is {_why_chosen(recommendation, chosen)}."
        if chosen.flaws:
            yield f"It {chosen.flaws[0]}, but no case within that limit has fewer bad answers."
        yield from _gain_and_loss(subject, recommendation, chosen)
        yield from _comparisons_with_allowed(recommendation, chosen)
    else:
        yield f"None can be recommended: no case has {_requirements(recommendation)}."
    yield from _ruled_out_sentences(recommendation)
    yield from _scope_caveats(subject, recommendation)


def _requirements(recommendation: Recommendation) -> str:
    """Word what a case had to have, such as "sound output and a perplexity within 2% of the best"."""
    base = "the reference's" if recommendation.has_reference else "the best"
    low_perplexity = f"a perplexity within {100 * recommendation.limit:g}% of {base}"
    if not recommendation.is_timed:
        return low_perplexity
    if recommendation.chosen and recommendation.chosen.flaws:
        return low_perplexity
    return f"sound output and {low_perplexity}"


def _why_chosen(recommendation: Recommendation, chosen: Candidate) -> str:
    """Word what sets the chosen case apart, such as "the fastest case with ..."."""
    if chosen.flaws:
        distinction = "the best choice"
    elif len(recommendation.allowed) == 1:
        distinction = "the only case"
    elif not recommendation.is_timed:
        distinction = "the smallest case"
    elif len(recommendation.not_surely_slower) > 1 or _why_speeds_are_uncertain(recommendation):
        distinction = "the best choice"
    else:
        distinction = "the fastest case"
    return f"{distinction} with {_requirements(recommendation)}"


def _why_speeds_are_uncertain(recommendation: Recommendation) -> str | None:
    """Say what stands in the way of ranking the allowed cases by speed, or return None if nothing does."""
    summaries = [candidate.summary for candidate in recommendation.allowed if candidate.summary]
    if len(summaries) < 2:
        return None
    return obstacle_to_ranking(summaries, SPEED_KEY)


def _gain_and_loss(subject: Subject, recommendation: Recommendation, chosen: Candidate) -> Iterator[str]:
    """Say what speed the chosen case gains over the one that scored best, and what perplexity it costs."""
    best = recommendation.best
    loss = chosen.loss
    assert loss
    comparison = compare_speeds(chosen, best, subject.confidence)
    if chosen is not best and comparison and chosen.summary and best.summary:
        gain = gain_in_words(chosen.summary, best.summary, comparison)
        than = "the reference" if recommendation.has_reference else ""
        yield f"Against {best.short_name}, it {gain}, for {loss.in_words(than)}."
    elif chosen is not best or recommendation.has_reference:
        yield f"It has {loss.in_words(_loss_base_name(recommendation))}."
    if loss.high is not None and loss.high > recommendation.limit:
        yield "That interval reaches past the limit, which a longer --text would settle."


def _loss_base_name(recommendation: Recommendation) -> str:
    """Name what the losses are measured from."""
    if recommendation.has_reference:
        return "the reference"
    return recommendation.best.short_name


def _comparisons_with_allowed(recommendation: Recommendation, chosen: Candidate) -> Iterator[str]:
    """Say how the chosen case stands against its nearest rival in speed, and against the smallest case."""
    if not chosen.summary:
        yield "Speed and answers were not compared."
        return
    confidence = recommendation.confidence
    tied = recommendation.tied
    tied_rivals = [rival for rival in tied if rival is not chosen]
    # These measured too far behind for a tie, but the timings do not prove that they are slower.
    behind = [rival for rival in recommendation.not_surely_slower if rival not in tied]

    if tied_rivals and (comparison := compare_speeds(chosen, tied_rivals[0], confidence)):
        yield _tie_sentence(chosen, tied_rivals[0], comparison)
    elif behind and (comparison := compare_speeds(chosen, behind[0], confidence)):
        yield (
            f"Its lead over {behind[0].short_name} is not certain ({_speed_up_in_words(comparison)}), "
            "which more --rounds would settle."
        )

    smallest = min(recommendation.allowed, key=lambda candidate: candidate.size_mb)
    if _is_known_to_be_smaller(smallest, chosen) and smallest not in behind:
        comparison = compare_speeds(smallest, chosen, confidence)
        if comparison:
            yield f"{smallest.short_name} is smaller, but has {comparison.speed_up:.2f} times the speed."
    if obstacle := _why_speeds_are_uncertain(recommendation):
        yield f"The speeds are not certain, since {obstacle}."


def _tie_sentence(chosen: Candidate, rival: Candidate, comparison: Comparison) -> str:
    if _is_known_to_be_smaller(chosen, rival):
        speeds = f"It is smaller than {rival.short_name}, and their speeds"
    else:
        speeds = f"Its speed and that of {rival.short_name}"
    return f"{speeds} cannot be told apart ({_speed_up_in_words(comparison)})."


def _is_known_to_be_smaller(candidate: Candidate, other: Candidate) -> bool:
    # An unknown size is infinite.
    return candidate.size_mb < other.size_mb < math.inf


def _speed_up_in_words(comparison: Comparison) -> str:
    return f"{comparison.speed_up:.2f} times as fast, {comparison.interval_in_words}"


def _ruled_out_sentences(recommendation: Recommendation) -> Iterator[str]:
    """Say why cases are not allowed, the fastest first. Cases with the same reason share a sentence."""
    names_by_reason = defaultdict(list)
    for candidate in fastest_first(recommendation.candidates):
        reasons = []
        if candidate.fault:
            reasons.append(candidate.fault)
        if not candidate.loss:
            reasons.append("has no score on that text")
        elif not candidate.is_within(recommendation.limit):
            reasons.append(_excess_loss_in_words(recommendation, candidate.loss))
        if reasons:
            names_by_reason[" and ".join(reasons)].append(candidate.short_name)

    for reason, names in list(names_by_reason.items())[:MOST_NAMED]:
        verdict = "are ruled out: each" if len(names) > 1 else "is ruled out: it"
        yield f"{joined_names(names)} {verdict} {reason}."


def _excess_loss_in_words(recommendation: Recommendation, loss: Change) -> str:
    """Word a loss that is over the limit, to follow "it"."""
    words = f"has {loss.in_words(_loss_base_name(recommendation))}"
    # Rounded as it is shown, the loss would seem to be within the limit.
    if round(loss.share, 3) <= recommendation.limit:
        words += ", just over the limit"
    if loss.low is not None and loss.low <= recommendation.limit:
        words += ", though a longer --text might show it to be within the limit"
    return words


def _scope_caveats(subject: Subject, recommendation: Recommendation) -> Iterator[str]:
    """Warn where the timings come from several machines, or only some rows were selected."""
    hosts = {candidate.row["host"] for candidate in recommendation.candidates if candidate.summary}
    if len(hosts) > 1:
        yield "The cases ran on different machines. To choose for one, give report --where host=NAME."
    if selection := subject.analysed.selection:
        yield f"Only the rows with {' and '.join(selection)} were considered."
