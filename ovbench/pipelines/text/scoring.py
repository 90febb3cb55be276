"""Get the log-probabilities of given tokens, on a case's own device and settings.

LLMPipeline gives none, so there is one scorer for each of its attention backends: PagedAttention and SDPA.
A `Span` holds token ids, of which the last `scored` are to be scored.
"""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.devices import kind_of
from ovbench.host.files import scratch_folder
from ovbench.models.graph_inputs import GraphInputs
from ovbench.models.source import MODEL_XML, graph_in, part_names
from ovbench.pipelines.text.logits import Logits, LogitScorer, finite
from ovbench.pipelines.text.protocols import LogitSource, LogProbs, Span
from ovbench.pipelines.text.sizing import compile_properties
from ovbench.schema.case import Case, Scalar
from ovbench.schema.errors import OvbenchError, UnavailableError

# This bounds the memory of a step, over all its sequences: each token has a logit for the whole vocabulary.
_TOKENS_IN_A_STEP = 256


def open_logit_source(case: Case, path: Path, tokenizer: Any) -> LogitSource:
    """Compile a model for plain inference. `path` is its folder, or a GGUF file."""
    properties = _scoring_properties(case)
    if path.is_dir():
        return StatefulScorer(graph_in(path), case.device, properties)
    with scratch_folder() as folder:
        xml = convert_gguf(path, folder, tokenizer)
        return StatefulScorer(xml, case.device, properties)


class EchoScorer:
    """Has the batching pipeline echo the log-probabilities of a prompt. This needs PagedAttention."""

    path = "echo"
    """The name of this method of scoring, as rows show it."""

    def __init__(self, case: Case, path: Path, tokenizer: Any) -> None:
        scheduler = genai.SchedulerConfig()
        # A cached prefix would not be computed, and so not scored.
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = _TOKENS_IN_A_STEP
        self._pipeline = genai.ContinuousBatchingPipeline(
            path, tokenizer, scheduler, case.device, **_scoring_properties(case)
        )

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        """Return the log-probabilities of the last `scored` tokens of each span."""
        config = genai.GenerationConfig(echo=True, max_new_tokens=0)
        handles = []
        for request_id, span in enumerate(spans):
            prompt = ov.Tensor(np.array([span.ids], dtype=np.int64))
            handles.append(self._pipeline.add_request(request_id, prompt, config))
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        scores = []
        for span, handle in zip(spans, handles, strict=True):
            values: list[float] = []
            for output in handle.read_all():
                values += output.generated_log_probs
            # A request that does not fit the cache is dropped without an error.
            if len(values) != len(span.ids):
                raise OvbenchError(f"the runtime scored {len(values):,} of {len(span.ids):,} tokens.")
            scores.append(finite(values[-span.scored :]))
        return scores


class StatefulScorer(LogitScorer):
    """Scores by plain inference of the stateful model, which runs SDPA attention."""

    def __init__(self, xml: Path, device: str, properties: dict[str, Scalar]) -> None:
        compiled = ov.Core().compile_model(xml, device, properties)
        self._request = compiled.create_infer_request()
        self._inputs = GraphInputs(xml.parent, compiled.inputs)

    def feed(self, ids: Sequence[int], position: int) -> Logits:
        """Return the logits after each of `ids`, which follow what was fed before. Position 0 starts anew."""
        if position == 0:
            self._request.reset_state()
        outputs = self._request.infer(self._inputs(ids, position))
        logits: Logits = outputs["logits"][0].astype(np.float32, copy=False)
        if len(logits) != len(ids):
            raise UnavailableError("this export gives the logits of the last token only.")
        return logits


def _scoring_properties(case: Case) -> dict[str, Scalar]:
    """Return the OpenVINO properties to score with. Raise UnavailableError if the case cannot be scored."""
    if kind_of(case.device) == "NPU":
        raise UnavailableError("an NPU runs only through LLMPipeline, which gives no log-probabilities.")
    if case.lora:
        raise UnavailableError("neither way of scoring applies a LoRA adapter.")
    # Speculative decoding changes no probability.
    plain_case = case.model_copy(update={"speculation": None})
    return compile_properties(plain_case)


def convert_gguf(gguf: Path, folder: Path, tokenizer: Any) -> Path:
    """Save the graph that GenAI builds from a GGUF file in `folder`, and return the path of its XML file."""
    # GenAI saves the graph beside the GGUF file, so it is given a link to the file in `folder`.
    for name in part_names(gguf.name):
        _link_or_copy(gguf.absolute().with_name(name), folder / name)
    genai.LLMPipeline(
        folder / gguf.name, tokenizer, "CPU", enable_save_ov_model=True, ATTENTION_BACKEND="SDPA"
    )
    return folder / MODEL_XML


def _link_or_copy(source: Path, target: Path) -> None:
    """Try a symbolic link, a hard link and a copy in turn. If all fail, `target` is left missing."""
    for make in (os.symlink, os.link, shutil.copyfile):
        with contextlib.suppress(OSError):
            make(source, target)
            return
