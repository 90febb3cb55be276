"""An IR whose attention is written out as plain operations runs only with SDPA, and every command says so."""

import shutil

import openvino as ov
import openvino.opset13 as ops
import pytest

from ovbench.features.doctor.run import DoctorRequest, diagnose
from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.run import execute_load
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress

REFUSAL = "unfused has no fused attention"


@pytest.fixture(scope="module")
def unfused(tiny_ir, tmp_path_factory):
    model = ov.Core().read_model(tiny_ir / "openvino_model.xml")
    for node in model.get_ordered_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            query, key, value, mask, scale = node.input_values()
            scores = ops.add(ops.multiply(ops.matmul(query, key, False, True), scale), mask)
            node.output(0).replace(ops.matmul(ops.softmax(scores, -1), value, False, False).output(0))
    folder = tmp_path_factory.mktemp("models") / "unfused"
    shutil.copytree(tiny_ir, folder, ignore=shutil.ignore_patterns("openvino_model.*"))
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    return str(folder)


def plan(model, **values):
    return parse_plan({"models": str(model), "prompt": ["Hi"], "max_new_tokens": 4, "repeats": 1, **values})


@pytest.mark.parametrize("values", [{"prefix_cache": True}, {"attention": "PA"}, {"prompt_lookup": True}])
def test_what_needs_paged_attention_is_refused(unfused, values, tmp_path):
    with pytest.raises(InputError, match=REFUSAL):
        execute(RunRequest(plan(unfused, **values), out=tmp_path / "out"))


def test_it_is_refused_as_a_draft_model_and_under_load(unfused, tiny_ir, tmp_path):
    with pytest.raises(InputError, match=REFUSAL):
        execute(RunRequest(plan(tiny_ir, draft_model=unfused), out=tmp_path / "run"))
    with pytest.raises(InputError, match=REFUSAL):
        execute_load(RunRequest(plan(unfused), out=tmp_path / "load"), LoadPlan())


def test_a_sweep_skips_those_cases_and_runs_the_rest(unfused, tmp_path):
    results = execute(
        RunRequest(plan(unfused, prefix_cache=[False, True], mode="fixed", rounds=1), out=tmp_path / "out")
    )
    assert [(row["attention"], row["prefix_cache"]) for row in results.rows] == [("SDPA", False)]
    assert {"case-skipped", "attention-fallback"} <= {finding["code"] for finding in results.findings}


def test_quality_tells_of_a_fall_back_but_not_of_sdpa_that_was_asked_for(unfused, tiny_ir, tmp_path):
    def fallbacks(out, models, **values):
        scored = parse_plan({"models": models, "speed": False, "window": 32, "limit": 1, **values})
        findings = execute(RunRequest(scored, out=tmp_path / out)).findings
        return [finding["message"] for finding in findings if finding["code"] == "attention-fallback"]

    (message,) = fallbacks("both", [unfused, str(tiny_ir)])
    assert "unfused was scored with SDPA" in message
    assert not fallbacks("asked", [unfused], attention="SDPA")


def test_doctor_names_it(unfused):
    findings = diagnose(DoctorRequest(unfused), Progress()).findings
    assert [one.severity for one in findings if one.code == "attention-fallback"] == ["warning"]
