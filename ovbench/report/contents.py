"""What a report says, in whatever form it is shown."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.same_work import COMPARED_KEYS
from ovbench.analysis.standings import Standing, standings_of
from ovbench.report.conclusion import conclude
from ovbench.report.limits import limits_legend, limits_table, rows_with_limits
from ovbench.report.load import load_legend, load_tables
from ovbench.report.quality import quality_legend, quality_tables
from ovbench.report.standings import standings_legend, standings_tables
from ovbench.report.summary import Table, case_table, legend, timing_table
from ovbench.report.tuning import candidates_legend, candidates_table, tuning_json, winning_code

_COMPARISON, _QUALITY = "Cases compared", "Quality"


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    legend: str


class Report:
    def __init__(self, analysed: Analysed, baseline: str | None = None) -> None:
        self.analysed = analysed
        self.standings = standings_of(analysed, baseline)
        self.conclusion = conclude(analysed, self.standings, baseline_chosen=baseline is not None)
        self.code = winning_code(analysed.tuned) if analysed.tuned else None

    @cached_property
    def sections(self) -> list[Section]:
        analysed, rows, sections = self.analysed, self.analysed.rows, []
        if tuned := analysed.tuned:
            sections.append(Section("Search", [candidates_table(tuned)], candidates_legend(tuned)))
        if len(self.standings) > 1:
            tables = standings_tables(analysed, self.standings)
            sections.append(Section(_COMPARISON, tables, standings_legend(analysed, self.standings)))
        if rows:
            sections.append(Section("Speed", [case_table(rows), timing_table(rows)], legend(rows)))
        if limited := rows_with_limits(rows):
            sections.append(
                Section("Distance from the limit", [limits_table(limited, rows)], limits_legend(limited))
            )
        if analysed.quality:
            sections.append(Section(_QUALITY, quality_tables(analysed), quality_legend(analysed)))
        if analysed.loads:
            sections.append(Section("Under load", load_tables(analysed), load_legend(analysed)))
        return sections

    @property
    def terminal_sections(self) -> list[Section]:
        """The comparison comes last, where the eye lands. Scores that it holds are not shown twice."""
        compared = {(one.first["host"], one.first["case"]) for one in self.standings}
        held = len(compared) > 1 and compared >= {(row["host"], row["case"]) for row in self.analysed.quality}
        sections = {section.title: section for section in self.sections}
        tables = sections.pop(_QUALITY).tables if held and _QUALITY in sections else []
        if tasks := [table for table in tables if "task" in table.headings]:
            sections[_QUALITY] = Section(_QUALITY, tasks, "±: one standard error.")
        return sorted(sections.values(), key=lambda section: section.title == _COMPARISON)

    def as_json(self, folder: object) -> dict[str, Any]:
        return {
            "results": str(folder),
            "rows": self.analysed.all_rows,
            "findings": [finding.model_dump(mode="json") for finding in self.analysed.findings],
            "conclusion": self.conclusion,
            "standings": self.standing_rows,
            **({"tuning": tuning_json(self.analysed.tuned)} if self.analysed.tuned else {}),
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
    for key in COMPARED_KEYS:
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
