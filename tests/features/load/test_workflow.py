"""Whole load tests in real workers: on the scripted backend, and on GenAI with a tiny model."""

import json

import psutil
import pytest

from ovbench.cli.console import PlainProgress
from ovbench.cli.main import main
from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.run import execute_load
from ovbench.report.results import read_results
from ovbench.runner.run import RunRequest
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan, parse_settings
from ovbench.schema.progress import Progress
from tests.commands import stored_trials
from tests.features.servers.scripted import Script, serving


@pytest.fixture
def load_scripted(scripted_runtime, scripted_ir, tmp_path):
    def run(levels, progress=None, **values):
        asked = {"models": scripted_ir, "prompt": "one two", "mode": "fixed", "max_new_tokens": 5, **values}
        return execute_load(
            RunRequest(
                parse_plan(asked),
                out=tmp_path / "out",
                runtime=scripted_runtime,
                progress=progress or Progress(),
            ),
            LoadPlan(**levels),
        )

    return run


def codes(findings):
    return {finding["code"] for finding in findings}


def test_a_dead_worker_costs_one_level(load_scripted):
    results = load_scripted(
        {"concurrency": [1, 3], "requests": 3}, set={"CRASH_AT": 3}, max_new_tokens=[5, 6]
    )
    assert [
        (row["workload"], row["concurrency"], row["completed"], row["warnings"][:1])
        for row in results.rows
        if row["trials"] == 0
    ] == [
        ("p1 out=5", 3, 0, ["case-failed"]),
        ("p1 out=6", 3, 0, ["case-failed"]),
    ]
    assert [row["completed"] for row in results.rows if row["trials"]] == [3, 3]
    assert not results.ok
    results.write_report()


def test_ctrl_c_keeps_the_finished_levels_and_leaves_no_worker(load_scripted, tmp_path):
    class Impatient(Progress):
        def status(self, text, done=None, total=None):
            if done and done > 1:
                raise KeyboardInterrupt

    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        load_scripted({"rate": [40, 50], "requests": 60}, Impatient(), max_new_tokens=1)
    results = read_results(tmp_path / "out")
    assert [(row["rate"], row["completed"]) for row in results.rows] == [(40, 60)]
    assert "incomplete-run" in codes(results.findings)
    assert psutil.Process().children() == before


def test_what_cannot_batch_is_skipped_and_a_refusal_to_load_is_told_once(load_scripted):
    results = load_scripted({"concurrency": [1, 2]}, device=["CPU", "NPU"], set={"LOAD": "refuse"})
    said = {finding["code"]: finding["message"] for finding in results.findings}
    assert "one sequence at a time" in said["case-skipped"]
    assert "1 user, 2 users failed at load: no room on the device" in said["case-failed"]


def test_genai_serves_many_and_drops_what_does_not_fit(tiny_ir, tmp_path, capsys):
    out = tmp_path / "out"
    words = "--concurrency 1,4 --requests 8 --input-tokens 60 --max-new-tokens 12 --kv-cache-tokens 64,1024"
    code = main(["load", str(tiny_ir), *words.split(), "--slo", "e2e=60s", "--out", str(out), "--json"])
    printed = json.loads(capsys.readouterr().out)
    small, roomy = printed["rows"][:2], printed["rows"][2:]
    # 64 tokens hold the prompt and the start of an answer, which must not pass for a whole one.
    assert [(row["completed"], row["dropped"], row["ttft_p50_ms"]) for row in small] == [(0, 8, None)] * 2
    assert [(row["completed"], row["input_tokens"], row["output_tokens"]) for row in roomy] == [
        (8, 60, 12)
    ] * 2
    assert [row["kv_cache_peak_share"] for row in roomy] == pytest.approx([3 / 32, 12 / 32], abs=1e-3)
    assert [row["highest_within_slo"] for row in printed["rows"]] == [False, False, False, True]
    assert (code, roomy[0]["cache"], roomy[0]["clock"]) == (1, "cold", "runtime")
    assert roomy[0]["length_forced_by"] == "ignore_eos"
    assert {"requests-dropped", "kv-cache-full"} <= codes(printed["findings"])

    trials = stored_trials(out)
    assert [trial["phase"] for trial in trials] == ["warm-up", "measured"] * 4
    together = trials[-1]["payload"]["requests"][:4]
    assert len({tuple(request["step_times_ms"]) for request in together}) == 1
    assert read_results(out).rows == printed["rows"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--concurrency 2 --rate 1", "Give one of them"),
        ("--concurrency 0", "--concurrency cannot be 0"),
        ("--concurrency 1,,2", "--concurrency is empty"),
        ("--concurrency 100000", "4096"),
        ("--rate nan", "--rate cannot be nan"),
        ("--concurrency 16 --requests 8", "cannot keep 16 users busy"),
        ("--rate 9000 --duration 1h", "32,400,000 requests"),
        ("--duration soon", "such as 90s"),
        ("--slo 500", "such as ttft=500ms"),
        ("--slo ttft=0", "above zero"),
        ("--slo ttft=1 --slo ttft=2", "two limits"),
        ("--attainment 90%", "Add --slo"),
        ("--slo ttft=1 --attainment 90", "percentage"),
        ("--max-in-flight 3", "Add --rate"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_touched(words, said, capsys):
    assert main(["load", "no-such-folder/", *words.split()]) == 2
    assert said in capsys.readouterr().err


def test_limits_take_units_and_levels_get_defaults():
    plan = parse_settings(LoadPlan, {"slo": ["TTFT=1.5s", "tpot_ms:50"], "attainment": "100%"})
    levels = plan.levels(("w",), 600, 0)
    assert [(level.concurrency, level.requests) for level in levels] == [(1, 20), (4, 20), (16, 64)]
    assert (levels[0].slo.limits_ms, levels[0].slo.attainment) == ({"ttft_ms": 1500, "tpot_ms": 50}, 1)


def test_sdpa_alone_is_refused(load_scripted):
    with pytest.raises(InputError, match="needs PagedAttention"):
        load_scripted({}, attention="SDPA")


def test_piped_progress_does_not_repeat_a_line(capsys, monkeypatch):
    monkeypatch.setattr("ovbench.cli.console.PLAIN_STATUS_INTERVAL_S", 0)
    progress = PlainProgress()
    for level in ("1 user", "1 user", "4 users"):
        progress.status(level, 0, 2)
    assert capsys.readouterr().err.splitlines() == ["1 user (0%)", "4 users (0%)"]


def test_default_levels_that_too_few_requests_rule_out_are_named(load_scripted):
    results = load_scripted({"requests": 2})
    (note,) = [finding for finding in results.findings if finding["code"] == "setting-changed"]
    assert [row["concurrency"] for row in results.rows] == note["evidence"]["used"] == [1]
    assert "cannot keep 4 or 16 users busy" in note["message"]


@pytest.fixture
def prompts_with_a_schema(tmp_path):
    asked = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    records = [{"prompt": "Is it so?", "response_format": asked}, {"prompt": "Tell me more."}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    return path


def loaded_rows(model, prompts, out, capsys, *words):
    levels = ["--concurrency", "1", "--requests", "2", "--max-new-tokens", "40"]
    main(["load", str(model), "--prompts", str(prompts), *levels, *words, "--out", str(out), "--json"])
    return json.loads(capsys.readouterr().out)["rows"]


def test_a_local_answer_ends_with_its_schema_by_default(tiny_ir, prompts_with_a_schema, tmp_path, capsys):
    (row,) = loaded_rows(tiny_ir, prompts_with_a_schema, tmp_path / "out", capsys)
    assert (row["mode"], row["length_forced_by"], row["completed"]) == ("eos", None, 2)
    constrained = stored_trials(tmp_path / "out")[-1]["payload"]["requests"][0]
    assert json.loads(constrained["answer"]) == "yes"
    assert constrained["output_tokens"] == constrained["end_token_at"] < 40


@pytest.mark.parametrize(
    ("words", "mode", "forced_by", "ignore_eos"),
    [([], "eos", None, [False, False]), (["--mode", "fixed"], "fixed", "none", [False, True])],
)
def test_a_server_gets_the_same_default_mode_under_a_schema(
    words, mode, forced_by, ignore_eos, prompts_with_a_schema, tmp_path, capsys
):
    with serving(Script(dialect="vllm")) as server:
        (row,) = loaded_rows(server.url, prompts_with_a_schema, tmp_path / "out", capsys, *words)
    assert (row["mode"], row["length_forced_by"]) == (mode, forced_by)
    assert [body["ignore_eos"] for body in server.generations[-2:]] == ignore_eos
