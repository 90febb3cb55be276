"""Load on servers: scripted ones on loopback, and a real llama-server."""

import contextlib
import json
import time

import pytest

from ovbench.cli.main import main
from ovbench.features.load.figures import level_figures
from ovbench.features.load.worker import LoadGenerator
from ovbench.features.servers import concurrent
from ovbench.features.servers.server import Server
from ovbench.pipelines.text.protocols import Flight
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Message
from ovbench.schema.load import Load
from tests.builders import workload
from tests.commands import stored_trials
from tests.features.servers.llama import llama_server
from tests.features.servers.scripted import WORDS, Script, serving
from tests.gguf_files import cached_gguf

pytestmark = pytest.mark.slow
QUESTION = TurnInput(token_ids=(), templated=True, messages=(Message(role="user", content="Hello"),))
MIX = [(workload(mode="fixed", max_new_tokens=5), QUESTION)]


@contextlib.contextmanager
def connected(prefix_cache=False, **script):
    with serving(Script(**{"dialect": "llama-server", **script})) as server:
        submitter = concurrent.ServerSubmitter(Server(server.url), prefix_cache=prefix_cache)
        with contextlib.closing(submitter):
            yield server, submitter


def apply(submitter, on_progress=lambda share: None, **asked):
    load = Load(workload_ids=("w",), **{"timeout_s": 60, **asked})
    generator = LoadGenerator(submitter, load, MIX, on_progress)
    generator.run()
    test = generator.result()
    return test.requests, level_figures(load, [test])


def counts(figures):
    return figures["completed"], figures["failed"], figures["dropped"]


def test_256_streams_are_open_at_once_and_none_is_stamped_early():
    with connected(ttft_ms=60_000) as (server, submitter):
        flights = [Flight(*MIX[0]) for _ in range(256)]
        for flight in flights:
            submitter.submit(flight)
        deadline = time.monotonic() + 30
        while server.most_at_once < 256 and time.monotonic() < deadline:
            assert submitter.advance(0.02) == []
        assert server.most_at_once == 256
        for flight in flights:
            submitter.cancel(flight)
        submitter.settle(flights)

        server.script.ttft_ms, server.script.gap_ms = 40, 5
        requests, figures = apply(submitter, concurrency=256, requests=300)
    assert (counts(figures), figures["output_tokens"]) == ((300, 0, 0), 5)
    # The chunk that only names the role comes at once, and is no token.
    assert min(each.step_times_ms[0] - each.sent_ms for each in requests) >= 39


@pytest.mark.parametrize(
    ("fault", "outcome", "words"),
    [
        ("error", "failed", WORDS),
        ("500", "failed", WORDS),
        ("cut", "failed", "was cut"),
        ("ended-early", "failed", "was cut"),
        ("garbage", "failed", "not of the protocol"),
        ("flood", "failed", "far more"),
        ("redirect", "failed", "307"),
        ("429", "dropped", WORDS),
        ("503", "dropped", WORDS),
    ],
)
def test_a_bad_answer_is_counted_with_its_words_and_not_retried(fault, outcome, words):
    with connected(fault=fault, fault_from=2, fault_every=9) as (server, submitter):
        requests, _ = apply(submitter, concurrency=1, requests=3)
    assert [each.outcome for each in requests] == ["completed", outcome, "completed"]
    assert words in requests[1].error
    assert requests[1].step_times_ms == ()
    assert len(server.generations) == 3
    assert "/elsewhere" not in [each.path for each in server.requests]


def test_a_stall_times_out_and_a_server_that_has_gone_fails_each_request():
    with serving(Script(fault="stall")) as server:
        submitter = concurrent.ServerSubmitter(Server(server.url), prefix_cache=False)
        requests, _ = apply(submitter, concurrency=2, requests=2, timeout_s=0.2)
    assert [each.outcome for each in requests] == ["timeout"] * 2
    with contextlib.closing(submitter):
        requests, figures = apply(submitter, rate=100, requests=3)
    assert counts(figures) == (0, 3, 0)
    assert "no connection" in requests[0].error


def test_the_key_is_sent_and_reaches_no_result(monkeypatch):
    monkeypatch.setenv("OVBENCH_API_KEY", "sesame-opens-it")
    with connected(key="sesame-opens-it", fault="error", fault_from=2) as (_, submitter):
        requests, figures = apply(submitter, concurrency=1, requests=2)
    assert counts(figures) == (1, 1, 0)
    assert "for ***" in requests[1].error


@pytest.mark.parametrize(("asked", "caches"), [(False, ["cold"] * 3), (True, ["cold", "warm", "warm"])])
def test_the_prompt_cache_is_hit_only_on_request(asked, caches):
    with connected(prefix_cache=asked) as (_, submitter):
        assert [each.cache for each in apply(submitter, concurrency=1, requests=3)[0]] == caches


def load_on(server, tmp_path, capsys, *words):
    words = [*words, "-p", "Where is it?", "--concurrency", "2", "--requests", "6", "--max-new-tokens", "6"]
    assert main(["load", server.url, *words, "--out", str(tmp_path / "out"), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["rows"][0]


def test_model_server_is_timed_from_its_mark_and_never_from_its_cache(tmp_path, capsys):
    with serving(Script("model-server", caches_secretly=True)) as server:
        row = load_on(server, tmp_path, capsys)
    assert (row["cache"], server.cache_hits) == ("cold", [False] * 8)
    requests = stored_trials(tmp_path / "out")[-1]["payload"]["requests"]
    assert {each["prompt_prefix"] + "Where is it?" for each in requests} == {
        body["messages"][0]["content"] for body in server.generations[2:]
    }
    # The mark, three tokens, and the last three together.
    assert {(each["first_step_tokens"], len(each["step_times_ms"])) for each in requests} == {(1, 5)}


@pytest.mark.parametrize(("slo", "met"), [("ttft=60s", None), ("e2e=60s", True)])
def test_a_first_token_that_is_not_told_gives_no_ttft_and_no_verdict_on_it(slo, met, tmp_path, capsys):
    with serving(Script("model-server", legacy=True)) as server:
        row = load_on(server, tmp_path, capsys, "--slo", slo)
    assert (row["completed"], row["ttft_p50_ms"], row["meets_slo"]) == (6, None, met)


def test_a_client_that_stalls_shows_it(monkeypatch):
    monkeypatch.setattr("ovbench.features.load.worker.PROGRESS_INTERVAL_S", 0.05)
    with connected(ttft_ms=100) as (_, submitter):
        _, figures = apply(submitter, lambda share: time.sleep(0.2), rate=100, requests=20)
    assert figures["client_lag_p99_ms"] > 100
    assert figures["send_delay_p99_ms"] > 50


def test_vllm_tells_its_cache_use(monkeypatch):
    monkeypatch.setattr(concurrent, "_METRICS_INTERVAL_S", 0.01)
    with connected(dialect="vllm", ttft_ms=300) as (server, submitter):
        serve = server._serve

        async def with_metrics(request, writer, came):
            if request.path != "/metrics":
                return await serve(request, writer, came)
            text = b'# HELP vllm:kv_cache_usage_perc 1\nvllm:kv_cache_usage_perc{engine="0"} 0.25\n'
            return writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))

        server._serve = with_metrics
        _, figures = apply(submitter, concurrency=2, requests=4)
    assert figures["kv_cache_peak_share"] == 0.25
    assert len({body["cache_salt"] for body in server.generations}) == 4


def test_a_real_llama_server_under_load(tiny_hf, tmp_path, capsys):
    words = "--concurrency 2,3 --requests 6 --input-tokens 48 --max-new-tokens 6 --json"
    with llama_server(cached_gguf(tiny_hf, "tiny"), "-np", 2) as url:
        main(["load", f"llama={url}", *words.split(), "--out", str(tmp_path / "out")])
    printed = json.loads(capsys.readouterr().out)
    expected = {"completed": 6, "input_tokens": 48, "output_tokens": 6, "cache": "cold", "peak_rss_mb": None}
    expected |= {"server": "llama-server", "clock": "client", "length_forced_by": "masked_eos"}
    assert [{key: row[key] for key in expected} for row in printed["rows"]] == [expected] * 2
    (queued,) = [each for each in printed["findings"] if each["code"] == "server-slots-full"]
    assert queued["rows"] == [printed["rows"][1]["id"]]
    assert stored_trials(tmp_path / "out")[-1]["payload"]["server_cpu_s"] >= 0


def test_the_command_fails_with_the_servers_words_and_shows_the_key_nowhere(tmp_path, monkeypatch, capfd):
    key, out = "sesame/opens-it", tmp_path / "out"
    with (
        serving(Script(key=key, fault="error", fault_from=3)) as breaking,
        serving(Script(key="x")) as locked,
    ):
        for server in (breaking, locked):
            monkeypatch.setenv(f"OVBENCH_API_KEY_127_0_0_1_{server.url.rpartition(':')[2]}", key)
        words = "-p Hi --concurrency 1 --requests 3 --max-new-tokens 4"
        code = main(["load", breaking.url, locked.url, *words.split(), "--out", str(out), "--json"])
    shown = capfd.readouterr()
    printed = json.loads(shown.out)
    assert (code, [(*counts(row), row["failed_trials"]) for row in printed["rows"]]) == (
        1,
        [(1, 2, 0, 0), (0, 0, 0, 1)],
    )
    said = {each["code"]: each["message"] for each in printed["findings"]}
    assert f"{WORDS} for ***" in said["requests-failed"]
    assert '401: "incorrect API key: Bearer ***"' in said["case-failed"]
    stored = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert b"opens-it" not in stored + (shown.out + shown.err).encode()
