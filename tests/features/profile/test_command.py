"""The `profile` command that `compare` and `history` print for a slowdown."""

import json
import re

import pytest

from ovbench.cli.main import main
from ovbench.schema.case import Speculation
from ovbench.schema.description import Description
from ovbench.schema.machine import Environment
from ovbench.schema.model import Recipe
from ovbench.schema.plan import Plan
from ovbench.schema.trial import Process
from tests.builders import case, save, stored, timed, workload
from tests.features.nights import save_night

PLAN = Plan(models=["org/m"])
LOADED = Process(
    load_s=1,
    description=Description(backend="", threads=8, effective={"DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}),
)


def entries(one, tok_s, asked=None, **fields):
    measured = timed(one, asked or workload(), tok_s, noise=0.001, **fields)
    return [(*entry[:3], entry[3] | {"process": LOADED}) for entry in measured]


def with_model(**changes):
    return case().model_copy(update={"model": case().model.model_copy(update=changes)})


def exported(weights):
    return with_model(weights=weights, recipe=Recipe(weights=weights), content_hash=weights)


@pytest.fixture
def compared(tmp_path, capsys):
    def run(all_entries, plan=PLAN, words=("--json",)):
        folder = save(stored(all_entries, plan=plan), tmp_path / "out")
        assert main(["compare", str(folder), *words]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed)["pairs"][0]["profile_command"] if words else printed

    return run


@pytest.mark.parametrize(
    ("a", "b", "plan", "words"),
    [
        (case(), with_model(source="org/n", content_hash="n"), {}, "org/m org/n"),
        (case(threads=4), case(threads=2), {}, "org/m --threads 4,2"),
        (case(), case(threads=2), {}, "org/m --threads 8,2"),
        (case(device="GPU"), case(), {}, "org/m --device GPU,CPU"),
        (
            case(properties={"ENABLE_CPU_PINNING": True}),
            case(properties={"ENABLE_CPU_PINNING": True, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}),
            {},
            "org/m --pinning on --set DYNAMIC_QUANTIZATION_GROUP_SIZE=32,0",
        ),
        (
            exported("int4"),
            exported("int8"),
            {"weights": ["int4", "int8"], "group_size": 32, "random_weights": True},
            "org/m --weights int4,int8 --group-size 32 --random-weights",
        ),
        (
            case(python="old"),
            case(python="new"),
            {"python": ["old=envs/a", "new=current"]},
            "org/m --python old=envs/a,new=current",
        ),
    ],
)
def test_compare_gives_the_command_for_both_sides(compared, a, b, plan, words):
    command = compared(entries(a, 100) + entries(b, 70), Plan(models=["org/m"], **plan))
    assert command.replace('"', "") == f"ovbench profile {words} --input-tokens 50"


def test_it_has_the_length_and_the_batch_that_lost_most(compared):
    long = workload("long", "Hello again", batch=4)
    a = entries(case(threads=4), 100) + entries(case(threads=4), 100, long, input_tokens=900)
    b = entries(case(threads=2), 90) + entries(case(threads=2), 50, long, input_tokens=900)
    assert re.search(r"\n +ovbench profile .* --input-tokens 900 --batch 4\n", compared(a + b, words=()))


@pytest.mark.parametrize(
    ("b", "tok_s"),
    [
        (case(threads=2), 100),
        (case(threads=2), 150),
        (case(device="NPU"), 50),
        (case(speculation=Speculation(lookup_ngram=3, tokens=5)), 50),
    ],
)
def test_there_is_none_without_a_slowdown_that_profile_can_repeat(compared, b, tok_s):
    assert compared(entries(case(), 100) + entries(b, tok_s)) is None


@pytest.mark.parametrize(("slow_nights", "words"), [(3, ()), (1, ("--fail-slower", "5%"))])
def test_history_gives_it_for_a_step_and_for_a_failed_gate(tmp_path, history, capsys, slow_nights, words):
    for number, tok_s in enumerate([100, 101, 99, 100, 101] + [60] * slow_nights):
        release = Environment(versions={"openvino": "2026.5" if tok_s == 60 else "2026.4"})
        save_night(tmp_path, number, entries=entries(case(), tok_s), plan=PLAN, environment=release)
    (command,) = history(*words)[1]["profile_commands"]
    assert command.replace('"', "") == "ovbench profile org/m --python PYTHON_A,current --input-tokens 50"
    main(["history", str(tmp_path), *words])
    printed = " ".join(capsys.readouterr().out.split())
    assert f"has OpenVINO 2026.4 as PYTHON_A: {command}" in printed


def test_history_gives_none_for_a_gain(tmp_path, history):
    for number, tok_s in enumerate([100, 101, 99, 100, 101, 150, 150, 150]):
        save_night(tmp_path, number, entries=entries(case(), tok_s), plan=PLAN)
    printed = history()[1]
    assert (len(printed["changes"]), printed["profile_commands"]) == (1, [])
