"""The cases side by side, each in one line."""

from collections.abc import Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.conditions import marked
from ovbench.analysis.metrics import METRICS
from ovbench.analysis.standings import Standing, accuracy_exam, quality_of
from ovbench.report.quality import with_error
from ovbench.report.summary import Table

_WORDS = ("case", "baseline", "decode verdict", "TTFT verdict", "!")
_SCORES = {
    "size MiB": ("size_mb", ",.0f"),
    "perplexity": ("perplexity", ",.2f"),
    "perplexity change": ("perplexity_change", "+z.1%"),
    "mean KL": ("kl_mean", ".4f"),
    "top-1 agrees": ("top1_agreement", ".1%"),
    "accuracy": ("acc", ".1%"),
}
# Those by which two cases are told apart.
_WITH_ERROR = ("perplexity_change", "acc")


def standings_tables(analysed: Analysed, standings: Sequence[Standing]) -> list[Table]:
    """Speed; and where cases were scored, what that speed costs."""
    several_baselines = len({id(one.baseline) for one in standings if one.baseline}) > 1
    lines = [
        {
            "case": marked(one.short_name, [] if one.ranked else ["other prompts"]),
            "baseline": one.baseline.short_name if one.baseline and several_baselines else "-",
            **_standing_cells(one, "decode_tok_s", "tok/s", "decode"),
            **_standing_cells(one, "ttft_ms", "TTFT ms", "TTFT"),
            "!": "!" if one.warnings else "",
        }
        for one in standings
    ]
    beside = [
        {heading: line[heading] for heading in ("case", "tok/s", "decode speed-up")} | scores
        for line, one in zip(lines, standings, strict=True)
        if set((scores := _score_cells(analysed, one)).values()) != {"-"}
    ]
    return [_table(own) for own in (lines, beside) if own]


def standings_basis(standings: Sequence[Standing]) -> str:
    first, *more = next(one for one in standings if one.ranked).side.rows
    work = f"{len(more) + 1:,} workloads" if more else f'"{first["workload"]}", {first["mode"]} mode'
    if first["processes"] > 1:
        return f"Geometric means over the rounds of {work}; the rows have medians, which can differ."
    return f"Geometric means over {work}." if more else f"Medians for {work}."


def standings_legend(analysed: Analysed, standings: Sequence[Standing]) -> str:
    texts = {row["text_id"] for row in analysed.quality if row["text_id"]}
    tasks = {accuracy_exam(row) for row in analysed.quality if row["acc"] is not None}
    gains = [gain for one in standings for gain in one.speed_ups.values()]
    parts = [
        standings_basis(standings),
        "Speed-up: how many times as fast as the baseline, with the verdict of its interval.",
        "It rests on the trials that pair up, so it can differ from the quotient of the figures."
        if any(_is_no_quotient(one, key) for one in standings for key in one.speed_ups)
        else "",
        f"Intervals are widened for the {compared} cases that meet a baseline."
        if (compared := sum(bool(one.baseline) for one in standings)) > 1 and any(gain.low for gain in gains)
        else "",
        "Inconclusive: the rounds cannot show a difference, and more of them may."
        if any(gain.verdict == "inconclusive" for gain in gains)
        else "",
        "Other prompts: it ran other texts or lengths; a speed-up rests only on what both sides ran."
        if not all(one.ranked for one in standings)
        else "",
        "Not all cases ran side by side, so differences between machines or times are in the speed-up."
        if not all(gain.paired for gain in gains)
        else "",
        "± of a score: one standard error."
        * any(row[key] is not None for row in analysed.quality for key in _WITH_ERROR),
        "The scores are not all of one text or task, and compare only within one."
        * (len(texts) > 1 or len(tasks) > 1),
    ]
    return " ".join(filter(None, parts))


def _is_no_quotient(standing: Standing, key: str) -> bool:
    """As where trials took turns, or some are missing."""
    own, base = standing.figures.get(key), standing.baseline and standing.baseline.figures.get(key)
    if not own or not base:
        return False
    quotient = own.value / base.value if METRICS[key].better == "higher" else base.value / own.value
    return abs(quotient - standing.speed_ups[key].times) > 0.005


def _table(lines: Sequence[dict[str, str]]) -> Table:
    headings = [heading for heading in lines[0] if any(line[heading] not in ("", "-") for line in lines)]
    numeric = [heading not in _WORDS for heading in headings]
    return Table(headings, numeric, [[line[heading] for heading in headings] for line in lines])


def _score_cells(analysed: Analysed, standing: Standing) -> dict[str, str]:
    def cell(key: str, style: str) -> str:
        row = quality_of(analysed, standing, key) or {}
        error = row.get(f"{key}_stderr") if key in _WITH_ERROR else None
        return with_error(row.get(key), error, style)

    return {heading: cell(key, style) for heading, (key, style) in _SCORES.items()}


def _standing_cells(standing: Standing, key: str, heading: str, word: str) -> dict[str, str]:
    figure, gain = standing.figures.get(key), standing.speed_ups.get(key)
    return {
        heading: "~" * standing.is_estimated(key) + METRICS[key].show(figure.value if figure else None),
        f"{word} speed-up": f"{gain.times:.2f}x" if gain else "1.00x" if standing.is_baseline else "-",
        f"{word} verdict": gain.verdict if gain else "baseline" if standing.is_baseline else "-",
    }
