"""A result folder as the Python API and --json show it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench.analysis.analysed import Analysed, analyse
from ovbench.store.reader import read_store

if TYPE_CHECKING:
    import pandas as pd


class Results:
    """Rows and findings of one result folder. Get one from `run` or `read_results`."""

    def __init__(self, folder: Path, analysed: Analysed) -> None:
        self.folder = folder
        self._analysed = analysed

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each host, case, workload and turn, as in --json."""
        return [dict(row) for row in self._analysed.all_rows]

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The most important first, as in --json."""
        return [finding.model_dump(mode="json") for finding in self._analysed.findings]

    @property
    def ok(self) -> bool:
        """Whether the run finished, and no trial failed."""
        return self._analysed.record.status == "complete"

    def frame(self) -> "pd.DataFrame":
        """The rows."""
        from ovbench.report.tables import summary_frame

        return summary_frame(self._analysed)

    def trial_frame(self) -> "pd.DataFrame":
        """Every trial with its own figures, warm-ups and failures included."""
        from ovbench.report.tables import trial_frame

        return trial_frame(self._analysed)

    def write_report(self, out: str | os.PathLike[str] | None = None) -> None:
        """Write the tables, plots and page into `out`, or else into the result folder."""
        from ovbench.report.write import write_report

        write_report(self._analysed, self.folder if out is None else Path(out))


def read_results(folder: str | os.PathLike[str]) -> Results:
    """Open a result folder. It needs no model and no OpenVINO."""
    return Results(Path(folder), analyse(read_store(Path(folder))))


def analysis_of(results: Results) -> Analysed:
    """For the command line, which shows more than the API promises."""
    return results._analysed
