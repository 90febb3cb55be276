"""The cases side by side, each in one line."""

from collections.abc import Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.conditions import case_namer, conditions, marked
from ovbench.analysis.metrics import METRICS
from ovbench.analysis.standings import Standing, quality_of
from ovbench.report.summary import Table
from ovbench.schema.text import counted

_WORDS = ("case", "baseline", "decode verdict", "TTFT verdict", "!")


def standings_table(analysed: Analysed, standings: Sequence[Standing]) -> Table:
    several_baselines = len({id(one.baseline) for one in standings if one.baseline}) > 1
    name = case_namer((one.first for one in standings), short=True)

    def line(one: Standing) -> dict[str, str]:
        return {
            "case": marked(
                name(one.first), [*conditions(one.first), *([] if one.ranked else ["other work"])]
            ),
            **({"baseline": name(one.baseline.first) if one.baseline else "-"} if several_baselines else {}),
            **_standing_cells(one, "decode_tok_s", "tok/s", "decode"),
            **_standing_cells(one, "ttft_ms", "TTFT ms", "TTFT"),
            **({"perplexity change": changes[id(one)]} if set(changes.values()) != {"-"} else {}),
            **({"!": "!" if one.warnings else ""} if any_warning else {}),
        }

    changes = {id(one): _perplexity_change(analysed, one) for one in standings}
    any_warning = any(one.warnings for one in standings)
    lines = [line(one) for one in standings]
    numeric = [heading not in _WORDS for heading in lines[0]]
    return Table(list(lines[0]), numeric, [list(cells.values()) for cells in lines])


def standings_basis(standings: Sequence[Standing]) -> str:
    rows = next(one for one in standings if one.ranked).side.rows
    if len(rows) == 1:
        return f'Medians for "{rows[0]["workload"]}", {rows[0]["mode"]} mode.'
    return f"Geometric means over {counted(len(rows), 'shared workload')}."


def standings_legend(standings: Sequence[Standing]) -> str:
    gains = [gain for one in standings for gain in one.speed_ups.values()]
    parts = [
        standings_basis(standings),
        "Speed-up: how many times as fast as the baseline, with the verdict of its interval.",
        "Inconclusive: the rounds cannot show a difference, and more of them may."
        if any(gain.verdict == "inconclusive" for gain in gains)
        else "",
        "Other work: it ran other prompts or lengths; a speed-up rests only on what both sides ran."
        if not all(one.ranked for one in standings)
        else "",
        "Not all cases ran side by side, so differences between machines or times are in the speed-up."
        if not all(gain.paired for gain in gains)
        else "",
    ]
    return " ".join(filter(None, parts))


def _perplexity_change(analysed: Analysed, standing: Standing) -> str:
    known = [row for row in quality_of(analysed, standing) if row["perplexity_change"] is not None]
    return f"{known[0]['perplexity_change']:+.1%}" if known else "-"


def _standing_cells(standing: Standing, key: str, heading: str, word: str) -> dict[str, str]:
    figure, gain = standing.figures.get(key), standing.speed_ups.get(key)
    return {
        heading: "~" * standing.is_estimated(key) + METRICS[key].show(figure.value if figure else None),
        f"{word} speed-up": f"{gain.times:.2f}x" if gain else "-" if standing.baseline else "1.00x",
        f"{word} verdict": gain.verdict if gain else "-" if standing.baseline else "baseline",
    }
