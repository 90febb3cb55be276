"""The ranking of the cases in words: who measured fastest, and whether that can be believed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, compare_summaries, ranked_by
from ovbench.analysis.catalogue import headlines, main_key, metric_of
from ovbench.analysis.comparison import MARGIN, Comparison
from ovbench.analysis.row_names import conditions
from ovbench.analysis.statistics import widened_confidence
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.schema.finding import bends_timings
from ovbench.schema.text import counted

# These change the wait for the first token, and not the speed after it.
_BEFORE_THE_FIRST_TOKEN = {"warm cache", "client clock"}
_VARIED = {
    "label": "model",
    "host": "machine",
    "device": "device",
    "weights": "weight format",
    "threads": "number of threads",
}
_VERDICT_WORDS = {"faster": "higher", "same": "the same", "slower": "lower", "inconclusive": "undecided"}


def lead_statements(subject: Subject) -> Iterator[Statement]:
    """Say for each headline figure which case leads."""
    rank = Rank.SPEED
    earlier_obstacle = None
    for key in headlines(subject.analysed.record.kind):
        ranking = ranked_by(subject.contenders, key)
        if len(ranking) < 2:
            continue
        obstacle = obstacle_to_ranking(ranking, key)
        title = _title_without_a_lead(ranking, key)
        if obstacle is None:
            text, title = _lead(ranking, key)
        elif obstacle == earlier_obstacle:
            text = f"{_measured(ranking, key)}, with the same doubt."
        else:
            text = f"{_measured(ranking, key)}, but that is not certain, since {obstacle}."
        yield Statement(rank, text, title=title, question=_question(ranking))
        rank = Rank.FURTHER_SPEED
        earlier_obstacle = obstacle


def speed_statements(
    subject: Subject, in_words: Callable[[Analysed, CaseSummary], str]
) -> Iterator[Statement]:
    """Let a pipeline put each case's speed in words, where there is no ranking."""
    if len(subject.contenders) > 1:
        return
    for number, summary in enumerate((subject.sound or subject.summaries)[:MOST_NAMED]):
        rank = Rank.SPEED if number < MOST_NAMED - 1 else Rank.FURTHER_SPEED
        yield Statement(rank, in_words(subject.analysed, summary))


def trade_statements(subject: Subject) -> Iterator[Statement]:
    """Say what each weight format gives, by its fastest case."""
    key = main_key(subject.analysed.record.kind)
    fastest = {summary.first["weights"]: summary for summary in reversed(ranked_by(subject.contenders, key))}
    clauses_by_base: dict[str, list[str]] = defaultdict(list)
    for summary in subject.contenders:
        if fastest.get(summary.first["weights"]) is not summary or summary.baseline is None:
            continue
        base = fastest.get(summary.baseline.first["weights"])
        if base is None or base is summary:
            continue
        if comparison := compare_summaries(base, summary, key, subject.confidence):
            gain = gain_in_words(summary, base, comparison)
            clauses_by_base[base.short_name].append(f"{summary.short_name} {gain}")
    for name, clauses in list(clauses_by_base.items())[:1]:
        yield Statement(Rank.TRADE, f"Against {name}, {'; '.join(clauses[:MOST_NAMED])}.")


def baseline_statements(subject: Subject) -> Iterator[Statement]:
    """Count the verdicts against a baseline that the user chose."""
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
    speed = headlines(kind)[key].word if metric_of(key).better == "higher" else "speed"
    yield Statement(Rank.BASELINE, f"Against the baseline, {names}, {speed} is {', '.join(counts)}.")


def obstacle_to_ranking(summaries: Sequence[CaseSummary], key: str) -> str | None:
    """Say why these cases cannot be ranked. Any case counts, since a disturbed one may be the fastest."""
    headline = headlines(summaries[0].kind).get(key)
    harmless = _BEFORE_THE_FIRST_TOKEN if headline and not headline.waits_for_the_prompt else set()
    ways = {frozenset(conditions(summary.first)) - harmless for summary in summaries}
    if len(ways) > 1:
        return f"the cases were not measured alike ({', '.join(sorted(set().union(*ways)))})"
    if codes := [code for summary in summaries for code in summary.warnings if bends_timings(code)]:
        return f"the figures carry a warning ({joined_names(codes)})"
    if any(summary.is_estimated(key) for summary in summaries):
        return "some figures are estimates"
    return None


def gain_in_words(summary: CaseSummary, base: CaseSummary, comparison: Comparison) -> str:
    clause = f"has {comparison.speed_up:.2f} times the speed"
    if comparison.verdict == "inconclusive":
        clause += " (inconclusive)"
    memory_mb = summary.at_its_most("peak_rss_mb")["peak_rss_mb"]
    base_memory_mb = base.at_its_most("peak_rss_mb")["peak_rss_mb"]
    if memory_mb and base_memory_mb:
        clause += f" in {memory_mb / base_memory_mb:.0%} of the memory"
    return clause


def _figure(summary: CaseSummary, key: str) -> str:
    return f"{metric_of(key).show(summary.figure(key))} {metric_of(key).unit}"


def _measured(ranking: Sequence[CaseSummary], key: str) -> str:
    best, second = ranking[:2]
    figures = f"{_figure(best, key)} against {_figure(second, key)}"
    return f"{best.name} measured {headlines(best.kind)[key].best}, {figures} for {second.short_name}"


def _question(ranking: Sequence[CaseSummary]) -> str:
    for key, noun in _VARIED.items():
        if len({summary.first[key] for summary in ranking}) == len(ranking):
            return f"Which {noun} is fastest?"
    return "Which case is fastest?"


def _title_without_a_lead(ranking: Sequence[CaseSummary], key: str) -> str:
    metric = metric_of(key)
    figures = metric.show_range([summary.leads[key][key] for summary in ranking])
    return f"{metric.title} is {figures}, and no case is shown to lead"


def _lead(ranking: Sequence[CaseSummary], key: str) -> tuple[str, str]:
    """Give the sentence, and a title that claims no more."""
    no_lead = _title_without_a_lead(ranking, key)
    best, *rivals = ranking
    figure = _figure(best, key)
    words = headlines(best.kind)[key]
    comparisons = []
    unsure = []
    for rival in rivals:
        comparison = compare_summaries(rival, best, key, widened_confidence(len(rivals)))
        if comparison is None or comparison.reach is None:
            unsure.append(rival.short_name)
        else:
            comparisons.append((rival, comparison))
    if unsure:
        against = f" from {joined_names(unsure)}" if comparisons else ""
        return f"{_measured(ranking, key)}, but a single process cannot show a difference{against}.", no_lead
    close = [(rival.short_name, comparison.verdict) for rival, comparison in comparisons]
    close = [(name, verdict) for name, verdict in close if verdict != "faster"]
    close_names = [name for name, _ in close]
    if close and all(verdict == "same" for _, verdict in close):
        names = joined_names([best.name, *close_names])
        level = f"are level on {words.best}: about {figure}"
        short_names = joined_names([best.short_name, *close_names])
        return f"{names} {level}, within {MARGIN:.0%}.", f"{short_names} {level}"
    if close:
        names = joined_names(close_names)
        return f"{best.name} measured {words.best}, {figure}, but cannot be told apart from {names}.", no_lead
    second, lead = comparisons[0]
    rival_name = f"the next, {second.short_name}" if len(rivals) > 1 else second.short_name
    text = (
        f"{best.name} {words.claim}: {figure}, {lead.speed_up:.2f} times as fast as {rival_name} "
        f"({lead.interval_in_words}{_apart(best, second, lead)})."
    )
    return text, f"{best.short_name} {words.claim}: {figure}"


def _apart(summary: CaseSummary, other: CaseSummary, comparison: Comparison) -> str:
    if summary.first["host"] != other.first["host"]:
        return "; on different machines"
    return "" if comparison.paired else "; measured at different times"
