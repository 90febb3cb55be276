"""Small tokenizers and templates in the turn formats of several model families. All are model-written."""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from ovbench.features.doctor.answers import EVERYDAY, SENTENCES
from tests.features.doctor.damage import convert_tokenizer


def turns(user: str, assistant: str, end: str, *, start: str = "", ask: str | None = None) -> str:
    return (
        f"{start}{{% for m in messages %}}{{{{ {user!r} if m.role == 'user' else {assistant!r} }}}}"
        f"{{{{ m.content }}}}{{{{ {end!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {ask or assistant!r} }}}}{{% endif %}}"
    )


@dataclass(frozen=True)
class Family:
    special: tuple[str, ...]
    """Ids follow this order. The first is the BOS, and the second the tokenizer's EOS."""
    template: str | None
    stops: tuple[str, ...]
    turn_end: str | None = None
    adds_bos: bool = False
    sentencepiece: bool = False
    plain_added: tuple[str, ...] = ()

    def ids(self, *tokens: str) -> list[int]:
        return [self.special.index(token) for token in tokens]


BOS = "{{ bos_token }}"
_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
_CHATML = ("<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n")
_INST = (
    BOS + "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
FAMILIES = {
    "llama3": Family(
        ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
        turns(_HEADER.format("user"), _HEADER.format("assistant"), "<|eot_id|>", start=BOS),
        ("<|end_of_text|>", "<|eot_id|>"),
        "<|eot_id|>",
        adds_bos=True,
    ),
    "openchat": Family(
        ("<s>", "</s>", "<|end_of_turn|>"),
        turns("GPT4 Correct User: ", "GPT4 Correct Assistant:", "<|end_of_turn|>", start=BOS),
        ("<|end_of_turn|>",),
        "<|end_of_turn|>",
        adds_bos=True,
        sentencepiece=True,
    ),
    "mistral": Family(("<s>", "</s>"), _INST, ("</s>",), "</s>", adds_bos=True, sentencepiece=True),
    "gemma": Family(
        ("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"),
        turns("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", start=BOS),
        ("<eos>", "<end_of_turn>"),
        "<end_of_turn>",
        adds_bos=True,
    ),
    "chatglm3": Family(
        ("<s>", "</s>", "[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>"),
        turns("<|user|>\n ", "<|assistant|>\n ", "", start="[gMASK]sop", ask="<|assistant|>"),
        ("</s>", "<|user|>", "<|observation|>"),
        "<|user|>",
    ),
    "thinking": Family(
        ("<|endoftext|>", "<|im_end|>", "<|im_start|>"),
        turns(*_CHATML[:1], _CHATML[1] + "<think>\n\n</think>\n\n", _CHATML[2], ask=_CHATML[1] + "<think>\n"),
        ("<|im_end|>", "<|endoftext|>"),
        "<|im_end|>",
        plain_added=("<think>", "</think>"),
    ),
    # Its markers are not special tokens, and its template has no BOS although its tokenizer adds one.
    "zephyr": Family(
        ("<s>", "</s>"),
        turns("<|user|>\n", "<|assistant|>\n", "</s>\n"),
        ("</s>",),
        "</s>",
        adds_bos=True,
        sentencepiece=True,
    ),
    # Tuned on plain-text roles, from a base whose vocabulary has unused ChatML markers.
    "plain-roles": Family(
        ("<s>", "</s>", "<|im_start|>", "<|im_end|>"), turns("### User:\n", "### Reply:\n", "\n\n"), ("</s>",)
    ),
    # The last answer closes with another token than those in the history.
    "two-endings": Family(
        ("<s>", "<|return|>", "<|start|>", "<|end|>"),
        "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}"
        "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
        ("<|return|>",),
        "<|return|>",
    ),
    "base": Family(("<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"), None, ("<|endoftext|>",)),
}


def build(family: Family, folder: Path) -> Path:
    """A folder with the tokenizer, really converted, and the configs. It has no weights."""
    from transformers import PreTrainedTokenizerFast

    bos, eos = family.special[:2]
    tokenizer = _sentencepiece(family) if family.sentencepiece else _byte_level(family)
    tokenizer.add_tokens(list(family.plain_added))
    if family.adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A $B", special_tokens=[(bos, 0)]
        )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, chat_template=family.template
    ).save_pretrained(folder)
    convert_tokenizer(folder)
    (folder / "config.json").write_text(
        json.dumps({"bos_token_id": 0, "eos_token_id": family.ids(*family.stops)[0]})
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": family.ids(*family.stops)}))
    return folder


def _byte_level(family: Family) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=list(family.special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*SENTENCES, *EVERYDAY], trainer)
    return tokenizer


def _sentencepiece(family: Family) -> Tokenizer:
    """A SentencePiece BPE model as tokenizer.json holds it: a mark for spaces, and bytes for the unknown."""
    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = [*family.special, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=reserved, show_progress=False)
    draft.train_from_iterator(SENTENCES, trainer)
    learnt = json.loads(draft.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens([*family.special, "<unk>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer
