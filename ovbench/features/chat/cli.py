"""The command `ovbench chat`. Its heavy imports are inside the function, to keep --help quick."""

from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import plan_values
from ovbench.cli.options import (
    DecodingOptions,
    FileOptions,
    ModelOptions,
    OutputOptions,
    TemplateOptions,
)


def chat(
    source: Annotated[str, Parameter(name="MODEL")],
    /,
    *,
    max_new_tokens: Annotated[str | None, Parameter(metavar="N")] = None,
    timeout: Annotated[str | None, Parameter(metavar="SECONDS")] = None,
    template: TemplateOptions | None = None,
    decoding: DecodingOptions | None = None,
    model: ModelOptions | None = None,
    files: FileOptions | None = None,
    output: OutputOptions | None = None,
) -> int:
    """Talk to a model, with its speed after each answer.

    With piped input, each line is one turn. The conversation is stored as an ordinary result.

    Parameters
    ----------
    source
        A Hugging Face id or folder, an OpenVINO IR folder, a GGUF file, or a server's http(s):// address.
    max_new_tokens
        The longest answer (default 512).
    timeout
        For one answer (default 600).
    """
    import contextlib

    from ovbench.cli.console import print_text, progress_display
    from ovbench.cli.options import command_line
    from ovbench.cli.show import report_and_show
    from ovbench.features.chat.loop import ChatLoop
    from ovbench.features.chat.run import DEFAULT_MAX_NEW_TOKENS, open_chat
    from ovbench.report.results import read_results
    from ovbench.runner.run import RunRequest
    from ovbench.schema.plan import parse_plan

    output = output or OutputOptions()
    plan_fields = {
        "models": source,
        # A plan needs a prompt. This one only stands in while the model and its settings are checked.
        "prompt": "Hello",
        "mode": "eos",
        **plan_values(template, decoding, model, files),
        "max_new_tokens": DEFAULT_MAX_NEW_TOKENS if max_new_tokens is None else max_new_tokens,
    }
    if timeout is not None:
        plan_fields["timeout"] = timeout
    plan = parse_plan(plan_fields)
    with contextlib.ExitStack() as stack:
        # The progress display ends once the model is loaded, and the conversation stays open.
        with progress_display() as progress:
            request = RunRequest(plan, output.out, command=command_line.get(), progress=progress)
            conversation = stack.enter_context(open_chat(request))
        ChatLoop(conversation, to_stderr=output.json).run()
    results = read_results(conversation.folder)
    if output.json:
        report_and_show(results, as_json=True)
    else:
        results.write_report()
        print_text(f"Results: {results.folder}")
    return 0 if results.ok else 1
