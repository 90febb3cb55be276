"""The command `ovbench compare`. Its heavy imports are inside the function, to keep --help quick."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter

from ovbench.cli.option_group import plan_values
from ovbench.cli.options import (
    DecodingOptions,
    FileOptions,
    LengthOptions,
    MeasureOptions,
    MediaOptions,
    ModelOptions,
    OutputOptions,
    PromptOptions,
    RuntimeOptions,
    TemplateOptions,
)
from ovbench.schema.errors import InputError


@Parameter(name="*", group=Group("Verdict", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class VerdictOptions:
    baseline: Annotated[str | None, Parameter(metavar="LABEL")] = None
    "Within one result: the label, case or setting that the others are compared with (default: the first)."
    margin: Annotated[str | None, Parameter(metavar="P%")] = None
    "A difference that is surely smaller is `same` (default 5%, or a smaller --fail-slower)."
    fail_slower: Annotated[str | None, Parameter(metavar="P%")] = None
    "Exit with 1 if B is slower by more than this, lacks something that A measured, or gives wrong output."
    require_decided: bool = False
    "Also exit with 1 if the data cannot rule such a slowdown out."


def compare(
    *sides: Annotated[str, Parameter(name="A B")],
    verdict: VerdictOptions | None = None,
    markdown: bool = False,
    prompts: PromptOptions | None = None,
    media: MediaOptions | None = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    length: LengthOptions | None = None,
    model: ModelOptions | None = None,
    runtime: RuntimeOptions | None = None,
    measure: MeasureOptions | None = None,
    files: FileOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Say whether B is faster than A, slower, or the same.

    Models are run in paired rounds until that is decided, or for --budget (default 2 minutes).

    Parameters
    ----------
    sides
        Two models, two result folders, one model with a list in an option, or the folder of one sweep.
        A report of llm_bench or llama-bench can stand for a folder.
    markdown
        Print Markdown, as for a pull request.
    """
    from ovbench.analysis.findings import CASE_FAILED
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.cli.options import command_line
    from ovbench.features.compare.gate import Criteria
    from ovbench.features.compare.report import comparison_json, comparison_markdown, show_comparison
    from ovbench.features.compare.run import compare_sides
    from ovbench.schema.plan import parse_settings

    output = output or OutputOptions()
    if markdown and output.json:
        raise InputError("--markdown and --json both want stdout.", "Choose one.")
    criteria = parse_settings(Criteria, plan_values(verdict))
    plan_fields = plan_values(prompts, media, template, decoding, length, model, runtime, measure, files)
    with progress_display() as progress:
        compared, folder = compare_sides(
            sides, plan_fields, criteria, output.out, command_line.get(), progress
        )
    if output.json:
        print_json(comparison_json(compared, folder))
    elif markdown:
        print_text(comparison_markdown(compared).rstrip())
    else:
        show_comparison(compared, folder)
    a_case_failed = CASE_FAILED.among(compared.findings)
    gate_failed = compared.gate is not None and not compared.gate.passed
    return 1 if a_case_failed or gate_failed else 0
