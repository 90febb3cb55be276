"""ovbench report"""

import gc
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Key = Annotated[str | None, Parameter(metavar="KEY")]


def report(
    *folders: Annotated[Path, Parameter(name="DIR")],
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    baseline: Annotated[str | None, Parameter(metavar="LABEL")] = None,
    where: Annotated[list[str] | None, Parameter(metavar="KEY=VALUE")] = None,
    x: Annotated[Key, Parameter(name="--x")] = None,
    y: Annotated[Key, Parameter(name="--y")] = None,
    hue: Key = None,
    encoding: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: bool = False,
) -> int:
    """Make the page, charts and tables of one result, or of several together. Needs no model.

    Parameters
    ----------
    folders
        Result folders, or report files of llm_bench and llama-bench.
    out
        Where to write (default: into the result folder; for several, a file or --where, a new folder).
    baseline
        The label, case, setting, host or result that speed-ups are measured from (default: the first case).
    where
        Report only these rows, as in mode=fixed, weights=int4,int8, device!=NPU or threads<8. Repeatable.
    x
        Also draw a chart along this key of the rows (default: case).
    y
        The figure that it shows (default: decode_tok_s).
    hue
        The key that gets colours. A figure here, with settings for --x and --y, makes a heat map.
    encoding
        The encoding of report files that are not Unicode, such as cp1250. Without it, one is guessed.
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.analysis.selection import select
    from ovbench.cli.show import write_and_show
    from ovbench.report.charts.heat import described_chart
    from ovbench.report.charts.style import house_style
    from ovbench.report.contents import Report
    from ovbench.report.results import analysis_of, read_results, report_folder

    # Millions of stored numbers stay to the end, and each collection would go through them all.
    gc.disable()
    try:
        results = read_results(*folders, encoding=encoding)
    finally:
        gc.freeze()
        gc.enable()
    analysed = select(analysis_of(results), where or ())
    contents = Report(analysed, baseline)
    with house_style():
        requested = [described_chart(analysed, x, y, hue)] if x or y or hue else []
    folder = report_folder(results.folder, analysed, out)
    write_and_show(contents, folder, as_json=json, all_formats=True, requested=requested)
    return 0
