"""A vision-language model on VLMPipeline, which neither takes token ids nor returns them."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import openvino as ov
import openvino_genai as genai

from ovbench.inputs.pictures import made_up_picture, read_picture
from ovbench.pipelines.text.decoding import base_config
from ovbench.pipelines.text.llm import GenAIBackend, Stream
from ovbench.pipelines.text.prompting import check_context
from ovbench.pipelines.text.protocols import Scorer
from ovbench.pipelines.text.tokenizer import TextPrompter
from ovbench.pipelines.text.workloads import opening_messages
from ovbench.schema.backend import TextSink, TurnInput
from ovbench.schema.case import Media, Message, Workload
from ovbench.schema.trial import Generation


class VisionBackend(GenAIBackend):
    prompter: TextPrompter

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        if not workload.image_count:
            return super().prepare(workload, messages)
        at = len(opening_messages(workload))
        tags = "".join(f"<ov_genai_image_{number}>" for number in range(workload.image_count))
        first = Message(role="user", content=tags + messages[at].content)
        return super().prepare(workload, [*messages[:at], first, *messages[at + 1 :]])

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        made = super().generate(workload, prepared, sink)
        # Only now is it known how many tokens the pictures took. The first call is a warm-up.
        check_context(workload, made.input_tokens, self._case.model.context_length)
        return made

    def scorer(self) -> Scorer:
        # The batching pipeline echoes no log-probabilities of embeddings.
        return self.logit_source()

    def _open_pipeline(self, settings: dict[str, Any]) -> Any:
        pipeline = genai.VLMPipeline(self._path, self._case.device, **settings)
        self.prompter.share(pipeline.get_tokenizer())
        return pipeline

    def _request(
        self, prepared: TurnInput, ids: Sequence[int], workload: Workload, config: Any, stream: Stream | None
    ) -> Any:
        text, config.apply_chat_template = self.prompter.as_text(prepared)
        collector = _Collector(stream and genai.TextStreamer(self.prompter.tokenizer, stream.write))
        # New tensors each time, so that nothing that the pipeline has seen can stand for them.
        images = [
            ov.Tensor(pixels[None].copy())
            for pixels in _pictures(workload.prompt.images, workload.image_size)
        ]

        def call() -> Any:
            result = self._pipeline.generate(
                text, images=images, generation_config=config, streamer=collector
            )
            metrics = {key: getattr(result, key) for key in ("perf_metrics", "extended_perf_metrics")}
            embedding_us = result.perf_metrics.vlm_raw_metrics.prepare_embeddings_durations if images else ()
            return SimpleNamespace(
                tokens=[collector.ids], vision_ms=sum(embedding_us) / 1000 or None, **metrics
            )

        return call

    def _input_tokens(self, prepared: TurnInput, result: Any) -> int:
        """A few families add tokens of their own to any text."""
        return int(result.perf_metrics.get_num_input_tokens())

    def _occupy_blocks(self, prompts: Sequence[Sequence[int]]) -> None:
        """It takes no batch, and a low id may stand for a picture.

        One by one it takes twice as many, since a block that was never used still counts as the oldest.
        """
        for number in range(2 * len(prompts)):
            self._pipeline.generate(f"{number:05}", generation_config=base_config(self._case, 1))


@functools.lru_cache(maxsize=1)
def _pictures(files: tuple[Media, ...], made_up_size: int | None) -> list[Any]:
    return [*map(read_picture, files), *([made_up_picture(made_up_size)] if made_up_size else [])]


class _Collector(genai.StreamerBase):  # type: ignore[misc]
    """Gets every id, the end token too. It decodes nothing unless the text is to be shown."""

    def __init__(self, shown: Any) -> None:
        super().__init__()
        self.ids: list[int] = []
        self._shown = shown

    def write(self, token: int | list[int]) -> Any:
        self.ids += [token] if isinstance(token, int) else token
        return self._shown.write(token) if self._shown else genai.StreamingStatus.RUNNING

    def end(self) -> None:
        if self._shown:
            self._shown.end()
