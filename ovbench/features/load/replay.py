"""Make up the prompts of a trace, which gives only their lengths and says which of their blocks are equal.

A block is a stretch of a prompt's tokens. Blocks with the same number get the same tokens, so that a prefix
cache is hit just where it was in the real traffic.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from ovbench.schema.backend import Tokenizing, TurnInput
from ovbench.schema.case import Workload
from ovbench.schema.load import BLOCK_TOKENS, Arrival

# How many tokens spell a block's number.
_NUMBER_TOKENS = 6
# Nearly every tokenizer makes one token of such a word.
_SHORT_WORD = re.compile(r" [a-z]{1,5}\b")
_Token = Any
"""A token id, or a short word where the backend has to be sent text."""


class Replay:
    """A trace's requests as a sequence, each made when it is needed.

    A block starts with its number, spelled in tokens, and goes on with prose. The numbers continue from those
    of the `earlier` replay, so that no cache holds a block from a warm-up or another level. For a server they
    start at random, since its cache outlives a run.
    """

    def __init__(
        self,
        trace: Sequence[Arrival],
        workload: Workload,
        sample: TurnInput,
        tokenizer: Tokenizing,
        earlier: "Replay | None" = None,
    ) -> None:
        """Take the prose from the workload's `filler`.

        `sample` is the workload as the backend prepared it, which shows whether the backend takes only text.
        """
        assert workload.filler
        self._trace = trace
        self._workload = workload
        self._sample = sample
        self._tokenizer = tokenizer

        server = tokenizer.describe().server
        if server:
            self._sends_text = not server.has_tokenizer
        else:
            self._sends_text = sample.text is not None
        prose: list[_Token]
        if self._sends_text:
            prose = _SHORT_WORD.findall(workload.filler)
        else:
            prose = tokenizer.encode(workload.filler)
        # Each distinct token of the prose serves as a digit for spelling a block's number.
        self._digits = list(dict.fromkeys(prose))
        # Repeated, so that a whole block can start anywhere in the original.
        self._prose = prose * (2 + BLOCK_TOKENS // len(prose))

        self._first_number = 0
        if earlier:
            self._first_number = earlier.next_free_number
        elif server:
            self._first_number = secrets.randbits(48)
        # The trace's own blocks are numbered first. Then each request gets a block that no other shares.
        self._trace_blocks = _count_blocks(trace)
        self.next_free_number: int = self._first_number + self._trace_blocks + len(trace)

    def __len__(self) -> int:
        return len(self._trace)

    def __getitem__(self, index: int) -> tuple[Workload, TurnInput]:
        """Make one request: a workload with its output length, and its prompt."""
        arrival = self._trace[index]
        tokens: list[_Token] = []
        for block in arrival.blocks:
            tokens += self._block_tokens(block, arrival.block_tokens)
        unshared_block = self._trace_blocks + index
        while len(tokens) < arrival.input_tokens:
            tokens += self._block_tokens(unshared_block, BLOCK_TOKENS)
        workload = self._workload.model_copy(update={"max_new_tokens": arrival.output_tokens})
        return workload, self._as_prompt(tokens[: arrival.input_tokens])

    def _as_prompt(self, tokens: Sequence[_Token]) -> TurnInput:
        """Put the tokens into the form that the backend gave the sample: ids, text, or both."""
        if not self._sends_text:
            return self._sample.model_copy(update={"token_ids": tuple(tokens), "text": None})
        text = "".join(tokens)
        token_ids = tuple(self._tokenizer.encode(text)) if self._sample.token_ids else ()
        return self._sample.model_copy(update={"token_ids": token_ids, "text": text})

    def _block_tokens(self, block: int, size: int) -> list[_Token]:
        """Make the `size` tokens of a block: its number, and then a stretch of the prose."""
        number = self._first_number + block
        spelled_number = []
        # The lowest digit comes first, so that two blocks differ as early as they can.
        for _ in range(_NUMBER_TOKENS):
            number, digit = divmod(number, len(self._digits))
            spelled_number.append(self._digits[digit])
        start = (block * size) % (len(self._prose) - BLOCK_TOKENS)
        return spelled_number + self._prose[start : start + size - _NUMBER_TOKENS]


def _count_blocks(trace: Sequence[Arrival]) -> int:
    """Count the distinct blocks of a trace, which are numbered from 0."""
    highest = -1
    for arrival in trace:
        if arrival.blocks:
            highest = max(highest, *arrival.blocks)
    return highest + 1
