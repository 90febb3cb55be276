"""Write all that is derived from a store."""

from pathlib import Path

from ovbench.analysis.analysed import Analysed
from ovbench.report.charts.choose import charts_for
from ovbench.report.charts.style import house_style
from ovbench.report.markdown import summary_markdown
from ovbench.report.page import render_page
from ovbench.report.tables import summary_frame, to_csv, trial_frame
from ovbench.schema.errors import OvbenchError
from ovbench.store.writer import write_atomically


def write_report(analysed: Analysed, out: Path) -> None:
    try:
        (out / "plots").mkdir(parents=True, exist_ok=True)
        write_atomically(out / "summary.csv", to_csv(summary_frame(analysed)))
        write_atomically(out / "trials.csv", to_csv(trial_frame(analysed)))
        write_atomically(out / "summary.md", summary_markdown(analysed))
        images = {}
        with house_style():
            for chart in charts_for(analysed):
                images[chart.title] = chart.render("png")
                (out / "plots" / f"{chart.name}.png").write_bytes(images[chart.title])
        write_atomically(out / "report.html", render_page(analysed, images))
    except OSError as error:
        raise OvbenchError(
            f"cannot write the report to {out}: {error.strerror}.",
            "The trials are safe. `ovbench report DIR --out OTHER` writes it elsewhere.",
        ) from error
