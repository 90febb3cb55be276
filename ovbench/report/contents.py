"""What a report says, in whatever form it is shown: its conclusion and its sections. Start reading here.

The pipeline is the code for the result's kind of model, and a feature is an optional ability such as quality
scoring. Each contributes a `Part`, with its own sentences and tables. The overview is the main table, with a
line for each case (a model with its device and settings).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import headlines
from ovbench.report.conclusion import conclude
from ovbench.report.overview import overview_of
from ovbench.report.part import Part, Section, report_parts
from ovbench.report.statements import joined_names
from ovbench.report.subject import Subject

OVERVIEW = "Overview"


class Report(Subject):
    """The content that the terminal, the page, summary.md, the workbook and --json all show."""

    def __init__(
        self,
        analysed: Analysed,
        baseline: str | None = None,
        columns: Sequence[str] = (),
        max_quality_loss: float | None = None,
    ) -> None:
        super().__init__(analysed, baseline, columns, max_quality_loss)
        self.parts = report_parts(analysed)
        """The part of the pipeline, and then those of the features."""
        self.sole_part = next((part for part in self.parts if part.stands_alone(self)), None)
        """The part whose sections and charts are the only ones, if there is such a part."""
        self.overview = overview_of(self, self.parts)
        self.statements = conclude(self, self.parts)
        self.conclusion = [statement.text for statement in self.statements]

        snippets = [statement.code for statement in self.statements if statement.code]
        self.code = snippets[0] if snippets else None
        """Python to show below the conclusion."""

        questions = [statement.question for statement in self.statements if statement.question]
        question = questions[0] if questions else "How fast is it?"
        self.title = _title(analysed, question)

    @cached_property
    def sections(self) -> list[Section]:
        """All sections: the overview, the others that stand before the findings (`leads`), then the rest."""
        if self.sole_part:
            return list(self.sole_part.sections(self))
        sections = []
        if self.overview:
            sections.append(Section(OVERVIEW, [self.overview.table], self.overview.legend, leads=True))
        for part in self.parts:
            sections += part.sections(self)
        return sorted(sections, key=lambda section: not section.leads)

    @cached_property
    def glance(self) -> Section | None:
        """The pipeline's one table that stands for all sections on the terminal.

        It is None where the user asked for columns, a feature has more to show, or the pipeline has none.
        """
        pipeline, *features = self.parts
        if any(self._adds_to_tables(feature) for feature in features):
            return None
        if self.columns:
            return None
        return pipeline.glance(self)

    def _adds_to_tables(self, part: Part) -> bool:
        """Tell whether a part has a cell for the overview, or a section of its own."""
        for summary in self.summaries:
            if list(part.overview(self.analysed, summary)):
                return True
        return any(part.sections(self))

    def as_json(self, folder: object) -> dict[str, Any]:
        """Return the object of --json and summary.json. `folder` is where the report's files are."""
        content = {
            "results": str(folder),
            "rows": self.analysed.exported_values,
            "findings": [finding.model_dump(mode="json") for finding in self.analysed.findings],
            "conclusion": self.conclusion,
            "standings": self.summary_records,
        }
        for part in self.parts:
            content.update(part.json(self))
        return content

    @property
    def summary_records(self) -> list[dict[str, Any]]:
        """A flat record for each case, for the JSON and the workbook."""
        return [_summary_record(summary) for summary in self.summaries]


def _title(analysed: Analysed, question: str) -> str:
    """Put the names of the models before the question that the report answers."""
    # A run that stopped before its first trial has no rows, but its record has the cases.
    cases = [row.case for row in analysed.all_rows] or analysed.record.cases.values()
    # A label of tune or compare, such as "tuned" or "B", may say nothing of the model.
    models = [case.model.name or case.label for case in cases]
    if not models:
        return question
    return f"{joined_names(models)}: {question}"


def _summary_record(summary: CaseSummary) -> dict[str, Any]:
    """Return a case's names, its baseline, the figures that cases are ranked by, and the ids of its rows."""
    record = {key: summary.first[key] for key in ("host", "case", "label", "source")}
    record["ranked"] = summary.ranked
    if summary.baseline:
        record["baseline_host"] = summary.baseline.first["host"]
        record["baseline"] = summary.baseline.first["case"]
    else:
        record["baseline_host"] = None
        record["baseline"] = None
    for key in headlines(summary.kind):
        record |= _figure_with_interval(summary, key)
        record |= _speed_up_over_baseline(summary, key)
    record["rows"] = [row.id for row in summary.side.rows]
    return record


def _figure_with_interval(summary: CaseSummary, key: str) -> dict[str, Any]:
    """Return a figure and its interval from the row that gives it for the case. Without one, all are None."""
    names = (key, f"{key}_low", f"{key}_high")
    row = summary.leads.get(key)
    if row is None:
        return dict.fromkeys(names)
    return {name: row[name] for name in names}


def _speed_up_over_baseline(summary: CaseSummary, key: str) -> dict[str, Any]:
    names = (f"{key}_speedup", f"{key}_speedup_low", f"{key}_speedup_high", f"{key}_verdict")
    comparison = summary.comparisons.get(key)
    if comparison is None:
        return dict.fromkeys(names)
    values = (comparison.speed_up, comparison.speed_up_low, comparison.speed_up_high, comparison.verdict)
    return dict(zip(names, values, strict=True))
