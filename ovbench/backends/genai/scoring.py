"""Log-probabilities of given tokens. LLMPipeline has none; the batching pipeline echoes them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.backends.genai.load_settings import pipeline_properties
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.errors import UnavailableError
from ovbench.schema.scoring import LogitSource, LogProbs, Scorer, Span


def open_scorer(case: Case, path: Path, tokenizer: Any) -> Scorer:
    return EchoScorer(case, path, tokenizer)


def open_logit_source(case: Case, path: Path, tokenizer: Any) -> LogitSource:
    raise NotImplementedError


class EchoScorer:
    path = "echo"

    def __init__(self, case: Case, path: Path, tokenizer: Any) -> None:
        if kind_of(case.device) == "NPU" or case.properties.get(ATTENTION) == "SDPA":
            raise UnavailableError("scoring needs PagedAttention, which this case does not use.")
        properties = pipeline_properties(case, Demand(shapes=()), "PA")
        del properties[ATTENTION]
        scheduler = genai.SchedulerConfig()
        # A cached prefix would not be computed, and so not scored.
        scheduler.enable_prefix_caching = False
        self._pipeline = genai.ContinuousBatchingPipeline(
            path, tokenizer, scheduler, case.device, **properties
        )

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        config = genai.GenerationConfig(echo=True, max_new_tokens=0)
        handles = [
            self._pipeline.add_request(number, ov.Tensor(np.array([span.ids], dtype=np.int64)), config)
            for number, span in enumerate(spans)
        ]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        # The first token has nothing before it, and its entry is a placeholder.
        return [
            tuple(
                value if math.isfinite(value) else None
                for value in handle.read_all()[0].generated_log_probs[-span.scored :]
            )
            for span, handle in zip(spans, handles, strict=True)
        ]
