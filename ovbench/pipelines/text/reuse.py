"""Keep track of what a pipeline still holds of earlier prompts, so that a call is known as warm or cold.

PagedAttention and SDPA are GenAI's two attention backends. A hybrid model also has layers, such as Mamba's,
that keep a state, and its prefix cache saves that state only at "checkpoints" some blocks apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ovbench.pipelines.text.sizing import PagedCache, block_tokens

Ids = tuple[int, ...]
# A block's number is split by this base into two low token ids, which make a distinct tiny prompt.
_TINY_PROMPT_BASE = 100


class Start(NamedTuple):
    """How a call starts."""

    ids_to_send: Ids
    is_warm: bool
    """Whether some of the prompt is cached."""


class Reuse(Protocol):
    def begin(self, ids: Ids, sequences: int) -> Start:
        """Get ready for a call with the prompt `ids`, which generates this many sequences at once."""

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        """Note that the pipeline has read the prompt `ids`, and has generated these ids after it."""

    def forget(self) -> None:
        """Make sure that the next call starts cold."""


class NoReuse:
    """For a pipeline that keeps nothing between calls."""

    def begin(self, ids: Ids, sequences: int) -> Start:
        return Start(ids, is_warm=False)

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        pass

    def forget(self) -> None:
        pass


class PrefixReuse:
    """PagedAttention's prefix cache. The runtime reports no hits, so they are worked out from the ids."""

    def __init__(self, cache: PagedCache, device: str, run_prompts: Callable[[Sequence[Ids]], None]) -> None:
        """`run_prompts` has the pipeline read a batch of prompts, which `forget` needs."""
        self._blocks = cache.blocks
        # The cache keeps whole blocks of tokens, and for a hybrid model whole checkpoints of several blocks.
        self._unit_tokens = block_tokens(device) * (cache.checkpoint_blocks or 1)
        self._run_prompts = run_prompts
        self._cached_prefixes: set[Ids] = set()

    def begin(self, ids: Ids, sequences: int) -> Start:
        is_warm = any(ids[: len(prefix)] == prefix for prefix in self._cached_prefixes)
        return Start(ids, is_warm)

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        # The last token was generated, but never read.
        read_ids = (*ids, *generated[:-1])
        # A block or checkpoint matches only as a whole, so any hit needs all tokens of the first one.
        self._cached_prefixes.add(read_ids[: self._unit_tokens])

    def forget(self) -> None:
        # There is no call that clears this cache. But every sequence takes a block of its own, so as many
        # distinct tiny prompts as there are blocks overwrite it all, in one cheap step.
        if self._cached_prefixes and self._blocks:
            tiny_prompts = [divmod(block, _TINY_PROMPT_BASE) for block in range(self._blocks)]
            self._run_prompts(tiny_prompts)
            self._cached_prefixes.clear()


class StateReuse:
    """The chat mode of SDPA attention. It keeps the state of one sequence, and takes the ids that follow."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._held_ids: Ids = ()

    def begin(self, ids: Ids, sequences: int) -> Start:
        """Send only the new ids if the prompt continues what is held. Otherwise start a new chat."""
        held_ids = self._held_ids
        self._held_ids = ()
        held_count = len(held_ids)
        continues = 0 < held_count < len(ids) and ids[:held_count] == held_ids
        if sequences == 1 and continues:
            return Start(ids[held_count:], is_warm=True)
        self._pipeline.finish_chat()
        # A batch or beams run outside chat mode.
        if sequences == 1:
            self._pipeline.start_chat()
        return Start(ids, is_warm=False)

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        self._held_ids = (*ids, *generated)

    def forget(self) -> None:
        self._held_ids = ()
