"""The ranking of the cases in words: which measured fastest, and whether that can be believed.

A case is a model with its device and settings. Cases are ranked by each headline figure of their kind of
model, such as decode speed and time to first token, and `key` names such a figure. The contenders are the
cases without an error that ran the same workloads. A `Rank` is a sentence's position in the conclusion.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, compare_summaries, ranked_by
from ovbench.analysis.catalogue import headlines, main_key, metric_of
from ovbench.analysis.comparison import MARGIN, Comparison
from ovbench.analysis.row_names import condition_marks
from ovbench.analysis.statistics import widened_confidence
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.schema.finding import bends_timings
from ovbench.schema.text import counted

# These conditions change the wait for the first token, and not the speed after it.
_FIRST_TOKEN_CONDITIONS = {"warm cache", "client clock"}
_NOUN_BY_SETTING = {
    "label": "model",
    "host": "machine",
    "device": "device",
    "weights": "weight format",
    "threads": "number of threads",
}
_VERDICT_WORDS = {"faster": "higher", "same": "the same", "slower": "lower", "inconclusive": "undecided"}
_HOW_TO_DECIDE = "Measure again with more --rounds, or on a quieter machine."


class _Wording(NamedTuple):
    sentence: str
    title: str
    """A short form for a chart, which claims no more than the sentence."""
    needs_more_rounds: bool = False


def lead_statements(subject: Subject) -> Iterator[Statement]:
    """Say for each headline figure which case leads. Statements after the first are cut if room is short."""
    rank = Rank.SPEED
    previous_obstacle = None
    has_advised = False
    for key in headlines(subject.analysed.record.kind):
        ranking = ranked_by(subject.contenders, key)
        if len(ranking) < 2:
            continue
        obstacle = obstacle_to_ranking(ranking, key)
        title = _title_without_a_lead(ranking, key)
        if obstacle is None:
            text, title, needs_more_rounds = _describe_lead(ranking, key)
            if needs_more_rounds and not has_advised:
                text += f" {_HOW_TO_DECIDE}"
                has_advised = True
        elif obstacle == previous_obstacle:
            text = f"{_best_against_second(ranking, key)}, with the same doubt."
        else:
            text = f"{_best_against_second(ranking, key)}, but that is not certain, since {obstacle}."
        yield Statement(rank, text, title=title, question=_question(ranking))
        rank = Rank.FURTHER_SPEED
        previous_obstacle = obstacle


def speed_statements(
    subject: Subject, in_words: Callable[[Analysed, CaseSummary], str]
) -> Iterator[Statement]:
    """Where there is no ranking, state the speed of the first few cases. `in_words` makes each sentence."""
    if len(subject.contenders) > 1:
        return
    summaries = subject.error_free or subject.summaries
    for number, summary in enumerate(summaries[:MOST_NAMED], start=1):
        # The last of a full list is left out where the conclusion has no room for it.
        rank = Rank.SPEED if number < MOST_NAMED else Rank.FURTHER_SPEED
        yield Statement(rank, in_words(subject.analysed, summary))


def trade_statements(subject: Subject) -> Iterator[Statement]:
    """Say what each weight format gains in speed and memory against the format of its baseline.

    Each format is represented by its fastest case. Of several baseline formats, only the first is reported.
    """
    key = main_key(subject.analysed.record.kind)
    fastest_by_weights: dict[str | None, CaseSummary] = {}
    for summary in ranked_by(subject.contenders, key):
        fastest_by_weights.setdefault(summary.first["weights"], summary)

    clauses_by_base: dict[str, list[str]] = defaultdict(list)
    for summary in subject.contenders:
        is_fastest = fastest_by_weights.get(summary.first["weights"]) is summary
        if not is_fastest or summary.baseline is None:
            continue
        base = fastest_by_weights.get(summary.baseline.first["weights"])
        if base is None or base is summary:
            continue
        if comparison := compare_summaries(base, summary, key, subject.confidence):
            gain = gain_in_words(summary, base, comparison)
            clauses_by_base[base.short_name].append(f"{summary.short_name} {gain}")

    if clauses_by_base:
        first_base = next(iter(clauses_by_base))
        clauses = clauses_by_base[first_base][:MOST_NAMED]
        yield Statement(Rank.TRADE, f"Against {first_base}, {'; '.join(clauses)}.")


def baseline_statements(subject: Subject) -> Iterator[Statement]:
    """Say how many cases are faster or slower than a baseline that the user chose.

    Nothing is said with fewer than three contenders, or if there is an obstacle to ranking them.
    """
    if not subject.baseline_chosen or len(subject.contenders) < 3:
        return
    kind = subject.analysed.record.kind
    key = main_key(kind)
    compared = [summary for summary in subject.contenders if key in summary.comparisons]
    bases = [summary.baseline for summary in compared if summary.baseline]
    if not compared or obstacle_to_ranking([*compared, *bases], key):
        return
    verdicts: Counter[str] = Counter(summary.comparisons[key].verdict for summary in compared)
    counts = []
    for verdict, word in _VERDICT_WORDS.items():
        if verdicts[verdict]:
            counts.append(f"{word} in {counted(verdicts[verdict], 'case')}")
    names = joined_names(base.short_name for base in bases)
    # A faster case is called "higher", which would be wrong beside the name of a time.
    speed = headlines(kind)[key].word if metric_of(key).better == "higher" else "speed"
    yield Statement(Rank.BASELINE, f"Against the baseline, {names}, {speed} is {', '.join(counts)}.")


def obstacle_to_ranking(summaries: Sequence[CaseSummary], key: str) -> str | None:
    """Say why these cases cannot be ranked by a figure, or return None if they can.

    A timing warning about any of the cases counts, since a disturbed case may really be the fastest.
    """
    headline = headlines(summaries[0].kind).get(key)
    harmless: set[str] = set()
    if headline and not headline.waits_for_the_prompt:
        harmless = _FIRST_TOKEN_CONDITIONS
    condition_sets = set()
    for summary in summaries:
        conditions = frozenset(condition_marks(summary.first))
        condition_sets.add(conditions - harmless)
    if len(condition_sets) > 1:
        all_conditions = sorted(set().union(*condition_sets))
        return f"the cases were not measured alike ({', '.join(all_conditions)})"

    codes = []
    for summary in summaries:
        codes += [code for code in summary.warnings if bends_timings(code)]
    if codes:
        return f"the figures carry a warning ({joined_names(codes)})"

    if any(summary.is_estimated(key) for summary in summaries):
        return "some figures are estimates"
    return None


def gain_in_words(summary: CaseSummary, base: CaseSummary, comparison: Comparison) -> str:
    """Return a clause such as "has 1.60 times the speed in 70% of the memory", against the case `base`."""
    clause = f"has {comparison.speed_up:.2f} times the speed"
    if comparison.verdict == "inconclusive":
        clause += " (inconclusive)"
    memory_mb = summary.row_with_highest("peak_rss_mb")["peak_rss_mb"]
    base_memory_mb = base.row_with_highest("peak_rss_mb")["peak_rss_mb"]
    if memory_mb and base_memory_mb:
        clause += f" in {memory_mb / base_memory_mb:.0%} of the memory"
    return clause


def _figure_with_unit(summary: CaseSummary, key: str) -> str:
    metric = metric_of(key)
    return f"{metric.show(summary.figure(key))} {metric.unit}"


def _best_against_second(ranking: Sequence[CaseSummary], key: str) -> str:
    """Return a clause that gives the figures of the first two cases, without claiming that they differ."""
    best, second = ranking[:2]
    words = headlines(best.kind)[key]
    figures = f"{_figure_with_unit(best, key)} against {_figure_with_unit(second, key)}"
    return f"{best.name} measured {words.best}, {figures} for {second.short_name}"


def _question(ranking: Sequence[CaseSummary]) -> str:
    """Return the question that a ranking answers, by the first setting whose value no two cases share."""
    for key, noun in _NOUN_BY_SETTING.items():
        values = {summary.first[key] for summary in ranking}
        if len(values) == len(ranking):
            return f"Which {noun} is fastest?"
    return "Which case is fastest?"


def _title_without_a_lead(ranking: Sequence[CaseSummary], key: str) -> str:
    metric = metric_of(key)
    figures = metric.show_range([summary.leads[key][key] for summary in ranking])
    return f"{metric.title} is {figures}, and no case is shown to lead"


def _describe_lead(ranking: Sequence[CaseSummary], key: str) -> _Wording:
    """Compare the first case with every other, and claim that it leads only if it is faster than each."""
    best, *rivals = ranking
    figure = _figure_with_unit(best, key)
    words = headlines(best.kind)[key]
    no_lead_title = _title_without_a_lead(ranking, key)

    # The claim has to hold against all rivals at once, so each interval is wider (Bonferroni).
    confidence = widened_confidence(len(rivals))
    comparisons = []
    without_interval = []
    level = []
    undecided = []
    for rival in rivals:
        comparison = compare_summaries(rival, best, key, confidence)
        if comparison is None or comparison.half_width is None:
            without_interval.append(rival.short_name)
            continue
        comparisons.append(comparison)
        if comparison.verdict == "same":
            level.append(rival.short_name)
        elif comparison.verdict != "faster":
            undecided.append((rival, comparison))

    if without_interval:
        from_whom = f" from {joined_names(without_interval)}" if comparisons else ""
        doubt = f"a single process cannot show a difference{from_whom}"
        return _Wording(f"{_best_against_second(ranking, key)}, but {doubt}.", no_lead_title)

    if undecided:
        return _Wording(_undecided_lead(best, undecided, key), no_lead_title, needs_more_rounds=True)
    if level:
        names = joined_names([best.name, *level])
        short_names = joined_names([best.short_name, *level])
        are_level = f"are level on {words.best}: about {figure}"
        return _Wording(f"{names} {are_level}, within {MARGIN:.0%}.", f"{short_names} {are_level}")

    second = rivals[0]
    lead = comparisons[0]
    second_name = f"the next, {second.short_name}" if len(rivals) > 1 else second.short_name
    sentence = (
        f"{best.name} {words.claim}: {figure}, {lead.speed_up:.2f} times as fast as {second_name} "
        f"({lead.interval_in_words}{_unpaired_remark(best, second, lead)})."
    )
    return _Wording(sentence, f"{best.short_name} {words.claim}: {figure}")


def _undecided_lead(best: CaseSummary, undecided: Sequence[tuple[CaseSummary, Comparison]], key: str) -> str:
    """Say that the lead over these rivals is open, and how wide the interval against the nearest one is.

    The figures may be far apart, so this must not read as if the cases were equal.
    """
    nearest, comparison = undecided[0]
    sentence = (
        f"{_best_against_second([best, nearest], key)}, but the run was too noisy or too short to decide: "
        f"it may be {comparison.speed_up_low:.2f} to {comparison.speed_up_high:.2f} times as fast "
        f"({comparison.confidence_in_words} interval)."
    )
    if others := [rival.short_name for rival, _ in undecided[1:]]:
        sentence += f" Its lead over {joined_names(others)} is open too."
    return sentence


def _unpaired_remark(summary: CaseSummary, other: CaseSummary, comparison: Comparison) -> str:
    """Return a remark if two cases were not measured side by side, and otherwise an empty text."""
    if summary.first["host"] != other.first["host"]:
        return "; on different machines"
    if not comparison.paired:
        return "; measured at different times"
    return ""
