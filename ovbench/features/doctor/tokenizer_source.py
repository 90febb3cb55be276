"""Get a model's own tokenizer without an export: from its files, or built from GGUF metadata."""

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from ovbench.models.gguf.header import wanted_bos
from ovbench.models.gguf.model import Gguf
from ovbench.models.resolve import fetch
from ovbench.models.source import Source
from ovbench.pipelines.text.checks.gguf import added_tokens
from ovbench.schema.progress import Progress

# A file only names its rule. These are the patterns in those families' own tokenizer.json.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3, _QWEN = _WORDS.replace("DIGITS", r"\p{N}{1,3}"), _WORDS.replace("DIGITS", r"\p{N}")
_PATTERNS = {"llama-bpe": _LLAMA_3, "llama3": _LLAMA_3, "qwen2": _QWEN, "deepseek-r1-qwen": _QWEN}


def tokenizer_files(source: Source, progress: Progress) -> Path:
    """The folder, or the GGUF file, with a model's tokenizer and template."""
    names = [name for name in source.files if not name.endswith((".safetensors", ".bin"))]
    folder = fetch(source, names, progress)
    return folder / names[0] if source.format == "gguf" else folder


def described_tokenizer(model: Gguf) -> Tokenizer | None:
    """None where its kind or its rule for splitting text is not known here."""
    rule = model.get("tokenizer.ggml.pre", str) or ""
    if model.get("tokenizer.ggml.model", str) != "gpt2" or rule not in (*_PATTERNS, "smollm", "gpt-2"):
        return None
    try:
        vocabulary = {text: token for token, text in enumerate(model.tokens)}
        merges = [tuple(merge.split(" ", 1)) for merge in model.get("tokenizer.ggml.merges", tuple) or ()]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=_PATTERNS.get(rule) == _LLAMA_3))
    except Exception:  # The library raises nothing narrower.
        return None
    steps = [pre_tokenizers.Digits(individual_digits=True)] if rule == "smollm" else []
    if rule in _PATTERNS:
        steps.append(pre_tokenizers.Split(Regex(_PATTERNS[rule]), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in _PATTERNS))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in added_tokens(model)])
    if (bos := wanted_bos(model.metadata)) is not None:
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos)])
    return tokenizer
