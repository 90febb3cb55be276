"""Rows, findings and tables of load tests that are written by hand."""

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.features.load.report import load_legend, load_tables
from ovbench.report.contents import Report
from ovbench.schema.case import Case, Prompt
from ovbench.schema.load import Load, LoadTest, Request, Slo
from ovbench.schema.model import ModelInfo
from ovbench.schema.trial import Contention
from tests.builders import case, stored, workload

ASKED = workload(mode="fixed", max_new_tokens=3)


def request(ttft_ms=100.0, due_ms=0.0, **fields):
    times = [due_ms + ttft_ms + gap for gap in (0, 10, 40)]
    defaults = {"outcome": "completed", "sent_ms": due_ms, "ended_ms": times[-1], "step_times_ms": times}
    counts = {"input_tokens": 5, "output_tokens": 3, "answer": "Paris", "cache": "cold"}
    return Request(due_ms=due_ms, **defaults | counts | fields)


def level(users, requests, slo=None, of=None, trial=(), **fields):
    load = Load(workload_ids=(ASKED.id,), concurrency=users, slo=slo)
    return of or case(), load, LoadTest(requests=requests, wall_ms=1000, **fields), dict(trial)


def analysed(*levels):
    return analyse(stored(levels, workloads={ASKED.id: ASKED}))


def finding(result, code):
    (found,) = [each for each in result.findings if each.code == code]
    return found


def cells(result):
    return [
        dict(zip(served.headings + waits.headings, one + other, strict=True))
        for served, waits in [load_tables(result)]
        for one, other in zip(served.cells, waits.cells, strict=True)
    ]


def test_a_hundred_requests_give_percentiles_and_no_finding():
    result = analysed(level(4, [request(ttft_ms) for ttft_ms in range(1, 102)]))
    (row,) = result.exported_rows
    keys = ("ttft_p50_ms", "ttft_p90_ms", "ttft_p99_ms", "tpot_p50_ms", "itl_p99_ms", "total_tok_s")
    assert [row[key] for key in keys] == [51, 91, 100, 20, 30, 303]
    assert (row["kind"], row["concurrency"], row["rate"], result.findings) == ("load", 4, None, [])
    assert [line["ttft_ms"] for line in row.trial_lines()] == list(range(1, 102))


def test_percentiles_from_too_few_requests_are_marked():
    result = analysed(level(1, [request()] * 99))
    assert result.of_kind("load")[0]["too_few_samples"] == ["ttft_p99_ms", "tpot_p99_ms", "e2e_p99_ms"]
    assert (cells(result)[0]["TTFT ms p50"], cells(result)[0]["TTFT ms p99"]) == ("100", "100*")
    assert "99 completed requests" in finding(result, "few-requests").message
    assert "*: too few" in load_legend(result)


@pytest.mark.parametrize(
    ("ttfts_ms", "best", "words"),
    [
        ((100, 200, 201), 4, "between that and 16 users"),
        ((100, 100, 100), 16, "may lie above"),
        ((300, 100, 300), 4, "a lighter one missed it: 1 user"),
        ((300, 300, 300), None, "No load"),
    ],
)
def test_the_highest_load_within_the_slo_is_stated(ttfts_ms, best, words):
    levels = zip((1, 4, 16), ttfts_ms, strict=True)
    result = analysed(*(level(users, [request(ttft_ms)], Slo(ttft_ms=200)) for users, ttft_ms in levels))
    found = finding(result, "slo-capacity")
    assert found.evidence["concurrency"] == best
    assert words in found.message + found.remedy
    assert [row["concurrency"] for row in result.of_kind("load") if row["highest_within_slo"]] == [
        best
    ] * bool(best)


@pytest.mark.parametrize(
    ("ttft_ms", "first_token_time", "ending"),
    [
        (100, "marked", "; the highest load that met the SLO was 1 user."),
        (300, "marked", "; no load met the SLO."),
        (100, "unseen", "; the SLO cannot be judged, since the server does not show TTFT."),
    ],
)
def test_the_conclusion_calls_an_slo_missed_only_if_it_was_judged(ttft_ms, first_token_time, ending):
    result = analysed(level(1, [request(ttft_ms, first_token_time=first_token_time)], Slo(ttft_ms=200)))
    assert Report(result).conclusion[0].endswith(ending)


def test_each_case_has_its_own_curve_and_rounds_are_pooled():
    slo, other = Slo(tpot_ms=20), case("other")
    result = analysed(
        level(1, [request()], slo),
        level(1, [request(), request(first_step_tokens=2)], slo, trial={"round": 2}),
        level(1, [request()], slo, of=other),
    )
    assert [(row["trials"], row["requests"], row["goodput_rps"]) for row in result.of_kind("load")] == [
        (2, 3, 1),
        (1, 1, 1),
    ]
    assert [(each["case"], each["within SLO"]) for each in cells(result)] == [
        ("m", "missed (66%)"),
        ("other", "met (100%)"),
    ]


def test_chunks_of_several_tokens_give_no_gaps_and_an_estimated_tpot():
    result = analysed(level(1, [request(steps_estimated=True)] * 5))
    assert (cells(result)[0]["gap ms p50"], cells(result)[0]["TPOT ms p50"]) == ("-", "~20.0")


def test_the_mean_use_of_the_cache_leaves_out_no_idle_time():
    uses = [(100, 0.5), (140, 0.25), (700, 0.5), (740, 0.25)]
    (row,) = analysed(level(1, [request(), request(due_ms=600)], kv_cache_use=uses)).of_kind("load")
    assert (row["kv_cache_peak_share"], row["kv_cache_mean_share"]) == (0.5, pytest.approx(0.12))


BUSY = {"contention": Contention(wall_s=1, own_cpu_s=0.97, other_cpu_s=0)}
CROWDED = {"contention": Contention(wall_s=1, own_cpu_s=2, other_cpu_s=2)}
SHARED = {"contention": Contention(wall_s=1, own_cpu_s=0.1, other_cpu_s=3)}
SERVER = Case(label="s", model=ModelInfo(source="http://127.0.0.1:1", name="s", format="server"))


@pytest.mark.parametrize(
    ("one", "fields", "warnings"),
    [
        (request(), {"client_lags_ms": [1, 2], "kv_cache_use": [(1, 0.9)], "trial": BUSY}, []),
        (request(), {"client_lags_ms": [30, 30]}, ["client-behind"]),
        (request(sent_ms=50, connect_ms=1), {"clock": "client"}, ["client-behind"]),
        (request(1100, sent_ms=1000, connect_ms=1000), {"clock": "client"}, ["slow-connect"]),
        (request(step_times_ms=[100] * 20), {"clock": "client"}, ["buffered-stream"]),
        (request(sent_ms=50), {"clock": "runtime"}, []),
        (request(), {"of": SERVER, "trial": BUSY}, ["client-behind"]),
        (request(), {"trial": CROWDED}, ["noisy-machine"]),
        (request(), {"of": SERVER, "trial": SHARED}, []),
        (request(), {"of": SERVER, "trial": SHARED, "server_cpu_s": 2.95}, []),
        (request(), {"of": SERVER, "trial": SHARED, "server_cpu_s": 1}, ["noisy-machine"]),
        (request(cache=None), {}, ["prefix-cache-unknown"]),
        (request(counts_estimated=True), {}, ["estimated-tokens"]),
        (request(), {"kv_cache_use": [(1, 1.0)]}, ["kv-cache-full"]),
        (request(outcome="dropped", error="full"), {}, ["requests-dropped"]),
        (request(outcome="timeout", error="late"), {}, ["requests-failed"]),
        (request(output_tokens=2), {}, ["short-output"]),
        (request(cache="warm"), {}, ["prefix-cache-hit"]),
        (request(cache="warm"), {"of": case(prefix_cache=True)}, []),
        (request(token_ids=[0] * 9, answer="!" * 9), {}, ["broken-output"]),
    ],
)
def test_what_makes_a_figure_untrue_marks_its_row(one, fields, warnings):
    assert analysed(level(1, [request(), one], **fields)).of_kind("load")[0]["warnings"] == warnings


@pytest.mark.parametrize(("count", "hedged"), [(99, True), (100, False)])
def test_an_slo_that_was_met_by_too_few_requests_says_so(count, hedged):
    message = finding(analysed(level(1, [request()] * count, Slo(ttft_ms=500))), "slo-capacity").message
    assert message.endswith(f"That rests on {count} requests; to tell 99% takes 100.") == hedged


def test_a_rate_that_was_kept_up_is_not_called_a_capacity():
    load = Load(workload_ids=(ASKED.id,), rate=2)
    result = analysed((case(), load, LoadTest(requests=[request(), request(due_ms=500)], wall_ms=1000)))
    assert (
        "6.00 tokens/s in all, at 2 requests/s, which is all that was asked" in Report(result).conclusion[0]
    )


@pytest.mark.parametrize(
    ("schema", "advice"), [(None, "larger context"), ('{"type": "object"}', "--mode eos")]
)
def test_short_answers_of_a_server_name_a_schema_as_their_cause(schema, advice):
    asked = ASKED.model_copy(update={"prompt": Prompt(id="p", turns=("Hi",), json_schema=schema)})
    load = Load(workload_ids=(asked.id,), concurrency=1)
    short = LoadTest(requests=[request(output_tokens=2)], wall_ms=1000)
    result = analyse(stored([(SERVER, load, short)], workloads={asked.id: asked}))
    assert advice in finding(result, "short-output").remedy
