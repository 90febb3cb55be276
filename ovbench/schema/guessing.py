"""How many tokens were guessed, and how many of those were accepted."""

from collections.abc import Sequence


def guess_counts(
    lengths: Sequence[int], step_tokens: Sequence[int], drafted: int, accepted: int
) -> tuple[int, int] | None:
    """Completes counts that may lack the last step, as the runtime's do. None where that cannot be done.

    Every step gives a sequence one token of the model's own, so the others were accepted guesses. The sizes
    of the steps would count too many under sampling, and at a stop string. What the last step guessed for the
    output's last token or beyond is not known, and not counted.
    """
    batch, steps = len(lengths), len(step_tokens)
    took_the_same_steps = len(set(lengths)) == 1 and all(tokens % batch == 0 for tokens in step_tokens)
    if not (steps and took_the_same_steps and step_tokens[0] == batch) or (steps > 2 and not drafted):
        return None
    rejected = max(0, drafted - accepted)
    all_accepted = sum(lengths) - batch * steps
    return all_accepted + rejected, all_accepted
