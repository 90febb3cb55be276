"""ovbench report"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def report(
    folder: Annotated[Path, Parameter(name="DIR")],
    /,
    *,
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    json: bool = False,
) -> int:
    """Make the tables, plots and page of a result folder again. Needs no model.

    Parameters
    ----------
    folder
        A result folder.
    out
        Write them here instead of into the result folder.
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.show import report_and_show
    from ovbench.report.results import read_results

    report_and_show(read_results(folder), out=out, as_json=json)
    return 0
