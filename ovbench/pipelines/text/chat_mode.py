"""Continue a conversation under SDPA attention, which keeps the state of one sequence only in chat mode.

GenAI has two ways into that mode. A call with a ChatHistory is the one that it will keep. That takes only
text, and nothing but `finish_chat` ends it. `start_chat` also takes token ids, but it and `finish_chat` are
deprecated. So they serve only where a ChatHistory cannot, and such a call fails once they are gone.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import openvino_genai as genai

from ovbench.pipelines.text.reuse import Ids, Start
from ovbench.pipelines.text.text_calls import IdCollector, TextResult
from ovbench.pipelines.text.tokenizer import Prompter
from ovbench.schema.errors import UnavailableError

# A history is sent as one message for each turn, which holds that turn's whole prompt as we rendered it.
_LAST_MESSAGE_AS_IT_IS = "{{ messages[-1]['content'] }}"
# What follows where GenAI has removed a method, and the fix.
_WITHOUT_START_CHAT = (
    "SDPA continues a conversation only from text, and no text gives this turn's token ids there",
    "Use --attention PA. Or leave out --depth, or export the model with that OpenVINO release.",
)
_WITHOUT_FINISH_CHAT = (
    "SDPA cannot run a conversation both alone and as a batch or with beams in one process",
    "Use --attention PA, or measure each --batch and --beams in a run of its own.",
)

_Mode = Literal["history", "start_chat", "no chat"]


class StateReuse:
    """Continues the state where a prompt starts with all that was read and generated. Else it starts anew."""

    def __init__(self, pipeline: Any, prompter: Prompter, *, can_tokenize: bool) -> None:
        """`can_tokenize` is false for a GenAI that is too old for the model's tokenizer."""
        self._pipeline = pipeline
        self._prompter = prompter
        # Before 2026.2, GenAI does not say how much of a call its template took.
        self._takes_history = can_tokenize and hasattr(genai.RawPerfMetrics, "chat_template_durations")
        self._mode: _Mode | None = None
        self._held_ids: Ids = ()
        self._history: tuple[str, ...] = ()
        pipeline.get_tokenizer().set_chat_template(_LAST_MESSAGE_AS_IT_IS)

    def begin(self, ids: Ids, sequences: int, text: str | None = None) -> Start:
        held_ids = self._held_ids
        self._held_ids = ()
        held_count = len(held_ids)
        continues = 0 < held_count < len(ids) and ids[:held_count] == held_ids

        # A batch or beams run outside chat mode.
        if sequences > 1:
            self._change_mode("no chat")
            return Start(ids, is_warm=False)

        if exact_text := self._text_that_gives(ids, text):
            # GenAI keeps its state only for a history that is longer than the last, and starts with it.
            if not (continues and self._mode == "history"):
                self._history = ()
            self._change_mode("history")
            self._history += (exact_text,)
            return Start(ids, is_warm=len(self._history) > 1, history=self._history)

        if continues and self._mode == "start_chat":
            return Start(ids[held_count:], is_warm=True)
        # This ends any earlier chat too.
        self._call_deprecated("start_chat", _WITHOUT_START_CHAT)
        self._mode = "start_chat"
        return Start(ids, is_warm=False)

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        self._held_ids = (*ids, *generated)

    def forget(self) -> None:
        self._held_ids = ()

    def _text_that_gives(self, ids: Ids, rendered: str | None) -> str | None:
        """Return a text that the pipeline will turn into exactly these ids, or None if none is found."""
        if not self._takes_history:
            return None
        if rendered and self._reads_as(rendered, ids):
            return rendered
        # The rendered text lacks the filler of --depth, and the special tokens around a raw prompt.
        decoded = self._prompter.decode(ids, special_tokens=True)
        return decoded if self._reads_as(decoded, ids) else None

    def _reads_as(self, text: str, ids: Ids) -> bool:
        # Not the prompter's `encode`, which mends faults of the tokenizer that the pipeline would keep.
        encoded = self._prompter.tokenizer.encode(text, add_special_tokens=False)
        return tuple(encoded.input_ids.data[0].tolist()) == ids

    def _change_mode(self, mode: _Mode) -> None:
        """Clear what a call of another mode has left. A first ChatHistory would build on a batch's state."""
        if self._mode not in (None, mode):
            self._call_deprecated("finish_chat", _WITHOUT_FINISH_CHAT)
        self._mode = mode

    def _call_deprecated(self, method: str, without_it: tuple[str, str]) -> None:
        if not hasattr(self._pipeline, method):
            consequence, fix = without_it
            raise UnavailableError(f"this OpenVINO GenAI has no {method}, so {consequence}.", fix)
        getattr(self._pipeline, method)()


def history_call(
    pipeline: Any, history: Sequence[str], config: Any, collector: IdCollector
) -> Callable[[], TextResult]:
    """Return the call that answers the last prompt of `history`."""
    messages = genai.ChatHistory([{"role": "user", "content": text} for text in history])

    def call() -> TextResult:
        result = pipeline.generate(messages, config, collector)
        return TextResult([collector.ids], result.perf_metrics, result.extended_perf_metrics)

    return call


def tokenizer_times_ms(metrics: Any) -> tuple[float, float]:
    """Return what a call with a history spent on making its ids, and on decoding its output.

    A call that is given ids does neither, so both are taken out of the times.
    """
    raw = metrics.raw_metrics
    encoding_us = sum(raw.chat_template_durations) + sum(raw.tokenization_durations)
    return encoding_us / 1000, sum(raw.detokenization_durations) / 1000
