"""Get token ids out of the calls of GenAI that take and return only text.

Those are every call of VLMPipeline, and a call of LLMPipeline with a ChatHistory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import openvino_genai as genai


@dataclass
class TextResult:
    """The result of such a call, in the shape of one that was given ids, which GenAIBackend reads."""

    tokens: list[list[int]]
    perf_metrics: Any
    extended_perf_metrics: Any
    vision_ms: float | None = None
    """The time that it took to turn the pictures and the text into embeddings. None without a picture."""


class IdCollector(genai.StreamerBase):  # type: ignore[misc]
    """A streamer that keeps every id, the end token too. It decodes them only if there is an `on_text`."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], Any] | None) -> None:
        super().__init__()
        self.ids: list[int] = []
        self._text_streamer = genai.TextStreamer(tokenizer, on_text) if on_text else None

    def write(self, token: int | list[int]) -> Any:
        if isinstance(token, int):
            self.ids.append(token)
        else:
            self.ids += token
        if self._text_streamer:
            return self._text_streamer.write(token)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        if self._text_streamer:
            self._text_streamer.end()
