"""A backend for a Hugging Face model as it was published: in transformers, on the CPU, in float32.

A worker process loads this module in place of the OpenVINO runtime, and calls `open_backend`. The model
serves as a reference for quality and is never timed, so the backend has only what scoring needs.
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


def open_backend(case: Case, location: str) -> "TransformersBackend":
    trust_remote_code = bool(case.properties.get("trust_remote_code"))
    return TransformersBackend(location, case.model.source, trust_remote_code=trust_remote_code)


class TransformersBackend(LogitScorer):
    """The tokenizer is loaded at once, and the weights only when they are first needed."""

    path = "transformers"
    """The name that rows give to this way of scoring."""

    def __init__(self, location: str, typed_name: str, *, trust_remote_code: bool) -> None:
        """`location` is the model's folder. `typed_name` is what the user called it, for messages."""
        self._typed_name = typed_name
        self._load_arguments: dict[str, Any] = {
            "pretrained_model_name_or_path": location,
            "trust_remote_code": trust_remote_code,
        }
        self._tokenizer = AutoTokenizer.from_pretrained(**self._load_arguments)
        self._model: Any = None
        self._kv_cache: Any = None

    def describe(self) -> Description:
        return Description(
            backend="transformers",
            bos_token_id=self._tokenizer.bos_token_id,
            eos_token_id=self._tokenizer.eos_token_id,
        )

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        text = self._tokenizer.decode(
            ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )
        return str(text)

    def load(self, demand: Demand | None = None) -> None:
        """Load the weights, unless they are loaded. `demand`, the size of the work, makes no difference."""
        if self._model is not None:
            return
        config = AutoConfig.from_pretrained(**self._load_arguments)
        is_vision = hasattr(config, "vision_config") and not hasattr(config, "auto_map")
        auto_class = AutoModelForImageTextToText if is_vision else AutoModelForCausalLM
        self._model = load_whole(
            auto_class.from_pretrained, self._typed_name, "text", **self._load_arguments, dtype=torch.float32
        )

    def logit_source(self) -> "TransformersBackend":
        """Load the weights and return this backend, since it gives logits itself."""
        self.load()
        return self

    def feed(self, ids: Sequence[int], position: int) -> Logits:
        """Run the model on the tokens that start at `position` of a text, and return the logits after each.

        Position 0 starts a new text. Any other goes on from the KV cache of the previous call.
        """
        past = self._kv_cache if position else None
        with torch.inference_mode():
            output = self._model(torch.tensor([ids]), past_key_values=past, use_cache=True)
        self._kv_cache = output.past_key_values
        logits: Logits = output.logits[0].numpy()
        return logits

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        """Continue a prompt greedily up to the end token, without timing or streaming it.

        transformers' own loop would take a repetition penalty from the model's files.
        """
        prompt = prepared.token_ids or ()
        end_token = self._tokenizer.eos_token_id
        ids = [self._likeliest_next_token(prompt, 0)]
        while len(ids) < workload.max_new_tokens and ids[-1] != end_token:
            last_position = len(prompt) + len(ids) - 1
            ids.append(self._likeliest_next_token(ids[-1:], last_position))

        text = self.decode(ids)
        output = Output(
            token_ids=tuple(ids),
            token_count=len(ids),
            finish_reason="stop" if ids[-1] == end_token else "length",
            text=text,
            answer=text,
        )
        return Generation(
            input_tokens=len(prompt), outputs=(output,), step_times_ms=(), step_tokens=(), e2e_ms=0
        )

    def _likeliest_next_token(self, ids: Sequence[int], position: int) -> int:
        logits = self.feed(ids, position)
        return int(logits[-1].argmax())
