"""The `ovbench doctor` command, and how it shows a diagnosis on the terminal."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ovbench.cli.models import RecipeOptions
from ovbench.host.paths import expand_home

if TYPE_CHECKING:
    from ovbench.features.doctor.fix import Fixed
    from ovbench.features.doctor.run import Diagnosis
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
    from ovbench.features.doctor.fix import check_can_fix, write_fixed_copy
    from ovbench.features.doctor.from_result import resolve_result
    from ovbench.features.doctor.page import check_page_path, write_page
    from ovbench.features.doctor.run import DoctorRequest, diagnose
    from ovbench.schema.errors import InputError

    if fix != (out is not None):
        raise InputError("--fix and --out go together.", "Write --fix --out DIR, or leave out both.")
    if report:
        check_page_path(report)
    export = export or RecipeOptions()

    fixed = None
    with progress_display() as progress:
        recipe, calibration = export.read()
        prompts = tuple(prompt or ())
        request = DoctorRequest(
            model, prompts, reference, device, recipe, export.trust_remote_code, calibration=calibration
        )
        request = resolve_result(request, progress)
        if out:
            out = expand_home(out)
            check_can_fix(out, request.model)
        diagnosis = diagnose(request, progress)
        if out:
            fixed = write_fixed_copy(request, diagnosis, out, progress)

    if json:
        fix_json = fixed.as_json() if fixed else None
        print_json(diagnosis.as_json() | {"fix": fix_json})
    elif fixed:
        _show(diagnosis, repaired={repair.code for repair in fixed.repairs})
        _show_fix(fixed)
    else:
        _show(diagnosis)
        if fix:
            print_text("\nNothing here has a certain repair, so no copy was written.")
    if report:
        write_page(report, diagnosis, fixed, command_line.get())
        print_text(f"\nReport: {report}", stderr=json)

    succeeded = fixed.clean if fixed else diagnosis.ok
    return 0 if succeeded else 1


def _show(diagnosis: "Diagnosis", repaired: Collection["Code"] = ()) -> None:
    """Print the verdict, the findings, the model's texts and the checks.

    A finding of a kind that --fix has `repaired` says so in place of its remedy.
    """
    from ovbench.cli.console import print_text
    from ovbench.cli.show import show_findings

    print_text(f"{diagnosis.model}: {diagnosis.verdict}", style="bold")
    checks_made = [check for check in diagnosis.checks if check.status != "not checked"]
    print_text(f"{len(checks_made)} of {len(diagnosis.checks)} checks were made.", style="dim")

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
    """Print what the model wrote before and after each experiment, or its plain answers if none was made."""
    from ovbench.cli.console import print_text
    from ovbench.schema.text import excerpt

    def show(label: str, text: str) -> None:
        print_text(f"  {label:<8}{excerpt(text, _TEXT_WIDTH) or '(no text)'}")

    if diagnosis.experiments:
        for experiment in diagnosis.experiments:
            change = excerpt(experiment.change, _TEXT_WIDTH)
            print_text(f"\nexperiment: {change}: {experiment.outcome}", style="bold")
            show("prompt", experiment.prompt)
            show("before", experiment.before)
            show("after", experiment.after)
    else:
        for answer in diagnosis.answers:
            print_text("")
            show("prompt", answer.probe.text)
            if answer.output.thinking_tokens:
                show("thought", answer.output.thought)
                show("answer", answer.output.answer)
            else:
                show("answer", answer.shown)


def _show_fix(fixed: "Fixed") -> None:
    """Print the repairs that were made in the copy, and what its own examination found."""
    from ovbench.cli.console import print_text
    from ovbench.cli.show import show_findings

    print_text(f"\nWrote {fixed.out}:", style="bold")
    for repair in fixed.repairs:
        print_text(f"  {repair.code.name}: {repair.description}")
    show_findings(fixed.diagnosis.findings)
    _show_texts(fixed.diagnosis)
    outcome = "is clean" if fixed.clean else "still has a fault"
    print_text(f"\nThe copy was examined, and {outcome}.", style="bold")
