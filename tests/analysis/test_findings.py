import pytest

from ovbench.analysis.analyse import analyse
from ovbench.schema.address import SERVER_DEVICE
from ovbench.schema.case import Case
from ovbench.schema.description import Description
from ovbench.schema.model import ModelInfo
from ovbench.schema.trial import Failure, Process
from tests.builders import case, generation, output, stored, workload


@pytest.mark.parametrize(
    ("raw", "template", "forced", "broken"),
    [
        (True, "{{ messages }}", "more words", False),
        (True, "{{ messages }}", "", True),
        (True, None, "more words", True),
        (False, "{{ messages }}", "more words", True),
    ],
)
def test_a_chat_model_that_ends_at_once_on_bare_text_is_not_broken(raw, template, forced, broken):
    written = output(tuple(range(20, 28)), 1, forced).model_copy(update={"answer": ""})
    loaded = {"process": Process(load_s=1, description=Description(backend="genai", chat_template=template))}
    asked = workload(mode="fixed", max_new_tokens=8, formatting={"raw": raw})
    findings = analyse(stored([(case(), asked, generation(outputs=[written]), loaded)])).findings
    assert ("broken-output" in [finding.code for finding in findings]) == broken


@pytest.mark.parametrize(
    ("device", "computes_in", "reported", "real", "severity"),
    [
        ("CPU", "bf16", "f32", "bf16", "warning"),
        ("CPU", "bf16", "f16", "bf16", "info"),
        ("CPU", "bf16", "u8", "u8", None),
        ("CPU", "f32", "bf16", "f32", "warning"),
        ("CPU", "f32", "f16", "f16", None),
        ("GPU.0", "f32", "bf16", "bf16", None),
    ],
)
def test_a_cpu_keeps_a_float_cache_as_it_computes(device, computes_in, reported, real, severity):
    cache = {"KV_CACHE_PRECISION": reported}
    effective = cache | {"INFERENCE_PRECISION_HINT": computes_in}
    ran = Description(backend="genai", execution_devices=(device,), effective=effective)
    unasked, asked = (
        analyse(stored([(one, workload(), generation(), {"process": Process(load_s=1, description=ran)})]))
        for one in (case(), case(properties=cache))
    )
    assert unasked.rows[0]["kv_precision"] == real
    told = [(one.severity, one.evidence["used"]) for one in asked.findings if one.code == "setting-changed"]
    assert told == [(severity, real)] * bool(severity)


@pytest.mark.parametrize(
    ("model_format", "device", "cause", "remedy"),
    [
        ("ir", "CPU", "crash", "Check that memory did not run out."),
        (
            "ir",
            "GPU",
            "crash",
            "Check that memory did not run out. Check the device's driver, and try --device CPU.",
        ),
        ("server", SERVER_DEVICE, "crash", "Check that memory did not run out."),
        ("server", SERVER_DEVICE, "error", "See the server's log. Nothing was retried."),
    ],
)
def test_only_a_device_that_we_chose_gets_advice_about_its_driver(model_format, device, cause, remedy):
    model = ModelInfo(source="http://localhost:8000", name="m", format=model_format)
    failing = Case(label="m", model=model, device=device)
    failure = Failure(cause=cause, stage="generate", message="gone")
    findings = analyse(stored([(failing, workload(), failure)])).findings
    assert [finding.remedy for finding in findings if finding.code == "case-failed"] == [remedy]
