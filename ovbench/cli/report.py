"""The command `ovbench report`, which makes a report again from stored results."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.options import TableOptions

Key = Annotated[str | None, Parameter(metavar="KEY")]


def report(
    *folders: Annotated[Path, Parameter(name="DIR")],
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    baseline: Annotated[str | None, Parameter(metavar="LABEL")] = None,
    where: Annotated[list[str] | None, Parameter(metavar="KEY=VALUE")] = None,
    x: Annotated[Key, Parameter(name="--x")] = None,
    y: Annotated[list[str] | None, Parameter(name="--y", metavar="KEY,...")] = None,
    hue: Key = None,
    title: Annotated[str | None, Parameter(metavar="TEXT")] = None,
    slide: bool = False,
    max_quality_loss: Annotated[str | None, Parameter(metavar="P%")] = None,
    table: TableOptions | None = None,
    encoding: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: bool = False,
) -> int:
    """Make the page, charts and tables of one result, or of several together. Needs no model.

    Parameters
    ----------
    folders
        Result folders or `latest`, or report files of llm_bench and llama-bench.
    out
        Where to write (default: into the result folder; for several, a file or --where, a new folder).
    baseline
        The label, case, setting, host or result that speed-ups are measured from (default: the first case).
    where
        Report only these rows, as in mode=fixed, weights=int4,int8, device!=NPU or threads<8. Repeatable.
    x
        Also draw a chart along this key of the rows (default: case).
    y
        The figure that it shows (default: decode_tok_s, or latency_ms). Several give a chart each.
    hue
        The key that gets colours. A figure here, with settings for --x and --y, makes a heat map.
    title
        The title of your charts, or else of the first chart.
    slide
        Draw every chart in 16:9, with large type and one small line for its conditions.
    max_quality_loss
        The loss in perplexity that the recommended case may have (default: the run's, or 2%).
    encoding
        The encoding of report files that are not Unicode, such as cp1250. Without it, one is guessed.
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.analysis.selection import select
    from ovbench.cli.show import write_and_show
    from ovbench.report.charts.described import described_chart
    from ovbench.report.charts.style import house_style
    from ovbench.report.contents import Report
    from ovbench.report.overview import checked_columns
    from ovbench.report.results import analysis_of, columns_for, read_results, report_folder
    from ovbench.report.write import Extras
    from ovbench.schema.plan import parse_settings
    from ovbench.schema.record import Aim

    table = table or TableOptions()
    columns = checked_columns(table.columns)
    quality_limit = None
    if max_quality_loss is not None:
        aim = parse_settings(Aim, {"max_quality_loss": max_quality_loss})
        quality_limit = aim.max_quality_loss

    # A result can hold millions of numbers, which stay in use to the end. The garbage collector is paused
    # while they are read, and gc.freeze keeps it from going through them later.
    gc.disable()
    try:
        results = read_results(*folders, encoding=encoding)
    finally:
        gc.freeze()
        gc.enable()

    analysed = select(analysis_of(results), where or ())
    report_contents = Report(analysed, baseline, columns_for(results.folder, columns), quality_limit)
    y_keys: Sequence[str | None] = _split_keys(y or [])
    if not y_keys and (x or hue):
        # One chart, of the default figure.
        y_keys = [None]
    with house_style():
        charts = [described_chart(analysed, x, y_key, hue) for y_key in y_keys]

    folder = report_folder(results.folder, analysed, out)
    extras = Extras(all_formats=True, requested=charts, title=title, slide=slide)
    write_and_show(report_contents, folder, as_json=json, verbose=table.verbose, extras=extras)
    return 0


def _split_keys(comma_lists: Sequence[str]) -> list[str]:
    """Return each key of these comma lists once, in their order."""
    keys = []
    for comma_list in comma_lists:
        keys += [key.strip() for key in comma_list.split(",")]
    return list(dict.fromkeys(keys))
