"""Nothing in the runtime checks lengths: past its context a model gives garbage without an error."""

from ovbench.backends.device_rules import kind_of
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, TooLongError


def check_context(workload: Workload, input_tokens: int, context_length: int | None) -> None:
    if context_length and input_tokens + workload.max_new_tokens > context_length:
        shorter = "Lower --input-tokens or" if workload.input_tokens else "Shorten the prompt or lower"
        shorter = "Lower --depth or" if workload.depth else shorter
        raise TooLongError(
            f'prompt "{workload.prompt.id}" is {input_tokens:,} tokens and {workload.max_new_tokens:,} more '
            f"were asked for, but this model holds {context_length:,}.",
            f"{shorter} --max-new-tokens.",
        )


def check_length(case: Case, workload: Workload, input_tokens: int) -> None:
    check_context(workload, input_tokens, case.model.context_length)
    if kind_of(case.device) != "NPU":
        return
    for key, needed in (("MAX_PROMPT_LEN", input_tokens), ("MIN_RESPONSE_LEN", workload.max_new_tokens)):
        limit = case.properties.get(key, needed)
        if not isinstance(limit, int):
            raise InputError(f"{key} cannot be {limit}.", "It should be a whole number of tokens.")
        if limit < needed:
            raise TooLongError(
                f'prompt "{workload.prompt.id}" needs {key}={needed} on the NPU, but it is set to {limit}.',
                f"Leave {key} unset, and it is chosen to fit.",
            )
