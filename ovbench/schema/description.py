"""What a backend reports about the model that it runs, which can differ from what was asked for."""

from typing import Literal

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar
from ovbench.schema.model import ModelInfo, Pooling

ServerKind = Literal["llama-server", "vllm", "model-server", "ollama", "plain"]
"""A "plain" server is one that is not recognised as any of the others."""
Forcing = Literal["ignore_eos", "masked_eos", "none"]
"""How fixed mode gets its length: by running past end tokens, by forbidding them, or not at all."""
FirstTokenTime = Literal["marked", "unseen"] | None
"""For a server that buffers its text: "marked" if the time of the first token is known, else "unseen".

It is None for any other server.
"""
_FLOAT_TYPES = ("f32", "f16", "bf16")


class Served(Frozen):
    """What a server tells of itself."""

    kind: ServerKind
    version: str | None = None
    model: ModelInfo
    """The model. Its `name` is the one that the server knows it by."""
    model_file: str | None = None
    weights: str | None = None
    """The type of the weights as the file's name gives it, or else their mean number of bits."""
    has_tokenizer: bool = False
    """Whether it renders, encodes and decodes on request, and takes token ids as a prompt."""
    turn_end_token: str | None = None
    """The token with which its chat template ends an answer. It is set for a server that sends token ids."""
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
    """Whether each timed prompt starts with a new number, since this server's prompt cache stays on."""
    chat_template: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    """The tokenizer's end token. What ends a generation is `stop_token_ids`."""
    stop_token_ids: tuple[int, ...] = ()
    requested: dict[str, Scalar] = {}
    """The OpenVINO properties that were passed to the runtime."""
    effective: dict[str, str] = {}
    """The properties as the runtime reports them."""
    compile_cache_hit: bool | None = None
    """Whether the compiled model came from the compile cache. None if there is no such cache."""
    driver_cache: Literal["off"] | None = None
    """The state of a GPU or NPU driver's own cache. None means that it was left as the driver has it."""
    pooling: Pooling | None = None
    pooling_is_guessed: bool = False
    max_seq_length: int | None = None
    """The number of tokens at which sentence-transformers cuts this embedder's texts."""
    instruction: str | None = None
    """An embedder's default prompt, or the task in a reranker's instruction."""
    server: Served | None = None

    def effective_value(self, key: str) -> str | None:
        """Return the value that an OpenVINO property really has, or None if the runtime did not report it.

        A CPU keeps a float KV cache in the precision that it computes in, whatever it reports. The one
        exception is an f16 cache beside f32 inference.
        """
        reported = self.effective.get(key)
        if not key.endswith("_CACHE_PRECISION") or self.execution_devices != ("CPU",):
            return reported
        computes_in = self.effective.get("INFERENCE_PRECISION_HINT")
        if reported == "f16" and computes_in == "f32":
            return reported
        if reported in _FLOAT_TYPES and computes_in in _FLOAT_TYPES:
            return computes_in
        return reported
