"""Traces: reading them, making their prompts, and replaying them in process and against servers."""

import csv
import json
from itertools import combinations, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbench.analysis.analysed import analyse
from ovbench.cli.main import main
from ovbench.features.load.figures import level_figures
from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.replay import Replay
from ovbench.features.load.trace import read_trace
from ovbench.features.load.worker import LoadGenerator
from ovbench.report.results import read_results
from ovbench.schema.backend import TurnInput
from ovbench.schema.errors import InputError, InputWarning
from ovbench.schema.load import Arrival, Load, LoadTest, Request
from tests.builders import case, stored, workload
from tests.commands import stored_trials
from tests.features.servers.llama import llama_server
from tests.features.servers.scripted import Script, serving
from tests.scripted import ScriptedBackend, ScriptedSubmitter

MOONCAKE = """\
{"timestamp": 0, "input_length": 600, "output_length": 12, "hash_ids": [70, 71]}
{"timestamp": 250, "input_length": 40, "output_length": 30, "hash_ids": [9]}
{"timestamp": 900, "input_length": 700, "output_length": 5, "hash_ids": [70, 3]}
"""
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2024-02-29 23:59:59.5000010,600,12
2024-02-29 23:59:59.7500010,40,30
2024-03-01 00:00:00.4000010,700,5
"""
HEADER = AZURE.partition("\n")[0] + "\n"
ASKED = [(0, 600, 12), (250, 40, 30), (900, 700, 5)]
SETTINGS = workload(mode="fixed", filler=" ".join(f"w{number}" for number in range(700)))


@pytest.fixture
def written(tmp_path):
    def write(text=MOONCAKE):
        (path := tmp_path / "traffic.txt").write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def replayed(written, tmp_path, capsys):
    def run(model, *words):
        words = [model, "--trace", written(), *words, "--out", tmp_path / "out", "--json"]
        assert main(["load", *map(str, words)]) == 0
        trials = [trial for trial in stored_trials(tmp_path / "out") if trial["phase"] == "measured"]
        return json.loads(capsys.readouterr().out), [trial["payload"]["requests"] for trial in trials]

    return run


def replay(trace, earlier=None):
    return Replay(
        trace, SETTINGS, TurnInput(token_ids=(5,), templated=False), ScriptedBackend(case()), earlier
    )


def shared(one, other):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def each(key, levels):
    return [[request.get(key) for request in requests] for requests in levels]


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE,
        AZURE,
        "".join(reversed(MOONCAKE.splitlines(keepends=True))),
        "Last week\n\n" + AZURE.replace(",", ";") + ";;\n",
        AZURE.replace("010,", "+02:00,") + HEADER,
        "timestamp_s,input_tokens,output_tokens,user\n7,600,12,a\n7.25,40.0,30,b\n7.9,700,5,c",
        'timestamp,input_length,output_length,hash_ids\n0,600,12,"[0, 1]"\n250,40,30,\n900,700,5,0',
    ],
)
def test_each_shape_gives_the_same_requests(text, written):
    assert [(one.at_ms, one.input_tokens, one.output_tokens) for one in read_trace(written(text))] == ASKED


def test_a_large_trace_gives_its_first_whole_lines(written, monkeypatch):
    # The limit falls within the last number, where 5 would pass for 512.
    monkeypatch.setattr("ovbench.features.load.trace.MAX_FILE_BYTES", len(AZURE) - 1)
    (path := written()).write_bytes(AZURE.replace(",5\n", ",512\n").encode())
    with pytest.warns(InputWarning, match="only 3 lines"):
        assert [one.output_tokens for one in read_trace(path)] == [12, 30]


def test_lines_and_equal_blocks_are_kept(written):
    trace = read_trace(written("\n" + MOONCAKE))
    assert [(one.line, one.blocks) for one in trace] == [(2, (0, 1)), (3, (2,)), (4, (0, 3))]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "neither"),
        (HEADER, "no request"),
        (MOONCAKE[:-9], "line 3: this is not one whole JSON"),
        ('{"prompt": "Hi"}', "line 1: the request has no input_length"),
        (MOONCAKE.replace(": 30", ": 0"), 'line 2: output_length cannot be "0"'),
        (MOONCAKE.replace("250", "NaN"), 'line 2: timestamp cannot be "nan"'),
        (MOONCAKE.replace("[9]", "[9, 8, 7]"), "line 2: 40 tokens do not make 3 blocks of 512"),
        (AZURE.replace(",600", ",1.000"), 'line 2: ContextTokens cannot be "1.000"'),
        (AZURE.replace(",600", ",1,600"), "line 2: the row has more cells"),
        (HEADER + "5,600,12", "seconds or milliseconds"),
        (HEADER + "17:04.0,600,12", 'line 2: timestamp cannot be "17:04.0"'),
        ("TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n2024-10-15T12:00:00Z,1,9,9", "pictures"),
    ],
)
def test_a_bad_trace_is_refused_by_its_line(text, said, written):
    with pytest.raises(InputError, match=said):
        read_trace(written(text))


@pytest.mark.parametrize(
    "words",
    [
        "--rate 2",
        "--concurrency 2",
        "--input-tokens 9",
        "--max-new-tokens 128",
        "--mode eos",
        "--prompt Hi",
        "--prompt-lookup",
    ],
)
def test_options_that_contradict_a_trace_are_refused(words, written, capsys):
    assert main(["load", "no-such-folder/", "--trace", str(written()), *words.split()]) == 2
    assert f"Leave out {words.split()[0]}" in capsys.readouterr().err


def test_requests_and_duration_take_the_start(written):
    def counts(text=MOONCAKE, **asked):
        levels = LoadPlan(trace="t", **asked).levels(("w",), 600, 0, read_trace(written(text)))
        return [len(level.trace) for level in levels]

    assert (counts(), counts(requests=2), counts(requests=9)) == ([3], [2], [3])
    assert counts(duration=0.5, speed=[2, 1, 0.1]) == [1, 2, 3]
    with pytest.raises(InputError, match=r"line 4: .* 30 days"):
        counts(AZURE.replace("03-01", "05-01"))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 1600), st.lists(st.integers(0, 2), max_size=4)), min_size=2, max_size=5)
)
def test_prompts_share_their_equal_blocks_and_nothing_else(asked):
    trace = [Arrival(line=1, at_ms=0, input_tokens=n, output_tokens=1, blocks=blocks) for n, blocks in asked]
    level = replay(trace)
    prompts = [prepared.token_ids for _, prepared in level]
    assert list(map(len, prompts)) == [length for length, _ in asked]
    for (one, ids), (other, other_ids) in combinations(zip(trace, prompts, strict=True), 2):
        assert shared(ids, other_ids) == min(512 * shared(one.blocks, other.blocks), len(ids), len(other_ids))
    assert not {ids[0] for ids in prompts} & {prepared.token_ids[0] for _, prepared in replay(trace, level)}


def test_requests_are_due_at_their_scaled_times_and_waiting_counts(written):
    now_s = [1000.0]

    def sleep(seconds):
        now_s[0] += seconds + 1e-9

    load = Load(workload_ids=("w",), speed=5, trace=read_trace(written()))
    submitter = ScriptedSubmitter(1, lambda: now_s[0], sleep)
    generator = LoadGenerator(submitter, load, replay(load.trace), lambda share: None, lambda: now_s[0])
    generator.run()
    test = generator.result()
    assert [(5 * one.due_ms, one.input_tokens, one.output_tokens) for one in test.requests] == ASKED
    figures = level_figures(load, [test])
    expected = {"ttft_p50_ms": 100, "ttft_max_ms": 280, "wall_s": 0.5, "trace_s": 0.18, "overloaded": None}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["shared_input_share"] == 512 / 1340


def test_answers_are_held_against_their_own_lines(written):
    def codes(*lengths):
        load = Load(workload_ids=(SETTINGS.id,), speed=1, trace=read_trace(written()))
        times = {"outcome": "completed", "due_ms": 0, "sent_ms": 0, "ended_ms": 9, "cache": "cold"}
        requests = [
            Request(input_tokens=asked[1], output_tokens=length, answer="and", **times)
            for asked, length in zip(ASKED, lengths, strict=True)
        ]
        entry = (case(), load, LoadTest(requests=requests, wall_ms=900))
        findings = analyse(stored([entry], workloads={SETTINGS.id: SETTINGS})).findings
        return {finding.code: finding.message for finding in findings}

    assert "short-output" not in codes(12, 30, 5)
    assert "37 tokens for 47" in codes(12, 20, 5)["short-output"]


def test_a_server_gets_exact_ids_and_the_report_needs_no_trace(replayed, written, tmp_path):
    with serving(Script(dialect="llama-server")) as server:
        printed, _ = replayed(server.url, "--speed", "10,20", "--prefix-cache")
    bodies = sorted(server.generations, key=lambda body: len(body["prompt"]))
    measured = [body for body in bodies if body["max_tokens"] > 4]
    lengths = [(len(body["prompt"]), body["max_tokens"]) for body in measured]
    assert lengths == sorted(2 * [asked[1:] for asked in ASKED])
    # One pair in each level, and none with a warm-up or across the levels.
    overlaps = [shared(one["prompt"], other["prompt"]) for one, other in combinations(bodies, 2)]
    assert list(filter(None, overlaps)) == [512, 512]
    assert [(row["level"], row["rate"], row["max_new_tokens"]) for row in printed["rows"]] == [
        ("10x speed", None, None),
        ("20x speed", None, None),
    ]
    written().unlink()
    assert read_results(tmp_path / "out").rows == printed["rows"]
    with (tmp_path / "out" / "trials.csv").open(encoding="utf-8-sig") as file:
        lines = [(line["trace_line"], line["max_new_tokens"]) for line in csv.DictReader(file)]
    assert lines == 2 * [("1", "12"), ("2", "30"), ("3", "5")]


def test_a_server_that_takes_only_text_has_its_own_counts_stored(replayed):
    with serving(Script(dialect="model-server")) as server:
        printed, levels = replayed(server.url, "--speed", "20", "--prefix-cache")
    # It adds a BOS.
    assert each("input_tokens", levels) == [[601, 41, 701]]
    (note,) = [finding for finding in printed["findings"] if finding["code"] == "setting-changed"]
    assert "1,343 tokens for 1,340" in note["message"]
    longer = [body["prompt"].split() for body in server.generations if body["max_tokens"] in (12, 5)]
    assert shared(*longer) == 512


def test_a_request_that_does_not_fit_is_refused_before_any_is_sent(written, tmp_path, capsys):
    with serving(Script(dialect="vllm", context=704)) as server:
        code = main(["load", server.url, "--trace", str(written()), "--out", str(tmp_path / "out")])
    said = " ".join(capsys.readouterr().err.split())
    assert (code, server.generations) == (2, [])
    assert "line 3: the request is 700 tokens and asks for 5 more" in said
    assert "--requests 2" in said


def test_genai_replays_exact_lengths_and_meets_its_cache_only_where_blocks_repeat(tiny_ir, replayed):
    printed, levels = replayed(tiny_ir, "--prefix-cache=off,on", "--speed", "1,2")
    assert each("input_tokens", levels) == 4 * [[600, 40, 700]]
    assert each("output_tokens", levels) == 4 * [[12, 30, 5]]
    assert each("cache", levels) == 2 * [["cold"] * 3] + 2 * [["cold", "cold", "warm"]]
    assert "no-chat-template" not in {finding["code"] for finding in printed["findings"]}


def test_llama_server_counts_the_lengths_of_the_trace(tiny_gguf, replayed):
    with llama_server(tiny_gguf, "--parallel", 1) as url:
        _, levels = replayed(url, "--prefix-cache")
    assert each("input_tokens", levels) == [[600, 40, 700]]
    assert each("output_tokens", levels) == [[12, 30, 5]]


def test_a_unix_time_in_seconds_is_not_taken_for_milliseconds(tmp_path):
    (file := tmp_path / "t.jsonl").write_text(
        '{"timestamp": 1700000005.5, "input_length": 5, "output_length": 2}'
    )
    with pytest.raises(InputError, match="could be seconds or milliseconds"):
        read_trace(file)
