"""The load generator and its figures, on a clock that only the script moves."""

import statistics
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbench.features.load.figures import level_figures
from ovbench.features.load.worker import LoadGenerator, arrivals_s
from ovbench.schema.backend import TurnInput
from ovbench.schema.load import Load, Slo
from tests.builders import workload
from tests.scripted import ScriptedSubmitter

ORDINARY, NO_ROOM, NO_ANSWER = (5, 6, 7), (0,), (1,)


def level(prompts=(ORDINARY,), slots=2, oversleep_s=0.0, **asked):
    """Each request is 9 tokens, so it holds a slot for 100 ms."""
    now_s = [1000.0]

    def sleep(seconds):
        now_s[0] += seconds + oversleep_s + 1e-9

    load = Load(workload_ids=("w",) * len(prompts), **asked)
    mix = [(workload(max_new_tokens=9), TurnInput(token_ids=ids, templated=False)) for ids in prompts]
    submitter = ScriptedSubmitter(slots, lambda: now_s[0], sleep)
    generator = LoadGenerator(submitter, load, mix, lambda share: None, lambda: now_s[0])
    generator.run()
    test = generator.result()
    return test, level_figures(load, [test])


def near(**values):
    return {key: pytest.approx(value, rel=1e-4) for key, value in values.items()}


def has(figures, **values):
    assert {key: figures[key] for key in values} == near(**values)


def test_one_user_sees_the_service_times():
    _, figures = level(concurrency=1, requests=10)
    has(figures, completed=10, ttft_p50_ms=20, tpot_p99_ms=10, itl_p99_ms=10, e2e_max_ms=100)
    has(figures, total_tok_s=90, completed_rps=10, mean_in_flight=1, input_tokens=3, output_tokens=9)
    assert figures["goodput_rps"] is figures["meets_slo"] is figures["kv_cache_peak_share"] is None


def test_more_users_than_slots_wait_and_add_no_throughput():
    _, figures = level(concurrency=4, requests=20, slo=Slo(ttft_ms=50))
    has(figures, total_tok_s=180, ttft_p50_ms=120, tpot_p50_ms=10, slo_attainment=0.1, goodput_rps=2)
    assert figures["meets_slo"] is False


def test_a_duration_ends_the_sending_and_the_rest_is_waited_for():
    _, figures = level(concurrency=2, duration_s=0.25)
    has(figures, requests=6, completed=6, wall_s=0.3)
    has(level(concurrency=2, duration_s=0.25, requests=3)[1], requests=3)


def test_an_open_loop_shows_the_queue_that_theory_gives():
    """One slot at half its capacity is M/D/1, whose mean wait is half a service time."""
    _, figures = level(slots=1, rate=5, requests=4000)
    assert figures["ttft_mean_ms"] == pytest.approx(20 + 50, rel=0.1)
    assert figures["completed_rps"] == pytest.approx(5, rel=0.001)
    assert figures["overloaded"] is False


def test_an_open_loop_is_timed_from_the_schedule_even_if_we_send_late():
    test, figures = level(slots=99, rate=1, requests=20, oversleep_s=0.2)
    late_ms = [request.sent_ms - request.due_ms for request in test.requests]
    assert statistics.median(late_ms) > 100
    has(figures, ttft_mean_ms=20 + statistics.fmean(late_ms))


@pytest.mark.parametrize("rate", [15, 10_000])
def test_a_rate_beyond_capacity_does_not_meet_even_a_wide_slo(rate):
    _, figures = level(slots=1, rate=rate, requests=60, slo=Slo(ttft_ms=60_000))
    assert (figures["overloaded"], figures["slo_attainment"], figures["meets_slo"]) == (True, 1, False)


def test_arrivals_are_poisson_at_exactly_the_rate_and_follow_the_seed():
    load = Load(workload_ids=("w",), rate=50, duration_s=100)
    times, span_s = arrivals_s(load)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (len(times), span_s) == (5000, 100)
    assert statistics.stdev(gaps) == pytest.approx(statistics.fmean(gaps), rel=0.05)
    assert times == arrivals_s(load)[0] != arrivals_s(load.model_copy(update={"seed": 1}))[0]


def test_dropped_and_late_requests_are_counted_apart_and_never_timed():
    prompts = (ORDINARY, NO_ROOM, NO_ANSWER)
    test, figures = level(prompts, concurrency=1, requests=9, timeout_s=5, slo=Slo(e2e_ms=9000))
    assert [request.outcome for request in test.requests] == ["completed", "dropped", "timeout"] * 3
    has(figures, completed=3, dropped=3, failed=3, e2e_max_ms=100, slo_attainment=1 / 3, wall_s=15.8)


def test_a_closed_loop_does_not_hammer_what_refuses_it():
    has(level((NO_ROOM,), concurrency=2, duration_s=0.95)[1], dropped=20)


@settings(max_examples=40)
@given(
    st.one_of(
        st.fixed_dictionaries({"concurrency": st.integers(1, 8)}),
        st.fixed_dictionaries({"rate": st.floats(1, 500), "max_in_flight": st.integers(1, 8)}),
    ),
    st.lists(st.sampled_from([ORDINARY, NO_ROOM, NO_ANSWER]), min_size=1, max_size=3),
    st.integers(8, 30),
)
def test_every_request_is_accounted_for_and_the_limit_holds(loop, prompts, count):
    test, figures = level(prompts, requests=count, timeout_s=2, **loop)
    assert figures["completed"] + figures["failed"] + figures["dropped"] == count
    sent = [request for request in test.requests if request.sent_ms is not None]
    assert all(request.due_ms <= request.sent_ms <= request.ended_ms <= test.wall_ms for request in sent)
    most = max(sum(other.sent_ms <= each.sent_ms < other.ended_ms for other in sent) for each in sent)
    assert most <= loop.get("concurrency", loop.get("max_in_flight"))
