"""Name each --template-var that leaves the prompts unchanged. A template ignores what it does not know."""

from collections.abc import Iterator, Sequence

from ovbench.pipelines.text.conversation import messages_after
from ovbench.schema.backend import Tokenizing
from ovbench.schema.case import Formatting, Message, Scalar, Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import excerpt
from ovbench.worker.supervisor import WorkerLostError

UNUSED_TEMPLATE_VAR = Code(
    "unused-template-var",
    severity="warning",
    symptom="figures",
    cause="A `--template-var` leaves the prompt unchanged, so the figures are those without it. The severity "
    "is info where the template reads the variable, and has that value by default.",
    cure="Look in the model's chat template for the names and values that it reads.",
    bends_timings=False,
)
# The prompts of one file are alike in what they ask of a template.
_MOST_PROMPTS_TRIED = 20
_EARLIER_ANSWER = Message(role="assistant", content="An answer.", thought="A thought.")


def unused_variables(tokenizer: Tokenizing, workloads: Sequence[Workload]) -> list[Finding]:
    """Return a finding for each of the user's variables that changes none of these workloads' prompts."""
    distinct = {(workload.prompt.id, workload.thinking): workload for workload in workloads}
    tried = list(distinct.values())[:_MOST_PROMPTS_TRIED]
    try:
        return list(_findings(tokenizer, tried))
    except WorkerLostError:
        raise
    except OvbenchError:
        # Some servers do not show their prompts, and a template may fail without a variable that it needs.
        return []


def _findings(tokenizer: Tokenizing, workloads: Sequence[Workload]) -> Iterator[Finding]:
    for name, value in workloads[0].users_variables.items():
        if _changes_a_prompt(tokenizer, workloads, name, None):
            continue
        setting = excerpt(f"{name}={_as_typed(value)}")
        message = f"--template-var {setting} leaves the prompt unchanged"
        if isinstance(value, bool) and _changes_a_prompt(tokenizer, workloads, name, not value):
            code = UNUSED_TEMPLATE_VAR.with_severity("info")
            yield code.finding(f"{message}, since that is the template's default.", "", variable=name)
        else:
            yield UNUSED_TEMPLATE_VAR.finding(f"{message}, so it had no effect.", variable=name)


def _changes_a_prompt(
    tokenizer: Tokenizing, workloads: Sequence[Workload], name: str, other_value: Scalar | None
) -> bool:
    """Tell whether some prompt differs with `other_value` for this variable, or for None without it."""
    for workload in workloads:
        messages = _all_turns(workload)
        changed = _with_variable(workload.formatting, name, other_value)
        if tokenizer.render(workload.formatting, messages) != tokenizer.render(changed, messages):
            return True
    return False


def _with_variable(formatting: Formatting, name: str, value: Scalar | None) -> Formatting:
    variables = dict(formatting.variables)
    if value is None:
        del variables[name]
    else:
        variables[name] = value
    return formatting.model_copy(update={"variables": variables})


def _all_turns(workload: Workload) -> list[Message]:
    """Return the messages of the workload's last turn, since a variable may concern only earlier answers."""
    earlier_answers = len(workload.prompt.turns) - 1
    return messages_after(workload, [_EARLIER_ANSWER] * earlier_answers)


def _as_typed(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
