"""Whole runs through the real worker and store, on the scripted backend."""

import json
import os
from pathlib import Path

import psutil
import pytest

import ovbench
from ovbench.analysis.analyse import analyse
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from tests.builders import case, generation, stored, workload
from tests.commands import our_children, stored_trials


def codes(results):
    return [finding["code"] for finding in results.findings]


def picked(row, expected):
    return {key: row[key] for key in expected}


def test_both_modes_give_exact_rows(run_scripted):
    results = run_scripted()
    fixed, eos = results.rows
    shared = {
        "trials": 3,
        "input_tokens": 3,
        "end_token_at": 4,
        "ttft_ms": 6,
        "tpot_ms": 10,
        "decode_tok_s": 100,
    }
    shared |= {"prefill_tok_s": 500, "first_request_ttft_ms": 506, "weights": "int8", "threads": 4}
    expected = shared | {"mode": "fixed", "output_tokens": 16, "finish_reason": "length", "loop_period": 3}
    assert picked(fixed, expected) == pytest.approx(expected)
    expected = shared | {"mode": "eos", "output_tokens": 4, "finish_reason": "stop", "text": "t11 t12 t13"}
    assert picked(eos, expected) == pytest.approx(expected)
    assert (fixed["loop_start"], eos["loop_period"], eos["tail_repeat_4gram"]) == (4, None, None)
    assert results.ok
    (forced,) = [finding for finding in results.findings if finding["code"] == "forced-length"]
    assert (forced["severity"], forced["rows"]) == ("info", [fixed["id"]])


def test_each_prompt_is_warmed_up_once_and_repeats_are_interleaved(run_scripted):
    trials = stored_trials(run_scripted(prompt=["a", "b c"], mode="fixed", repeats=2).folder)
    seen = [
        (t["phase"], t["payload"]["input_tokens"], t["payload"]["outputs"][0]["token_count"]) for t in trials
    ]
    warm_up, measured = "warm-up", "measured"
    assert seen == [
        (warm_up, 1, 4),
        (measured, 1, 16),
        (warm_up, 2, 4),
        (measured, 2, 16),
        (measured, 1, 16),
        (measured, 2, 16),
    ]


@pytest.mark.parametrize(
    ("word", "cause", "message"),
    [
        ("crash-once", "crash", "exited with code 3. Its last words: out of luck"),
        ("hang-once", "timeout", "within 2 s"),
    ],
)
@pytest.mark.real_worker
def test_a_lost_worker_costs_one_trial(run_scripted, word, cause, message):
    results = run_scripted(prompt=[word, "fine"], mode="eos", timeout=2)
    assert [(row["trials"], row["failed_trials"]) for row in results.rows] == [(2, 1), (3, 0)]
    assert [row["ttft_ms"] for row in results.rows] == [2, 2], "the new worker is warmed up too"
    failed = results.findings[0]
    assert (failed["code"], failed["severity"], failed["evidence"]["cause"]) == (
        "case-failed",
        "error",
        cause,
    )
    assert message in failed["message"]
    assert not results.ok
    assert not our_children()


@pytest.mark.real_worker
def test_what_python_prints_as_it_starts_is_no_reply(run_scripted, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run_scripted(mode="eos").ok


@pytest.mark.real_worker
def test_a_prompt_that_always_fails_gives_nulls_and_spares_the_others(run_scripted):
    crashing, raising, fine = run_scripted(
        prompt=["crash-in-warm-up", "raise", "noisy"], mode="eos", repeats=2
    ).rows
    for row in (crashing, raising):
        assert (row["trials"], row["failed_trials"], row["ttft_ms"], row["text"]) == (0, 2, None, None)
        assert row.keys() == fine.keys()
    assert fine["trials"] == 2


def test_a_case_that_does_not_load_spares_the_others(run_scripted):
    results = run_scripted(set={"LOAD": ["refuse", "crash", "fine"]}, mode="eos", rounds=1)
    assert [row["trials"] for row in results.rows] == [0, 0, 3]
    assert "failed at load: no room on the device" in results.findings[0]["message"]


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"prompt": ["short"]}, "short-output"),
        ({"prompt": ["vary"]}, "nondeterministic-output"),
        ({"prompt": ["loop"]}, "greedy-loop"),
        ({"prompt": ["stuck"]}, "broken-output"),
        ({"threads": 9}, "setting-changed"),
        ({"prefix_cache": True}, "prefix-cache-hit"),
    ],
)
def test_findings(run_scripted, values, code):
    assert code not in codes(run_scripted("plain", repeats=2))
    assert code in codes(run_scripted(repeats=2, **values))


def test_a_conversation_reuses_history_within_a_repeat_only(run_scripted, tmp_path):
    prompts = tmp_path / "chat.jsonl"
    prompts.write_text('{"prompt": ["a b", "c"]}\n{"prompt": "alone"}\n')
    results = run_scripted(prompt=[], prompts=prompts, mode="fixed")
    seen = [
        (row["prompt_id"], row["turn"], row["input_tokens"], row["cache"], row["trials"])
        for row in results.rows
    ]
    assert seen == [("p1", 1, 2, "cold", 3), ("p1", 2, 6, "warm", 3), ("p2", 1, 1, "cold", 3)]


def test_gpu_and_npu_cases(run_scripted):
    results = run_scripted(device=["cpu", "gpu.1", "npu"], threads=[1, 2], batch=[1, 2], mode="eos", rounds=1)
    ran = {(row["device"], row["threads"], row["batch"]) for row in results.rows}
    on_cpu = {("CPU", threads, batch) for threads in (1, 2) for batch in (1, 2)}
    assert ran == on_cpu | {("GPU.1", 4, 1), ("GPU.1", 4, 2), ("NPU", 4, 1)}
    (skipped,) = [finding for finding in results.findings if finding["code"] == "case-skipped"]
    assert "an NPU runs one sequence at a time" in skipped["message"]
    assert results.ok


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"device": "npu", "batch": 2}, "one sequence at a time"),
        ({"device": "gpu", "threads": 2}, "means nothing on GPU"),
        ({"device": "npu", "prefix_cache": True}, "needs PagedAttention"),
        ({"set": {"NONSENSE": 1}}, "no property NONSENSE"),
        ({"prompt": ["fits", "word " * 2040]}, 'prompt "p2" is 2,040 tokens and 16 more'),
        ({"weights": "int4"}, "already exported, with int8 weights"),
        ({"compression": "awq"}, "already exported, with int8 weights"),
    ],
    ids=range(7),
)
def test_refusals_leave_nothing_behind(run_scripted, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        run_scripted(**values)
    assert not (tmp_path / "out").exists()
    assert not our_children()


def test_the_record_says_where_it_ran_and_keeps_the_home_directory_out(run_scripted, scripted_ir):
    folder = run_scripted(
        models=[f"one={scripted_ir}", f"two={scripted_ir}"], prompt=["raise", "a"], rounds=1
    ).folder
    record = json.loads((folder / "run.json").read_text())
    assert (record["format_version"], record["status"]) == (3, "failed")
    assert [case["label"] for case in record["cases"].values()] == ["one", "two"]
    (host,), (environment,) = record["hosts"].values(), record["environments"].values()
    assert host["logical_cores"] == psutil.cpu_count()
    assert environment["devices"][1]["driver"] == "1.2.3"
    assert {"ovbench", "python", "openvino", "openvino-genai"} <= environment["versions"].keys()
    trials = (folder / "trials.jsonl").read_text()
    assert "cannot read ~" in trials
    assert str(Path.home()) not in trials


def test_the_python_api_says_what_it_takes_and_what_it_gives(run_scripted):
    with pytest.raises(TypeError, match="takes a Plan, not a str"):
        ovbench.run("a/model")
    assert ": complete, 1 row, " in repr(run_scripted(mode="fixed", repeats=1, rounds=1))


def test_resuming_makes_up_for_a_failed_full_warm_up(run_scripted):
    values = {"prompt": ["crash-once"], "mode": "fixed", "warm_up": "full", "repeats": 1}
    assert not run_scripted(**values).ok
    assert run_scripted(resume=True, **values).ok


@pytest.mark.parametrize(("command", "advice"), [("run", "--resume"), ("compare", "Run it again.")])
def test_only_a_command_that_can_resume_is_told_to(command, advice):
    record = {"status": "interrupted", "plan": parse_plan({"models": "m"}), "command": ("ovbench", command)}
    (finding,) = analyse(stored([(case(), workload(), generation())], **record)).findings
    assert advice in finding.remedy


def test_on_an_npu_room_for_thought_gets_a_process_of_its_own(
    scripted_runtime, scripted_ir, tmp_path, monkeypatch
):
    """The NPU is compiled for its longest output, which must not slow the other workloads down."""
    monkeypatch.setattr("ovbench.pipelines.text.thinking.Thinker._thinks", lambda *_: True)
    values = {
        "models": str(scripted_ir),
        "prompt": "one",
        "device": ["CPU", "NPU"],
        "rounds": 1,
        "repeats": 1,
    }
    results = execute(RunRequest(parse_plan(values), out=tmp_path / "out", runtime=scripted_runtime))
    processes = {}
    for trial in stored_trials(results.folder):
        processes.setdefault(trial["case_id"], set()).add(trial["process_id"])
    cases = json.loads((results.folder / "run.json").read_bytes())["cases"]
    assert {cases[case_id]["device"]: len(ids) for case_id, ids in processes.items()} == {"CPU": 1, "NPU": 2}
