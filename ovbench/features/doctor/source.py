"""The source's tokenizer and template, run without transformers, beside the converted ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from ovbench.features.doctor.answers import EVERYDAY, SENTENCES, UNUSUAL
from ovbench.models.gguf.header import wanted_bos
from ovbench.models.gguf.model import Gguf, read_gguf
from ovbench.models.resolve import fetch
from ovbench.models.source import Source
from ovbench.pipelines.text.checks.facts import Difference, Ids, PromptFacts
from ovbench.pipelines.text.checks.gguf import added_tokens
from ovbench.schema.backend import Tokenizing
from ovbench.schema.progress import Progress

# Few enough that no tokenizer cuts the text.
_ENTRIES_AT_ONCE = 160
_ENOUGH = 8
# A file only names its rule. These are the patterns in those families' own tokenizer.json.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3, _QWEN = _WORDS.replace("DIGITS", r"\p{N}{1,3}"), _WORDS.replace("DIGITS", r"\p{N}")
_PATTERNS = {"llama-bpe": _LLAMA_3, "llama3": _LLAMA_3, "qwen2": _QWEN, "deepseek-r1-qwen": _QWEN}


class SourceTokenizer:
    def __init__(self, tokenizer: Tokenizer, name: str = "tokenizer.json") -> None:
        self.name = name
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._as_transformers_reads_it = list(_with_metaspace(tokenizer))

    @classmethod
    def read(cls, folder: Path) -> "SourceTokenizer | None":
        """From a folder's tokenizer.json, or from the metadata of a GGUF file."""
        if folder.is_file():
            described = described_tokenizer(read_gguf(folder, folder.name))
            return cls(described, "the GGUF metadata") if described else None
        try:
            return cls(Tokenizer.from_file(str(folder / "tokenizer.json")))
        except Exception:  # The library raises nothing narrower.
            return None

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def compared(self, runtime: Tokenizing, facts: PromptFacts) -> PromptFacts:
        """With every difference between this tokenizer and the worker's."""
        found = dict.fromkeys([*facts.differences, *self._differences(runtime, facts)])
        return replace(facts, differences=tuple(found))

    def _differences(self, runtime: Tokenizing, facts: PromptFacts) -> Iterator[Difference]:
        chat = facts.chat
        for text in (*([chat.prompt, chat.continued] if chat else []), *EVERYDAY, *SENTENCES):
            yield from self._encoding(runtime, text, everyday=True)
        added = [token for token in facts.declared.added_tokens if token.strip()]
        for start in range(0, len(added), _ENTRIES_AT_ONCE):
            yield from self._encoding(
                runtime, "".join(added[start : start + _ENTRIES_AT_ONCE]), everyday=False
            )
        for text in (*UNUSUAL, *(f"{marker}next {marker} next" for marker in facts.tokens)):
            yield from self._encoding(runtime, text, everyday=False)
        for text in (*EVERYDAY, *UNUSUAL):
            yield from self._decoding(runtime, self.encode(text), everyday=text in EVERYDAY)
        # What is put before a raw prompt is a matter for the BOS rules.
        ours, theirs = (one.encode(EVERYDAY[0], add_special_tokens=True)[-2:] for one in (runtime, self))
        if ours != theirs:
            yield Difference("tokenizer", "the end of a raw prompt", tuple(theirs), tuple(ours), chat is None)
        yield from self._vocabulary(runtime)

    def _vocabulary(self, runtime: Tokenizing) -> Iterator[Difference]:
        """Two swapped words would slip through any few sentences."""
        added = self._tokenizer.get_added_tokens_decoder()
        ids = [token for token in range(self._tokenizer.get_vocab_size()) if token not in added]
        texts = self._tokenizer.decode_batch([[token] for token in ids])
        # Rarer characters are left to the probes: regular expression engines class some of them differently.
        plain = {
            token: text
            for token, text in zip(ids, texts, strict=True)
            if text.isascii() and text.isprintable() and text.strip()
        }
        entries = list(plain)
        found: list[Difference] = []
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            some = entries[start : start + _ENTRIES_AT_ONCE]
            found += self._encoding(runtime, "\n".join(plain[token] for token in some), everyday=True)
            found += self._decoding(runtime, some, everyday=True)
            if len(found) >= _ENOUGH:
                break
        yield from found

    def _encoding(self, runtime: Tokenizing, text: str, *, everyday: bool) -> Iterator[Difference]:
        expected, found = self.encode(text), runtime.encode(text) if text else []
        others = (one.encode(text, add_special_tokens=False).ids for one in self._as_transformers_reads_it)
        if found != expected and found not in others:
            expected_part, found_part = _differing_part(expected, found)
            part = self._tokenizer.decode(list(expected_part), skip_special_tokens=False)
            yield Difference("tokenizer", part or text[:80], expected_part, found_part, everyday)

    def _decoding(self, runtime: Tokenizing, ids: Sequence[int], *, everyday: bool) -> Iterator[Difference]:
        def both(some: Sequence[int]) -> tuple[str, str]:
            ours = runtime.decode(some, special_tokens=True)
            return self._tokenizer.decode(list(some), skip_special_tokens=False), ours

        def differ(pair: tuple[str, str]) -> bool:
            # Whether spaces around punctuation are tidied is a setting, not a fault.
            return "".join(pair[0].split()) != "".join(pair[1].split())

        if differ(whole := both(ids)):
            expected, found = next(filter(differ, (both([token]) for token in ids)), whole)
            yield Difference("detokenizer", expected, expected, found, everyday)


def _with_metaspace(tokenizer: Tokenizer) -> Iterator[Tokenizer]:
    """Of a file in Llama 2's style, which puts a space before each stretch of text, transformers 5 makes
    one of these. Either is right, too."""
    for scheme in ("always", "first") if "Prepend" in str(tokenizer.normalizer) else ():
        other = Tokenizer.from_str(tokenizer.to_str())
        other.normalizer = None
        other.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        yield other


def _differing_part(expected: list[int], found: list[int]) -> tuple[Ids, Ids]:
    """From the first id that differs to where they agree again, and at most a few."""
    pairs = list(zip(expected, found, strict=False))
    start = next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))
    length = next((index for index, (one, other) in enumerate(pairs[start : start + 4]) if one == other), 4)
    return tuple(expected[start : start + length]), tuple(found[start : start + length])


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
