"""What a Hugging Face config.json says about a model, across model families."""

import ast
import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_DESCRIPTION_BYTES

Config = dict[str, Any]

USE_A_DECODER = "ovbench runs decoder-only language models, such as HuggingFaceTB/SmolLM2-135M-Instruct."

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
_ENCODER_TYPES = frozenset(
    {"albert", "bert", "big_bird", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "ernie"}
    | {"modernbert", "mpnet", "nomic_bert", "roberta", "roformer", "xlm-roberta", "xlm-roberta-xl"}
)
_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice", "ForCTC")


def read_description(path: Path) -> bytes:
    """A model's XML or JSON file. Raises as `read_json_object` does."""
    if path.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"is larger than {MAX_DESCRIPTION_BYTES >> 20} MiB")
    return path.read_bytes()


def read_json_object(path: Path) -> Config:
    """Raises ValueError, with a reason that fits after the file's name, or OSError."""
    content = read_description(path)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise ValueError("does not hold a JSON object")
    return value


def context_length(config: Config) -> int | None:
    length = _positive_int(config, _CONTEXT_KEYS)
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if length and isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) == "yarn":
        # Qwen's long-context recipe adds YaRN and leaves max_position_embeddings as it was.
        factor, original = scaling.get("factor", 0), scaling.get("original_max_position_embeddings", 0)
        if all(isinstance(each, int | float) and 0 < each < 2**31 for each in (factor, original)):
            return max(length, int(factor * original))
    return length


def vocab_size(config: Config) -> int | None:
    return _positive_int(config, ("vocab_size", "padded_vocab_size"))


def hidden_size(config: Config) -> int | None:
    return _positive_int(config, ("hidden_size", "n_embd", "d_model"))


def has_experts(config: Config) -> bool:
    keys = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (_positive_int(config, keys) or 1) > 1


def is_16_bit(config: Config) -> bool:
    return (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")


def model_type(config: Config) -> str | None:
    value = config.get("model_type")
    return value if isinstance(value, str) and value else None


def why_not_a_decoder(config: Config) -> str | None:
    """What the model is instead, where its config shows that it does not continue text."""
    kind = model_type(config)
    heads = config.get("architectures")
    head = str(heads[0]) if isinstance(heads, list) and heads else ""
    if config.get("is_encoder_decoder"):
        return f"an encoder-decoder model ({kind}), which LLMPipeline cannot run"
    if head.endswith("ForMaskedLM") or (kind in _ENCODER_TYPES and not config.get("is_decoder")):
        return f"an encoder-only model ({kind}), which does not generate text"
    if head.endswith(_OTHER_HEADS):
        return f"a {head}, which does not generate text"
    return None


def check_exportable(config: Config, source: str, *, trust_remote_code: bool) -> None:
    """Refuse what the config alone rules out. The exporter has the last word on the rest."""
    if reason := why_not_a_decoder(config):
        raise InputError(f"{source} is {reason}.", USE_A_DECODER)
    kind = model_type(config)
    if kind is None:
        raise InputError(f"config.json of {source} names no model_type.", USE_A_DECODER)
    quantization = config.get("quantization_config")
    # The exporter expands MXFP4 to bf16; other formats would pass through whatever the recipe says.
    if isinstance(quantization, dict) and quantization.get("quant_method") != "mxfp4":
        raise InputError(
            f"{source} is already quantized ({quantization.get('quant_method', 'unknown method')}), "
            "so its weights cannot be stored as --weights asks.",
            "Give the unquantized model, or convert this one with optimum-cli and give the IR folder.",
        )
    native = _native_decoders()
    if native is None or kind in native:
        return
    if not config.get("auto_map"):
        raise unsupported_architecture(source, kind)
    if not trust_remote_code:
        raise needs_remote_code(source)


def unsupported_architecture(source: str, kind: str | None) -> InputError:
    return InputError(
        f'the architecture of {source}, "{kind}", is unsupported: the installed optimum-intel and '
        "transformers cannot export it for text generation.",
        "If it is a new language model, try `pip install --upgrade optimum-intel`, or an IR folder of it.",
    )


def needs_remote_code(source: str) -> InputError:
    return InputError(
        f"{source} can only be exported by running Python code that comes with it.",
        "Read that code, and if you trust it add --trust-remote-code.",
    )


def _positive_int(config: Config, keys: tuple[str, ...]) -> int | None:
    for section in (config, config.get("text_config"), config.get("llm_config")):
        for key in keys if isinstance(section, dict) else ():
            value = section.get(key) if section else None
            if type(value) is int and value > 0:
                return value
    return None


@functools.cache
def _native_decoders() -> frozenset[str] | None:
    """The model types that the installed transformers runs by itself; None where that is unknown.

    Read from its source, because importing the table takes seconds.
    """
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return None
    try:
        tree = ast.parse((Path(spec.origin).parent / "models/auto/modeling_auto.py").read_bytes())
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")], ast.Call(args=[pairs])):
                    return frozenset(dict(ast.literal_eval(pairs)))
    except (OSError, SyntaxError, ValueError):
        pass
    return None
