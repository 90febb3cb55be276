"""Checkpoints of tiny draft heads with random weights."""

from pathlib import Path

from tests.families import write_family

VOCABULARY = 49152


def write_model_with_mtp_head(folder: Path) -> Path:
    """Write a Qwen3.5, whose checkpoint also holds the tensors of an MTP head."""
    import transformers
    from optimum.exporters.openvino.model_patcher import Qwen3_5MTPModule
    from safetensors.torch import load_file, save_file

    write_family("qwen3_5", folder, mtp_num_hidden_layers=1)
    config = transformers.AutoConfig.from_pretrained(folder)
    weights_file = folder / "model.safetensors"
    # Copies, since the loaded tensors map the file that is about to be replaced.
    tensors = {name: tensor.clone() for name, tensor in load_file(weights_file).items()}
    for name, tensor in Qwen3_5MTPModule(config.text_config).state_dict().items():
        tensors[f"mtp.{name}"] = tensor
    save_file(tensors, weights_file, {"format": "pt"})
    return folder


def write_eagle_head(folder: Path, token_ids: list[int]) -> Path:
    """Write an EAGLE-3 head for SmolLM2-135M, without a tokenizer or an embedding.

    It knows only `token_ids`, and scores them alike. So it always drafts the first, or a tree of them all.
    """
    import torch
    import transformers
    from optimum.exporters.openvino.model_patcher import LlamaEagle3ForCausalLM
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        draft_vocab_size=len(token_ids),
        hidden_size=576,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=2048,
    )
    torch.manual_seed(0)
    tensors = LlamaEagle3ForCausalLM(config).model.state_dict()
    del tensors["embed_tokens.weight"]
    tensors["lm_head.weight"].zero_()
    # The table holds how far each of the head's ids is from the model's.
    tensors["d2t"] = torch.tensor(token_ids) - torch.arange(len(token_ids))
    config.architectures = ["LlamaForCausalLMEagle3"]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
