"""Log-probabilities of given tokens, on a case's own device and settings. LLMPipeline has none."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.devices import ATTENTION, kind_of
from ovbench.host.files import scratch_folder
from ovbench.models.graph_inputs import GraphInputs
from ovbench.models.source import MODEL_XML, graph_in, part_names
from ovbench.pipelines.text.logits import Logits, LogitScorer, finite
from ovbench.pipelines.text.protocols import LogitSource, LogProbs, Span
from ovbench.pipelines.text.sizing import pipeline_properties
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Scalar
from ovbench.schema.errors import OvbenchError, UnavailableError

# Of several sequences together. Each takes the vocabulary's size in floats.
_TOKENS_IN_A_STEP = 256


def open_logit_source(case: Case, path: Path, tokenizer: Any) -> LogitSource:
    properties = _properties(case)
    if path.is_dir():
        return StatefulScorer(graph_in(path), case.device, properties)
    with scratch_folder() as folder:
        return StatefulScorer(_converted(path, folder, tokenizer), case.device, properties)


class EchoScorer:
    """The batching pipeline echoes the log-probabilities of a prompt. It needs PagedAttention."""

    path = "echo"

    def __init__(self, case: Case, path: Path, tokenizer: Any) -> None:
        scheduler = genai.SchedulerConfig()
        # A cached prefix would not be computed, and so not scored.
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = _TOKENS_IN_A_STEP
        self._pipeline = genai.ContinuousBatchingPipeline(
            path, tokenizer, scheduler, case.device, **_properties(case)
        )

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        config = genai.GenerationConfig(echo=True, max_new_tokens=0)
        handles = [
            self._pipeline.add_request(number, ov.Tensor(np.array([span.ids], dtype=np.int64)), config)
            for number, span in enumerate(spans)
        ]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        scores = []
        for span, handle in zip(spans, handles, strict=True):
            values = [value for output in handle.read_all() for value in output.generated_log_probs]
            # A request that does not fit the cache is dropped without an error.
            if len(values) != len(span.ids):
                raise OvbenchError(f"the runtime scored {len(values):,} of {len(span.ids):,} tokens.")
            scores.append(finite(values[-span.scored :]))
        return scores


class StatefulScorer(LogitScorer):
    """Plain inference, which runs SDPA."""

    def __init__(self, xml: Path, device: str, properties: dict[str, Scalar]) -> None:
        compiled = ov.Core().compile_model(xml, device, properties)
        self._request = compiled.create_infer_request()
        self._inputs = GraphInputs(xml.parent, compiled.inputs)

    def feed(self, ids: Sequence[int], position: int) -> Logits:
        if position == 0:
            self._request.reset_state()
        outputs = self._request.infer(self._inputs(ids, position))
        logits: Logits = outputs["logits"][0].astype(np.float32, copy=False)
        if len(logits) != len(ids):
            raise UnavailableError("this export gives the logits of the last token only.")
        return logits


def _properties(case: Case) -> dict[str, Scalar]:
    if kind_of(case.device) == "NPU":
        raise UnavailableError("an NPU runs only through LLMPipeline, which gives no log-probabilities.")
    if case.lora:
        raise UnavailableError("neither way of scoring applies a LoRA adapter.")
    # Guessing tokens changes no probability.
    properties = pipeline_properties(case.model_copy(update={"speculation": None}), Demand(shapes=()), "PA")
    del properties[ATTENTION]
    return properties


def _converted(gguf: Path, folder: Path, tokenizer: Any) -> Path:
    """The graph that GenAI builds from a GGUF file. It saves it beside the file, so it gets a link."""
    for name in part_names(gguf.name):
        for make in (os.symlink, os.link, shutil.copyfile):
            with contextlib.suppress(OSError):
                make(gguf.absolute().with_name(name), folder / name)
                break
    genai.LLMPipeline(
        folder / gguf.name, tokenizer, "CPU", enable_save_ov_model=True, ATTENTION_BACKEND="SDPA"
    )
    return folder / MODEL_XML
