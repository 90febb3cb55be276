"""Exports of one model in one format are told apart by how they were compressed."""

import shutil

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.matching import matches_between
from ovbench.analysis.merging import analyse_together
from ovbench.features.compare.analysis import compare
from ovbench.features.compare.gate import Criteria
from ovbench.models.inspect import inspect_ir
from ovbench.models.recipe import MANIFEST
from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.tables import case_table
from ovbench.schema.axes import case_traits
from ovbench.schema.case import Case
from ovbench.schema.model import ModelInfo, Recipe
from ovbench.schema.progress import Progress
from tests.builders import stored, timed
from tests.report.samples import FIXED


def export(label="m", **recipe):
    applied = Recipe(**{"weights": "int4", "group_size": 128, "ratio": 1.0, "symmetric": False} | recipe)
    model = ModelInfo(
        source="m", name="m", weights=applied.weights[:4], recipe=applied, content_hash=repr(applied)
    )
    return Case(label=label, model=model)


def int8(symmetric=False):
    return export(weights="int8", group_size=None, ratio=None, symmetric=symmetric)


def result(*cases):
    return stored([entry for one in cases for entry in timed(one, FIXED)])


@pytest.mark.parametrize(
    ("cases", "names"),
    [
        ([export(), export(group_size=-1)], ["m group 128", "m per channel"]),
        ([export(), export(ratio=0.8), int8()], ["m int4 ratio 1", "m int4 ratio 0.8", "m int8"]),
        ([export(), export(symmetric=True)], ["m asymmetric", "m symmetric"]),
        ([int8(), int8(symmetric=True)], ["m", "m symmetric"]),
        ([int8(), export(), export(weights="int4-npu", symmetric=True)], ["m int8", "m int4", "m int4-npu"]),
    ],
)
def test_a_name_holds_just_what_differs(cases, names):
    merged = analyse_together({str(number): result(one) for number, one in enumerate(cases)})
    assert [row["case"] for row in merged.rows] == names


def test_where_labels_tell_them_apart_the_table_says_what_differs():
    table = case_table(analyse(result(export("a"), export("b", group_size=32), int8())).rows)
    assert [cells[:2] for cells in table.cells] == [
        ["a", "int4 group 128"],
        ["b", "int4 group 32"],
        ["m", "int8"],
    ]


def differences(ones, others):
    runs = [analyse(result(*cases)) for cases in (ones, others)]
    outcomes = compare(runs, matches_between(*runs, ("A", "B")), Criteria()).pairs
    return [{key: pair for key, pair in one.differences.items() if key != "model files"} for one in outcomes]


def test_compare_names_the_difference_and_matches_like_with_like():
    assert differences([export()], [export(group_size=32, ratio=0.8)]) == [
        {"group_size": ("128", "32"), "ratio": ("1.0", "0.8")}
    ]
    both = [export(), export(group_size=32)]
    assert differences(both, both[::-1]) == [{}, {}]
    assert differences([int8(), export()], [int8(), export(group_size=32)]) == [
        {},
        {"group_size": ("128", "32")},
    ]


def test_another_tool_s_export_tells_its_own_recipe(tiny_hf, tmp_path):
    recipe = Recipe(weights="int4", group_size=16, ratio=0.8, symmetric=True)
    ours = materialize(locate(str(tiny_hf)), recipe, Progress()).path
    foreign = shutil.copytree(ours, tmp_path / "ir", ignore=shutil.ignore_patterns(MANIFEST))
    model = inspect_ir(foreign, "ir")
    assert model.recipe is None
    told = recipe.model_dump(exclude={"calibration", "preset", "protected"}) | {"compression": "plain"}
    assert case_traits(Case(label="m", model=model)).items() >= told.items()
