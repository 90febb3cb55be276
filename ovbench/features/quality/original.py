"""A Runtime for a Hugging Face model as it was published: in transformers, on the CPU, in float32.

It serves as a reference for quality and is never timed, so it has only what scoring needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from ovbench.models.checkpoint import load_whole
from ovbench.pipelines.text.logits import Logits, LogitScorer
from ovbench.schema.backend import Demand, TextSink, TurnInput
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.trial import Generation, Output


def open_backend(case: Case, location: str) -> "Original":
    trust_remote_code = bool(case.properties.get("trust_remote_code"))
    return Original(location, case.model.source, trust_remote_code=trust_remote_code)


class Original(LogitScorer):
    path = "transformers"

    def __init__(self, location: str, typed: str, *, trust_remote_code: bool) -> None:
        self._typed = typed
        self._source = {"pretrained_model_name_or_path": location, "trust_remote_code": trust_remote_code}
        self._tokenizer = AutoTokenizer.from_pretrained(**self._source)
        self._model: Any = None
        self._cache: Any = None

    def describe(self) -> Description:
        tokenizer = self._tokenizer
        return Description(
            backend="transformers", bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id
        )

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def load(self, demand: Demand | None = None) -> None:
        if self._model is None:
            config = AutoConfig.from_pretrained(**self._source)
            is_vision = hasattr(config, "vision_config") and not hasattr(config, "auto_map")
            auto_class = AutoModelForImageTextToText if is_vision else AutoModelForCausalLM
            self._model = load_whole(
                auto_class.from_pretrained, self._typed, "text", **self._source, dtype=torch.float32
            )

    def logit_source(self) -> "Original":
        self.load()
        return self

    def feed(self, ids: Sequence[int], position: int) -> Logits:
        with torch.inference_mode():
            past = self._cache if position else None
            output = self._model(torch.tensor([ids]), past_key_values=past, use_cache=True)
        self._cache = output.past_key_values
        logits: Logits = output.logits[0].numpy()
        return logits

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        """Greedy. transformers' own loop would take a repetition penalty from the model's files."""
        prompt, end = prepared.token_ids or (), self._tokenizer.eos_token_id
        ids = [int(self.feed(prompt, 0)[-1].argmax())]
        while len(ids) < workload.max_new_tokens and ids[-1] != end:
            ids.append(int(self.feed(ids[-1:], len(prompt) + len(ids) - 1)[-1].argmax()))
        text = self.decode(ids)
        output = Output(
            token_ids=tuple(ids),
            token_count=len(ids),
            finish_reason="stop" if ids[-1] == end else "length",
            text=text,
            answer=text,
        )
        return Generation(
            input_tokens=len(prompt), outputs=(output,), step_times_ms=(), step_tokens=(), e2e_ms=0
        )
