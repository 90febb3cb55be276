"""The backend of a vision-language model, on GenAI's VLMPipeline, which neither takes nor returns token ids.

The `prompter` wraps the tokenizer, and finds the text that the pipeline will turn into the ids that we want.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import openvino as ov
import openvino_genai as genai

from ovbench.inputs.pictures import made_up_picture, read_picture
from ovbench.pipelines.text.conversation import opening_messages
from ovbench.pipelines.text.decoding import base_config
from ovbench.pipelines.text.llm import GenAIBackend, Stream
from ovbench.pipelines.text.prompting import check_context
from ovbench.pipelines.text.protocols import Scorer
from ovbench.pipelines.text.reuse import Start
from ovbench.pipelines.text.text_calls import IdCollector, TextResult
from ovbench.pipelines.text.tokenizer import TextPrompter
from ovbench.schema.backend import TextSink, TurnInput
from ovbench.schema.case import Media, Message, Workload
from ovbench.schema.trial import Generation


class VisionBackend(GenAIBackend):
    """Sends each prompt as the text that gives our token ids, and gets the generated ids from a streamer."""

    prompter: TextPrompter

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Put GenAI's tag for each picture before the first question, and then prepare as usual."""
        if not workload.image_count:
            return super().prepare(workload, messages)
        first_turn = len(opening_messages(workload))
        # That turn may be a tool's result, and pictures belong to the question that led to it.
        while first_turn and messages[first_turn].role != "user":
            first_turn -= 1
        tags = "".join(f"<ov_genai_image_{number}>" for number in range(workload.image_count))
        tagged = list(messages)
        tagged[first_turn] = Message(role="user", content=tags + messages[first_turn].content)
        return super().prepare(workload, tagged)

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        generation = super().generate(workload, prepared, sink)
        # Only now is it known how many tokens the pictures took. The first call is a warm-up, so a prompt
        # that is too long is refused before it is timed.
        check_context(workload, generation.input_tokens, self._case.model.context_length)
        return generation

    def scorer(self) -> Scorer:
        # The batching pipeline gives no log-probabilities for a prompt that it reads as embeddings.
        return self.logit_source()

    def _open_pipeline(self, settings: dict[str, Any]) -> Any:
        pipeline = genai.VLMPipeline(self._path, self._case.device, **settings)
        self.prompter.share(pipeline.get_tokenizer())
        return pipeline

    def _request(
        self, prepared: TurnInput, start: Start, workload: Workload, config: Any, stream: Stream | None
    ) -> Callable[[], TextResult]:
        """Return the call that is timed. All that can be done before it is done here."""
        text, config.apply_chat_template = self.prompter.as_text(prepared)
        collector = IdCollector(self.prompter.tokenizer, stream.write if stream else None)
        pictures = _pictures(workload.prompt.images, workload.image_size)
        # The pipeline encodes the pictures anew in each call with a text. It would reuse its work on equal
        # pixels if it were given a ChatHistory.
        images = [ov.Tensor(pixels[None].copy()) for pixels in pictures]

        def call() -> TextResult:
            result = self._pipeline.generate(
                text, images=images, generation_config=config, streamer=collector
            )
            vision_ms = None
            if images:
                embedding_us = result.perf_metrics.vlm_raw_metrics.prepare_embeddings_durations
                vision_ms = sum(embedding_us) / 1000 or None
            return TextResult([collector.ids], result.perf_metrics, result.extended_perf_metrics, vision_ms)

        return call

    def _input_tokens(self, prepared: TurnInput, result: Any) -> int:
        """Return the runtime's count, since a few model families add tokens of their own to any text."""
        return int(result.perf_metrics.get_num_input_tokens())

    def _occupy_blocks(self, prompts: Sequence[Sequence[int]]) -> None:
        """Overwrite the prefix cache with tiny texts of our own, which are sent one by one.

        VLMPipeline takes no batch, and a low id may stand for a picture. One by one it takes twice as many
        prompts, since a block that was never used still counts as the oldest.
        """
        for number in range(2 * len(prompts)):
            config = base_config(self._case, max_new_tokens=1)
            self._pipeline.generate(f"{number:05}", generation_config=config)


@functools.lru_cache(maxsize=1)
def _pictures(files: tuple[Media, ...], made_up_size: int | None) -> list[Any]:
    """Return the pixels of each file, and then of a made-up square picture if one has a size."""
    pictures = [read_picture(file) for file in files]
    if made_up_size:
        pictures.append(made_up_picture(made_up_size))
    return pictures
