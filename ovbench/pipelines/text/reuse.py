"""Keep track of what a pipeline still holds of earlier prompts, so that a call is known as warm or cold.

PagedAttention and SDPA are GenAI's two attention backends. A hybrid model also has layers, such as Mamba's,
that keep a state, and its prefix cache saves that state only at "checkpoints" some blocks apart.
SDPA has no prefix cache. `chat_mode.py` has its way to continue a conversation.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ovbench.pipelines.text.sizing import PagedCache, block_tokens

Ids = tuple[int, ...]
# A block's number is split by this base into two low token ids, which make a distinct tiny prompt.
_TINY_PROMPT_BASE = 100


class Start(NamedTuple):
    """How a call starts."""

    ids_to_send: Ids
    is_warm: bool
    """Whether some of the prompt is cached."""
    history: tuple[str, ...] = ()
    """The prompts of a ChatHistory to send in place of the ids. The last is this turn's."""


class Reuse(Protocol):
    def begin(self, ids: Ids, sequences: int, text: str | None = None) -> Start:
        """Get ready for a call with the prompt `ids`, which generates this many sequences at once.

        `text` is the prompt as its template gave it, if that is known.
        """

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        """Note that the pipeline has read the prompt `ids`, and has generated these ids after it."""

    def forget(self) -> None:
        """Make sure that the next call starts cold."""


class NoReuse:
    """For a pipeline that keeps nothing between calls."""

    def begin(self, ids: Ids, sequences: int, text: str | None = None) -> Start:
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

    def begin(self, ids: Ids, sequences: int, text: str | None = None) -> Start:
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
