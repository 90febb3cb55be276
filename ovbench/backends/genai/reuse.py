"""How a request profits from the ones before it, and how to make it not."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ovbench.backends.genai.load_settings import PagedCache, block_tokens

Ids = tuple[int, ...]


class Reuse(Protocol):
    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        """The ids to send, and whether some of the prompt is cached."""

    def end(self, ids: Ids, generated: Sequence[int]) -> None: ...

    def forget(self) -> None: ...


class NoReuse:
    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        return ids, False

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        pass

    def forget(self) -> None:
        pass


class PrefixReuse:
    """PagedAttention's prefix cache. The runtime reports no hits, so they are worked out from the ids."""

    def __init__(self, cache: PagedCache, device: str, run_prompts: Callable[[Sequence[Ids]], None]) -> None:
        self._blocks = cache.blocks
        self._piece_tokens = block_tokens(device) * (cache.checkpoint_blocks or 1)
        self._run_prompts = run_prompts
        self._beginnings: set[Ids] = set()

    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        return ids, any(ids[: len(beginning)] == beginning for beginning in self._beginnings)

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        # A block or a checkpoint is found only by all that it holds. The last token was never read.
        self._beginnings.add((*ids, *generated[:-1])[: self._piece_tokens])

    def forget(self) -> None:
        # There is no call that clears this cache. But every sequence takes a block of its own, so as many
        # distinct tiny prompts as there are blocks overwrite it all, in one cheap step.
        if self._beginnings and self._blocks:
            self._run_prompts([divmod(block, 100) for block in range(self._blocks)])
            self._beginnings.clear()


class StateReuse:
    """SDPA's chat mode, which keeps the state of one sequence and takes only the ids that follow it."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._held: Ids = ()

    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        held, self._held = self._held, ()
        if sequences == 1 and held and len(ids) > len(held) and ids[: len(held)] == held:
            return ids[len(held) :], True
        self._pipeline.finish_chat()
        if sequences == 1:
            self._pipeline.start_chat()
        return ids, False

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        self._held = (*ids, *generated)

    def forget(self) -> None:
        self._held = ()
