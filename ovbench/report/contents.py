"""What a report says, in whatever form it is shown, and the cases side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import headlines, metric_of
from ovbench.analysis.names import marked
from ovbench.analysis.standings import Standing, standings_basis, standings_of
from ovbench.report.conclusion import conclude
from ovbench.report.tables import Table

_COMPARISON = "Cases compared"
_WORDS = ("case", "baseline", "!")


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    legend: str
    leads: bool = False
    """It stands before the comparison of the cases."""
    brief: "Sequence[Section] | None" = None
    """What the terminal shows in its place."""


class Report:
    def __init__(self, analysed: Analysed, baseline: str | None = None) -> None:
        self.analysed = analysed
        self.baseline_chosen = baseline is not None
        self.standings = standings_of(analysed, baseline)
        self.conclusion = conclude(self)
        self.code = next(filter(None, (part.code(self) for part in analysed.parts)), None)

    @cached_property
    def sections(self) -> list[Section]:
        sections = [section for part in self.analysed.parts for section in part.sections(self)]
        if len(self.standings) > 1:
            tables = standings_tables(self.analysed, self.standings)
            sections.insert(0, Section(_COMPARISON, tables, standings_legend(self.analysed, self.standings)))
        return sorted(sections, key=lambda section: not section.leads)

    @property
    def terminal_sections(self) -> list[Section]:
        """The comparison comes last, where the eye lands."""
        shown = [
            one
            for section in self.sections
            for one in ([section] if section.brief is None else section.brief)
        ]
        return sorted(shown, key=lambda section: section.title == _COMPARISON)

    def as_json(self, folder: object) -> dict[str, Any]:
        return {
            "results": str(folder),
            "rows": self.analysed.all_rows,
            "findings": [finding.model_dump(mode="json") for finding in self.analysed.findings],
            "conclusion": self.conclusion,
            "standings": self.standing_rows,
            **{key: value for part in self.analysed.parts for key, value in part.json(self).items()},
        }

    @property
    def standing_rows(self) -> list[dict[str, Any]]:
        return [_standing_row(standing) for standing in self.standings]


def _standing_row(standing: Standing) -> dict[str, Any]:
    base = standing.baseline
    values = {
        **{key: standing.first[key] for key in ("host", "case", "label", "source")},
        "ranked": standing.ranked,
        "baseline_host": base and base.first["host"],
        "baseline": base and base.first["case"],
    }
    for key in headlines():
        figure, gain = standing.figures.get(key), standing.speed_ups.get(key)
        values |= {
            key: figure and figure.value,
            f"{key}_low": figure and figure.low,
            f"{key}_high": figure and figure.high,
            f"{key}_speedup": gain and gain.times,
            f"{key}_speedup_low": gain and gain.low,
            f"{key}_speedup_high": gain and gain.high,
            f"{key}_verdict": gain and gain.verdict,
        }
    return values | {"rows": [row["id"] for row in standing.side.rows]}


@dataclass(frozen=True)
class Piece:
    text: str
    marks: tuple[str, ...]
    """Of end, tail and loop."""


@dataclass(frozen=True)
class Written:
    writers: str
    remarks: list[str]
    pieces: list[Piece]


@dataclass(frozen=True)
class Asked:
    name: str
    prompt: str
    outputs: list[Written]


def standings_tables(analysed: Analysed, standings: Sequence[Standing]) -> list[Table]:
    """Speed; and where cases were scored, what that speed costs."""
    several_baselines = len({id(one.baseline) for one in standings if one.baseline}) > 1
    lines = [
        {
            "case": marked(one.short_name, [] if one.ranked else ["other prompts"]),
            "baseline": one.baseline.short_name if one.baseline and several_baselines else "-",
            **{heading: cell for key in headlines() for heading, cell in _standing_cells(one, key).items()},
            "!": "!" if one.warnings else "",
        }
        for one in standings
    ]
    first = next(iter(headlines().values()))
    beside = [
        {heading: line[heading] for heading in ("case", first.column, f"{first.word} speed-up")} | scores
        for line, one in zip(lines, standings, strict=True)
        if (
            scores := {
                key: cell for part in analysed.parts for key, cell in part.scores(analysed, one).items()
            }
        )
    ]
    return [_table(own) for own in (lines, beside) if own]


def standings_legend(analysed: Analysed, standings: Sequence[Standing]) -> str:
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
        *(note for part in analysed.parts for note in part.score_notes(analysed)),
    ]
    return " ".join(filter(None, parts))


def _is_no_quotient(standing: Standing, key: str) -> bool:
    """As where trials took turns, or some are missing."""
    own, base = standing.figures.get(key), standing.baseline and standing.baseline.figures.get(key)
    if not own or not base:
        return False
    quotient = own.value / base.value if metric_of(key).better == "higher" else base.value / own.value
    return abs(quotient - standing.speed_ups[key].times) > 0.005


def _table(lines: Sequence[dict[str, str]]) -> Table:
    headings = [heading for heading in lines[0] if any(line[heading] not in ("", "-") for line in lines)]
    numeric = [heading not in _WORDS and not heading.endswith(" verdict") for heading in headings]
    return Table(headings, numeric, [[line[heading] for heading in headings] for line in lines])


def _standing_cells(standing: Standing, key: str) -> dict[str, str]:
    word, heading = headlines()[key][:2]
    figure, gain = standing.figures.get(key), standing.speed_ups.get(key)
    return {
        heading: "~" * standing.is_estimated(key) + metric_of(key).show(figure.value if figure else None),
        f"{word} speed-up": f"{gain.times:.2f}x" if gain else "1.00x" if standing.is_baseline else "-",
        f"{word} verdict": gain.verdict if gain else "baseline" if standing.is_baseline else "-",
    }
