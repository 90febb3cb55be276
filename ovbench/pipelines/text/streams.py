"""Judge what the stored steps of a generation really show, which is in doubt only for a server's stream.

A "step" is one pass of the model. For a server, `generation.exchange` is set, and the stored steps are the
chunks of its stream. A chunk may hold several steps, or be held back on its way to us.
"""

import operator
import statistics
from collections.abc import Sequence

from ovbench.schema.trial import Generation

# No model takes a step in this time, but a client reads a buffered chunk in it.
BURST_GAP_MS = 0.25
_FEWEST_STEPS_OF_A_BURST = 8


def gaps_ms(generation: Generation) -> list[float]:
    """Return the gaps between steps. The list is empty where a server's chunks were not its steps."""
    return [] if chunks_are_not_steps(generation) else stored_gaps_ms(generation)


def estimated_keys(generation: Generation) -> set[str]:
    """Return the keys of the metrics that are only estimates, for lack of what a server did not tell."""
    exchange = generation.exchange
    if not exchange:
        return set()
    keys = set()
    if exchange.counts_estimated:
        keys |= {"input_tokens", "output_tokens", "end_token_at", "prefill_tok_s"}
    if exchange.thinking_estimated or (exchange.counts_estimated and generation.outputs[0].thinking_tokens):
        keys.add("thinking_tokens")
    # The speeds need only the first token's time and the last one's. "marked" means that a server which
    # held its text back still told when the first token came.
    first_time_is_estimated = exchange.steps_estimated and exchange.first_token_time != "marked"
    if exchange.counts_estimated or first_time_is_estimated or came_in_bursts(generation):
        keys |= {"tpot_ms", "decode_tok_s", "total_tok_s"}
    # `prompt_prefix` is a new number that we put before a prompt to defeat the server's cache. What the
    # template writes before that number may still be cached.
    may_be_partly_cached = exchange.prompt_prefix and exchange.cached_tokens is None
    if generation.cache is None or may_be_partly_cached:
        keys |= {"prefill_tok_s", "cached_depth"}
    return keys


def came_in_bursts(generation: Generation) -> bool:
    """Tell whether something between a server's model and us held chunks back, to send them together."""
    if not generation.exchange:
        return False
    # An accepted draft token comes together with the token before it.
    gaps = sorted(stored_gaps_ms(generation))[generation.accepted_tokens or 0 :]
    return len(gaps) >= _FEWEST_STEPS_OF_A_BURST and statistics.median(gaps) < BURST_GAP_MS


def is_one_burst(times_ms: Sequence[float]) -> bool:
    """Tell whether a whole answer was held back, so that its times show only how fast we read it."""
    gap_count = len(times_ms) - 1
    if gap_count < _FEWEST_STEPS_OF_A_BURST:
        return False
    return times_ms[-1] - times_ms[0] < gap_count * BURST_GAP_MS


def hides_its_end(generation: Generation) -> bool:
    """Tell whether a server was forced to a fixed length, and nothing shows where its answer had ended."""
    exchange = generation.exchange
    if not exchange or exchange.length_forced_by in (None, "none"):
        return False
    return generation.outputs[0].end_token_at is None and generation.stop_token_ids is None


def chunks_are_not_steps(generation: Generation) -> bool:
    """Tell whether a server's chunks were not one step each, or came in bursts."""
    if generation.exchange and (generation.exchange.steps_estimated or generation.accepted_tokens):
        return True
    return came_in_bursts(generation)


def stored_gaps_ms(generation: Generation) -> list[float]:
    """Return the differences between the stored step times, whether or not those are true steps."""
    return list(map(operator.sub, generation.step_times_ms[1:], generation.step_times_ms))
