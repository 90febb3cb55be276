"""Nothing in the runtime checks lengths: past its context a model gives garbage without an error."""

from collections.abc import Sequence

from ovbench.backends.device_rules import kind_of
from ovbench.backends.prompting import Prompting
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.prompt import Message

# Four times that of English, so that a prompt that fits is hardly ever tokenized twice.
_AMPLE_CHARACTERS_A_TOKEN = 16
# A shorter text is quick to tokenize, and its refusal can then give the exact count.
_HUGE_CHARACTERS = 100_000


def refuse_huge_prompt(
    prompter: Prompting, workload: Workload, messages: Sequence[Message], context_length: int | None
) -> None:
    """By its start alone. Characters prove nothing, since one token can hold hundreds."""
    if not context_length or workload.input_tokens:
        return
    will_be_cut = workload.max_input_tokens and workload.max_input_tokens < context_length
    head = _AMPLE_CHARACTERS_A_TOKEN * context_length
    if will_be_cut or sum(len(message.content) for message in messages) <= max(head, _HUGE_CHARACTERS):
        return
    text = prompter.render(workload.formatting, messages)
    while head < len(text):
        # Twice the context leaves no doubt, whatever the cut does to the tokens beside it.
        if (tokens := len(prompter.encode(text[:head]))) > 2 * context_length:
            raise TooLongError(
                f'prompt "{workload.prompt.id}" is {len(text):,} characters, of which the first {head:,} are '
                f"already {tokens:,} tokens, but this model holds {context_length:,}.",
                "Shorten the prompt.",
            )
        head *= 2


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
