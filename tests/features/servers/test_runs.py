"""Servers in whole runs: rows, findings and failed trials."""

import contextlib
import json
import math
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest

from ovbench.analysis.counters import disturbances, with_server_as_own
from ovbench.cli.main import main
from ovbench.features.chat.run import open_chat
from ovbench.report.conditions import caption
from ovbench.report.contents import Report
from ovbench.report.results import analysis_of, read_results
from ovbench.runner.dry_run import forecast
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Contention
from tests.commands import stored_trials
from tests.features.servers.llama import free_port
from tests.features.servers.scripted import END, WORDS, Script, serving

pytestmark = pytest.mark.slow
KEY = "sk-test-0123456789"


def run(folder, models, **values):
    values = {"prompt": ["Where is the Louvre?"], "max_new_tokens": 16, "rounds": 1, "repeats": 2, **values}
    return execute(RunRequest(parse_plan({"models": models, **values}), out=folder / "out"))


def about(results, code):
    """The labels and modes of the rows that have a finding, and its text."""
    found = [finding for finding in results.findings if finding["code"] == code]
    ids = {row_id for finding in found for row_id in finding["rows"]}
    rows = {(row["label"], row["mode"]) for row in results.rows if row["id"] in ids}
    return rows, " ".join(finding["message"] for finding in found)


@pytest.fixture(scope="module")
def three_servers(tmp_path_factory):
    scripts = {
        "llama": Script("llama-server"),
        "ovms": Script("model-server", tokens_per_chunk=4, usage=False),
        "plain": Script(always_caches=True, cached_tokens=3),
    }
    with contextlib.ExitStack() as stack:
        models = [f"{label}={stack.enter_context(serving(script)).url}" for label, script in scripts.items()]
        results = run(tmp_path_factory.mktemp("servers"), models)
    results.write_report()
    return results


def test_rows_say_how_they_were_measured_and_claim_nothing_of_the_worker(three_servers):
    rows = {(row["label"], row["mode"]): row for row in three_servers.rows}
    llama = rows["llama", "fixed"]
    expected = {
        "clock": "client",
        "length_forced_by": "masked_eos",
        "repetition_basis": "text",
        "cache": "cold",
        "server": "llama-server",
        "served_model": "scripted",
        "device": "server",
        "endpoint": "chat",
        "output_tokens": 16,
        "loop_period": 3,
        "answer_loop_period": None,
        "end_token_at": None,
        **dict.fromkeys(("load_s", "peak_rss_mb", "generation_peak_rss_mb", "joules_per_token", "threads")),
    }
    assert {key: llama[key] for key in expected} == expected
    assert "server" in llama["null_reasons"]["load_s"]
    assert {"output_tokens", "tpot_ms"} <= set(rows["ovms", "eos"]["estimates"])
    assert rows["plain", "eos"]["prefill_tok_s"] is None
    assert three_servers.ok


@pytest.mark.parametrize(
    ("code", "rows", "words"),
    [
        ("prefix-cache-hit", {("plain", "fixed"), ("plain", "eos")}, "3 of 9 tokens"),
        ("prefix-cache-unknown", set(), ""),
        (
            "setting-changed",
            {(label, mode) for label in ("ovms", "plain") for mode in ("fixed", "eos")},
            "number",
        ),
        ("short-output", {("plain", "fixed")}, "7 of 16 tokens"),
        ("estimated-tokens", {("ovms", "fixed"), ("ovms", "eos")}, "no usage"),
        ("forced-length", {("llama", "fixed"), ("ovms", "fixed")}, "forbidding end tokens"),
        ("greedy-loop", set(), ""),
    ],
)
def test_findings_name_just_the_rows_concerned(three_servers, code, rows, words):
    found, message = about(three_servers, code)
    assert found == rows
    assert words in message


def test_no_timed_prompt_is_cached_and_the_text_answers_the_prompt_as_written(tmp_path):
    script = Script("model-server", caches_secretly=True, ttft_ms=40, answer="{asked} {asked}")
    values = {"input_tokens": [24, 32], "system": "Be very brief.", "rounds": 2, "repeats": 1}
    with serving(script) as server:
        runs = [run(tmp_path / name, [server.url], **values) for name in "ab"]
    assert any(server.cache_hits)
    for results in runs:
        trials = stored_trials(results.folder)
        timed = [each["payload"] for each in trials if each["phase"] == "measured"]
        assert min(each["step_times_ms"][0] for each in timed) >= 40
        assert len({each["exchange"]["prompt_prefix"] for each in timed}) == len(timed) == 12
        assert sum(each["phase"] == "as-written" for each in trials) == len(results.rows) == 6
        assert [row["input_tokens"] for row in results.rows[2:]] == [24, 24, 32, 32]
        assert {(row["cache"], row["trials"]) for row in results.rows} == {("cold", 2)}


def test_text_is_judged_on_the_prompt_as_written(tmp_path, capsys):
    with serving(Script(answer="{asked}")) as server:
        (row,) = run(tmp_path / "a", [server.url], mode="eos", prompt=["on on"]).rows
        again = run(tmp_path / "b", [server.url], mode="eos", prompt=["on on"])
    assert (row["text"], row["distinct_1"], row["output_tokens"]) == ("on on", 0.5, 4)
    assert not about(again, "nondeterministic-output")[0]
    assert main(["compare", *(str(tmp_path / name / "out") for name in "ab"), "--json"]) == 0
    assert "output-changed" not in [each["code"] for each in json.loads(capsys.readouterr().out)["findings"]]


def test_a_conversation_keeps_its_number_and_a_wanted_cache_has_none(tmp_path):
    (prompts := tmp_path / "talk.jsonl").write_text('{"turns": ["Where?", "Sure?"]}', encoding="utf-8")
    with serving() as server:
        run(tmp_path / "talk", [server.url], prompt=[], prompts=str(prompts), mode="eos")
        _, *openings = [body["messages"][0]["content"] for body in server.generations]
        assert openings[::2] == openings[1::2]
        assert (openings[0], len(set(openings))) == ("Where?", 3)
        server.generations.clear()
        cached = run(tmp_path / "cached", [server.url], prefix_cache=True, mode="eos")
    assert [body["messages"][0]["content"] for body in server.generations] == ["Where is the Louvre?"] * 3
    assert "free to use its prompt cache" in about(cached, "prefix-cache-unknown")[1]


def test_a_first_token_that_is_not_told_is_null_in_a_whole_report(tmp_path):
    with serving(Script("model-server", legacy=True)) as server:
        results = run(tmp_path, [server.url], mode="eos")
    results.write_report()
    (row,) = results.rows
    assert (row["ttft_ms"], row["prefill_tok_s"], "decode_tok_s" in row["estimates"]) == (None, None, True)
    assert "first token" in row["null_reasons"]["ttft_ms"]


def test_faults_are_failed_trials_and_the_key_is_stored_nowhere(tmp_path, monkeypatch):
    with (
        serving(Script("vllm", key=KEY, fault="error", fault_from=3)) as breaking,
        serving(Script(fault="stall", fault_from=4)) as stalling,
        serving(Script(key="another-key")) as locked,
    ):
        for server in (breaking, locked):
            monkeypatch.setenv(f"OVBENCH_API_KEY_127_0_0_1_{server.url.rpartition(':')[2]}", KEY)
        models = {"breaking": breaking.url, "stalling": stalling.url, "locked": locked.url}
        models["gone"] = f"http://127.0.0.1:{free_port()}"
        results = run(tmp_path, [f"{label}={url}" for label, url in models.items()], mode="eos", timeout=5)
    results.write_report()
    counts = {row["label"]: (row["trials"], row["failed_trials"]) for row in results.rows}
    assert counts == {"breaking": (1, 1), "stalling": (1, 1), "locked": (0, 2), "gone": (0, 2)}
    assert [row["ttft_ms"] is None for row in results.rows] == [False, False, True, True]
    message = about(results, "case-failed")[1]
    for words in (f"{WORDS} for ***", "no answer within 5 s", '401: "incorrect API key', "no connection to"):
        assert words in message
    assert (results.ok, len(breaking.generations)) == (False, 3)
    assert not any(KEY.encode() in file.read_bytes() for file in results.folder.rglob("*") if file.is_file())


def test_scores_alone_carry_no_finding_about_speed(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("a bb ccc " * 10, encoding="utf-8")
    # With speed, this server gets findings about its prompts and its counts.
    with serving(Script("model-server", usage=False)) as server:
        code = main(["quality", server.url, "--text", str(text), "--out", str(tmp_path / "out"), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (code, [each["code"] for each in printed["findings"]]) == (0, ["short-text"])
    assert printed["rows"][0]["perplexity"] == pytest.approx(math.exp(0.3), rel=0.02)
    assert server.generations == []


def test_a_server_without_log_probabilities_is_not_scored(tmp_path, capsys):
    with serving(Script(echo=False)) as server:
        assert main(["quality", server.url, "--out", str(tmp_path / "out")]) == 2
    assert "gives no log-probabilities" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_load_time_axes_are_for_the_local_model(scripted_runtime, scripted_ir):
    # Nothing listens there, and a dry run asks nothing.
    server = f"far=http://127.0.0.1:{free_port()}"
    plan = parse_plan({"models": [server, f"near={scripted_ir}"], "threads": [1, 2], "attention": "SDPA"})
    cases = [
        (each["case"], each["device"], each["attention"])
        for each in forecast(RunRequest(plan, runtime=scripted_runtime)).cases
    ]
    assert cases == [
        ("far", "server", None),
        ("near 1 thread", "CPU", "SDPA"),
        ("near 2 threads", "CPU", "SDPA"),
    ]


def test_options_and_keys_that_would_go_astray_are_refused(tmp_path, monkeypatch):
    with serving() as one, serving() as other:
        with pytest.raises(InputError, match="--threads does not reach a server"):
            run(tmp_path, [one.url], threads=2)
        monkeypatch.setenv("OVBENCH_API_KEY", KEY)
        with pytest.raises(InputError, match="would be sent to 2 different servers"):
            run(tmp_path, [one.url, other.url])
    assert not one.requests + other.requests


def test_a_chat_streams_and_keeps_reasoning_out_of_the_history(tmp_path):
    pieces = []
    with serving(Script("llama-server", reasoning="Hm. ", answer="Paris.")) as server:
        plan = parse_plan({"models": server.url, "prompt": "Hello", "mode": "eos"})
        with open_chat(RunRequest(plan, out=tmp_path / "out", command=None, progress=Progress())) as chat:
            chat.ask("Where?", pieces.append)
            chat.ask("Sure?", pieces.append)
    assert "".join(pieces) == "Hm. Paris." * 2
    assert [each["content"] for each in server.generations[-1]["messages"]] == ["Where?", "Paris.", "Sure?"]
    assert [body["cache_prompt"] for body in server.generations] == [False, False, True]
    assert [row["turn"] for row in read_results(tmp_path / "out").rows] == [1, 2]


@pytest.mark.parametrize(
    ("other_cpu_s", "server_cpu_s", "noisy"),
    [(2.0, 1.95, False), (3.0, 2.0, True), (4.0, 0.1, True), (2.0, None, False), (2.0, 0.01, False)],
)
def test_a_local_servers_own_work_is_no_noise(other_cpu_s, server_cpu_s, noisy):
    reading = with_server_as_own(Contention(wall_s=1, own_cpu_s=0.02, other_cpu_s=other_cpu_s), server_cpu_s)
    assert bool(disturbances([reading], cores=4)) == noisy


def test_a_servers_worker_imports_no_openvino():
    script = (
        "import sys, ovbench.worker.child, ovbench.features.servers.backend; print('openvino' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("tokens_per_chunk", [1, 3, 4])
def test_vllms_token_ids_show_where_a_forced_answer_ended(tmp_path, tokens_per_chunk):
    with serving(Script("vllm", tokens_per_chunk=tokens_per_chunk)) as server:
        results = run(tmp_path, [server.url])
    fixed, eos = results.rows
    assert (fixed["output_tokens"], fixed["end_token_at"], eos["end_token_at"]) == (16, 7, 7)
    assert fixed["answer"] == eos["answer"] == "Paris is the capital of France."
    assert (fixed["answer_loop_period"], fixed["tail_loop_period"]) == (None, 3)
    outputs = [trial["payload"]["outputs"][0] for trial in stored_trials(results.folder)]
    output = max(outputs, key=lambda output: output["token_count"])
    assert (output["end_token"], output["tail"]) == (END, " la di da" * 3)
    rows, message = about(results, "forced-length")
    assert (len(rows), "ended at token 7 of 16" in message) == (1, True)
    assert not about(results, "end-token-not-stop")[0]
    assert sum("allowed_token_ids" in request.body for request in server.requests) == 1


@pytest.mark.parametrize(
    ("script", "values", "end", "answer"),
    [
        ({"reasoning": "Let me see."}, {}, 10, "Paris is the capital of France."),
        ({}, {"stop_string": [" the"]}, 3, "Paris is the"),
        ({}, {"stop_token": [" is"]}, 2, "Paris is"),
        ({"answer": "A <b> tag."}, {}, 4, "A <b> tag."),
        ({"end_token": "[e~["}, {}, 7, "Paris is the capital of France."),
    ],
)
def test_a_forced_answer_of_vllm_ends_where_it_would_have_stopped(tmp_path, script, values, end, answer):
    with serving(Script("vllm", **script)) as server:
        (row,) = run(tmp_path, [server.url], mode="fixed", **values).rows
    assert (row["end_token_at"], row["answer"]) == (end, answer)


def test_a_loop_of_vllm_before_any_end_token_is_the_models_own(tmp_path):
    with serving(Script("vllm", answer=" on and" * 20)) as server:
        results = run(tmp_path, [server.url], mode="fixed")
    assert (results.rows[0]["end_token_at"], results.rows[0]["answer_loop_period"]) == (None, 2)
    assert about(results, "greedy-loop")[0]
    assert not about(results, "forced-length")[0]


def test_the_end_is_unknown_where_vllm_cannot_be_asked_about_a_token(tmp_path):
    with serving(Script("vllm", obeys_allowed_token_ids=False)) as server:
        results = run(tmp_path, [server.url], mode="fixed")
    assert (results.rows[0]["end_token_at"], results.rows[0]["answer_repeat_4gram"]) == (None, None)
    assert "without telling where" in about(results, "forced-length")[1]


def test_a_forced_tail_of_vllm_stays_out_of_the_history(tmp_path):
    (prompts := tmp_path / "talk.jsonl").write_text('{"turns": ["Where?", "Sure?"]}', encoding="utf-8")
    with serving(Script("vllm", answer="Paris.")) as server:
        run(tmp_path, [server.url], prompt=[], prompts=str(prompts), mode="fixed")
    assert [each["content"] for each in server.generations[-1]["messages"]] == ["Where?", "Paris.", "Sure?"]


@pytest.mark.parametrize(("after", "modes"), [(" And then some", {"fixed", "eos"}), ("\n", set())])
def test_vllm_is_seen_to_run_past_the_end_of_a_turn(tmp_path, after, modes):
    with serving(Script("vllm", answer=f"In Paris.{END}{after}", end_token="<eos>")) as server:
        rows, message = about(run(tmp_path, [server.url]), "end-token-not-stop")
    assert {mode for _, mode in rows} == modes
    assert ("at token 3" in message) == bool(modes)


@pytest.mark.parametrize("token", ["G", " the", "!"])
def test_one_token_over_and_over_is_broken_output_without_ids_too(tmp_path, token):
    with serving(Script("llama-server", answer="|".join([token] * 40))) as server:
        results = run(tmp_path, [server.url], mode="eos")
    assert f'one token, "{token.strip()}", 16 times over' in about(results, "broken-output")[1]
    assert results.rows[0]["loop_period"] == 1


@pytest.mark.parametrize(
    ("path", "weights"),
    [
        ("/models/Qwen3-8B-Q4_K_M.gguf", "q4_k_m"),
        ("C:\\models\\smol.Q8_0.gguf", "q8_0"),
        ("big-IQ2_XXS-00001-of-00002.gguf", "iq2_xxs"),
        ("smol-f16.gguf", "f16"),
        ("smol-fp16.gguf", "fp16"),
        ("smol-f16-NVFP4.gguf", "nvfp4"),
        ("smol.f16.q6.gguf", "q6"),
        ("smol-Q8_0_v2.gguf", "q8_0"),
        ("smol-UD-Q4_K_XL.gguf", "q4_k_xl"),
        ("model.gguf", "-"),
    ],
)
def test_the_overview_names_a_servers_engine_file_and_weights(tmp_path, path, weights):
    with serving(Script("llama-server", model_path=path)) as server:
        results = run(tmp_path, [f"llama={server.url}"], mode="fixed")
    report = Report(analysis_of(results))
    cells = dict(zip(report.overview.table.headings, report.overview.table.cells[0], strict=True))
    file = PureWindowsPath(path).name
    assert (cells["engine"], cells.get("weights", "-")) == ("llama-server", weights)
    assert f"llama serves {file}." in report.overview.legend
    assert report.overview.records[0]["model_file"] == file
    assert f"llama-server with {file}" in caption(report.analysed)
