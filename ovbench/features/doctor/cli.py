"""ovbench doctor"""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ovbench.cli.models import RecipeOptions

if TYPE_CHECKING:
    from ovbench.features.doctor.run import Diagnosis, Fixed
    from ovbench.schema.finding import Code


_STATUS_STYLES = {"passed": "", "failed": "bold red", "not checked": "dim"}
_TEXT_WIDTH = 86


def doctor(
    model: str,
    /,
    *,
    prompt: Annotated[
        list[str] | None, Parameter(name=("--prompt", "-p"), metavar="TEXT", allow_leading_hyphen=True)
    ] = None,
    reference: Annotated[str | None, Parameter(metavar="MODEL")] = None,
    device: Annotated[str | None, Parameter(metavar="D")] = None,
    export: RecipeOptions | None = None,
    fix: bool = False,
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    report: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    json: bool = False,
) -> int:
    """Say why a model's output is wrong, and what cures it.

    Parameters
    ----------
    model
        A Hugging Face id or folder, an OpenVINO IR folder, a GGUF file, or a server's address.
        Or a result, whose model is then asked the prompts that looped.
    prompt
        A prompt that gives bad output. Repeat it for several.
    reference
        The model that this one was made from, or a sound export of it, to compare with.
    device
        CPU (default), GPU, NPU: any other than the CPU is compared with the CPU at f32.
    fix
        Write a repaired copy to --out, and examine it. MODEL is never changed.
    out
        A new or empty folder for the repaired copy.
    report
        Also write the whole diagnosis to this file, as a page to hand over.
    json
        Print one JSON object, and nothing else, on stdout.
    """
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.cli.options import command_line
    from ovbench.features.doctor import page, run
    from ovbench.schema.errors import InputError

    if fix != (out is not None):
        raise InputError("--fix and --out go together.", "Write --fix --out DIR, or leave out both.")
    if report:
        page.check_place(report)
    export = export or RecipeOptions()
    with progress_display() as progress:
        recipe, text = export.read()
        request = run.DoctorRequest(
            model, tuple(prompt or ()), reference, device, recipe, export.trust_remote_code, calibration=text
        )
        request = run.for_a_result(request, progress)
        if out:
            out = out.expanduser()
            run.check_out(out, request.model)
        diagnosis = run.diagnose(request, progress)
        fixed = run.fix(request, diagnosis, out, progress) if out else None
    if json:
        print_json(diagnosis.as_json() | {"fix": fixed.as_json() if fixed else None})
    else:
        _show(diagnosis, {repair.code for repair in fixed.repairs} if fixed else ())
        if fix:
            _show_fix(fixed)
    if report:
        page.write_page(report, diagnosis, fixed, command_line.get())
        print_text(f"\nReport: {report}", stderr=json)
    return 0 if (fixed.clean if fixed else diagnosis.ok) else 1


def _show(diagnosis: "Diagnosis", repaired: Collection["Code"] = ()) -> None:
    from ovbench.cli.console import print_text
    from ovbench.cli.show import show_findings

    print_text(f"{diagnosis.model}: {diagnosis.verdict}", style="bold")
    made = sum(check.status != "not checked" for check in diagnosis.checks)
    print_text(f"{made} of {len(diagnosis.checks)} checks were made.", style="dim")
    findings = []
    for finding in diagnosis.findings:
        if finding.is_of(*repaired):
            findings.append(finding.model_copy(update={"remedy": "It was repaired in the copy; see below."}))
        else:
            findings.append(finding)
    show_findings(findings)
    _show_texts(diagnosis)
    print_text("")
    for check in diagnosis.checks:
        line = f"{check.status:<12} {check.name:<18} {check.detail or ''}"
        print_text(line.rstrip(), style=_STATUS_STYLES[check.status])


def _show_texts(diagnosis: "Diagnosis") -> None:
    from ovbench.cli.console import print_text
    from ovbench.schema.text import excerpt

    def show(label: str, text: str) -> None:
        print_text(f"  {label:<8}{excerpt(text, _TEXT_WIDTH) or '(no text)'}")

    for experiment in diagnosis.experiments:
        change = excerpt(experiment.change, _TEXT_WIDTH)
        print_text(f"\nexperiment: {change}: {experiment.outcome}", style="bold")
        for label in ("prompt", "before", "after"):
            show(label, getattr(experiment, label))
    for answer in () if diagnosis.experiments else diagnosis.answers:
        print_text("")
        show("prompt", answer.probe.text)
        show("answer", answer.shown)


def _show_fix(fixed: "Fixed | None") -> None:
    from ovbench.cli.console import print_text
    from ovbench.cli.show import show_findings

    if fixed is None:
        print_text("\nNothing here has a certain repair, so no copy was written.")
        return
    print_text(f"\nWrote {fixed.out}:", style="bold")
    for repair in fixed.repairs:
        print_text(f"  {repair.code.name}: {repair.description}")
    show_findings(fixed.proof.findings)
    _show_texts(fixed.proof)
    print_text(
        f"\nThe copy was examined, and {'is clean' if fixed.clean else 'still has a fault'}.", style="bold"
    )
