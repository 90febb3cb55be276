"""Writes the model that `ovbench devices --check` runs: python -m tests.release.check_model

It is a two-layer Llama with seeded random weights and one token for each byte, exported as int4-npu.
"""

import tempfile
import zipfile
from pathlib import Path

from ovbench.features.devices.check import MODEL_ZIP
from ovbench.models.resolve import locate, materialize
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def write_source(folder):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # OpenVINO converts no BPE without a merge.
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate([*alphabet, "th"])}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"])
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)
    fast.save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"bos_token_id": None, "eos_token_id": fast.eos_token_id}
    config = LlamaConfig(vocab_size=320, num_hidden_layers=2, max_position_embeddings=4096, **sizes, **ids)
    config.initializer_range = 0.08
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    # Logits far apart, so that a wrong token is far from the right one.
    model.lm_head.weight.data *= 6
    model.lm_head.weight.data[len(fast) :] *= 0.01
    model.to(torch.float16).save_pretrained(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_source(source := Path(scratch, "check"))
        exported = materialize(locate(str(source)), Recipe(weights="int4-npu"), Progress()).path
    with zipfile.ZipFile(MODEL_ZIP, "w") as archive:
        for file in sorted(set(exported.iterdir()) - {exported / "ovbench_export.json"}):
            archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes(), zipfile.ZIP_DEFLATED)
