"""ovbench report and ovbench list"""

import gc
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
        Draw every chart in 16:9, with large type and no footnotes.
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
    from ovbench.report.results import analysis_of, read_results, report_folder
    from ovbench.report.write import Extras

    table = table or TableOptions()
    columns = checked_columns(table.columns)
    # Millions of stored numbers stay to the end, and each collection would go through them all.
    gc.disable()
    try:
        results = read_results(*folders, encoding=encoding)
    finally:
        gc.freeze()
        gc.enable()
    analysed = select(analysis_of(results), where or ())
    contents = Report(analysed, baseline, columns)
    figures = dict.fromkeys(key.strip() for typed in y or () for key in typed.split(","))
    with house_style():
        requested = [described_chart(analysed, x, key, hue) for key in figures or [""] * bool(x or hue)]
    folder = report_folder(results.folder, analysed, out)
    write_and_show(
        contents, folder, as_json=json, verbose=table.verbose, extras=Extras(True, requested, title, slide)
    )
    return 0


def list_results(*folders: Annotated[Path, Parameter(name="DIR")], json: bool = False) -> int:
    """Show the stored results, the newest last.

    Parameters
    ----------
    folders
        Where to look (default: this folder and results/).
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.analysis.names import case_names
    from ovbench.cli.console import print_json, print_table, print_text
    from ovbench.schema.errors import InputError
    from ovbench.schema.text import counted, listed
    from ovbench.store.listing import USUAL_PLACES, find_results

    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"{missing[0]} is no folder.", "Give the folder that holds your results.")
    records, errors = find_results(folders or USUAL_PLACES)
    for error in errors:
        print_text(f"note: {error.cause}", stderr=True)
    if json:
        results = [
            {"folder": str(folder), "cases": list(case_names(record.cases).values())}
            | record.model_dump(include={"started_at", "status"})
            for folder, record in records.items()
        ]
        print_json({"results": results})
    elif records:
        lines = [
            [
                str(folder),
                record.started_at[:16].replace("T", " "),
                record.status,
                f"{counted(len(record.cases), 'case')} of "
                + listed(dict.fromkeys(case.label for case in record.cases.values()), 2)
                + "".join(
                    dict.fromkeys(
                        f", {one.model.weights}" for one in record.cases.values() if one.model.weights
                    )
                ),
            ]
            for folder, record in records.items()
        ]
        print_table(["folder", "started (UTC)", "status", "holds"], lines, whole=["folder"])
    else:
        print_text(f"There are no results in {' or '.join(map(str, folders)) or 'this folder or results/'}.")
    return 0
