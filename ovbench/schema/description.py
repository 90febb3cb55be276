"""What a backend says about itself."""

from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar
from ovbench.schema.model import ModelInfo, Pooling

ServerKind = Literal["llama-server", "vllm", "model-server", "ollama", "plain"]
Forcing = Literal["ignore_eos", "masked_eos", "none"]
"""How fixed mode gets its length: by running past end tokens, by forbidding them, or not at all."""
FirstTokenTime = Literal["marked", "unseen"] | None
"""Of a server that holds text back: whether it told when the first token came. None for any other."""


class Served(Frozen):
    """What a server tells of itself."""

    kind: ServerKind
    version: str | None = None
    model: ModelInfo
    """Its `name` is the one that the server knows it by."""
    model_file: str | None = None
    weights: str | None = None
    """Their type as the file's name gives it, or else their mean number of bits."""
    has_tokenizer: bool = False
    """It renders, encodes and decodes on request, and takes token ids as a prompt."""
    turn_end_token: str | None = None
    """What its chat template closes an answer with, for a server that sends token ids."""
    turn_end_token_id: int | None = None


class Description(Frozen):
    """What really runs, as the runtime reports it."""

    backend: str
    execution_devices: tuple[str, ...] = ()
    attention: str | None = None
    fallback_reason: str | None = None
    """Why the attention backend is not the preferred one."""
    threads: int | None = None
    prefix_cache: bool = False
    varies_prompts: bool = False
    """No request can turn this server's prompt cache off, so each timed prompt starts with a new number."""
    chat_template: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    """The tokenizer's. What ends a generation is `stop_token_ids`."""
    stop_token_ids: tuple[int, ...] = ()
    requested: dict[str, Scalar] = {}
    effective: dict[str, str] = {}
    compile_cache_hit: bool | None = None
    driver_cache: Literal["off"] | None = None
    """Of a GPU or NPU. None where it was left as the driver has it."""
    pooling: Pooling | None = None
    pooling_is_guessed: bool = False
    max_seq_length: int | None = None
    """The tokens at which sentence-transformers cuts this embedder's texts."""
    instruction: str | None = None
    """An embedder's default prompt, or the task in a reranker's instruction."""
    server: Served | None = None

    def used(self, key: str) -> str | None:
        """A CPU keeps a float KV cache as it computes, whatever it reports. Only f16 beside f32 is real."""
        value, computes_in = self.effective.get(key), self.effective.get("INFERENCE_PRECISION_HINT")
        is_float_cache = key.endswith("_CACHE_PRECISION") and {value, computes_in} <= {"f32", "f16", "bf16"}
        if is_float_cache and self.execution_devices == ("CPU",) and (value, computes_in) != ("f16", "f32"):
            return computes_in
        return value
