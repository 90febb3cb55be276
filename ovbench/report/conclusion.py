"""The result in three sentences. It says who measured fastest, and whether that can be believed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import headlines, main_key, metric_of
from ovbench.analysis.names import case_namer, conditions
from ovbench.analysis.standings import Standing, speed_up
from ovbench.analysis.statistics import MARGIN, SpeedUp, widened_confidence
from ovbench.schema.finding import bends_timings
from ovbench.schema.text import counted

if TYPE_CHECKING:
    from ovbench.report.contents import Report

MOST_NAMED = 3
_MOST_SENTENCES = 3


def conclude(report: "Report") -> list[str]:
    analysed, standings, parts = report.analysed, report.standings, report.analysed.parts
    trust = list(_trust(analysed))
    if own := [sentence for part in parts for sentence in part.own_conclusion(report)]:
        return [*own, *trust]
    faulty, contenders = _faulty(analysed), contenders_of(report)
    sound = [one for one in standings if (one.first["host"], one.first["case"]) not in faulty]
    if len(contenders) > 1:
        leads = list(_leads(contenders))
        speed, later = leads[:1], leads[1:]
    else:
        described = (sound or standings)[:MOST_NAMED]
        said = [text for one in described for part in parts for text in part.speed_in_words(analysed, one)]
        speed, later = said[:2], said[2:]
    left_out = [*_left_out(analysed, standings, contenders, faulty)] if len(standings) > 1 or faulty else []
    extra = [sentence for part in parts for sentence in part.extra_sentences(report)]
    if not standings:
        return [*([*left_out, *extra] or ["No trial was finished."]), *trust]
    trade = list(_trade(analysed, contenders))
    needed = [
        *(sentence for part in parts for sentence in part.answer(report) if sound),
        # Where no case is sound, that comes before any figure.
        *([*speed, *left_out] if sound else [*left_out, *speed]),
        *trade,
        *(sentence for part in parts for sentence in part.output_in_words(analysed)),
        *(_against_baseline(contenders) if report.baseline_chosen and len(contenders) > 2 else []),
    ]
    room = max(0, _MOST_SENTENCES - len(needed) - len(trust))
    return [*needed, *(later if trade else [*extra, *later])[:room], *trust][:_MOST_SENTENCES]


def contenders_of(report: "Report") -> list[Standing]:
    """The cases that did the shared work without an error."""
    faulty = _faulty(report.analysed)
    return [
        one for one in report.standings if one.ranked and (one.first["host"], one.first["case"]) not in faulty
    ]


def _faulty(analysed: Analysed) -> set[tuple[str, str]]:
    errors = {key for finding in analysed.findings if finding.severity == "error" for key in finding.rows}
    return {(row["host"], row["case"]) for row in analysed.rows if row["id"] in errors}


def joined_names(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > MOST_NAMED:
        distinct[MOST_NAMED - 1 :] = [f"{len(distinct) - MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), distinct[-1]]))


def ranked_by(standings: Sequence[Standing], key: str) -> list[Standing]:
    known = [one for one in standings if key in one.leads]
    return sorted(known, key=lambda one: one.leads[key][key], reverse=metric_of(key).better == "higher")


def _leads(contenders: Sequence[Standing]) -> Iterator[str]:
    told = None
    for key in headlines(contenders[0].kind):
        if len(ranking := ranked_by(contenders, key)) < 2:
            continue
        if obstacle := _obstacle(ranking, key):
            doubt = (
                "with the same doubt" if obstacle == told else f"but that is not certain, since {obstacle}"
            )
            yield f"{_measured(ranking, key)}, {doubt}."
        else:
            yield _lead(ranking, key)
        told = obstacle


def _trade(analysed: Analysed, contenders: Sequence[Standing]) -> Iterator[str]:
    """What each weight format gives and costs, by its fastest case."""
    key = main_key(analysed.record.kind)
    fastest = {one.first["weights"]: one for one in reversed(ranked_by(contenders, key))}
    clauses: dict[str, list[str]] = defaultdict(list)
    for one in (one for one in contenders if fastest.get(one.first["weights"]) is one):
        base = one.baseline and fastest.get(one.baseline.first["weights"])
        if not base or base is one or not (gain := speed_up(one, base, key)):
            continue
        gain = one.speed_ups.get(key, gain) if base is one.baseline else gain
        memory = [each.at_its_most("peak_rss_mb")["peak_rss_mb"] for each in (one, base)]
        costs = [cost for part in analysed.parts for cost in part.cost_in_words(analysed, one, base)]
        clauses[base.short_name].append(
            f"{one.short_name} has {gain.times:.2f} times the speed"
            + " (inconclusive)" * (gain.verdict == "inconclusive")
            + (f" in {memory[0] / memory[1]:.0%} of the memory" if all(memory) else "")
            + "".join(f", for {cost}" for cost in costs)
        )
    for name, own in list(clauses.items())[:1]:
        yield f"Against {name}, {'; '.join(own[:MOST_NAMED])}."


def _figure(standing: Standing, key: str) -> str:
    return f"{metric_of(key).show(standing.figure(key))} {metric_of(key).unit}"


def _measured(ranking: Sequence[Standing], key: str) -> str:
    best, second = ranking[:2]
    figures = f"{_figure(best, key)} against {_figure(second, key)}"
    return f"{best.name} measured {headlines(best.kind)[key].best}, {figures} for {second.short_name}"


def _lead(ranking: Sequence[Standing], key: str) -> str:
    best, *rest = ranking
    figure, words = _figure(best, key), headlines(best.kind)[key]
    gains = [speed_up(best, other, key, widened_confidence(len(rest))) for other in rest]
    close = [
        (other, gain) for other, gain in zip(rest, gains, strict=True) if not gain or gain.verdict != "faster"
    ]
    if unsure := [other.short_name for other, gain in close if not gain or gain.low is None]:
        against = f" from {joined_names(unsure)}" if len(unsure) < len(rest) else ""
        return f"{_measured(ranking, key)}, but a single process cannot show a difference{against}."
    if close and all(gain and gain.verdict == "same" for _, gain in close):
        names = joined_names([best.name, *(other.short_name for other, _ in close)])
        return f"{names} are level on {words.best}: about {figure}, within {MARGIN:.0%}."
    if close or not gains[0]:
        names = joined_names(other.short_name for other, _ in close)
        return f"{best.name} measured {words.best}, {figure}, but cannot be told apart from {names}."
    rival = f"the next, {rest[0].short_name}" if len(rest) > 1 else rest[0].short_name
    return (
        f"{best.name} {words.claim}: {figure}, {gains[0].times:.2f} times as fast as {rival} "
        f"(95% interval {gains[0].low:.2f} to {gains[0].high:.2f}{_apart(best, rest[0], gains[0])})."
    )


def _apart(one: Standing, other: Standing, gain: SpeedUp) -> str:
    if one.first["host"] != other.first["host"]:
        return "; on different machines"
    return "" if gain.paired else "; measured at different times"


def _obstacle(ranking: Sequence[Standing], key: str) -> str | None:
    """Any case counts, since one that was disturbed may in truth be the fastest."""
    # The cache and a client's clock change the wait for the first token, not the speed after it.
    harmless = set() if key == "ttft_ms" else {"warm cache", "client clock"}
    ways = {frozenset(conditions(one.first)) - harmless for one in ranking}
    if len(ways) > 1:
        return f"the cases were not measured alike ({', '.join(sorted(set().union(*ways)))})"
    if codes := [code for one in ranking for code in one.warnings if bends_timings(code)]:
        return f"the figures carry a warning ({joined_names(codes)})"
    if any(one.is_estimated(key) for one in ranking):
        return "some figures are estimates"
    return None


def _against_baseline(contenders: Sequence[Standing]) -> list[str]:
    key = main_key(contenders[0].kind)
    compared = [one for one in contenders if one.baseline and key in one.speed_ups]
    bases = [one.baseline for one in compared if one.baseline]
    if not compared or _obstacle([*compared, *bases], key):
        return []
    verdicts = [one.speed_ups[key].verdict for one in compared]
    wording = {"faster": "higher", "same": "the same", "slower": "lower", "inconclusive": "undecided"}
    counts = [
        f"{word} in {counted(verdicts.count(verdict), 'case')}"
        for verdict, word in wording.items()
        if verdict in verdicts
    ]
    names = joined_names(one.short_name for one in bases)
    speed = "decode speed" if key == "decode_tok_s" else "speed"
    return [f"Against the baseline, {names}, {speed} is {', '.join(counts)}."]


def _left_out(
    analysed: Analysed,
    standings: Sequence[Standing],
    contenders: Sequence[Standing],
    faulty: set[tuple[str, str]],
) -> Iterator[str]:
    name = case_namer(row.values for row in analysed.rows)
    if broken := [name(row.values) for row in analysed.rows if (row["host"], row["case"]) in faulty]:
        yield f"{joined_names(broken)} failed or gave wrong output" + (
            ", and took no part in the ranking." if len(contenders) > 1 else "; see the findings."
        )
    if other := [one.name for one in standings if not one.ranked]:
        if len(contenders) > 1:
            yield f"{joined_names(other)} ran other prompts or lengths, and took no part in the ranking."
        else:
            yield "The cases ran different prompts or lengths, so they are not ranked."


def _trust(analysed: Analysed) -> Iterator[str]:
    counts = [
        f"{counted(len(codes), severity)} ({joined_names(codes)})"
        for severity in ("error", "warning")
        if (codes := [finding.code for finding in analysed.findings if finding.severity == severity])
    ]
    if counts:
        yield f"Read the findings before quoting these figures: {' and '.join(counts)}."
