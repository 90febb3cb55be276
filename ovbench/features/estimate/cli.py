"""The command `ovbench estimate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import option_group, plan_values
from ovbench.schema.options import OPTIONS

_USUAL_INPUT_TOKENS = 256
_CASE = tuple(OPTIONS[key] for key in ("weights", "device", "threads", "kv_precision", "trust_remote_code"))


@option_group("Case", 1, _CASE)
class CaseOptions: ...


_WORK = (
    replace(OPTIONS["input_tokens"], help=f"The length of the prompt (default {_USUAL_INPUT_TOKENS})."),
    replace(OPTIONS["max_new_tokens"], help="The length of the answer (default 128)."),
    OPTIONS["batch"],
)


@option_group("Work", 2, _WORK)
class WorkOptions: ...


_TIMING = (
    replace(
        OPTIONS["rounds"], help="Fresh processes for each probe (default 3 to 10). More narrow the range."
    ),
    OPTIONS["timeout"],
)


@option_group("Timing", 3, _TIMING)
class TimingOptions: ...


def estimate(
    model: str,
    /,
    *,
    case: CaseOptions | None = None,
    work: WorkOptions | None = None,
    timing: TimingOptions | None = None,
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    json: bool = False,
) -> int:
    """Say whether a model will fit and how fast it will be, before it is downloaded.

    A comma list in an option gives a row for each value.

    Parameters
    ----------
    model
        A Hugging Face id or folder. Only its config and tokenizer are needed.
    out
        Also write the answer into this folder, as summary.json and summary.csv.
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.features.estimate import report, run
    from ovbench.runner.run import RunRequest
    from ovbench.schema.plan import parse_plan

    values = {"models": model, "input_tokens": _USUAL_INPUT_TOKENS, **plan_values(case, work, timing)}
    plan = parse_plan(values)
    if out:
        report.check_out(out)
    with progress_display() as progress:
        answer = run.estimate(RunRequest(plan, progress=progress))

    if out:
        report.write(answer, out)
    if json:
        print_json(report.as_json(answer))
    else:
        report.show(answer)
        if out:
            print_text(f"\nSaved in: {out}")
    return 0 if answer.ok else 1
