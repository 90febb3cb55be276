"""The command `ovbench profile`."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import option_group, plan_values
from ovbench.cli.options import FileOptions, ModelOptions, OutputOptions
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS

_PROFILING = (
    replace(
        OPTIONS["input_tokens"],
        help="The length of the prompt (default 128). Two lengths show what grows with the context.",
    ),
    OPTIONS["batch"],
    OPTIONS["python"],
    replace(
        OPTIONS["rounds"],
        help="Fresh processes for each case (default: 1, or for a comparison 3 to 8, until it is clear).",
    ),
    OPTIONS["timeout"],
)


@option_group("Profiling", 0, _PROFILING)
class ProfilingOptions: ...


def profile(
    *models: Annotated[str, Parameter(name="MODEL")],
    profiling: ProfilingOptions | None = None,
    model: ModelOptions | None = None,
    files: FileOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Show where the time of prefill and decode goes, and why one case is slower than another.

    With two models, or two values in an option, it says which part of the model makes the difference.

    Parameters
    ----------
    models
        A Hugging Face id or folder, an OpenVINO IR folder or a .gguf file. LABEL=MODEL names it in reports.
    """
    from ovbench.cli.execute import run_and_show
    from ovbench.features.profile.run import execute_profile, profile_plan

    if not models:
        raise InputError("there is no MODEL to profile.", "Give one, or two to see where they differ.")
    plan = profile_plan({"models": models, **plan_values(profiling, model, files)})
    return run_and_show(execute_profile, plan, output)
