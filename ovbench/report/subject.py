"""What a report is about: a result, and the summary of each of its cases."""

from collections.abc import Sequence
from functools import cached_property

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, summarize_cases
from ovbench.analysis.statistics import widened_confidence

MOST_NAMED = 3


class Subject:
    def __init__(
        self,
        analysed: Analysed,
        baseline: str | None = None,
        columns: Sequence[str] = (),
        max_quality_loss: float | None = None,
    ) -> None:
        self.analysed = analysed
        self.columns = columns
        """The keys that the user asked to see."""
        self.max_quality_loss = max_quality_loss
        self.baseline_chosen = baseline is not None
        self.summaries = summarize_cases(analysed, baseline)

    @cached_property
    def faulty(self) -> set[tuple[str, str]]:
        """The hosts and cases that an error concerns."""
        errors = [finding for finding in self.analysed.findings if finding.severity == "error"]
        row_ids = {row_id for finding in errors for row_id in finding.rows}
        return {row.place for row in self.analysed.all_rows if row.id in row_ids}

    @cached_property
    def sound(self) -> list[CaseSummary]:
        return [summary for summary in self.summaries if summary.first.place not in self.faulty]

    @cached_property
    def contenders(self) -> list[CaseSummary]:
        """The cases that did the shared work without an error."""
        return [summary for summary in self.sound if summary.ranked]

    @property
    def confidence(self) -> float:
        """That of each comparison with a baseline."""
        return widened_confidence(sum(summary.baseline is not None for summary in self.summaries) or 1)
