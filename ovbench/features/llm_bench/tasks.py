"""llm_bench's tasks: which flags each one reads, and which columns it fills."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ovbench.schema.model import Kind

CHAT, VISION = "text_gen_chat", "visual_text_gen"


class Task(NamedTuple):
    kind: "Kind"
    flags: str
    """Beside those of all tasks. llm_bench ignores the others."""
    prompt: str = "What is OpenVINO?"
    refused: str = ""
    """Flags that llm_bench reads here, and that ovbench follows only in other tasks."""
    blank: tuple[str, ...] = ()
    """Fields of an Iteration that are left empty."""
    step: str = "token"
    """What the log gives latencies for."""


_GENERATING = (
    "prompt infer_count num_beams output_dir end_token_stopping disable_prompt_permutation cb_config "
    "draft_model draft_device draft_cb_config num_assistant_tokens assistant_confidence_threshold "
    "sd_generation_config"
)
_LANGUAGE = (
    f"{_GENERATING} apply_chat_template max_ngram_size lora lora_alphas lora_mode empty_lora streaming "
    "tokens_len"
)
_TEXT = Task("text", f"{_LANGUAGE} batch_size num_prefill_tokens")
_UNTOKENIZED = ("tokenization_time", "detokenization_time")
_ONE_CALL = ("output_size", "result_md5", *_UNTOKENIZED)
_EMBEDDING = Task(
    "embedding",
    "prompt batch_size embedding_pooling embedding_normalize embedding_max_length embedding_padding_side "
    "embedding_pad_to_max_length video",
    refused="media images",
    blank=_ONE_CALL,
    step="iteration",
)
TASKS = {
    "text_gen": _TEXT,
    "code_gen": _TEXT._replace(prompt="def print_hello_world():"),
    CHAT: Task("text", f"{_LANGUAGE} chat_iter"),
    VISION: Task("vision", f"{_GENERATING} apply_chat_template media images video pruning_ratio"),
    "speech_to_text": Task(
        "speech",
        "media",
        refused="infer_count",
        blank=("input_size", "infer_count", "latency", *_UNTOKENIZED),
    ),
    "text_embed": _EMBEDDING,
    "embed": _EMBEDDING,
    "text_rerank": Task(
        "reranking",
        "prompt texts texts_file reranking_max_length reranking_top_n",
        prompt="Why does bread dough rise while it rests under a cloth?",
        blank=_ONE_CALL,
        step="iteration",
    ),
}
"""The first one of a kind is the default for such a model."""
DOCUMENTS = (
    "A loaf keeps longer in a paper bag on the shelf than in the cold, where it soon goes hard and dry.",
    "Bread dough rises because yeast turns sugar into gas, which is held in many small bubbles.",
)
"""Model-written. With the query above, they are as long as llm_bench's own."""
