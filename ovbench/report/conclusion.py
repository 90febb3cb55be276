"""The result in a few sentences. It names a winner only where the intervals and the findings allow one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.conditions import case_namer, conditions, marked
from ovbench.analysis.load.rows import curve_name, curves
from ovbench.analysis.metrics import METRICS
from ovbench.analysis.quality import QualityRow
from ovbench.analysis.ratios import SpeedUp
from ovbench.analysis.rows import Row
from ovbench.analysis.same_work import COMPARED_KEYS
from ovbench.analysis.standings import Standing, accuracy_exam, quality_of, speed_up
from ovbench.report.tuning import tuning_conclusion
from ovbench.schema.comparison import Criteria
from ovbench.schema.text import counted

_CLAIMS = {"decode_tok_s": "generates fastest", "ttft_ms": "starts answering soonest"}
_BESTS = {"decode_tok_s": "the highest decode speed", "ttft_ms": "the shortest time to first token"}
# Scatter is in the interval already, and neither varying text nor its quality bends a timing.
_HARMLESS_TO_A_RANKING = {
    *("unstable-timing", "budget-too-small", "nondeterministic-output", "guessing-changed-output"),
    *("quantization-damage", "unlike-tokenizers", "not-scored", "reference-worse", "few-items"),
}
_MOST_NAMED = 3


def conclude(analysed: Analysed, standings: Sequence[Standing], *, baseline_chosen: bool) -> list[str]:
    if analysed.tuned:
        disturbed = any(finding.code == "noisy-machine" for finding in analysed.findings)
        return [*tuning_conclusion(analysed.tuned, disturbed=disturbed), *_trust(analysed)]
    errors = {key for finding in analysed.findings if finding.severity == "error" for key in finding.rows}
    faulty = {(row["host"], row["case"]) for row in analysed.rows if row["id"] in errors}
    sound = [one for one in standings if (one.first["host"], one.first["case"]) not in faulty]
    contenders = [one for one in sound if one.ranked]
    if len(contenders) > 1:
        speed = list(_leads(contenders))
        speed += _against_baseline(contenders) if baseline_chosen and len(contenders) > 2 else []
    else:
        speed = [_speed_of(analysed, one) for one in (sound or standings)[:_MOST_NAMED]]
    left_out = [*_left_out(analysed, standings, contenders, faulty)] if len(standings) > 1 or faulty else []
    sentences = [
        # Where no case is sound, that comes before any figure.
        *([*speed, *left_out] if sound else [*left_out, *speed]),
        *_price_of_the_fastest(analysed, contenders),
        *_perplexity(analysed.quality),
        *_accuracy(analysed.quality),
        *_load(analysed.loads),
    ]
    return [*(sentences or ["No trial was finished."]), *_trust(analysed)]


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > _MOST_NAMED:
        distinct[_MOST_NAMED - 1 :] = [f"{len(distinct) - _MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), distinct[-1]]))


def _span(key: str, rows: Sequence[Row]) -> str:
    values = [row[key] for row in rows if row[key] is not None]
    ends = dict.fromkeys(METRICS[key].show(pick(values)) for pick in (min, max)) if values else ()
    about = "an estimated " * any(key in row["estimates"] for row in rows)
    return f"{about}{' to '.join(ends)} {METRICS[key].unit}" if ends else ""


def _speed_of(analysed: Analysed, standing: Standing) -> str:
    """Ranges over its rows, since there is nothing to compare it with."""
    place = standing.first["host"], standing.first["case"]
    alike: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in analysed.rows:
        if row.readings and (row["host"], row["case"]) == place:
            alike[conditions(row.values)].append(row)
    (usual, rows), *others = alike.items()
    decode, ttft = (_span(key, rows) for key in COMPARED_KEYS)
    length = _span("input_tokens", [row for row in rows if row["ttft_ms"]])
    batched = " for each sequence of a batch" if any(row["batch"] > 1 for row in rows) else ""
    facts = [
        decode and f"generates {decode}{batched}",
        ttft and f"gives its first token after {ttft}" + (f" for prompts of {length}" if length else ""),
    ]
    sentence = f"{standing.name} {', and '.join(filter(None, facts)) or 'has no timing to quote'}"
    for marks, own in others:
        if ttft := _span("ttft_ms", own):
            unusual = ", ".join(mark for mark in marks if mark not in usual) or "cold cache"
            sentence += f"; with a {unusual}, the first token takes {ttft}"
    return sentence + "."


def _ranking(standings: Sequence[Standing], key: str) -> list[Standing]:
    known = [one for one in standings if key in one.figures]
    return sorted(known, key=lambda one: one.figures[key].value, reverse=METRICS[key].better == "higher")


def _leads(contenders: Sequence[Standing]) -> Iterator[str]:
    rankings = {key: ranking for key in COMPARED_KEYS if len(ranking := _ranking(contenders, key)) > 1}
    obstacles = {key: _obstacle(ranking, key) for key, ranking in rankings.items()}
    for obstacle, keys in groupby(rankings, obstacles.__getitem__):
        if obstacle:
            yield from (f"{_measured(rankings[key], key)}." for key in keys)
            where = "" if len(set(obstacles.values())) == 1 else " in this"
            yield f"No winner is declared{where}, since {obstacle}."
        else:
            yield from (_lead(rankings[key], key) for key in keys)


def _figure(standing: Standing, key: str) -> str:
    return f"{METRICS[key].show(standing.figures[key].value)} {METRICS[key].unit}"


def _measured(ranking: Sequence[Standing], key: str) -> str:
    best, second = ranking[:2]
    figures = f"{_figure(best, key)} against {_figure(second, key)}"
    return f"{best.name} measured {_BESTS[key]}, {figures} for {second.short_name}"


def _lead(ranking: Sequence[Standing], key: str) -> str:
    best, *rest = ranking
    figure = _figure(best, key)
    gains = [speed_up(best, other, key) for other in rest]
    close = [
        (other, gain) for other, gain in zip(rest, gains, strict=True) if not gain or gain.verdict != "faster"
    ]
    if unsure := [other.short_name for other, gain in close if not gain or gain.low is None]:
        against = f" from {_listed(unsure)}" if len(unsure) < len(rest) else ""
        return f"{_measured(ranking, key)}, but a single process cannot show a difference{against}."
    if close and all(gain and gain.verdict == "same" for _, gain in close):
        names = _listed([best.name, *(other.short_name for other, _ in close)])
        return f"{names} are level on {_BESTS[key]}: about {figure}, within {Criteria().margin:.0%}."
    if close or not gains[0]:
        names = _listed(other.short_name for other, _ in close)
        return f"{best.name} measured {_BESTS[key]}, {figure}, but cannot be told apart from {names}."
    rival = f"the next, {rest[0].short_name}" if len(rest) > 1 else rest[0].short_name
    return (
        f"{best.name} {_CLAIMS[key]}: {figure}, {gains[0].times:.2f} times as fast as {rival} "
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
    if codes := [code for one in ranking for code in one.warnings if code not in _HARMLESS_TO_A_RANKING]:
        return f"the figures carry a warning ({_listed(codes)})"
    if any(one.is_estimated(key) for one in ranking):
        return "some figures are estimates"
    return None


def _against_baseline(contenders: Sequence[Standing]) -> list[str]:
    key = "decode_tok_s"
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
    names = _listed(one.short_name for one in bases)
    return [f"Against the baseline, {names}, decode speed is {', '.join(counts)}."]


def _left_out(
    analysed: Analysed,
    standings: Sequence[Standing],
    contenders: Sequence[Standing],
    faulty: set[tuple[str, str]],
) -> Iterator[str]:
    name = case_namer(row.values for row in analysed.rows)
    if broken := [name(row.values) for row in analysed.rows if (row["host"], row["case"]) in faulty]:
        yield f"{_listed(broken)} failed or gave wrong output" + (
            ", and took no part in the ranking." if len(contenders) > 1 else "; see the findings."
        )
    if other := [one.name for one in standings if not one.ranked]:
        if len(contenders) > 1:
            yield f"{_listed(other)} ran other prompts or lengths, and took no part in the ranking."
        else:
            yield "The cases ran different prompts or lengths, so they are not ranked."


def _scores(rows: Sequence[QualityRow], key: str, style: str) -> str:
    name = case_namer(rows)
    low, high = (pick(rows, key=lambda row: row[key]) for pick in (min, max))
    if low[key] == high[key]:
        return f"is {low[key]:{style}} for {_listed(map(name, rows))}"
    return f"ranges from {low[key]:{style}} for {name(low)} to {high[key]:{style}} for {name(high)}"


def _perplexity(quality: Sequence[QualityRow]) -> Iterator[str]:
    by_text: dict[str, list[QualityRow]] = defaultdict(list)
    for row in quality:
        if row["perplexity"]:
            by_text[row["text_id"]].append(row)
    for rows in list(by_text.values())[:_MOST_NAMED]:
        on_text = f"on {rows[0]['text_name']}, where lower is better,"
        if len({row["tokenizer_id"] for row in rows}) == 1:
            yield f"Perplexity {on_text} {_scores(rows, 'perplexity', ',.2f')}."
        else:
            yield f"Bits per byte {on_text} {_scores(rows, 'bits_per_byte', '.3f')}."
        agreeing = [row for row in rows if row["top1_agreement"] is not None]
        if len({row["reference"] for row in agreeing}) == 1:
            share = _scores(agreeing, "top1_agreement", ".1%")
            yield f"The share of top tokens that agree with {agreeing[0]['reference']} {share}."


def _price_of_the_fastest(analysed: Analysed, contenders: Sequence[Standing]) -> Iterator[str]:
    for fastest in _ranking(contenders, "decode_tok_s")[:1] if len(contenders) > 1 else ():
        row = quality_of(analysed, fastest, "perplexity_change")
        if row and (change := row["perplexity_change"]):
            yield (
                f"{fastest.name} has a perplexity {abs(change):.1%} {'above' if change > 0 else 'below'} "
                f"that of the reference, {row['reference']}."
            )


def _accuracy(quality: Sequence[QualityRow]) -> Iterator[str]:
    by_exam: dict[object, list[QualityRow]] = defaultdict(list)
    for row in quality:
        if row["acc"] is not None:
            by_exam[accuracy_exam(row)].append(row)
    for rows in list(by_exam.values())[:_MOST_NAMED]:
        error = max(row["acc_stderr"] or 0 for row in rows)
        doubt = f", with a standard error of up to {100 * error:.1f} points" if error else ""
        yield f"Accuracy on {rows[0]['acc_task']} {_scores(rows, 'acc', '.1%')}{doubt}."


def _load(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    served = curves(row for row in rows if row["total_tok_s"])
    for curve in served[:_MOST_NAMED]:
        name = marked(curve_name(curve[0], rows) or curve[0]["case"], conditions(curve[0]))
        peak = max(curve, key=lambda row: row["total_tok_s"])
        sentence = (
            f"Under load, {name} reached {peak['total_tok_s']:,.1f} tokens/s in all, at {peak['level']}"
        )
        if peak["rate"] and not peak["overloaded"] and peak["completed"] == peak["requests"]:
            sentence += ", which is all that was asked of it"
        if met := [row for row in curve if row["meets_slo"]]:
            sentence += f"; the highest load that met the SLO was {met[-1]['level']}"
        elif peak["slo"]:
            sentence += "; no load met the SLO"
        yield sentence + "."
    if unserved := [curve[0] for curve in curves(rows) if not any(row["completed"] for row in curve)]:
        names = _listed(curve_name(row, rows) or row["case"] for row in unserved)
        yield f"Under load, {names} completed no request."
    if len(served) > _MOST_NAMED:
        yield f"The tables have {counted(len(served) - _MOST_NAMED, 'more load curve')}."


def _trust(analysed: Analysed) -> Iterator[str]:
    counts = [
        f"{counted(len(codes), severity)} ({_listed(codes)})"
        for severity in ("error", "warning")
        if (codes := [finding.code for finding in analysed.findings if finding.severity == severity])
    ]
    if counts:
        yield f"Read the findings before quoting these figures: {' and '.join(counts)}."
