"""The arithmetic of quality, and how a text is cut into windows."""

import math
import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.features.quality.metrics import block_stderr, choice_figures, text_figures
from ovbench.features.quality.spans import Windows
from ovbench.inputs.choice_items import load_choices
from ovbench.pipelines.text.logits import LogitScorer
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.errors import InputError
from ovbench.schema.quality import ChoiceScore, ScoredItem, TextScore


@given(st.integers(2, 90), st.integers(2, 30), st.integers(1, 29), st.booleans())
def test_windows_score_every_token_but_the_first_once(length, window, stride, with_bos):
    stride, ids = min(stride, window - 1), tuple(range(length))
    spans = list(Windows(ids, ids[:1] if with_bos else (), window, stride, scored_bytes=1))
    assert [token for span in spans for token in span.targets] == list(ids[1:])
    for span in spans:
        assert len(span.ids) == min(window, length) > span.scored
        assert span.ids[1:] == ids[span.ids[1] : span.ids[-1] + 1]
        assert span.ids[0] == (0 if with_bos else span.ids[1] - 1)
    assert all(span.scored <= stride for span in spans[1:])


class Counting(LogitScorer):
    """Sure that token n follows token n - 1 at position n - 1."""

    def feed(self, ids, position):
        assert list(ids) == list(range(position, position + len(ids)))
        return 50 * np.eye(400, dtype=np.float32)[np.array(ids) + 1]


@given(st.integers(1, 200), st.integers(1, 199))
def test_logits_line_up_with_their_tokens_across_chunks(context, scored):
    (values,) = Counting().score([Span(ids=tuple(range(context + scored)), scored=scored)])
    assert values == pytest.approx([0] * scored, abs=1e-6)


def test_the_standard_error_holds_for_a_text_with_easy_and_hard_stretches():
    rng = random.Random(0)
    texts = [[level for _ in range(128) for level in [rng.gauss(3, 1)] * 16] for _ in range(150)]
    true_error = statistics.stdev(map(statistics.fmean, texts))
    assert statistics.fmean(map(block_stderr, texts)) == pytest.approx(true_error, rel=0.15)


def test_the_change_in_perplexity_is_paired():
    theirs = [-1.0] * 50 + [-9.0] * 50
    ours = [value - 0.1 for value in theirs]
    score = TextScore(
        log_probs=ours, reference_log_probs=theirs, scored_bytes=400, window=8, stride=4, tokens_hash=""
    )
    figures = text_figures(score)
    assert figures["perplexity_change"] == pytest.approx(math.exp(0.1) - 1)
    assert figures["perplexity_change_stderr"] == pytest.approx(0, abs=1e-9)
    assert figures["perplexity_stderr"] == pytest.approx(math.exp(5.1) * 4 / 3)


def test_acc_norm_divides_by_characters():
    items = [
        ScoredItem(answer=1, log_likelihoods=(-2, -3), characters=(2, 6)),
        ScoredItem(answer=0, log_likelihoods=(-1, -4), characters=(4, 4)),
    ]
    assert choice_figures(ChoiceScore(items=items)) == {
        "acc": 0.5,
        "acc_stderr": pytest.approx(0.5),
        "acc_norm": 1.0,
        "acc_norm_stderr": 0.0,
        "items": 2,
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"context": "c", "choices": ["a", "b"]}', '"answer" is missing'),
        ('{"choices": ["a", "b"], "answer": 0}', '"context" is missing'),
        ('{"context": "c", "choices": ["a", "b"], "answer": 2}', "from 0 to 1"),
        ('{"context": "c", "choices": ["a", "b"], "answer": -1}', "from 0 to 1"),
        ('{"context": "c", "choices": ["a", "b"], "answer": true}', '"answer" is true'),
        ('{"context": "c", "choices": ["1", "0"], "answer": "1"}', '"answer" is "1"'),
        ('{"context": "c", "choices": ["a", "b"], "answer": 0, "answer": 1}', '"answer" twice'),
        ('{"context": "c", "choices": ["a"], "answer": 0}', "two or more"),
        ('{"context": "c", "choices": ["a", " "], "answer": 0}', "choice 1 is empty"),
        ('{"context": "\\ud800", "choices": ["a", "b"], "answer": 0}', "half a character"),
        ('{"context": "c", "choices": ["a", "b"], "answer": 0', "not valid JSON"),
        ("7", "not an object"),
    ],
)
def test_a_bad_item_is_named_by_file_and_line(tmp_path, line, cause):
    path = tmp_path / "items.jsonl"
    path.write_text('{"context": "c", "choices": ["a", "b"], "answer": 1.0}\n\n' + line)
    with pytest.raises(InputError) as refused:
        load_choices(path)
    assert refused.value.cause.startswith(f"{path}, line 3")
    assert cause in refused.value.cause


def test_a_mistyped_file_gets_the_nearest_name(tmp_path):
    (tmp_path / "items.jsonl").touch()
    with pytest.raises(InputError) as refused:
        load_choices(tmp_path / "itmes.jsonl")
    assert refused.value.fix == f"Did you mean {tmp_path / 'items.jsonl'}?"
