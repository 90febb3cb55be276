import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.analysis.analyse import analyse
from ovbench.analysis.metrics import percentile
from ovbench.analysis.names import case_names
from ovbench.pipelines.text.metrics import METRICS, generation_figures
from ovbench.schema.trial import Failure
from tests.builders import case, generation, output, stored, workload


def test_timing_definitions():
    figures = generation_figures(generation(ids=(1, 2, 3, 4), step_times_ms=(100, 110, 120, 160), e2e_ms=161))
    expected = {
        "ttft_ms": 100,
        "tpot_ms": 20,
        "decode_tok_s": 50,
        "total_tok_s": 50,
        "prefill_tok_s": 500,
        "e2e_ms": 161,
        "itl_p50_ms": 10,
        "itl_p99_ms": 39.4,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert set(figures) == {metric.key for metric in METRICS}


def test_one_token_has_no_decode_figures():
    figures = generation_figures(generation(ids=(1,)))
    assert figures["ttft_ms"] == 100
    for key in ("tpot_ms", "decode_tok_s", "total_tok_s", "itl_p50_ms", "itl_p99_ms", "repeat_4gram"):
        assert figures[key] is None


def test_a_step_with_several_tokens_counts_them_all_but_those_of_the_first():
    drafted = generation(ids=tuple(range(8)), step_times_ms=(100, 130, 160), step_tokens=(2, 5, 1))
    assert generation_figures(drafted)["tpot_ms"] == 10


def test_each_sequence_of_a_batch_has_its_own_span():
    batch = generation(
        outputs=[output((1, 2)), output((1, 2, 3, 4))],
        step_times_ms=(100, 130, 140, 150),
        step_tokens=(2, 2, 1, 1),
    )
    figures = generation_figures(batch)
    assert figures["tpot_ms"] == (30 + 50) / (1 + 3)
    assert figures["total_tok_s"] == 4 / 0.050


def test_a_cached_prompt_has_no_prefill_speed():
    assert generation_figures(generation(cache="warm"))["prefill_tok_s"] is None


def test_answer_and_tail_are_measured_apart():
    figures = generation_figures(generation(ids=(11, 12, 13, 14, 2, *[7, 8] * 6), end=5))
    assert (figures["answer_repeat_4gram"], figures["answer_loop_period"]) == (0, None)
    assert figures["tail_repeat_4gram"] == pytest.approx(7 / 9)
    assert (figures["tail_loop_start"], figures["tail_loop_period"]) == (5, 2)
    assert (figures["loop_start"], figures["loop_period"]) == (5, 2)


@given(st.lists(st.floats(0.01, 1e4), min_size=1, max_size=40), st.sampled_from([50, 99]))
def test_percentiles_are_numpys(values, percent):
    assert percentile(values, percent) == pytest.approx(np.percentile(values, percent))


@given(st.lists(st.tuples(st.floats(1, 1e4), st.floats(0.1, 1e3)), min_size=1, max_size=6))
def test_a_rows_rates_are_the_inverse_of_its_median_times(timings):
    (row,) = analyse(stored([(case(), workload(), generation(*timing)) for timing in timings])).rows
    assert row["tpot_ms"] == pytest.approx(np.exp(np.median(np.log([step for _, step in timings]))))
    assert row["decode_tok_s"] == pytest.approx(1000 / row["tpot_ms"])
    assert row["total_tok_s"] == pytest.approx(row["decode_tok_s"])
    assert row["prefill_tok_s"] == pytest.approx(50_000 / row["ttft_ms"])


gaps = st.lists(st.floats(0.5, 1e3), min_size=1, max_size=12)


@given(gaps, st.floats(1, 1e4), st.sampled_from([0.5, 2, 8]))
def test_a_slower_clock_changes_times_and_rates_and_nothing_else(gaps, ttft_ms, factor):
    times = np.cumsum([ttft_ms, *gaps])
    one, other = (
        generation_figures(generation(ids=range(len(times)), step_times_ms=own, e2e_ms=own[-1]))
        for own in (times.tolist(), (factor * times).tolist())
    )
    for metric in METRICS:
        scale = {"ms": factor, "tokens/s": 1 / factor}.get(metric.unit, 1)
        assert other[metric.key] == pytest.approx(one[metric.key] and scale * one[metric.key]), metric.key
    assert one["tpot_ms"] == pytest.approx(np.mean(gaps))


@given(gaps, st.data())
def test_a_batch_agrees_with_stamping_each_of_its_tokens(gaps, data):
    times = np.cumsum([100, *gaps]).tolist()
    lengths = [*data.draw(st.lists(st.integers(1, len(times)), max_size=3)), len(times)]
    figures = generation_figures(
        generation(
            outputs=[output(range(length)) for length in lengths],
            step_times_ms=times,
            step_tokens=[sum(length > step for length in lengths) for step in range(len(times))],
        )
    )
    waits = [gap for length in lengths for gap in gaps[: length - 1]]
    assert figures["tpot_ms"] == pytest.approx(np.mean(waits))
    assert figures["total_tok_s"] == pytest.approx(1000 * len(waits) / sum(gaps))


@given(gaps, st.data())
def test_guessed_tokens_share_the_time_of_their_steps(gaps, data):
    steps = [data.draw(st.integers(1, 6)) for _ in range(len(gaps) + 1)]
    times = np.cumsum([100, *gaps]).tolist()
    figures = generation_figures(generation(ids=range(sum(steps)), step_times_ms=times, step_tokens=steps))
    assert figures["tpot_ms"] == pytest.approx(sum(gaps) / sum(steps[1:]))
    assert figures["total_tok_s"] == pytest.approx(figures["decode_tok_s"])


def test_warm_ups_and_failures_stay_out_of_the_medians():
    entries = [
        (case(), workload(), generation(900), {"phase": "warm-up"}),
        (case(), workload(), generation(100, text="first")),
        (case(), workload(), Failure(cause="crash", stage="generate", message="gone")),
        (case(), workload(), generation(120, text="second")),
    ]
    (row,) = analyse(stored(entries)).rows
    assert (row["ttft_ms"], row["first_request_ttft_ms"]) == (pytest.approx((100 * 120) ** 0.5), 900)
    assert (row["trials"], row["failed_trials"], row["text"]) == (2, 1, "first")


def test_cases_are_named_by_what_differs():
    cases = [case("a", threads=1), case("a", threads=2), case("b", threads=2, device="AUTO")]
    assert list(case_names({one.id: one for one in cases}).values()) == ["a 1 thread", "a 2 threads", "b"]


def test_a_case_id_follows_label_and_content_but_not_the_path():
    moved = case().model_copy(update={"model": case().model.model_copy(update={"source": "elsewhere"})})
    changed = case().model_copy(update={"model": case().model.model_copy(update={"content_hash": "new"})})
    assert case().id == moved.id
    assert len({case().id, case("other").id, changed.id, case(threads=1).id}) == 4


@pytest.mark.parametrize(
    ("wrong", "why"),
    [
        ({"e2e_ms": 50}, "run from 100.0 to 170.0 ms in a call of 50.0 ms"),
        ({"step_times_ms": range(100, 116), "step_tokens": [1] * 16}, "16 steps hold 16 tokens, but 8 came"),
        ({"step_times_ms": (100, 110), "step_tokens": (1, 1)}, "2 steps hold 2 tokens, but 8 came"),
    ],
)
def test_steps_that_cannot_be_true_become_no_number(wrong, why):
    analysed = analyse(stored([(case(), workload(), generation(**wrong))]))
    (row,), (finding,) = analysed.rows, (one for one in analysed.findings if one.code == "impossible-timing")
    assert [row[key] for key in ("ttft_ms", "decode_tok_s", "first_request_ttft_ms")] == [None] * 3
    assert (row["output_tokens"], why in finding.message) == (8, True)
