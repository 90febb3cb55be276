"""Results as the Python API and --json show them."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench import registry
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.merging import analyse_together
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
        """What was read; of several, the first."""
        self._analysed = analysed

    def __repr__(self) -> str:
        analysed = self._analysed
        counts = (
            f"{counted(len(analysed.exported_rows), 'row')}, {counted(len(analysed.findings), 'finding')}"
        )
        return f"<Results {str(self.folder)!r}: {analysed.record.status}, {counts}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from ovbench.report.contents import Report
        from ovbench.report.page import page_templates

        report = Report(self._analysed, columns=columns_for(self.folder, None))
        return printable(page_templates().get_template("notebook.html").render(report=report))

    @property
    def rows(self) -> list[dict[str, Any]]:
        """As in --json: those of speed, and any of quality or load."""
        return [dict(row) for row in self._analysed.exported_values]

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The most important first, as in --json."""
        return [finding.model_dump(mode="json") for finding in self._analysed.findings]

    @property
    def ok(self) -> bool:
        """Whether the run finished, and no trial stands as failed or was lost."""
        return self._analysed.record.status == "complete" and not self._analysed.lost_trials

    def frame(self) -> "pd.DataFrame":
        """The rows."""
        import pandas as pd

        return pd.DataFrame(self._analysed.exported_values)

    def trial_frame(self) -> "pd.DataFrame":
        """Every trial with its own figures, warm-ups and failures included."""
        import pandas as pd

        from ovbench.report.tables import trial_records

        return pd.DataFrame(trial_records(self._analysed))

    def chart(
        self, x: str | None = None, y: str | None = None, hue: str | None = None, title: str | None = None
    ) -> "Figure":
        """The chart that `ovbench report` draws for --x, --y, --hue and --title."""
        from ovbench.report.charts.described import described_chart
        from ovbench.report.charts.style import house_style

        with house_style():
            _, chart = described_chart(self._analysed, x, y, hue)
            return (chart.titled(title) if title else chart).laid_out()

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
        folder = report_folder(self.folder, self._analysed, None if out is None else Path(out))
        for note in write_report(report, folder, Extras(all_formats)):
            warnings.warn(note, stacklevel=2)
        return folder


def read_results(*places: str | os.PathLike[str], encoding: str | None = None) -> Results:
    """Open result folders, or report files of llm_bench and llama-bench. Needs no model and no OpenVINO.

    `encoding` is that of the report files that are not Unicode. Without it, one is guessed.
    """
    if not places:
        raise InputError("no result was given.", "Give the folder that `ovbench run` named when it finished.")
    named = [named_folder(Path(place)) for place in places]
    paths = [path.parent if path.name in (RUN_FILE, TRIALS_FILE) else path for path in named]
    stores: dict[Path, Stored] = {}
    for path in paths:
        # The same result twice, or a copy of it, is no second measurement.
        if (stored := _read(path, encoding)) not in stores.values():
            stores[path] = stored
    return Results(
        paths[0], analyse_together(dict(zip(result_names(list(stores)), stores.values(), strict=True)))
    )


def columns_for(folder: Path, asked: Sequence[str] | None) -> Sequence[str]:
    """Give the columns that were asked for, or else those of the folder's last report."""
    from ovbench.report.overview import is_column

    if asked is not None:
        return asked
    return [key for key in earlier_columns(folder) if is_column(key)]


def analysis_of(results: Results) -> Analysed:
    """For the command line, which shows more than the API promises."""
    return results._analysed


def _read(path: Path, encoding: str | None) -> Stored:
    if os.path.isfile(path):  # noqa: PTH113
        imported: Stored = registry.offered("importing")(path, encoding)
        return imported
    return read_store(path)


def result_names(paths: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    parts = [path.resolve().parts for path in paths]
    candidates = (["/".join(own[-depth:]) for own in parts] for depth in range(1, max(map(len, parts)) + 1))
    return next((names for names in candidates if len(set(names)) == len(names)), list(map(str, paths)))


def report_folder(read_from: Path, analysed: Analysed, out: Path | None) -> Path:
    """A result folder's own report shows all of that result. Of lost trials, it may be the last copy."""
    is_whole = not (analysed.merged or analysed.selection or analysed.lost_trials)
    own = read_from if read_from.is_dir() and is_whole else None
    try:
        if out is None:
            return own or new_folder("report")
        if (out / RUN_FILE).exists() and not (own and out.samefile(own)):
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
