"""What a report is about: an analysed result, the summary of each of its cases, and the user's choices.

A case is a model with its device and settings, on one host. Its speed-up is measured from its baseline.
"""

from collections.abc import Sequence
from functools import cached_property

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, summarize_cases
from ovbench.analysis.statistics import widened_confidence

MOST_NAMED = 3
"""The most cases that a sentence or a conclusion names one by one."""


class Subject:
    """The input of every function that makes a sentence, a table or a chart of a report."""

    def __init__(
        self,
        analysed: Analysed,
        baseline: str | None = None,
        columns: Sequence[str] = (),
        max_quality_loss: float | None = None,
    ) -> None:
        self.analysed = analysed
        self.columns = columns
        """The keys that the user asked to see with --columns."""
        self.max_quality_loss = max_quality_loss
        """The limit of `ovbench report --max-quality-loss`, or None where that was not given."""
        self.baseline_chosen = baseline is not None
        self.summaries = summarize_cases(analysed, baseline)
        """A summary of each case that has timings."""

    @cached_property
    def places_with_errors(self) -> set[tuple[str, str]]:
        """The pairs of a host's name and a case's name that a finding of severity "error" concerns."""
        row_ids: set[str] = set()
        for finding in self.analysed.findings:
            if finding.severity == "error":
                row_ids.update(finding.rows)
        return {row.place for row in self.analysed.all_rows if row.id in row_ids}

    @cached_property
    def error_free(self) -> list[CaseSummary]:
        """The cases without an error."""
        return [summary for summary in self.summaries if summary.first.place not in self.places_with_errors]

    @cached_property
    def contenders(self) -> list[CaseSummary]:
        """The cases that can be ranked: they have no error, and ran the workloads that the cases share."""
        return [summary for summary in self.error_free if summary.ranked]

    @property
    def confidence(self) -> float:
        """The confidence level of each comparison with a baseline, raised for their number (Bonferroni)."""
        compared = [summary for summary in self.summaries if summary.baseline is not None]
        return widened_confidence(max(1, len(compared)))
