"""Commands that need two cases, where memory is short."""

import json
from types import SimpleNamespace

import psutil
import pytest

from ovbench.features.compare.measure import measure_in_pairs
from ovbench.runner.run import RunRequest
from ovbench.schema.errors import OvbenchError
from ovbench.schema.plan import parse_plan


@pytest.fixture
def compare(scripted_ir, scripted_runtime, tmp_path, monkeypatch):
    """The cache of 4,096 sequences takes 1.4 GiB as u8, and 4 GiB as f32."""

    def compare(available_gib, **values):
        memory = SimpleNamespace(available=available_gib * 2**30, total=2**40)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        usual = {
            "prompt": ["Hi"],
            "max_new_tokens": 2000,
            "batch": 4096,
            "mode": "eos",
            "rounds": 1,
            "repeats": 1,
        }
        plan = parse_plan({"models": str(scripted_ir), **usual, **values})
        return measure_in_pairs(RunRequest(plan, out=tmp_path / "out", runtime=scripted_runtime))

    return compare


@pytest.mark.parametrize(("available_gib", "alternated"), [(2, False), (4, True)])
def test_cases_take_turns_only_where_both_caches_fit(compare, available_gib, alternated):
    folder = compare(available_gib, threads=[1, 2]).folder
    assert json.loads((folder / "run.json").read_text())["schedule"]["alternated"] is alternated


def test_a_side_that_does_not_fit_ends_a_comparison_before_it_measures(compare):
    with pytest.raises(OvbenchError, match=r"nothing to compare.* KV cache 4\.0 GiB"):
        compare(2, kv_precision=["u8", "f32"])
