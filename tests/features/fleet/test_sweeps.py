"""Sweeps on a real scheduler with real hosts."""

import json
import os
import shutil
import signal
import sys
import threading
import time

import pytest

from ovbench.features.fleet.endpoint import parse_endpoint
from ovbench.features.fleet.run import FleetPlan, execute_on_fleet
from ovbench.models.resolve import locate, materialize
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.commands import OVBENCH, is_gone, stored_trials, wait_until
from tests.families import tiny_family
from tests.features.fleet.lab import Lab, measured_by_host, write_plan
from tests.models.mock_hub import MockHub
from tests.scripted import RUNTIME

BRIEF = {"mode": "fixed", "max_new_tokens": 8, "rounds": 1, "repeats": 1}
# One trial is stored before a host that is to hang does, and a whole case has four.
HANGING = BRIEF | {"prompt": ["one two", "hang-once"], "repeats": 2}


@pytest.fixture(scope="module")
def hub():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def lab(tmp_path_factory, hub):
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "127.0.0.1"}
    with Lab(tmp_path_factory.mktemp("lab"), variables=variables | {"HF_HUB_OFFLINE": "0"}) as lab:
        yield lab


def found(result, code):
    return [finding for finding in result["findings"] if finding["code"] == code]


def record_of(folder):
    return json.loads((folder / "run.json").read_bytes())


def on_fleet(lab, out, resume=False, **values):
    endpoint, plan = parse_endpoint(lab.address), parse_plan(values)
    return execute_on_fleet(
        RunRequest(plan, out=out, resume=resume, runtime=RUNTIME), endpoint, FleetPlan(wait=1)
    )


def test_real_hosts_give_the_rows_of_a_local_run_without_the_users_files(lab, tiny_ir, tmp_path):
    lab.keep_only("a", "b")
    mine = tmp_path / "mine"
    shutil.copytree(tiny_ir, mine / "my 模型")
    (mine / "prompts.jsonl").write_text('{"id": "greeting", "prompt": "Good morning"}')
    (mine / "bare.jinja").write_text("Q: {{ messages[0].content }}")
    (mine / "text.txt").write_text("The harbour was quiet, and the boats lay still in the morning fog.")
    files = {
        "prompts": mine / "prompts.jsonl",
        "chat_template": mine / "bare.jinja",
        "text": mine / "text.txt",
    }
    values = {"models": [mine / "my 模型"], **files, **BRIEF}
    local = execute(RunRequest(parse_plan(values), out=tmp_path / "local"))

    sweep = lab.sweep(write_plan(tmp_path, **values), tmp_path / "out", command=OVBENCH)
    for name in "ab":
        sweep.until_it_says(f"{name}: received text.txt")
    mine.rename(tmp_path / "gone")
    rows = sweep.result()["rows"]

    (expected,) = local.rows
    same = ("label", "model", "case", "prompt_id", "input_tokens", "output_tokens", "text", "scored_tokens")
    assert sorted(row["host"] for row in rows) == ["a", "b"]
    for row in rows:
        assert {key: row[key] for key in same} == {key: expected[key] for key in same}
        assert row["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)
    ours, theirs = record_of(tmp_path / "local"), record_of(tmp_path / "out")
    # An environment holds the thread and malloc variables that its worker saw.
    for table in ("environments", "cases", "workloads", "exams"):
        assert theirs[table] == ours[table]
    assert (tmp_path / "out" / "report.html").exists()


@pytest.mark.slow
def test_pictures_reach_a_hosts_worker_and_are_gone_afterwards(lab, session_cache, tmp_path):
    from PIL import Image

    model = materialize(
        locate(str(tiny_family(session_cache, "qwen3_5"))), Recipe(weights="fp32"), Progress()
    )
    (scratch := tmp_path / "scratch").mkdir()
    lab.keep_only()
    lab.join("seeing", TMPDIR=str(scratch))
    (mine := tmp_path / "mine").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(mine / f"{colour}.png")
    (mine / "prompts.jsonl").write_text('{"prompt": "What is this?", "image": "red.png"}')
    values = {"models": [model.path], "prompts": mine / "prompts.jsonl", "image": mine / "blue.png", **BRIEF}
    (expected,) = execute(RunRequest(parse_plan(values), out=tmp_path / "local")).rows

    before = set(scratch.rglob("*"))
    sweep = lab.sweep(write_plan(tmp_path, **values), tmp_path / "out", command=OVBENCH)
    sweep.until_it_says("takes part")
    shutil.rmtree(mine)
    (row,) = sweep.result()["rows"]
    assert (row["input_tokens"], row["text"]) == (expected["input_tokens"], expected["text"])
    assert record_of(tmp_path / "out")["workloads"] == record_of(tmp_path / "local")["workloads"]
    assert set(scratch.rglob("*")) == before


def test_each_host_runs_what_its_devices_allow_and_fetches_hub_models_itself(lab, hub, scripted_ir, tmp_path):
    lab.keep_only("a")
    lab.join("plain", SCRIPTED_DEVICES='["CPU"]', OMP_NUM_THREADS="3")
    hub.add("lab/tiny", scripted_ir)
    plan = write_plan(
        tmp_path, models=["lab/tiny"], device=["CPU", "NPU"], threads=[1, 2], prompt="one", **BRIEF
    )
    plan.write_text(plan.read_text() + '\n[[exclude]]\ndevice = "CPU"\nthreads = 2')
    sweep = lab.sweep(plan, tmp_path / "out", HF_HUB_CACHE=str(tmp_path / "hub"))
    result = sweep.result()

    ran = {(row["host"], row["device"]) for row in result["rows"]}
    assert ran == {("a", "CPU"), ("a", "NPU"), ("plain", "CPU")}
    (skipped,) = found(result, "case-skipped")
    assert skipped["evidence"]["hosts"] == ["plain"]
    assert 'no device "NPU"' in skipped["message"]
    assert hub.downloads.count("openvino_model.bin") == 2
    assert "received" not in sweep.said
    record = record_of(tmp_path / "out")
    threads = {each["variables"].get("OMP_NUM_THREADS") for each in record["environments"].values()}
    assert threads == {os.environ.get("OMP_NUM_THREADS"), "3"}


def test_a_host_that_cannot_download_gives_no_login_away(lab, hub, scripted_ir, tmp_path):
    lab.keep_only("a")
    mirror = hub.url.replace("//", "//me:q7Z/x@")
    lab.join("mirrored", HF_ENDPOINT=mirror, HF_TOKEN="q7Z", HF_HUB_VERBOSITY="debug")
    hub.add("lab/private", scripted_ir)
    plan = write_plan(tmp_path, models=["lab/private"], prompt="one", **BRIEF)
    sweep = lab.sweep(plan, tmp_path / "out", HF_HUB_CACHE=str(tmp_path / "hub"))
    result = sweep.result(exit_code=1)
    assert [finding["evidence"]["hosts"] for finding in found(result, "host-failed")] == [["mirrored"]]
    assert "q7Z" not in f"{result}{record_of(tmp_path / 'out')}{sweep.said}{lab.hosts['mirrored'].said}"


def test_a_host_dies_another_joins_late_and_the_first_comes_back(lab, scripted_ir, tmp_path):
    lab.keep_only("a")
    plan, out, hangs = (
        write_plan(tmp_path, models=[scripted_ir], **HANGING),
        tmp_path / "out",
        lab.will_hang("a"),
    )
    sweep = lab.sweep(plan, out, "--wait", "1s")
    wait_until(lambda: hangs() and measured_by_host(out) == {"a": 1})
    lab.join("b")
    sweep.until_it_says("b takes part")
    children = lab.hosts["a"].descendants()
    lab.kill("a")

    (lost,) = found(sweep.result(exit_code=1), "host-lost")
    assert (lost["severity"], lost["evidence"]) == ("error", {"hosts": ["a"]})
    assert (record_of(out)["status"], measured_by_host(out)) == ("interrupted", {"a": 1, "b": 4})
    assert len(children) >= 2
    wait_until(lambda: all(map(is_gone, children)))

    before = stored_trials(out)
    sweep = lab.sweep(plan, out, "--resume", "--wait", "10m")
    sweep.until_it_says("for a to come back")
    lab.join("a")
    assert not found(sweep.result(), "host-lost")
    assert (record_of(out)["status"], measured_by_host(out)) == ("complete", {"a": 4, "b": 4})
    assert stored_trials(out)[: len(before)] == before
    assert "received" not in sweep.said


@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_hosts_stop_with_the_coordinator_and_a_second_one_waits_its_turn(lab, scripted_ir, tmp_path, how):
    if how == "interrupt" and sys.platform == "win32":
        pytest.skip("there, Ctrl-C cannot be sent to one process")
    lab.keep_only("a")
    plan, out, hangs = (
        write_plan(tmp_path, models=[scripted_ir], **HANGING),
        tmp_path / "out",
        lab.will_hang("a"),
    )
    sweep = lab.sweep(plan, out)
    wait_until(lambda: hangs() and measured_by_host(out) == {"a": 1})
    children, before = lab.hosts["a"].descendants(), stored_trials(out)
    if how == "interrupt":
        other = lab.sweep(plan, tmp_path / "other")
        other.until_it_says("waiting for its turn")
        time.sleep(2)
        assert lab.hosts["a"].descendants() == children
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(60) == 130
        assert "--resume" in sweep.said
        assert record_of(out)["status"] == "interrupted"
        assert len(other.result()["rows"]) == 2
    else:
        sweep.kill()
        sweep.wait()
    assert len(children) >= 2
    wait_until(lambda: all(map(is_gone, children)))

    if how == "kill":
        with pytest.raises(InputError, match="other settings"):
            on_fleet(lab, out, resume=True, models=[scripted_ir], threads=1, **HANGING)
        assert on_fleet(lab, out, resume=True, models=[scripted_ir], **HANGING | {"rounds": 2}).ok
        assert measured_by_host(out) == {"a": 8}
    assert stored_trials(out)[: len(before)] == before


def test_identical_hosts_share_and_take_over_with_each_comparison_on_one_host(lab, scripted_ir, tmp_path):
    lab.keep_only("a", "b")
    models, out = [f"{label}={scripted_ir}" for label in "xy"], tmp_path / "out"
    plan = write_plan(tmp_path, models=models, threads=[1, 2], **HANGING)
    hangs = lab.will_hang("b")
    sweep = lab.sweep(plan, out, "--share", "model")
    # Its two cases take turns, so both have answered the prompt before the one that hangs.
    wait_until(lambda: hangs() and measured_by_host(out).get("b") == 2)
    lab.kill("b")
    result = sweep.result()

    assert measured_by_host(out) == {"a": 16, "b": 2}
    whole = {(row["label"], row["threads"]) for row in result["rows"] if row["host"] == "a"}
    assert whole == {("x", 1), ("x", 2), ("y", 1), ("y", 2)}
    assert [finding["severity"] for finding in found(result, "host-lost")] == ["info"]
    assert record_of(out)["status"] == "complete"


def test_a_plan_with_a_duration_runs_in_one_process_on_each_host(lab, scripted_ir, tmp_path):
    lab.keep_only("a", "b")
    on_fleet(lab, tmp_path, models=[scripted_ir], prompt="one", mode="fixed", max_new_tokens=8, duration=1)
    assert record_of(tmp_path)["status"] == "complete"
    assert measured_by_host(tmp_path).keys() == {"a", "b"}
    assert len({trial["process_id"] for trial in stored_trials(tmp_path)}) == 2


def test_a_host_that_fails_does_not_stop_the_others(lab, scripted_ir, tmp_path):
    lab.keep_only("a")
    lab.join("broken", SCRIPTED_DEVICES="no list")
    results = on_fleet(lab, tmp_path, models=[scripted_ir], prompt="one", **BRIEF)
    (failed,) = [finding for finding in results.findings if finding["code"] == "host-failed"]
    assert (failed["severity"], failed["evidence"]) == ("error", {"hosts": ["broken"]})
    assert (record_of(tmp_path)["status"], measured_by_host(tmp_path)) == ("failed", {"a": 1})


def test_a_sweep_that_is_stopped_on_its_host_is_not_waited_for(lab, scripted_ir, tmp_path):
    lab.keep_only("a")
    hangs, out = lab.will_hang("a"), tmp_path / "out"
    sweep = lab.sweep(write_plan(tmp_path, models=[scripted_ir], **HANGING), out)
    wait_until(hangs)
    lab.hosts["a"].descendants()[0].terminate()
    (failed,) = found(sweep.result(exit_code=1), "host-failed")
    assert "its sweep exited" in failed["message"]
    assert lab.hosts["a"].said.endswith("leave this machine alone.\nIdle.\n")


def test_a_plan_that_every_host_refuses_leaves_no_folder(lab, scripted_ir, tmp_path):
    lab.keep_only("a")
    with pytest.raises(InputError, match=r'no host can run a case.*no device "TPU"'):
        on_fleet(lab, tmp_path / "out", models=[scripted_ir], device="TPU")
    with pytest.raises(InputError, match="on a: CPU has no property NONSENSE"):
        on_fleet(lab, tmp_path / "out", models=[scripted_ir], set={"NONSENSE": 1})
    lab.keep_only()
    with pytest.raises(InputError, match="0 of 1 host joined"):
        on_fleet(lab, tmp_path / "out", models=[scripted_ir])
    assert not (tmp_path / "out").exists()
