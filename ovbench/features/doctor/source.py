"""Run a model's source tokenizer without transformers, and compare the runtime's tokenizer with it.

The source is a tokenizer.json, or the metadata of a GGUF file. The runtime's tokenizer was converted from
that, or belongs to a server. In a `Difference`, `expected` is the source's result and `found` is the
runtime's. It is `everyday` if many prompts would meet it.
"""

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
from ovbench.pipelines.text.prompting import common_prefix_length
from ovbench.schema.backend import Tokenizing
from ovbench.schema.progress import Progress

# Vocabulary entries are joined into one text to compare: few enough that no tokenizer truncates it.
_ENTRIES_AT_ONCE = 160
_ENOUGH_DIFFERENCES = 8
_MOST_DIFFERING_IDS = 4
# A GGUF file only names its rule for splitting text into words. These are the patterns in those families'
# own tokenizer.json.
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = _WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}")
_QWEN = _WORD_PATTERN.replace("DIGITS", r"\p{N}")
_PATTERN_BY_RULE = {"llama-bpe": _LLAMA_3, "llama3": _LLAMA_3, "qwen2": _QWEN, "deepseek-r1-qwen": _QWEN}
_KNOWN_RULES = (*_PATTERN_BY_RULE, "smollm", "gpt-2")


class SourceTokenizer:
    """A tokenizer of the `tokenizers` library that is taken to be right. `name` says where it came from."""

    def __init__(self, tokenizer: Tokenizer, name: str = "tokenizer.json") -> None:
        self.name = name
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._accepted_variants = _metaspace_variants(tokenizer)

    @classmethod
    def read(cls, path: Path) -> "SourceTokenizer | None":
        """Read a folder's tokenizer.json, or a GGUF file's metadata. Return None if that cannot be done."""
        if path.is_file():
            tokenizer = tokenizer_from_gguf(read_gguf(path, path.name))
            return cls(tokenizer, "the GGUF metadata") if tokenizer else None
        try:
            return cls(Tokenizer.from_file(str(path / "tokenizer.json")))
        except Exception:  # The library raises nothing narrower.
            return None

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def add_differences(self, runtime: Tokenizing, facts: PromptFacts) -> PromptFacts:
        """Return a copy of `facts` that also has each difference between this tokenizer and the runtime's."""
        differences = [*facts.differences, *self._differences(runtime, facts)]
        return replace(facts, differences=tuple(dict.fromkeys(differences)))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def _differences(self, runtime: Tokenizing, facts: PromptFacts) -> Iterator[Difference]:
        """Compare the two on chat prompts, test texts, special tokens and the vocabulary."""
        everyday_texts = [*EVERYDAY, *SENTENCES]
        if facts.chat:
            everyday_texts = [facts.chat.prompt, facts.chat.continued, *everyday_texts]
        for text in everyday_texts:
            yield from self._compare_encoding(runtime, text, everyday=True)

        added = [token for token in facts.declared.added_tokens if token.strip()]
        for start in range(0, len(added), _ENTRIES_AT_ONCE):
            joined_tokens = "".join(added[start : start + _ENTRIES_AT_ONCE])
            yield from self._compare_encoding(runtime, joined_tokens, everyday=False)
        markers_beside_words = [f"{marker}next {marker} next" for marker in facts.tokens]
        for text in (*UNUSUAL, *markers_beside_words):
            yield from self._compare_encoding(runtime, text, everyday=False)

        for text in (*EVERYDAY, *UNUSUAL):
            yield from self._compare_decoding(runtime, self.encode(text), everyday=text in EVERYDAY)
        yield from self._compare_raw_prompt_end(runtime, everyday=facts.chat is None)
        yield from self._compare_vocabulary(runtime)

    def _compare_raw_prompt_end(self, runtime: Tokenizing, *, everyday: bool) -> Iterator[Difference]:
        """Compare what each puts after a raw prompt. What is put before it is a matter for the BOS rules."""
        runtime_end = tuple(runtime.encode(EVERYDAY[0], add_special_tokens=True)[-2:])
        source_end = tuple(self.encode(EVERYDAY[0], add_special_tokens=True)[-2:])
        if runtime_end != source_end:
            yield Difference("tokenizer", "the end of a raw prompt", source_end, runtime_end, everyday)

    def _compare_vocabulary(self, runtime: Tokenizing) -> list[Difference]:
        """Encode and decode all plain entries, since two swapped words would slip through a few sentences."""
        added = self._tokenizer.get_added_tokens_decoder()
        ids = [token for token in range(self._tokenizer.get_vocab_size()) if token not in added]
        texts = self._tokenizer.decode_batch([[token] for token in ids])
        plain_text_by_id = {}
        for token, text in zip(ids, texts, strict=True):
            # Rarer characters are left to the test texts: regular expression engines class some differently.
            if text.isascii() and text.isprintable() and text.strip():
                plain_text_by_id[token] = text

        plain_ids = list(plain_text_by_id)
        differences: list[Difference] = []
        for start in range(0, len(plain_ids), _ENTRIES_AT_ONCE):
            batch = plain_ids[start : start + _ENTRIES_AT_ONCE]
            lines = "\n".join(plain_text_by_id[token] for token in batch)
            differences += self._compare_encoding(runtime, lines, everyday=True)
            differences += self._compare_decoding(runtime, batch, everyday=True)
            if len(differences) >= _ENOUGH_DIFFERENCES:
                break
        return differences

    def _compare_encoding(self, runtime: Tokenizing, text: str, *, everyday: bool) -> Iterator[Difference]:
        """Yield the first difference in how the two encode a text, if there is one."""
        source_ids = self.encode(text)
        runtime_ids = runtime.encode(text) if text else []
        if runtime_ids == source_ids:
            return
        for variant in self._accepted_variants:
            if runtime_ids == variant.encode(text, add_special_tokens=False).ids:
                return
        source_part, runtime_part = _differing_parts(source_ids, runtime_ids)
        differing_text = self._decode(source_part) or text[:80]
        yield Difference("tokenizer", differing_text, source_part, runtime_part, everyday)

    def _compare_decoding(
        self, runtime: Tokenizing, ids: Sequence[int], *, everyday: bool
    ) -> Iterator[Difference]:
        """Yield a difference in how the two decode `ids`: for the first id that shows one, else for all."""

        def difference_for(some_ids: Sequence[int]) -> Difference | None:
            runtime_text = runtime.decode(some_ids, special_tokens=True)
            source_text = self._decode(some_ids)
            # Whether spaces around punctuation are tidied is a setting, not a fault.
            if _without_spaces(source_text) == _without_spaces(runtime_text):
                return None
            return Difference("detokenizer", source_text, source_text, runtime_text, everyday)

        overall = difference_for(ids)
        if not overall:
            return
        for token in ids:
            if difference := difference_for([token]):
                yield difference
                return
        yield overall


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _metaspace_variants(tokenizer: Tokenizer) -> list[Tokenizer]:
    """Return the tokenizers that transformers 5 may make of a file in Llama 2's style, and else none.

    Such a file's normalizer puts a space before the text, and transformers uses a Metaspace pre-tokenizer
    instead. A runtime that gives either variant's ids is right, too.
    """
    if "Prepend" not in str(tokenizer.normalizer):
        return []
    variants = []
    for scheme in ("always", "first"):
        variant = Tokenizer.from_str(tokenizer.to_str())
        variant.normalizer = None
        variant.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        variants.append(variant)
    return variants


def _differing_parts(source_ids: list[int], runtime_ids: list[int]) -> tuple[Ids, Ids]:
    """Return a few ids of each list, from the first that differs up to where the lists agree again."""
    shared_length = min(len(source_ids), len(runtime_ids))
    start = common_prefix_length(source_ids, runtime_ids)
    end = start + _MOST_DIFFERING_IDS
    for index in range(start, min(end, shared_length)):
        if source_ids[index] == runtime_ids[index]:
            end = index
            break
    return tuple(source_ids[start:end]), tuple(runtime_ids[start:end])


def fetch_tokenizer_files(source: Source, progress: Progress) -> Path:
    """Fetch a model's tokenizer and template without its weight files. Return the folder or the GGUF file."""
    names = [name for name in source.files if not name.endswith((".safetensors", ".bin"))]
    folder = fetch(source, names, progress)
    if source.format == "gguf":
        return folder / names[0]
    return folder


def tokenizer_from_gguf(model: Gguf) -> Tokenizer | None:
    """Build the byte-level BPE tokenizer that a GGUF file's metadata describes.

    Return None if it is of another kind, cannot be built, or has a rule for splitting that is not known here.
    """
    rule = model.get("tokenizer.ggml.pre", str) or ""
    if model.get("tokenizer.ggml.model", str) != "gpt2" or rule not in _KNOWN_RULES:
        return None
    pattern = _PATTERN_BY_RULE.get(rule)
    try:
        vocabulary = {text: token for token, text in enumerate(model.tokens)}
        merge_lines = model.get("tokenizer.ggml.merges", tuple) or ()
        merges = [tuple(line.split(" ", 1)) for line in merge_lines]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pattern == _LLAMA_3))
    except Exception:  # The library raises nothing narrower.
        return None

    steps = []
    if rule == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if pattern:
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in added_tokens(model)])

    bos_id = wanted_bos(model.metadata)
    if bos_id is not None:
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos_id)])
    return tokenizer
