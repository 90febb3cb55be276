"""The probe, a model's footprint, and the shares that follow from them."""

import json

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.features.devices.run import with_limits
from ovbench.models.gguf.model import read_gguf
from ovbench.models.inspect import inspect_ir
from ovbench.report.contents import Report
from ovbench.report.markdown import summary_markdown
from ovbench.schema.case import Speculation
from ovbench.schema.machine import Limits
from ovbench.schema.model import Footprint
from tests import builders
from tests.commands import ovbench, ovbench_json

LIMITS = Limits(
    device="CPU",
    threads=4,
    bandwidth_gb_s=40,
    float_gflop_s=500,
    quantized_gflop_s=1000,
    cache_bytes=32 * 2**20,
    measured_at="2026-01-01",
)


def analysed(*, limits=(LIMITS,), weights="int8", footprint=None, batch=1, input_tokens=200, **settings):
    """100 tokens/s, and 2,000 of the prompt."""
    work = Footprint(**{"bytes_per_token": 10**8, "layer_parameters": 10**8} | (footprint or {}))
    case = builders.case(**{"threads": 4} | settings)
    case = case.model_copy(
        update={"model": case.model.model_copy(update={"footprint": work, "weights": weights})}
    )
    entry = (case, builders.workload(batch=batch), builders.generation(input_tokens=input_tokens))
    return analyse(builders.stored([entry], host=builders.HOST.model_copy(update={"limits": limits})))


@pytest.mark.parametrize(
    ("settings", "shares", "reason"),
    [
        ({}, (0.25, 0.4), None),
        ({"weights": "fp16"}, (0.25, 0.8), None),
        ({"weights": "q4_k_m"}, (None, 0.4), "converts these weights"),
        ({"batch": 2}, (0.25, 0.8), None),
        ({"footprint": {"has_experts": True}}, (None, None), "mixture of experts"),
        ({"footprint": {"bytes_per_token": 5 * 10**7}}, (None, 0.4), "fits in the processor's cache"),
        ({"speculation": Speculation(tokens=5, lookup_ngram=3)}, (None, 0.4), "speculative decoding"),
        ({"input_tokens": 20}, (0.25, None), "under 128 tokens"),
        ({"threads": 2}, (None, None), "--threads 2"),
        ({"device": "GPU", "threads": None}, (None, None), "not probed"),
    ],
)
def test_shares_and_why_there_are_none(settings, shares, reason):
    result = analysed(**settings)
    (row,) = result.rows
    assert (row["bandwidth_share"], row["compute_share"]) == pytest.approx(shares)
    legend = next(one.legend for one in Report(result).sections if one.title == "Distance from the limit")
    assert reason in legend.partition("No share where")[2] if reason else "No share" not in legend


def test_a_report_shows_them_only_for_a_probed_host():
    assert "| 10.0 | 25% | 400.0 | 40% |" in summary_markdown(Report(analysed()))
    unprobed = analysed(limits=())
    assert (unprobed.rows[0]["weights_gb_s"], unprobed.rows[0]["bandwidth_share"]) == (10, None)
    assert "Distance" not in summary_markdown(Report(unprobed))


def test_the_footprint_agrees_with_the_architecture(smol_ir, smol_gguf):
    parameters = 30 * (2 * 576 * 576 + 2 * 192 * 576 + 3 * 1536 * 576)
    head = 49152 * 576
    for footprint, bytes_each in (
        (inspect_ir(smol_ir, "smol").footprint, 1),
        (read_gguf(smol_gguf, "smol").footprint(), 2),
    ):
        assert footprint.layer_parameters == parameters
        assert footprint.bytes_per_token == pytest.approx(bytes_each * (parameters + head), rel=0.01)


def test_an_embedding_that_is_not_the_head_is_not_counted(tmp_path):
    import numpy as np
    import openvino as ov
    import openvino.opset13 as ops

    from ovbench.models.inspect import footprint_of
    from ovbench.models.ir import read_ir

    embedding, layer, head = (
        ops.constant(np.full(shape, value, np.float32))
        for value, shape in enumerate([(1000, 32), (32, 32), (1000, 32)])
    )
    ids = ops.parameter([1, 1], np.int64, name="input_ids")
    logits = ops.matmul(ops.matmul(ops.gather(embedding, ids, 0), layer, False, True), head, False, True)
    logits.output(0).set_names({"logits"})
    ov.save_model(ov.Model([logits], [ids]), tmp_path / "model.xml", compress_to_fp16=False)
    footprint = footprint_of(read_ir(tmp_path / "model.xml"), {"num_local_experts": 8})
    assert footprint.bytes_per_token == pytest.approx(4 * 1032 * 32, abs=16)
    assert (footprint.layer_parameters, footprint.has_experts) == (32 * 32, True)


@pytest.mark.slow
def test_a_probe_is_kept_and_stored_with_the_host_of_later_runs(run_scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("OVBENCH_CACHE", str(tmp_path / "cache"))
    run_scripted(rounds=1, repeats=1)
    limits = ovbench_json("devices", "--probe", "--threads", 1)["host"]["limits"]
    assert (limits[0]["device"], limits[0]["threads"]) == ("CPU", 1)
    assert all(limits[0][key] > 0 for key in ("bandwidth_gb_s", "float_gflop_s", "quantized_gflop_s"))
    # It is still the same host.
    assert run_scripted(rounds=1, repeats=1, resume=True).ok
    row = run_scripted("later", threads=1, input_tokens=256, prompt=[], repeats=1).rows[0]
    (host,) = json.loads((tmp_path / "later/run.json").read_text(encoding="utf-8"))["hosts"].values()
    assert host["limits"] == limits
    most = max(limits[0]["float_gflop_s"], limits[0]["quantized_gflop_s"])
    assert row["compute_share"] == pytest.approx(row["prefill_gflop_s"] / most)


@pytest.mark.parametrize("words", [["--threads", "2"], ["--probe", "--threads", "0"]])
def test_bad_threads_are_refused(words):
    done = ovbench("devices", *words)
    assert (done.returncode, "--threads" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("old_disturbed", "new_disturbed", "kept"),
    [(False, False, "new"), (False, True, "old"), (True, False, "new"), (True, True, "new")],
)
def test_a_disturbed_probe_never_replaces_a_quiet_one(old_disturbed, new_disturbed, kept):
    other = LIMITS.model_copy(update={"threads": 99})
    old = LIMITS.model_copy(update={"measured_at": "old", "disturbed": old_disturbed})
    new = LIMITS.model_copy(update={"measured_at": "new", "disturbed": new_disturbed})
    assert with_limits([other, old], new) == ({"old": old, "new": new}[kept], other)


def test_a_report_says_that_its_probe_was_disturbed():
    disturbed = analysed(limits=(LIMITS.model_copy(update={"disturbed": True}),))
    assert "beside other work" in summary_markdown(Report(disturbed))
    assert "beside other work" not in summary_markdown(Report(analysed()))
