"""The tasks of llm_bench's -t flag: which flags each one reads, and which columns of a report it fills."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ovbench.schema.model import Kind

CHAT = "text_gen_chat"
VISION = "visual_text_gen"


class Task(NamedTuple):
    """What llm_bench does with a model, such as generating text or embedding it."""

    kind: "Kind"
    """The kind of model that the task is for."""
    flags: str
    """The flags that it reads beside those that all tasks read, parted by spaces and without their dashes.

    llm_bench ignores a flag that only other tasks list.
    """
    prompt: str = "What is OpenVINO?"
    """The default prompt."""
    refused: str = ""
    """The flags that llm_bench reads in this task, and that ovbench follows only in other tasks."""
    blank: tuple[str, ...] = ()
    """The fields of a report's line (`formats.Iteration`) that this task leaves empty."""
    step: str = "token"
    """The unit of work that the log gives latencies for: "token" or "iteration"."""


_GENERATION_FLAGS = (
    "prompt infer_count num_beams output_dir end_token_stopping disable_prompt_permutation cb_config "
    "draft_model draft_device draft_cb_config num_assistant_tokens assistant_confidence_threshold "
    "sd_generation_config"
)
_LANGUAGE_MODEL_FLAGS = (
    f"{_GENERATION_FLAGS} apply_chat_template max_ngram_size lora lora_alphas lora_mode empty_lora "
    "streaming tokens_len"
)
_TEXT = Task("text", f"{_LANGUAGE_MODEL_FLAGS} batch_size num_prefill_tokens")
_TOKENIZER_FIELDS = ("tokenization_time", "detokenization_time")
_GENERATION_ONLY_FIELDS = ("output_size", "result_md5", *_TOKENIZER_FIELDS)
_EMBEDDING = Task(
    "embedding",
    "prompt batch_size embedding_pooling embedding_normalize embedding_max_length embedding_padding_side "
    "embedding_pad_to_max_length video",
    refused="media images",
    blank=_GENERATION_ONLY_FIELDS,
    step="iteration",
)
TASKS = {
    "text_gen": _TEXT,
    "code_gen": _TEXT._replace(prompt="def print_hello_world():"),
    CHAT: Task("text", f"{_LANGUAGE_MODEL_FLAGS} chat_iter"),
    VISION: Task("vision", f"{_GENERATION_FLAGS} apply_chat_template media images video pruning_ratio"),
    "speech_to_text": Task(
        "speech",
        "media",
        refused="infer_count",
        blank=("input_size", "infer_count", "latency", *_TOKENIZER_FIELDS),
    ),
    "text_embed": _EMBEDDING,
    "embed": _EMBEDDING,
    "text_rerank": Task(
        "reranking",
        "prompt texts texts_file reranking_max_length reranking_top_n",
        prompt="Why does bread dough rise while it rests under a cloth?",
        blank=_GENERATION_ONLY_FIELDS,
        step="iteration",
    ),
}
"""The tasks by name. The first task for a kind of model is the default for such a model."""
DOCUMENTS = (
    "A loaf keeps longer in a paper bag on the shelf than in the cold, where it soon goes hard and dry.",
    "Bread dough rises because yeast turns sugar into gas, which is held in many small bubbles.",
)
"""The default documents of text_rerank, model-written.

Together with the default query, they are as long as llm_bench's own defaults.
"""
