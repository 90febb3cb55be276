"""A GGUF file on GenAI, and texts that are longer than a tokenizer returns."""

import random
from unittest import mock

import numpy as np
import pytest
from tokenizers import Tokenizer

from ovbench.features.doctor.answers import EVERYDAY, SENTENCES, UNUSUAL
from ovbench.pipelines.text.backend import open_backend
from ovbench.pipelines.text.tokenizer import Prompter, WholeText
from ovbench.schema.case import Case, Formatting, Message, Prompt, Workload
from ovbench.schema.errors import InputError, TooLongError
from tests.commands import ovbench_json
from tests.gguf_files import cached_gguf, edited, with_few_tokens
from tests.models.common import get

PIECES = (
    *EVERYDAY,
    *UNUSUAL,
    *SENTENCES,
    "<|im_end|>",
    " " * 40,
    "\n" * 9,
    "7" * 50,
    "好" * 300,
    "-" * 200,
    "",
)


def mixed_text(pieces, seed=0):
    return "".join(random.Random(seed).choices(PIECES, k=pieces))


def backend_of(path):
    model, _ = get(path)
    return open_backend(Case(label="", model=model.info), model.location)


def test_a_long_text_keeps_all_its_tokens(smol_hf, tiny_hf, tiny_ir):
    text, backend = mixed_text(600), backend_of(cached_gguf(tiny_hf, "tiny"))
    expected = Tokenizer.from_file(str(smol_hf / "tokenizer.json")).encode(text).ids
    assert backend.prompter.tokenizer.encode(text).input_ids.shape[1] == 8192 < len(expected) / 3
    assert backend.encode(text) == expected
    assert backend.decode(backend_of(tiny_ir).encode(text), special_tokens=True) == text
    workload = Workload(prompt=Prompt(id="long", turns=(text,)), formatting=Formatting(raw=True))
    with pytest.raises(TooLongError, match=f"{len(expected):,} tokens"):
        backend.prepare(workload, [Message(role="user", content=text)])


@pytest.mark.parametrize("words", [10, 1021, 1022, 1023, 1024, 1025, 3000])
def test_a_limit_that_counts_special_tokens(words):
    class Cutting(Prompter):
        def __init__(self):
            self._bos_id, self._whole_text = None, WholeText(self._encode)

        def _encode(self, text, add_special_tokens=False):
            ids = [len(word) for word in text.split()]
            return [98, *ids[:1022], 99] if add_special_tokens else ids[:1024]

    lengths = [1 + number % 5 for number in range(words)]
    text = " ".join("x" * length for length in lengths)
    assert Cutting().encode(text) == lengths
    assert Cutting().encode(text, add_special_tokens=True) == [98, *lengths, 99]


def test_a_text_that_cannot_be_split_is_refused():
    whole = WholeText(lambda text: [0, *map(ord, text)][:512])
    assert whole.is_cut([1] * 512)
    with pytest.raises(InputError, match="keeps only 512 tokens"):
        whole.in_pieces("x" * 600)


def test_a_raw_text_gets_the_bos_that_the_file_asks_for(tiny_hf, tmp_path):
    plain = with_few_tokens(cached_gguf(tiny_hf, "tiny"), tmp_path / "plain.gguf")
    wanting = backend_of(edited(plain, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True}))
    ids = backend_of(plain).encode("Hi", add_special_tokens=True)
    assert (wanting.encode("Hi"), wanting.encode("Hi", add_special_tokens=True)) == (ids, [1, *ids])


def test_run_takes_a_split_file_and_tells_what_is_misread(tiny_hf, tmp_path):
    small = with_few_tokens(cached_gguf(tiny_hf, "tiny"), tmp_path / "small.gguf")
    scaling = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    file = edited(small, tmp_path / "long.gguf", scaling, split_max_tensors=8)
    options = ("--mode", "fixed", "--max-new-tokens", 6, "--repeats", 1, "--out", tmp_path / "out")
    result = ovbench_json("run", file, "-p", "Hi", *options)
    assert [(row["label"], row["weights"], row["output_tokens"]) for row in result["rows"]] == [
        ("long", "f16", 6)
    ]
    assert "gguf-misread" in [finding["code"] for finding in result["findings"]]


def test_ids_that_a_tokenizer_cannot_leave_out_are_taken_off():
    """As ChatGLM3's converted one puts [gMASK] and sop before every text."""
    tokenizer = mock.Mock()
    tokenizer.encode = lambda text, **_: mock.Mock(
        **{"input_ids.data": np.array([[90, 92, *map(ord, text)]])}
    )
    prompter = Prompter(tokenizer)
    assert (prompter.encode("a"), prompter.encode("a", add_special_tokens=True)) == ([97], [90, 92, 97])


@pytest.mark.parametrize(("words", "depth"), [(5, 0), (400, 0), (5, 600)])
def test_tokenize_time_is_that_of_the_prompt_alone(monkeypatch, words, depth):
    """Both a long prompt and the filler of --depth make ovbench look for the tokenizer's limit."""
    clock = mock.Mock(seconds=0.0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.seconds)

    def encode_at_a_millisecond_a_word(text, **_):
        ids = [len(word) for word in text.split()]
        clock.seconds += len(ids) / 1000
        return mock.Mock(**{"input_ids.data": np.array([ids])})

    prompter = Prompter(mock.Mock(encode=encode_at_a_millisecond_a_word))
    text = "word " * words
    workload = Workload(
        prompt=Prompt(id="p", turns=(text,)),
        formatting=Formatting(raw=True),
        depth=depth,
        filler="prose " * 400,
    )
    prompter.encode("Warm up")
    prepared = prompter.prepare(workload, [Message(role="user", content=text)])
    assert len(prepared.token_ids) == words + depth
    assert prepared.tokenize_ms == pytest.approx(words)
