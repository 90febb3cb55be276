import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.pipelines.text.repetition import (
    Loop,
    distinct_share,
    find_loop,
    longest_run,
    loop_in_text,
    repeat_flags,
    repeated_share,
)

tokens = st.lists(st.integers(0, 2), max_size=60)


def test_shares_count_ngrams():
    assert repeated_share([1, 2, 3, 4, 1, 2, 3, 4]) == pytest.approx(1 / 5)
    assert repeated_share([1, 2, 3, 4]) == 0
    assert distinct_share([5, 5, 6, 5], 1) == 0.5
    assert distinct_share([5, 5, 5, 6], 2) == pytest.approx(2 / 3)
    assert longest_run([1, 2, 2, 2, 1, 1]) == 3


def test_too_few_tokens_give_null_not_zero():
    assert repeated_share([1, 2, 3]) is None
    assert longest_run([]) is None
    assert find_loop([]) is None


@pytest.mark.parametrize(
    ("ids", "loop"),
    [
        ([9, 8, *[1, 2, 3] * 4, 1], Loop(start=2, period=3)),
        ([0] * 8, Loop(start=0, period=1)),
        ([0] * 7, None),
        ([*[1, 2, 3] * 9, 4], None),
        ([1, 2, 3, 4, 5] * 2, None),
        ([99, *list(range(16)) * 2], Loop(start=1, period=16)),
        ([*[1] * 9, 2] * 3 + [1] * 9, Loop(start=0, period=10)),
    ],
)
def test_a_loop_is_a_cycle_that_runs_to_the_end(ids, loop):
    assert find_loop(ids) == loop


@given(tokens, st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(0, 5))
def test_find_loop_agrees_with_trying_every_start_and_period(prefix, cycle, cycles):
    ids = prefix + cycle * cycles

    def brute_force():
        for start in range(len(ids) - 7):
            rest = ids[start:]
            period = next(p for p in range(1, len(rest) + 1) if rest[p:] == rest[:-p])
            if len(rest) >= (2 if period >= 16 else 3) * period:
                return Loop(start, period)
        return None

    assert find_loop(ids) == brute_force()


@given(tokens.filter(lambda ids: len(ids) >= 4))
def test_flags_add_up_to_the_repeated_share(ids):
    flags = repeat_flags(ids)
    assert len(flags) == len(ids)
    assert sum(flags) / (len(ids) - 3) == pytest.approx(repeated_share(ids))


@given(tokens, st.integers(1, 5))
def test_shares_and_runs_agree_with_searching_the_ids_as_text(ids, n):
    text = "".join(map(str, ids))
    firsts = [text.index(text[at : at + n]) == at for at in range(len(text) - n + 1)]
    assert distinct_share(ids, n) == (sum(firsts) / len(firsts) if firsts else None)
    runs = [length for length in range(1, len(text) + 1) if any(digit * length in text for digit in "012")]
    assert longest_run(ids) == max(runs, default=None)


@given(st.text("ab ", max_size=9), st.text("ab ", min_size=1, max_size=6), st.integers(2, 5))
def test_a_loop_in_text_covers_the_planted_one_and_does_repeat(prefix, cycle, cycles):
    loop = loop_in_text(text := prefix + cycle * cycles)
    assert loop.start <= len(prefix)
    assert text[loop.start + loop.period :] == text[loop.start : -loop.period]


def test_finding_a_loop_takes_a_linear_number_of_comparisons():
    class Counted(int):
        comparisons = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return int.__eq__(self, other)

        def __ne__(self, other):
            return not self == other

    ids = [Counted(1)] + [Counted(0)] * 20_000
    assert find_loop(ids) == Loop(start=1, period=1)
    assert Counted.comparisons < 4 * len(ids)
