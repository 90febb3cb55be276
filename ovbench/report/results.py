"""`Results`, which the Python API returns; how results are read, and where their report is written."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench import registry
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.merging import analyse_together
from ovbench.analysis.selection import select
from ovbench.schema.errors import InputError
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, printable
from ovbench.store.listing import named_folder
from ovbench.store.reader import RUN_FILE, TRIALS_FILE, read_store
from ovbench.store.report_files import earlier_columns
from ovbench.store.writer import new_folder

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Results:
    """Rows and findings of one result, or of several. Get one from `run` or `read_results`."""

    def __init__(self, folder: Path, analysed: Analysed) -> None:
        self.folder = folder
        """The folder or file that was read. Of several, it is the first."""
        self._analysed = analysed

    def __repr__(self) -> str:
        analysed = self._analysed
        rows = counted(len(analysed.exported_rows), "row")
        findings = counted(len(analysed.findings), "finding")
        return f"<Results {str(self.folder)!r}: {analysed.record.status}, {rows}, {findings}>"

    def _repr_html_(self) -> str:
        """Return what a notebook shows: the conclusion and the first section."""
        from ovbench.report.contents import Report
        from ovbench.report.page import page_templates

        report = Report(self._analysed, columns=columns_for(self.folder, None))
        template = page_templates().get_template("notebook.html")
        return printable(template.render(report=report))

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows as in --json: those of speed, and any of quality or load."""
        return [dict(row) for row in self._analysed.exported_values]

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The findings as in --json, the most important first."""
        return [finding.model_dump(mode="json") for finding in self._analysed.findings]

    @property
    def ok(self) -> bool:
        """Whether the run finished, and no trial stands as failed or was lost."""
        return self._analysed.record.status == "complete" and not self._analysed.lost_trials

    def frame(self) -> "pd.DataFrame":
        """Return the rows as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self._analysed.exported_values)

    def trial_frame(self) -> "pd.DataFrame":
        """Return every trial with its own figures as a DataFrame, warm-ups and failures included."""
        import pandas as pd

        from ovbench.report.tables import trial_records

        return pd.DataFrame(trial_records(self._analysed))

    def chart(
        self, x: str | None = None, y: str | None = None, hue: str | None = None, title: str | None = None
    ) -> "Figure":
        """Return the chart that `ovbench report` draws for --x, --y, --hue and --title."""
        from ovbench.report.charts.described import described_chart
        from ovbench.report.charts.style import house_style

        with house_style():
            _, chart = described_chart(self._analysed, x, y, hue)
            if title:
                chart = chart.titled(title)
            return chart.laid_out()

    def write_report(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        baseline: str | None = None,
        all_formats: bool = False,
    ) -> Path:
        """Write the tables, plots and page, and return their folder.

        Without `out` that is the result folder, or a new one where there is not just one.
        `all_formats` adds SVG, PDF and JSON.
        """
        from ovbench.report.contents import Report
        from ovbench.report.write import Extras, write_report

        report = Report(self._analysed, baseline, columns_for(self.folder, None))
        out_path = None if out is None else Path(out)
        folder = report_folder(self.folder, self._analysed, out_path)
        for note in write_report(report, folder, Extras(all_formats)):
            warnings.warn(note, stacklevel=2)
        return folder


def read_results(
    *places: str | os.PathLike[str], where: str | Sequence[str] = (), encoding: str | None = None
) -> Results:
    """Open result folders, or report files of llm_bench and llama-bench. Needs no model and no OpenVINO.

    `where` keeps only the rows that meet a condition of --where, such as "input_tokens=512", or several.
    `encoding` is that of the report files that are not Unicode. Without it, one is guessed.
    """
    if not places:
        raise InputError("no result was given.", "Give the folder that `ovbench run` named when it finished.")
    paths = [_result_path(place) for place in places]
    stored_by_path: dict[Path, Stored] = {}
    for path in paths:
        stored = _read_folder_or_file(path, encoding)
        # The same result twice, or a copy of it, is no second measurement.
        if stored not in stored_by_path.values():
            stored_by_path[path] = stored
    names = result_names(list(stored_by_path))
    stored_by_name = dict(zip(names, stored_by_path.values(), strict=True))
    conditions = [where] if isinstance(where, str) else where
    return Results(paths[0], select(analyse_together(stored_by_name), conditions))


def _result_path(place: str | os.PathLike[str]) -> Path:
    """Return the path that the user means: `latest` and the files of a result stand for its folder."""
    path = named_folder(Path(place))
    if path.name in (RUN_FILE, TRIALS_FILE):
        return path.parent
    return path


def columns_for(folder: Path, asked: Sequence[str] | None) -> Sequence[str]:
    """Return the keys of --columns. For None, return those of the folder's last report that still exist."""
    from ovbench.report.overview import is_column

    if asked is not None:
        return asked
    return [key for key in earlier_columns(folder) if is_column(key)]


def analysis_of(results: Results) -> Analysed:
    """Return the analysis behind `results`, for the command line, which shows more than the API promises."""
    return results._analysed


def _read_folder_or_file(path: Path, encoding: str | None) -> Stored:
    """Read a result folder, or import a report file of another tool."""
    if os.path.isfile(path):  # noqa: PTH113
        import_file = registry.offered("importing")
        imported: Stored = import_file(path, encoding)
        return imported
    return read_store(path)


def result_names(paths: Sequence[Path]) -> list[str]:
    """Name each result by the last parts of its path, with as few parts as tell all the paths apart."""
    split_paths = [path.resolve().parts for path in paths]
    deepest = max(map(len, split_paths))
    for depth in range(1, deepest + 1):
        names = ["/".join(parts[-depth:]) for parts in split_paths]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]


def report_folder(read_from: Path, analysed: Analysed, out: Path | None) -> Path:
    """Choose and create the folder for a report: `out`, else the result's own folder, else a new one.

    The report in a result folder is replaced only by one of that whole result: not merged with others, not
    filtered by --where, and with no stored trial lost, since the old report may be a lost trial's last copy.
    """
    is_whole = not (analysed.merged or analysed.selection or analysed.lost_trials)
    may_replace_own_report = read_from.is_dir() and is_whole
    try:
        if out is None:
            return read_from if may_replace_own_report else new_folder("report")
        if (out / RUN_FILE).exists() and not (may_replace_own_report and out.samefile(read_from)):
            raise InputError(
                f"{out} is a result folder, whose own report this one would replace.", "Choose another --out."
            )
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"cannot write the report to {out or 'results'}: {reason}.",
            "Give --out a folder that you can write to.",
        ) from None
    return out
