"""What a report says, in whatever form it is shown: its conclusion and its sections. Start reading here."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import headlines
from ovbench.report.conclusion import conclude
from ovbench.report.overview import overview_of
from ovbench.report.part import Section, report_parts
from ovbench.report.statements import joined_names
from ovbench.report.subject import Subject

OVERVIEW = "Overview"


class Report(Subject):
    def __init__(
        self,
        analysed: Analysed,
        baseline: str | None = None,
        columns: Sequence[str] = (),
        max_quality_loss: float | None = None,
    ) -> None:
        super().__init__(analysed, baseline, columns, max_quality_loss)
        self.parts = report_parts(analysed)
        self.overview = overview_of(self, self.parts)
        self.statements = statements = conclude(self, self.parts)
        self.conclusion = [statement.text for statement in statements]
        self.code = next((statement.code for statement in statements if statement.code), None)
        questions = [statement.question for statement in statements if statement.question]
        self.title = _title(analysed, questions[0] if questions else "How fast is it?")

    @cached_property
    def sections(self) -> list[Section]:
        sections = [section for part in self.parts for section in part.sections(self)]
        if self.overview:
            sections.insert(0, Section(OVERVIEW, [self.overview.table], self.overview.legend, leads=True))
        return sorted(sections, key=lambda section: not section.leads)

    @cached_property
    def glance(self) -> Section | None:
        """One table for the terminal, unless the user asked for columns or a feature has more to show."""
        pipeline, *features = self.parts
        for feature in features:
            cells = [cell for summary in self.summaries for cell in feature.overview(self.analysed, summary)]
            if cells or any(feature.sections(self)):
                return None
        return None if self.columns else pipeline.glance(self)

    def as_json(self, folder: object) -> dict[str, Any]:
        return {
            "results": str(folder),
            "rows": self.analysed.exported_values,
            "findings": [finding.model_dump(mode="json") for finding in self.analysed.findings],
            "conclusion": self.conclusion,
            "standings": self.summary_records,
            **{key: value for part in self.parts for key, value in part.json(self).items()},
        }

    @property
    def summary_records(self) -> list[dict[str, Any]]:
        return [_summary_record(summary) for summary in self.summaries]


def _title(analysed: Analysed, question: str) -> str:
    # A label of tune or compare, such as "tuned" or "B", may say nothing of the model.
    cases = [row.case for row in analysed.all_rows] or analysed.record.cases.values()
    models = [case.model.name or case.label for case in cases]
    return f"{joined_names(models)}: {question}" if models else question


def _summary_record(summary: CaseSummary) -> dict[str, Any]:
    base = summary.baseline
    values = {
        **{key: summary.first[key] for key in ("host", "case", "label", "source")},
        "ranked": summary.ranked,
        "baseline_host": base and base.first["host"],
        "baseline": base and base.first["case"],
    }
    for key in headlines(summary.kind):
        row, gain = summary.leads.get(key), summary.comparisons.get(key)
        values |= {
            **{name: row and row[name] for name in (key, f"{key}_low", f"{key}_high")},
            f"{key}_speedup": gain and gain.speed_up,
            f"{key}_speedup_low": gain and gain.speed_up_low,
            f"{key}_speedup_high": gain and gain.speed_up_high,
            f"{key}_verdict": gain and gain.verdict,
        }
    return values | {"rows": [row.id for row in summary.side.rows]}
