"""Traces: reading them, making their prompts, and replaying them in process and against servers."""

import csv
import json
from itertools import combinations, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbench.analysis.analyse import analyse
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
BURSTGPT = """\
Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
7,small,600,12,612,API log
7.25,large,40,30,70,Conversation log
7.9,small,700,5,705,API log
"""
BURSTGPT_WITH_SESSIONS = """\
Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type
19000007.0,,3,small,600,12,612,API log
19000007.25,0a1b-2c3d,41,large,40,30,70,Conversation log
19000007.9,,0,small,700,5,705,API log
"""
HEADER = AZURE.partition("\n")[0] + "\n"
ASKED = [(0, 600, 12), (250, 40, 30), (900, 700, 5)]
SETTINGS = workload(mode="fixed", filler=" ".join(f"w{number}" for number in range(700)))


def bailian(*requests):
    """Each request is its time in seconds, its two lengths and its hash ids."""
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    chat = {"chat_id": 1, "parent_chat_id": -1, "type": "text", "turn": 1}
    return "".join(json.dumps(chat | dict(zip(keys, request, strict=True))) + "\n" for request in requests)


# The second repeats 48 tokens of the first. The third has those blocks too, but after another start.
BAILIAN = bailian((3, 70, 4, [1, 2, 3, 4, 5]), (4, 90, 4, [1, 2, 3, 6, 7, 8]), (5, 40, 4, [9, 2, 3]))


@pytest.fixture
def written(tmp_path):
    def write(text=MOONCAKE):
        (path := tmp_path / "traffic.txt").write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def replayed(written, tmp_path, capsys):
    def run(model, *words, text=MOONCAKE):
        words = [model, "--trace", written(text), *words, "--out", tmp_path / "out", "--json"]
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
        MOONCAKE.replace(', "hash_ids": [70, 71]', ""),
        MOONCAKE.replace("timestamp", "timestamp_ms").replace("250", "250.0").replace("hash_ids", "other"),
        BURSTGPT,
        f"```csv\n{BURSTGPT}```\n",
        BURSTGPT_WITH_SESSIONS,
        bailian((20.125, 600, 12, list(range(38))), (20.375, 40, 30, [0, 1, 50]), (21.025, 700, 5, [])),
        "# Exported on Monday\n" + AZURE + "# The end\n#\n",
        "share,timestamp_ms,input_tokens,output_tokens\n0.5,0,600,12\n#DIV/0!,250,40,30\n#N/A,900,700,5",
        "timestamp_s,input_tokens,output_tokens\n0,600,12\noutput_tokens,input_tokens,timestamp_s\n30,40,0.25\n5,700,0.9",
    ],
)
def test_each_shape_gives_the_same_requests(text, written):
    assert [(one.at_ms, one.input_tokens, one.output_tokens) for one in read_trace(written(text))] == ASKED


def test_a_large_trace_gives_its_first_whole_lines(written, monkeypatch):
    # The limit falls within the last number, where 5 would pass for 512.
    monkeypatch.setattr("ovbench.features.load.trace_lines.MAX_FILE_BYTES", len(AZURE) - 1)
    (path := written()).write_bytes(AZURE.replace(",5\n", ",512\n").encode())
    with pytest.warns(InputWarning, match="only 3 lines"):
        assert [one.output_tokens for one in read_trace(path)] == [12, 30]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_trace_of_too_many_lines_gives_its_first_whole_lines(encoding, written, monkeypatch):
    monkeypatch.setattr("ovbench.features.load.trace_lines.MAX_LINES", 50)
    monkeypatch.setattr("ovbench.inputs.text.MAX_LINES", 50)
    rows = "".join(f"{second},small,10,512,522,API log\n" for second in range(99))
    path = written()
    path.write_text(BURSTGPT.splitlines(keepends=True)[0] + rows, encoding=encoding)
    with pytest.warns(InputWarning, match="only (49|50) lines"):
        trace = read_trace(path)
    assert [arrival.at_ms for arrival in trace[:48]] == list(range(0, 48_000, 1000))
    assert {arrival.output_tokens for arrival in trace} == {512}


def test_failed_requests_are_left_out_and_counted(written):
    header = BURSTGPT.splitlines()[0]
    rows = ["29,a,80,0,80,API log", "30,a,24,5,29,API log", "31,a,0,0,0,API log", "34,b,48,9,57,API log"]
    with pytest.warns(InputWarning, match="2 of 4 requests .* left out. The first is on line 2"):
        trace = read_trace(written("\n".join([header, *rows])))
    assert [(arrival.line, arrival.at_ms) for arrival in trace] == [(3, 0), (5, 4000)]


def test_bailians_pictures_are_sent_as_text_with_a_note(written):
    with pytest.warns(InputWarning, match="1 of 3 requests had pictures"):
        trace = read_trace(written(BAILIAN.replace('"text"', '"image"', 1)))
    assert [arrival.input_tokens for arrival in trace] == [70, 90, 40]


def test_bailian_counts_seconds_and_shares_blocks_of_16_tokens(written):
    load = Load(workload_ids=("w",), speed=1, trace=read_trace(written(BAILIAN)))
    first, second, third = (prepared.token_ids for _, prepared in replay(load.trace))
    assert (len(first), len(second), len(third)) == (70, 90, 40)
    assert (shared(first, second), shared(first, third)) == (48, 0)
    figures = level_figures(Load.model_validate_json(load.model_dump_json()), [])
    assert (figures["trace_s"], figures["shared_input_share"]) == (2, 48 / 200)


def without_hash_ids(*times):
    return "".join(f'{{"timestamp": {time}, "input_length": 40, "output_length": 4}}\n' for time in times)


def test_mooncakes_milliseconds_need_no_hash_ids(written):
    with pytest.warns(InputWarning, match=r"read as milliseconds.* lasts 1\.5 s"):
        trace = read_trace(written(without_hash_ids(0, 250, 1500)))
    assert [arrival.at_ms for arrival in trace] == [0, 250, 1500]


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
        (MOONCAKE.replace(": 30", ": -1"), 'line 2: output_length cannot be "-1"'),
        (HEADER + "2024-03-01 00:00:00,600,0", "no request with both"),
        (MOONCAKE.replace("250", "0.25"), "line 2: the timestamp 0.25 could be seconds or milliseconds"),
        (MOONCAKE.replace("250", "2.0"), "line 2: the timestamp 2.0 could be seconds or milliseconds"),
        (MOONCAKE.replace(": 0,", ": 1700000005,"), "line 1: the timestamp 1700000005 could be seconds"),
        ('{"timestamp": 20.125, "input_length": 40, "output_length": 4}', "could be seconds"),
        (without_hash_ids(20, 21, 45), "span 25, could be seconds"),
        (MOONCAKE.replace("250", "2").replace("900", "8"), "span 8, could be seconds"),
        ('{"timestamp": 20, "input_tokens": 40, "output_tokens": 4}', "could be seconds"),
        (AZURE + "#DIV/0!,5,5", 'line 5: timestamp cannot be "#DIV/0!"'),
        (AZURE + '"#N/A",5,5', 'line 5: timestamp cannot be "#N/A"'),
        (AZURE + "########,5,5", 'line 5: timestamp cannot be "########"'),
        (AZURE + ",#WERT!,5", 'line 5: ContextTokens cannot be "#WERT!"'),
        (MOONCAKE + "#REF!", "line 4: this is not one whole JSON"),
        ("timestamp_s,input_tokens,output_tokens,hash_ids\n0,5,5,#N/A", 'line 2: hash_ids cannot be "#N/A"'),
        ("timestamp_s,input_tokens,output_tokens,Input tokens\n0,5,5,6", "line 1: two columns are named"),
        (bailian((0, 600, 5, [1, 2])), "line 1: 600 tokens do not make 2 blocks of 16"),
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


def test_genai_meets_its_cache_in_a_short_prompt_that_is_still_being_answered(tiny_ir, replayed):
    # The second is due after the first was read, and before its 600 tokens are written.
    text = bailian((0, 70, 600, [1, 2, 3, 4, 5]), (0.2, 90, 4, [1, 2, 3, 6, 7, 8]), (0.2, 40, 4, [9, 2, 3]))
    printed, levels = replayed(tiny_ir, "--prefix-cache", text=text)
    assert each("input_tokens", levels) == [[70, 90, 40]]
    assert each("cache", levels) == [["cold", "warm", "cold"]]
    assert printed["rows"][0]["shared_input_share"] == 48 / 200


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
