"""Prompts for a trace, which has only their lengths and says which of their blocks are equal."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from ovbench.schema.backend import Tokenizing, TurnInput
from ovbench.schema.case import Workload
from ovbench.schema.load import BLOCK_TOKENS, Arrival

_NUMBER_TOKENS = 6
# Nearly every tokenizer makes one token of such a word.
_SHORT_WORD = re.compile(r" [a-z]{1,5}\b")


class Replay:
    """Makes each request as it is due. A block is its number, spelled in tokens, and then prose.

    The numbers go on from those of the `earlier` replay, so that no cache holds a block from a warm-up or
    another level. For a server they start at random, since its cache outlives a run.
    """

    def __init__(
        self,
        trace: Sequence[Arrival],
        workload: Workload,
        sample: TurnInput,
        tokenizer: Tokenizing,
        earlier: "Replay | None" = None,
    ) -> None:
        """`sample` is the workload as the backend prepared it, which shows whether that takes only text."""
        assert workload.filler
        served = tokenizer.describe().server
        self._trace, self._workload, self._sample, self._tokenizer = trace, workload, sample, tokenizer
        self._as_text = not served.has_tokenizer if served else sample.text is not None
        prose: list[Any] = (_SHORT_WORD.findall if self._as_text else tokenizer.encode)(workload.filler)
        self._digits = list(dict.fromkeys(prose))
        self._prose = prose * (2 + BLOCK_TOKENS // len(prose))
        self._first = earlier.end if earlier else secrets.randbits(48) if served else 0
        self._shared = 1 + max((block for each in trace for block in each.blocks), default=-1)
        self.end: int = self._first + self._shared + len(trace)

    def __len__(self) -> int:
        return len(self._trace)

    def __getitem__(self, index: int) -> tuple[Workload, TurnInput]:
        asked = self._trace[index]
        made: list[Any] = []
        for block in asked.blocks:
            made += self._block(block, asked.block_tokens)
        while len(made) < asked.input_tokens:
            made += self._block(self._shared + index, BLOCK_TOKENS)
        tokens = tuple(made[: asked.input_tokens])
        text = "".join(tokens) if self._as_text else None
        if text:
            tokens = tuple(self._tokenizer.encode(text)) if self._sample.token_ids else ()
        return (
            self._workload.model_copy(update={"max_new_tokens": asked.output_tokens}),
            self._sample.model_copy(update={"token_ids": tokens, "text": text}),
        )

    def _block(self, block: int, size: int) -> list[Any]:
        # The lowest digit comes first, so that two blocks part as early as they can.
        number, base = self._first + block, len(self._digits)
        spelled = [self._digits[number // base**place % base] for place in range(_NUMBER_TOKENS)]
        start = block * size % (len(self._prose) - BLOCK_TOKENS)
        return spelled + self._prose[start : start + size - _NUMBER_TOKENS]
