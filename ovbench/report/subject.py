"""What a report is about: a result, and the standing of each of its cases."""

from collections.abc import Sequence
from functools import cached_property

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.standings import Standing, standings_of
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
        self.standings = standings_of(analysed, baseline)

    @cached_property
    def faulty(self) -> set[tuple[str, str]]:
        """The hosts and cases that an error concerns."""
        errors = [finding for finding in self.analysed.findings if finding.severity == "error"]
        row_ids = {row_id for finding in errors for row_id in finding.rows}
        return {row.place for row in self.analysed.all_rows if row.id in row_ids}

    @cached_property
    def sound(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.first.place not in self.faulty]

    @cached_property
    def contenders(self) -> list[Standing]:
        """The cases that did the shared work without an error."""
        return [standing for standing in self.sound if standing.ranked]

    @property
    def confidence(self) -> float:
        """That of each comparison with a baseline."""
        return widened_confidence(sum(standing.baseline is not None for standing in self.standings) or 1)
