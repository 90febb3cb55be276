"""Recognise draft heads, and tell whether a model can take one.

A draft head is a small network that proposes tokens for speculative decoding from the hidden states of a main
model. It has no tokenizer, and cannot run alone. An EAGLE-3 or a DFlash head is a model of its own, while a
head for multi-token prediction (MTP) is one more graph in its model's folder.
"""

from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.models.ir import Ir
from ovbench.models.source import MTP_XML, Source
from ovbench.schema.errors import InputError
from ovbench.schema.model import HEAD_NAMES, KIND_NAMES, Head, Kind

MTP_LAYERS = "mtp_num_hidden_layers"
"""The key of the config by which optimum-intel decides to export an MTP head."""
OLDER_DFLASH_EXPORT = "Export it with the optimum-cli of optimum-intel 2.2, and give the IR folder."
_FEWEST_LAYERS_FOR_EAGLE = 10
# The families of vision-language models that a head is for, by the `target_model_type` in its config.
_VISION_TARGETS = {"qwen2_vl": ("qwen2_vl", "qwen2_5_vl"), "qwen3_vl": ("qwen3_vl", "qwen3_vl_moe")}
_TRAINED_FOR_IT = "Give a head that was trained for this model."


def checkpoint_head(config: Config) -> Head | None:
    """Tell which kind of head a checkpoint is, or return None for any other model."""
    architecture = configs.head_of(config).lower()
    # The first EAGLE-3 heads call themselves LlamaForCausalLM.
    if "eagle3" in architecture or "draft_vocab_size" in config:
        return "eagle3"
    if "dflash" in architecture or "dflash_config" in config:
        return "dflash"
    return None


def graph_head(model: Ir) -> Head | None:
    """Tell which kind of head a graph is, by the mark that OpenVINO GenAI goes by. None means no head."""
    if model.rt_info.get("eagle3_mode") == "True":
        return "eagle3"
    if model.rt_info.get("dflash_mode") == "True":
        return "dflash"
    return None


def has_mtp_head(source: Source) -> bool:
    """Tell whether a model's IR has an MTP head, or will have one once it is exported."""
    if source.needs_export:
        return source.kind == "vision" and bool(configs.positive_int(source.config, (MTP_LAYERS,)))
    return MTP_XML in source.files


def head_as_draft(source: Source) -> Head | None:
    """Tell which kind of head drafts where this is the draft model. None means a whole language model.

    Of a model with an MTP head, OpenVINO GenAI takes only that head.
    """
    return "mtp" if has_mtp_head(source) else source.head


def no_mtp_head_error(source: Source) -> InputError:
    """Make the error for --draft-model mtp with a model that has no such head."""
    cause = f"{source.typed} has no head for multi-token prediction (MTP)"
    is_in_config = configs.positive_int(source.config, (MTP_LAYERS, "num_nextn_predict_layers"))
    if is_in_config and source.format == "ir" and source.kind == "vision" and not source.needs_export:
        return InputError(
            f"{cause}: its config.json names one, but {MTP_XML} is missing.",
            "Give the original Hugging Face model, which is exported with its head.",
        )
    if is_in_config:
        cause += " that OpenVINO GenAI runs. It runs that of Qwen3.5 and its like, with their vision model"
    return InputError(
        f"{cause}.", "Use a draft model or --prompt-lookup. For a folder named mtp, write ./mtp."
    )


def _reads_embeddings(config: Config) -> bool:
    """Tell whether an EAGLE-3 head reads embeddings, which only a vision-language model gives it."""
    return config.get("modal_type") == "VLM" or str(config.get("target_model_type")) in _VISION_TARGETS


def why_head_does_not_fit(model: Source, draft: Source) -> InputError | None:
    """Compare the configs of a model and of its draft head. A size that either lacks is not compared."""
    head = head_as_draft(draft)
    if head is None:
        return None
    described = f"the {HEAD_NAMES[head]} {draft.typed}"
    if head == "mtp":
        described = f"the MTP head of {draft.typed}"

    if head == "eagle3" and draft.config and _reads_embeddings(draft.config) != (model.kind == "vision"):
        made_for: Kind = "vision" if _reads_embeddings(draft.config) else "text"
        return InputError(
            f"{described} is for {KIND_NAMES[made_for]}, and {model.typed} is {KIND_NAMES[model.kind]}.",
            _TRAINED_FOR_IT,
        )
    family = configs.model_type(model.config)
    target_families = _VISION_TARGETS.get(str(draft.config.get("target_model_type")))
    if family and target_families and family not in target_families:
        return InputError(
            f'{described} is for the family "{target_families[0]}", and {model.typed} is of "{family}".',
            _TRAINED_FOR_IT,
        )
    width = configs.hidden_size(model.config)
    width_read = configs.positive_int(draft.config, ("target_hidden_size",)) or configs.hidden_size(
        draft.config
    )
    if width and width_read and width != width_read:
        return InputError(
            f"{described} reads hidden states of {width_read:,} values, "
            f"but those of {model.typed} have {width:,}.",
            _TRAINED_FOR_IT,
        )
    vocabulary = configs.vocab_size(model.config)
    head_vocabulary = configs.vocab_size(draft.config)
    if vocabulary and head_vocabulary and vocabulary != head_vocabulary:
        return InputError(
            f"{described} is for a vocabulary of {head_vocabulary:,} tokens, "
            f"but {model.typed} has {vocabulary:,}.",
            _TRAINED_FOR_IT,
        )
    layers = configs.positive_int(model.config, ("num_hidden_layers",))
    if head == "eagle3" and layers and layers < _FEWEST_LAYERS_FOR_EAGLE:
        return InputError(
            f"OpenVINO GenAI takes an EAGLE-3 head for a model of at least {_FEWEST_LAYERS_FOR_EAGLE} "
            f"layers, and {model.typed} has {layers}.",
            _TRAINED_FOR_IT,
        )
    return None
