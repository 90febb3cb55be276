"""Plans, rounds, resuming and comparing, through the real worker and store on the scripted backend."""

import errno
import json
import os
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ovbench.analysis.comparison import ran_side_by_side
from ovbench.analysis.matching import matches_within
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.run import compare_sides
from ovbench.features.fleet.packing import pack
from ovbench.inputs.plan_file import read_plan
from ovbench.pipelines.text.run import PIPELINE
from ovbench.report.results import analysis_of
from ovbench.runner import prepare as prepare
from ovbench.runner.dry_run import forecast
from ovbench.runner.run import RunRequest
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import FORMAT_VERSION
from tests.commands import stored_trials

TWO_CASES = {"threads": [1, 2], "mode": "eos"}


def measured(folder):
    return [trial for trial in stored_trials(folder) if trial["phase"] == "measured"]


def slots(folder):
    return Counter(
        (t["case_id"], t["workload_id"], t["round"], t["repeat"], t["turn"]) for t in measured(folder)
    )


def schedule(results):
    return json.loads((results.folder / "run.json").read_text())["schedule"]


def test_rounds_are_interleaved_and_shuffled_with_a_fresh_process_each(run_scripted, monkeypatch):
    made = []
    real = prepare.materialize
    monkeypatch.setattr(prepare, "materialize", lambda *arguments: made.append(1) or real(*arguments))
    results = run_scripted(set={"STEP_MS": [1, 2, 3, 4, 5, 6, 7]}, mode="eos", repeats=1)
    trials = measured(results.folder)
    assert [trial["round"] for trial in trials] == [1] * 7 + [2] * 7 + [3] * 7
    assert len({trial["process_id"] for trial in trials}) == 21
    assert len({tuple(t["case_id"] for t in trials[start : start + 7]) for start in (0, 7, 14)}) > 1
    assert [row["tpot_ms"] for row in results.rows] == [1, 2, 3, 4, 5, 6, 7]
    assert (results.rows[0]["processes"], results.rows[0]["properties"], len(made)) == (3, {"STEP_MS": 1}, 1)


def test_a_model_that_cannot_be_made_costs_only_its_cases(run_scripted, scripted_ir, tiny_hf, monkeypatch):
    real = prepare.materialize

    def materialize(source, *rest):
        if source.needs_export:
            raise OvbenchError("the export failed.")
        return real(source, *rest)

    monkeypatch.setattr(prepare, "materialize", materialize)
    results = run_scripted(models=[f"bad={tiny_hf}", f"good={scripted_ir}"], mode="eos")
    assert [row["label"] for row in results.rows] == ["good"]
    assert (results.findings[0]["code"], results.ok) == ("case-failed", False)
    with pytest.raises(OvbenchError, match="the export failed"):
        run_scripted("alone", models=tiny_hf)


def test_resume_takes_in_a_model_that_could_not_be_made(run_scripted, scripted_ir, monkeypatch, tmp_path):
    late = shutil.copytree(scripted_ir, tmp_path / "late")
    values, real = {"models": [late, scripted_ir], "mode": "eos", "rounds": 2}, prepare.materialize

    def run_without_it(**options):
        def materialize(source, *rest):
            if source.name == "late":
                raise OvbenchError("the download broke off.")
            return real(source, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(prepare, "materialize", materialize)
            return run_scripted(**values, **options)

    assert not run_without_it().ok
    with pytest.raises(InputError, match="other cases"):
        run_scripted(resume=True, **values | {"models": [late, scripted_ir, f"third={late}"]})
    results = run_scripted(resume=True, **values)
    assert [(row["label"], row["trials"]) for row in results.rows] == [("late", 6), ("model", 6)]
    assert results.ok
    assert "case-failed" not in [finding["code"] for finding in results.findings]
    (match,) = matches_within(analysis_of(results), None)
    assert not ran_side_by_side(match.a.first, match.b.first)
    with pytest.raises(OvbenchError, match=r"cannot go on.*the download broke off"):
        run_without_it(resume=True)


def test_a_length_that_does_not_fit_is_skipped(run_scripted):
    results = run_scripted(prompt=[], input_tokens=[40, 4000], mode="eos")
    assert [row["input_tokens"] for row in results.rows] == [40]
    assert "4,000 tokens" in results.findings[0]["message"]


@pytest.fixture
def clock(monkeypatch):
    """Each trial takes exactly ten seconds."""
    now = [0.0]

    def run_trial(session, slot):
        now[0] += 10
        PIPELINE.run_trial(session, slot)

    monkeypatch.setattr("ovbench.runner.turns.pipeline_for", lambda _: replace(PIPELINE, run_trial=run_trial))
    for module in ("runner.schedule", "runner.turns", "features.compare.rounds"):
        monkeypatch.setattr(f"ovbench.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))


@pytest.mark.parametrize(
    ("values", "count", "too_small"),
    [
        ({"budget": "45s"}, 4, False),
        ({"budget": "45s", "rounds": 2}, 2, False),
        ({"precision": "3%"}, 3, False),
        ({"precision": "0.1%", "budget": "1m", "set": {"NOISE": 0.5}}, 6, True),
        ({"precision": "3%", "budget": "5s"}, 1, True),
    ],
)
def test_budget_and_pilot_set_the_rounds(run_scripted, clock, values, count, too_small):
    results = run_scripted(mode="eos", repeats=1, **values)
    assert (results.rows[0]["processes"], schedule(results)["rounds"]) == (count, count)
    assert ("budget-too-small" in [finding["code"] for finding in results.findings]) == too_small


@pytest.mark.parametrize(("lines", "torn"), [(0, 0), (3, 0), (4, 50), (7, -1)])
def test_resume_runs_only_what_is_missing(run_scripted, tmp_path, lines, torn):
    prompts = tmp_path / "chat.jsonl"
    prompts.write_text('{"prompt": ["a", "b"]}\n')
    values = {**TWO_CASES, "prompt": [], "prompts": prompts, "rounds": 2, "repeats": 2}
    folder = run_scripted(**values).folder
    whole, content = slots(folder), (folder / "trials.jsonl").read_bytes().splitlines(keepends=True)
    kept = b"".join(content[:lines])
    (folder / "trials.jsonl").write_bytes(kept + content[lines][:torn])

    results = run_scripted(resume=True, **values)
    assert (slots(folder), set(whole.values())) == (whole, {1})
    assert (folder / "trials.jsonl").read_bytes().startswith(kept + (content[lines] if torn == -1 else b""))
    assert results.ok
    assert {row["cache"] for row in results.rows if row["turn"] == 2} == {"warm"}


def test_resume_after_a_full_disk(run_scripted, monkeypatch, tmp_path):
    def fsync(descriptor):
        if len(measured(tmp_path / "out")) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OvbenchError, match=r"(?s)No space left.*--resume"):
            run_scripted(**TWO_CASES, rounds=1)
    assert 0 < len(measured(tmp_path / "out")) < 6
    assert [row["trials"] for row in run_scripted(resume=True, **TWO_CASES, rounds=1).rows] == [3, 3]


def test_resume_of_a_finished_run_adds_nothing_but_more_rounds(run_scripted):
    first = run_scripted(mode="eos", resume=True)
    assert run_scripted(mode="eos", resume=True).rows == first.rows
    assert run_scripted(mode="eos", resume=True, rounds=2).rows[0]["processes"] == 2


def test_resume_makes_up_for_failed_trials_and_keeps_them_on_record(run_scripted):
    values = {**TWO_CASES, "prompt": "crash-once", "rounds": 2, "repeats": 2}
    first = run_scripted(**values)
    before = (first.folder / "trials.jsonl").read_bytes()
    assert (first.ok, sorted(row["trials"] for row in first.rows)) == (False, [3, 4])
    results = run_scripted(resume=True, **values)
    assert results.ok
    assert sorted((row["trials"], row["failed_trials"]) for row in results.rows) == [(4, 0), (4, 1)]
    assert "case-failed" not in [finding["code"] for finding in results.findings]
    assert (first.folder / "trials.jsonl").read_bytes().startswith(before)
    assert not schedule(results)["interleaved"]


def test_a_result_of_format_1_is_resumed_into_the_newest(run_scripted):
    folder = run_scripted(mode="eos").folder
    record = json.loads((folder / "run.json").read_bytes())
    del record["run_id"], record["trial_count"]
    (folder / "run.json").write_text(json.dumps(record | {"format_version": 1}))
    unnamed = [{key: one[key] for key in one if key != "run_id"} for one in stored_trials(folder)]
    (folder / "trials.jsonl").write_text("".join(json.dumps(one) + "\n" for one in unnamed))
    results = run_scripted(mode="eos", resume=True, rounds=2)
    assert (results.ok, results.rows[0]["trials"]) == (True, 6)
    assert analysis_of(results).record.format_version == FORMAT_VERSION


@pytest.mark.parametrize(("loads", "rounds_of_each"), [(["refuse"], [1]), (["refuse", "fine"], [1, 4])])
def test_a_budget_is_not_spent_on_a_model_that_cannot_load(run_scripted, clock, loads, rounds_of_each):
    results = run_scripted(mode="eos", repeats=1, budget="1m", set={"LOAD": loads})
    assert [row["trials"] + row["failed_trials"] for row in results.rows] == rounds_of_each


def test_compare_ends_once_a_side_cannot_load(scripted_runtime, scripted_ir, tmp_path, clock):
    values = {"prompt": "a", "mode": "fixed", "repeats": 1, "set": {"LOAD": ["fine", "refuse"]}}
    compared, folder = compare_sides(
        [str(scripted_ir)], values, Criteria(fail_slower="5%"), tmp_path / "c", runtime=scripted_runtime
    )
    assert (len(measured(folder)), compared.gate.trials_failed) == (2, True)


def test_resume_refuses_to_mix(run_scripted, scripted_ir, monkeypatch):
    folder = run_scripted(mode="eos").folder
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    for values, message in [
        ({"threads": 1}, "it had no --threads, and this command has --threads 1"),
        ({"models": f"another={scripted_ir}"}, "other cases"),
        ({"prompt": "x"}, "other workloads"),
        ({"repeats": 4}, "3 repeats"),
    ]:
        with pytest.raises(InputError, match=message):
            run_scripted(resume=True, mode="eos", **values)
    with monkeypatch.context() as patch:
        patch.setattr("platform.node", lambda: "another-host")
        with pytest.raises(InputError, match=r"host was .* and is another-host"):
            run_scripted(resume=True, mode="eos")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    record = json.loads(before["run.json"])
    ((key, environment),) = record["environments"].items()
    (folder / "trials.jsonl").write_bytes(before["trials.jsonl"].replace(key.encode(), b"older"))
    record["environments"] = {
        "older": environment | {"versions": environment["versions"] | {"openvino": "2025.1"}}
    }
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"openvino was 2025\.1 and is"):
        run_scripted(resume=True, mode="eos")


def test_a_worker_runs_in_the_python_that_the_case_names(run_scripted, tmp_path):
    if os.name == "nt":
        pytest.skip("the stand-in interpreter is a shell script")
    other = tmp_path / "other" / "bin" / "python"
    other.parent.mkdir(parents=True)
    other.write_text(f'#!/bin/sh\nOV_MARK=other exec "{sys.executable}" "$@"\n')
    other.chmod(0o755)
    results = run_scripted(python=["here=current", f"there={tmp_path / 'other'}"], mode="eos", rounds=1)
    record = json.loads((results.folder / "run.json").read_text())
    marks = {
        record["cases"][trial["case_id"]]["python"]: record["environments"][trial["environment_id"]][
            "variables"
        ].get("OV_MARK")
        for trial in measured(results.folder)
    }
    assert marks == {"here": None, "there": "other"}
    other.write_text("#!/bin/sh\necho no module named openvino >&2; exit 1\n")
    with pytest.raises(InputError, match="no module named openvino"):
        run_scripted("again", python=other)


@pytest.mark.parametrize("fits", [True, False])
def test_compare_alternates_single_trials_where_memory_allows(
    scripted_runtime, scripted_ir, tmp_path, monkeypatch, fits
):
    if not fits:
        monkeypatch.setattr(
            psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**28, "total": 2**30})
        )
    values = {"prompt": "a", "mode": "fixed", "set": {"STEP_MS": [10, 12.5]}, "rounds": 3, "repeats": 4}
    compared, folder = compare_sides(
        [str(scripted_ir)], values, Criteria(fail_slower="5%"), tmp_path / "c", runtime=scripted_runtime
    )
    decode, ttft = compared.pairs[0].pooled
    assert (decode.ratio, decode.verdict, ttft.ratio, ttft.verdict) == (
        pytest.approx(0.8),
        "slower",
        1,
        "same",
    )
    assert (decode.paired, decode.rounds, compared.gate.passed) == (True, (3, 3), False)
    repeats = [trial["repeat"] for trial in measured(folder)[:8]]
    assert repeats == ([1, 1, 2, 2, 3, 3, 4, 4] if fits else [1, 2, 3, 4] * 2)
    assert "Gate FAILED" in (folder / "comparison.md").read_text()


def test_compare_ends_once_its_verdicts_stand(scripted_runtime, scripted_ir, tmp_path, clock):
    values = {"prompt": "a", "mode": "fixed", "repeats": 1}
    compared, _ = compare_sides(
        [str(scripted_ir)] * 2, values, Criteria(), tmp_path / "c", runtime=scripted_runtime
    )
    (pair,) = compared.pairs
    decode = pair.pooled[0]
    assert (pair.match.a.name, pair.match.b.name, decode.verdict, decode.rounds[0]) == (
        "A",
        "B",
        "same",
        3,
    )


@pytest.fixture
def plan_of(tmp_path, scripted_ir):
    def read(text):
        (tmp_path / "plan.toml").write_text(text.replace("MODEL", scripted_ir.as_posix()), encoding="utf-8")
        return read_plan(tmp_path / "plan.toml")

    return read


def test_a_plan_file_is_the_options_with_paths_beside_it(plan_of, tmp_path, scripted_ir):
    (tmp_path / "mine.txt").write_text("Hi")
    text = 'max-new-tokens = [8, 16]\nprompts = "mine.txt"\nbudget = "1h30m"\nprecision = "2.5%"\n'
    text += '[models]\nsmall = "MODEL"'
    plan = plan_of("\ufeff" + text.replace("\n", "\r\n"))
    assert (plan.models, plan.prompts) == ((f"small={scripted_ir}",), (str(tmp_path / "mine.txt"),))
    assert (plan.max_new_tokens, plan.budget, plan.precision) == ((8, 16), 5400, 0.025)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "models = 'MODEL'\nthraeds = [1]",
            r'plan\.toml: "thraeds" is not a setting.\nThe nearest one is "threads"',
        ),
        ("model = 'MODEL'", 'nearest one is "models"'),
        ("threads = 1", '"models" is missing'),
        ("models = 'MODEL'\nthreads = '1,2'", r"write a list as \[1, 2\]"),
        ("models = 'MODEL'\nbatch = true", '"batch" cannot be True'),
        ("models = 'MODEL'\nprecision = 3", "such as 5%"),
        ("models = 'MODEL'\nbudget = 'soon'", "such as 90s"),
        ("models = 'MODEL'\nthreads = [1,\nmode = 2", "not valid TOML.*line 3"),
        ("[models]\na = 'MODEL'\nmode = 'eos'", r'"mode" stands under \[models\]'),
        ("a = " + "[" * 5000, "plan.toml"),
    ],
    ids=range(10),
)
def test_a_bad_plan_names_the_file_and_the_key(plan_of, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(text)


def test_exclusions_and_impossible_combinations_in_a_dry_run(plan_of, scripted_runtime):
    text = """
        models = "m=MODEL"
        prompt = "Hi"
        mode = "eos"
        device = ["cpu", "gpu"]
        threads = [1, 2]
        batch = [1, 4]
        attention = ["PA", "SDPA"]
        prompt_lookup = [false, true]
        exclude = [
            { threads = 1, batch = 4 },
            { device = "GPU", prompt_lookup = true },
            { threads = 2, attention = "sdpa" },
        ]
    """
    ahead = forecast(RunRequest(plan_of(text), runtime=scripted_runtime))
    assert {case["case"]: case["workloads"] for case in ahead.cases} == {
        "m CPU 1 thread PA": 1,
        "m CPU 1 thread PA lookup": 1,
        "m CPU 1 thread SDPA": 1,
        "m CPU 2 threads PA": 2,
        "m CPU 2 threads PA lookup": 2,
        "m GPU.0 PA": 2,
        "m GPU.0 SDPA": 2,
    }
    assert "needs PagedAttention" in ahead.findings[0].message
    assert ahead.estimated_s == 3 * ahead.round_s > 0
    for wrong, message in (
        ("threds = 1", 'nearest one is "threads"'),
        ("threads = 3", "rule 1 .* matches nothing"),
    ):
        with pytest.raises(InputError, match=message):
            forecast(
                RunRequest(plan_of(text.replace("threads = 1, batch = 4", wrong)), runtime=scripted_runtime)
            )


@pytest.mark.parametrize("on_a_fleet", [False, True])
@pytest.mark.parametrize("working_folder", [".", "plans"])
@pytest.mark.parametrize("typed", ["a/m", "./a/m", "a/m/"])
def test_a_rule_excludes_a_model_by_its_path_from_any_folder(
    tmp_path, monkeypatch, scripted_ir, scripted_runtime, typed, working_folder, on_a_fleet
):
    for name in ("a/m", "b/a/m"):
        shutil.copytree(scripted_ir, tmp_path / "plans" / name)
    (tmp_path / "plans/plan.toml").write_text(f"""
        models = ["first={typed}", "second=b/a/m"]
        prompt = "Hi"
        threads = [1, 2]
        exclude = [{{ model = "{typed}", threads = 2 }}]
    """)
    monkeypatch.chdir(tmp_path / working_folder)
    plan = read_plan(Path(os.path.relpath(tmp_path / "plans/plan.toml")))
    if on_a_fleet:
        plan = pack(plan, (), scripted_runtime, Progress()).plan
    ahead = forecast(RunRequest(plan, runtime=scripted_runtime))
    assert {case["case"] for case in ahead.cases} == {"first", "second 1 thread", "second 2 threads"}


def test_a_plan_with_too_many_cases_is_refused_before_anything_is_looked_up(scripted_runtime):
    plan = parse_plan({"models": "./no-such-model", "set": {key: range(1000) for key in "ABCD"}})
    with pytest.raises(InputError, match="1,000,000,000,000 cases, and the limit is 20,000"):
        forecast(RunRequest(plan, runtime=scripted_runtime))


def test_compare_gives_every_round_the_repeats_that_the_first_one_chose(
    scripted_runtime, scripted_ir, tmp_path, clock
):
    values = {"prompt": "a", "mode": "fixed", "budget": "5m", "set": {"STEP_MS": 5.5}}
    _, folder = compare_sides(
        [str(scripted_ir)] * 2, values, Criteria(), tmp_path / "c", runtime=scripted_runtime
    )
    # A case's first repeat takes 10 s, 0.7 s of them generating. A quarter of the rest holds four repeats.
    assert Counter(trial["round"] for trial in measured(folder)) == {1: 8, 2: 8, 3: 8}
