"""The one record that the coordinator makes of what the hosts tell."""

from pathlib import Path

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.matching import matches_within
from ovbench.features.fleet.agent import Survey
from ovbench.features.fleet.job import Job
from ovbench.features.fleet.recorder import FleetRecorder
from ovbench.features.fleet.shares import share_of
from ovbench.runner.resume import check_same_setup
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Environment
from ovbench.schema.model import ModelInfo, Recipe
from ovbench.schema.plan import parse_plan
from ovbench.schema.record import Schedule
from ovbench.store.reader import read_store
from ovbench.store.writer import ResultWriter
from tests.builders import HOST, case, stored, timed, workload

ASKED = workload()
CASES = [case(label, threads=threads) for label in "xy" for threads in (1, 2)]


def open_recorder(folder, shared_by=(), **values):
    plan, writer = parse_plan({"models": ["m"], "rounds": 3, **values}), ResultWriter(folder)
    nothing = {key: {} for key in ("sources", "models", "adapters", "quality_files")}
    job = Job(plan=plan, workloads=[ASKED], runtime="", shared_by=shared_by, **nothing)
    return FleetRecorder(job, writer, writer.reopen(), None)


def visit(recorder, name, cases=CASES, shared_by=(), release="1", planned=CASES, reference=None, **hardware):
    """A host tells what it is, and measures these cases."""
    host, environment = (
        HOST.model_copy(update={"name": name, **hardware}),
        Environment(versions={"openvino-genai": release}),
    )
    entries = [entry for one in cases for entry in timed(one, ASKED)]
    own = stored(entries, host, environment, schedule=Schedule(rounds=3, repeats=3))
    shares = tuple(dict.fromkeys(share_of(one, shared_by) for one in planned))
    group = recorder.accept_host(name, Survey(setup=own.record, shares=shares, skipped=()))
    record = own.record.model_copy(update={"reference": reference})
    recorder.take_record(name, group, share_of(cases[0], shared_by), record)
    for trial in own.trials:
        recorder.take_trial(trial)
    return group


def compared(folder):
    matches = matches_within(analyse(read_store(folder)), None)
    return {(each.a.name, each.b.name) for each in matches}


def test_each_case_meets_itself_on_the_first_host_whoever_came_first(tmp_path):
    recorder = open_recorder(tmp_path)
    for name in "cab":
        visit(recorder, name, CASES[::2])
    assert compared(tmp_path) == {(f"{label} on a", f"{label} on {name}") for label in "xy" for name in "bc"}


def test_only_identical_hosts_share_and_no_comparison_crosses_hosts(tmp_path):
    by = ("model",)
    recorder = open_recorder(tmp_path, by)
    assert visit(recorder, "b", CASES[:2], by) == visit(recorder, "a", CASES[2:], by)
    assert recorder.unfinished() == []
    assert compared(tmp_path) == {
        ("x 1 thread on b", "x 2 threads on b"),
        ("y 1 thread on a", "y 2 threads on a"),
    }
    faster, newer = (
        visit(recorder, "c", CASES[:2], by, cpu="Other"),
        visit(recorder, "d", CASES[:2], by, release="2"),
    )
    assert recorder.unfinished() == [(faster, "model y"), (newer, "model y")]


def test_hosts_that_differ_in_more_than_hardware_are_pointed_out(tmp_path):
    def exported(content):
        model = CASES[0].model.model_copy(update={"recipe": Recipe(), "content_hash": content})
        return [CASES[0].model_copy(update={"model": model})]

    recorder = open_recorder(tmp_path)
    visit(recorder, "a", exported("abc"))
    visit(recorder, "b", exported("abc"), cpu="Other")
    assert read_store(tmp_path).record.findings == ()
    visit(recorder, "c", exported("def"), release="2")
    assert [(each.code, each.evidence) for each in read_store(tmp_path).record.findings] == [
        ("hosts-differ", {"1": ["a", "b"], "2": ["c"]}),
        ("hosts-differ", {"abc": ["a", "b"], "def": ["c"]}),
    ]


def test_shares_that_are_named_by_paths_are_not_measured_again(tmp_path):
    by, cases = ("model",), [case(str(Path.home() / folder / "int8")) for folder in "ab"]
    recorder = open_recorder(tmp_path, by)
    visit(recorder, "a", cases[:1], by, planned=cases)
    again = open_recorder(tmp_path, by)
    group = visit(again, "b", cases[1:], by, planned=cases)
    assert (again.unfinished(), again.begun_by(group, share_of(cases[0], by))) == ([], {"a"})


@pytest.mark.parametrize("key", ["json_schema", "chat_template", "prompts"])
def test_a_file_that_is_part_of_the_workloads_may_move_before_a_resume(tmp_path, key):
    visit(open_recorder(tmp_path, **{key: "old/input.json"}), "a")
    assert open_recorder(tmp_path, **{key: "new/input.json"}).unfinished() == []


def test_a_resumed_sweep_keeps_the_environments_of_its_hosts(tmp_path):
    visit(open_recorder(tmp_path, python="old/venv"), "a")
    with pytest.raises(InputError, match="other settings"):
        open_recorder(tmp_path, python="new/venv")


def test_the_reference_of_an_embedding_model_is_stored_and_not_held_against_another_hosts_export(tmp_path):
    recorder = open_recorder(tmp_path)
    exports = {name: ModelInfo(source="org/big", name="big", content_hash=name) for name in "ab"}
    for name, export in exports.items():
        visit(recorder, name, reference=export)
    assert read_store(tmp_path).record.reference == exports["a"]
    assert open_recorder(tmp_path).earlier("b", "").record.reference is None


def test_what_a_resumed_sweep_may_change(tmp_path):
    visit(open_recorder(tmp_path), "a")
    assert open_recorder(tmp_path).unfinished() == []
    longer = open_recorder(tmp_path, rounds=4)
    assert longer.unfinished() == [("a", "")]
    assert (longer.earlier("a", "").record.schedule.rounds, len(longer.earlier("a", "").trials)) == (4, 24)
    for change, cause in (({"rounds": 2}, "only be added"), ({"shared_by": ("model",)}, "another --share")):
        with pytest.raises(InputError, match=cause):
            open_recorder(tmp_path, **change)
    with pytest.raises(InputError, match="openvino-genai was 1 and is 2"):
        visit(open_recorder(tmp_path), "a", release="2")
    record = read_store(tmp_path).record
    with pytest.raises(InputError, match="made by a fleet"):
        check_same_setup(record, record)
