"""Prompts that each have their own output length are one mix of traffic."""

import csv

import pytest

from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.run import execute_load
from ovbench.runner.run import RunRequest
from ovbench.schema.case import Prompt
from ovbench.schema.errors import InputWarning
from ovbench.schema.plan import Plan

PROMPTS = [
    Prompt(id="long", turns=("one two",), max_new_tokens=7),
    Prompt(id="short", turns=("three four",), max_new_tokens=3),
]


@pytest.fixture
def load(scripted_runtime, scripted_ir, tmp_path):
    def load(**values):
        plan = Plan(models=scripted_ir, prompt=PROMPTS, mode="fixed", **values)
        request = RunRequest(plan, out=tmp_path / "out", runtime=scripted_runtime)
        return execute_load(request, LoadPlan(concurrency=2, requests=4))

    return load


def test_each_request_has_its_prompts_length(load, tmp_path):
    results = load()
    (row,) = results.rows
    assert (row["workload"], row["max_new_tokens"], row["output_tokens"]) == ("2 prompts out=3-7", None, 5)
    assert "short-output" not in row["warnings"]
    results.write_report()
    with (tmp_path / "out" / "trials.csv").open(encoding="utf-8-sig", newline="") as file:
        lengths = [(line["max_new_tokens"], line["output_tokens"]) for line in csv.DictReader(file)]
    assert lengths == [("7", "7"), ("3", "3")] * 2


def test_given_lengths_are_swept_over_the_whole_mix(load):
    with pytest.warns(InputWarning, match="replaces that of 2 prompts"):
        rows = load(max_new_tokens=[4, 6]).rows
    assert [(row["workload"], row["output_tokens"]) for row in rows] == [
        ("2 prompts out=4", 4),
        ("2 prompts out=6", 6),
    ]
