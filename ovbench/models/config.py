"""What a Hugging Face config.json says about a model, across model families.

Families have different keys for the same setting. A function returns None where the config has none of them.
`source` is the model as the user named it, for messages.
"""

import importlib.util
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_DESCRIPTION_BYTES
from ovbench.schema.model import Activations, Kind

Config = dict[str, Any]

USE_A_DECODER = (
    "ovbench runs decoder-only language models, such as HuggingFaceTB/SmolLM2-135M-Instruct, and also "
    "embedding models, rerankers and Whisper."
)
POOLING = "1_Pooling/config.json"
EXPORTED_POOLING = "pooling_config.json"
"""The name of our copy of POOLING, which an export keeps beside its other files."""
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
"""The chat template that some models have for prompts with tools."""
IN_SUBFOLDERS = (POOLING, TOOL_TEMPLATE)
"""The only files in a model's subfolders that are read."""
MODULES = "modules.json"
PROMPTS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The names of one file. The first is usual, and early releases of sentence-transformers wrote the others."""
EMBEDDER_FILES = (POOLING, MODULES, PROMPTS, *TRANSFORMER_SETTINGS)
"""The files that sentence-transformers adds to a model."""
VOCABULARY_KEYS = ("vocab_size", "padded_vocab_size")
SECTION_KEYS = ("text_config", "llm_config")
"""The keys under which a config may nest the settings of its language model."""
WIDTH_KEYS = ("hidden_size", "n_embd", "d_model")

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "seq_length",
    "max_seq_len",
    "max_sequence_length",
    "model_max_length",
    "n_ctx",
)
# transformers gives most of these a causal head too, so its tables cannot tell them from language models.
_ENCODER_TYPES = {
    "albert",
    "bert",
    "big_bird",
    "camembert",
    "deberta",
    "deberta-v2",
    "distilbert",
    "electra",
    "ernie",
    "modernbert",
    "mpnet",
    "nomic_bert",
    "roberta",
    "roformer",
    "xlm-roberta",
    "xlm-roberta-xl",
}
_VISION_KEYS = ("vision_config", "thinker_config", "mm_vision_tower", "img_processor", "embd_layer")
_NON_GENERATIVE_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice", "ForCTC")


def read_description(path: Path) -> bytes:
    """Read a model's XML or JSON file. Raise OSError, or ValueError if the file is too large."""
    if path.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"is larger than {MAX_DESCRIPTION_BYTES >> 20} MiB")
    return path.read_bytes()


def read_utf8(path: Path) -> str:
    """Read a model's text file. Raise OSError, or ValueError with a reason that fits after the file's name.

    OpenVINO GenAI and transformers read no other encoding, so no other is tried.
    """
    try:
        return read_description(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("is not saved as UTF-8") from None


def read_json_object(path: Path) -> Config:
    """Read a JSON object. Raise OSError, or ValueError with a reason that fits after the file's name."""
    content = read_utf8(path)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise ValueError("does not hold a JSON object")
    return value


def context_length(config: Config) -> int | None:
    """Return the number of tokens that the model holds, with what YaRN scaling adds."""
    length = positive_int(config, _CONTEXT_KEYS)
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if not length or not isinstance(scaling, dict):
        return length
    if scaling.get("rope_type", scaling.get("type")) != "yarn":
        return length
    # Qwen's long-context recipe adds YaRN and leaves max_position_embeddings as it was.
    factor = scaling.get("factor", 0)
    original_length = scaling.get("original_max_position_embeddings", 0)
    if _is_plausible_number(factor) and _is_plausible_number(original_length):
        return max(length, int(factor * original_length))
    return length


def _is_plausible_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < 2**31


def vocab_size(config: Config) -> int | None:
    return positive_int(config, VOCABULARY_KEYS)


def hidden_size(config: Config) -> int | None:
    return positive_int(config, WIDTH_KEYS)


def has_experts(config: Config) -> bool:
    return expert_count(config) > 1


def expert_count(config: Config) -> int:
    keys = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return positive_int(config, keys) or 1


def activations(config: Config, *, has_fused_attention: bool) -> Activations | None:
    """Estimate how many values a model holds at the peak of a call.

    Layers reuse each other's memory, so only their widths count. The factors are fitted to the peaks of BERT,
    MPNet, Qwen3 and Qwen3-MoE models on a CPU. None means that the config gives no width.
    """
    width = hidden_size(config) or positive_int(config, ("dim",))
    if width is None:
        return None
    heads = positive_int(config, ("num_attention_heads", "n_heads", "n_head")) or 1
    head_size = positive_int(config, ("head_dim",)) or 0
    attention_width = max(width, heads * head_size)
    inner_width = positive_int(config, ("intermediate_size", "hidden_dim", "n_inner")) or 4 * width
    if has_experts(config):
        # Each expert that a token goes to has its own copy of the token, and its own results.
        expert_width = positive_int(config, ("moe_intermediate_size",)) or inner_width
        inner_width = 2 * (width + expert_width) * (positive_int(config, ("num_experts_per_tok",)) or 1)
    # Attention that is not fused writes out each head's scores.
    per_token_pair = 0 if has_fused_attention else heads
    if positive_int(config, ("num_key_value_heads",)):
        # A decoder writes out its causal mask.
        per_token_pair += 2
    return Activations(per_token=14 * attention_width + inner_width, per_token_pair=per_token_pair)


def has_mamba_layers(config: Config) -> bool:
    return bool(positive_int(config, ("mamba_d_state", "ssm_state_size")))


def has_vision(config: Config) -> bool:
    return any(config.get(key) for key in _VISION_KEYS)


def stored_type(config: Config) -> str | None:
    """Return the type that the config states for the weights, if it is one of the usual three."""
    for section in _sections(config):
        for key in ("dtype", "torch_dtype"):
            if section.get(key) in ("float32", "float16", "bfloat16"):
                return str(section[key])
    return None


def is_16_bit(config: Config) -> bool:
    return stored_type(config) in ("float16", "bfloat16")


def model_type(config: Config) -> str | None:
    value = config.get("model_type")
    return value if isinstance(value, str) and value else None


def why_not_a_decoder(config: Config) -> str | None:
    """Say what the model is, if its config shows that it does not continue text. Otherwise return None."""
    family = model_type(config)
    head = head_of(config)
    if config.get("is_encoder_decoder"):
        return f"an encoder-decoder model ({family}), which LLMPipeline cannot run"
    if is_masked_encoder(config) or _is_encoder(config):
        return f"an encoder-only model ({family}), which does not generate text"
    if head.endswith(_NON_GENERATIVE_HEADS):
        return f"a {head}, which does not generate text"
    return None


def model_kind(config: Config, names: Collection[str], outputs: Collection[str] = ()) -> Kind:
    """Tell a model's kind by its config, its files' names and, if it is exported, its graph's outputs.

    What is no other kind counts as text.
    """
    if model_type(config) == "whisper":
        return "speech"
    head = head_of(config)
    labels = config.get("id2label")
    if head.endswith("ForSequenceClassification") and isinstance(labels, dict) and len(labels) == 1:
        return "reranking"
    is_bare_encoder = _is_encoder(config) and head.endswith("Model")
    has_pooling_file = POOLING in names or EXPORTED_POOLING in names
    if "last_hidden_state" in outputs or is_bare_encoder or has_pooling_file:
        return "embedding"
    return "vision" if has_vision(config) else "text"


def _is_encoder(config: Config) -> bool:
    return model_type(config) in _ENCODER_TYPES and not config.get("is_decoder")


def is_masked_encoder(config: Config) -> bool:
    return head_of(config).endswith("ForMaskedLM")


def can_rerank_as_language_model(config: Config) -> bool:
    """Tell whether GenAI can use this language model as a reranker.

    Qwen3's original rerankers are language models that answer "yes" or "no". GenAI runs no others.
    """
    return model_type(config) == "qwen3" and head_of(config).endswith("ForCausalLM")


def head_of(config: Config) -> str:
    """Return the model's class, which names its head, as in "LlamaForCausalLM", or "" if it has none."""
    heads = config.get("architectures")
    return str(heads[0]) if isinstance(heads, list) and heads else ""


def check_exportable(
    config: Config, source: str, *, trust_remote_code: bool, is_language: bool = True
) -> None:
    """Refuse a model whose config alone shows that it cannot be exported. The exporter may refuse more."""
    reason = why_not_a_decoder(config)
    if is_language and reason:
        raise InputError(f"{source} is {reason}.", USE_A_DECODER)
    family = model_type(config)
    if family is None:
        raise InputError(f"config.json of {source} names no model_type.", USE_A_DECODER)
    quantization = config.get("quantization_config")
    # The exporter expands MXFP4 to bf16; other formats would pass through whatever the recipe says.
    if isinstance(quantization, dict) and quantization.get("quant_method") != "mxfp4":
        raise InputError(
            f"{source} is already quantized ({quantization.get('quant_method', 'unknown method')}), "
            "so its weights cannot be stored as --weights asks.",
            "Give the unquantized model, or convert this one with optimum-cli and give the IR folder.",
        )
    if config.get("auto_map") and not trust_remote_code and not _transformers_knows(family):
        raise needs_remote_code(source)


def needs_remote_code(source: str) -> InputError:
    """Make the error for a model that needs --trust-remote-code."""
    return InputError(
        f"{source} can only be exported by running Python code that comes with it.",
        "Read that code, and if you trust it add --trust-remote-code.",
    )


def positive_int(config: Config, keys: tuple[str, ...]) -> int | None:
    """Return the first positive whole number under one of these keys, in any section of the config."""
    for section in _sections(config):
        for key in keys:
            value = section.get(key)
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if type(value) is int and value > 0:
                return value
    return None


def setting(config: Config, key: str) -> object:
    """Return the language model's value for a key, from whichever section has one, or else None."""
    for section in _sections(config):
        if section.get(key) is not None:
            return section[key]
    return None


def _sections(config: Config) -> list[Config]:
    """List the places where the language model's settings may stand, the most particular first."""
    nested = [config.get(key) for key in SECTION_KEYS]
    return [section for section in (*nested, config) if isinstance(section, dict)]


def _transformers_knows(family: str) -> bool:
    """Tell whether transformers has code for a family. If that cannot be told, assume that it has.

    The source file with its tables of models is searched, because importing them takes seconds.
    """
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin:
        return True
    tables_file = Path(spec.origin).parent / "models/auto/modeling_auto.py"
    try:
        return f'("{family}",'.encode() in tables_file.read_bytes()
    except OSError:
        return True
