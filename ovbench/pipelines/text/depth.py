"""Time a prompt after a context that is in the cache, as --depth with --prefix-cache asks for.

This is llama-bench's -d. The "context" is the first `depth` tokens of the input, so that as many are left to
read as the prompt has at depth 0. Before each trial the cache is emptied, and an untimed call reads the
context alone. GenAI then keeps all of it: a part of a block, or of a hybrid model's checkpoint, is found
again if a sequence ended exactly there.
"""

from ovbench.runner.session import CaseSession
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError
from ovbench.schema.trial import Generation
from ovbench.worker.calls import Measured


def generate_turn(session: CaseSession, workload: Workload, prepared: TurnInput, turn: int = 1) -> Measured:
    """Generate and time one answer, with only its context in the cache if the run asks for that.

    A later turn of a conversation finds in the cache what the earlier turns left there.
    """
    if turn > 1 or not _caches_only_the_context(session):
        return session.generate(workload, prepared)
    if not prepared.token_ids:
        raise InputError(
            "this server takes no token ids, so the context cannot be put into its cache without the prompt.",
            "Leave out --prefix-cache to time both together, or --depth to time a cached prompt.",
        )
    session.worker().backend.forget()
    context = _context_of(session, workload, prepared)
    context_call = _read_context(session, workload, context) if context.token_ids else None
    measured = session.generate(workload, prepared)
    stored_fields = {
        "cached_depth": _cached_depth(measured.payload, context_call),
        "context_ms": context_call.e2e_ms if context_call else None,
    }
    return measured.model_copy(update={"payload": measured.payload.model_copy(update=stored_fields)})


def _caches_only_the_context(session: CaseSession) -> bool:
    # Only the plan tells a workload at --depth 0, which starts cold, from one without --depth.
    plan = session.recorder.writer.record.plan
    return session.prepared.case.prefix_cache and bool(plan and plan.depth)


def _context_of(session: CaseSession, workload: Workload, prepared: TurnInput) -> TurnInput:
    """Cut the context from the start of an input. At least one token is left to read."""
    ids = prepared.token_ids[:-1][: workload.depth]
    if session.prepared.case.model.kind == "vision":
        # VLMPipeline takes only text, and a text that ends in white space can read as other tokens.
        tokenizer = session.worker().tokenizer
        while ids and tuple(tokenizer.encode(tokenizer.decode(ids, special_tokens=True))) != ids:
            ids = ids[:-1]
    return TurnInput(token_ids=ids, templated=prepared.templated)


def _read_context(session: CaseSession, workload: Workload, context: TurnInput) -> Generation:
    """Have the model read the context once, which serves every sequence of a batch."""
    # A second token would be read too, and the cache would no longer hold a sequence that ends at the depth.
    one_token = Workload(prompt=workload.prompt, mode="fixed", max_new_tokens=1)
    generation = session.generate(one_token, context).payload
    if generation.cache == "warm" and not generation.exchange:
        raise InputError(
            "a KV cache whose size is given in GB cannot be emptied, so it holds the prompt too.",
            "Give num_kv_blocks in place of cache_size, or neither.",
        )
    return generation


def _cached_depth(generation: Generation, context_call: Generation | None) -> int | None:
    """Count the tokens that came from the cache. Return None if some of the prompt's own were among them."""
    context_tokens = context_call.input_tokens if context_call else 0
    reported_tokens = generation.exchange.cached_tokens if generation.exchange else None
    if reported_tokens is not None:
        return reported_tokens if reported_tokens <= context_tokens else None
    if generation.cache == "warm" and not context_call:
        return None
    return context_tokens
