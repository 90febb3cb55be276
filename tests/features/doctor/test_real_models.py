"""The known causes of bad output, each brought about in a copy of a real model and put to the command."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from ovbench.models.disk import hash_files
from ovbench.models.resolve import locate, materialize
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from ovbench.worker.supervisor import Worker
from tests.features.doctor import damage
from tests.features.doctor.test_families import quick
from tests.tiny_models import SMOL

DISTILGPT2 = "distilbert/distilgpt2"
FRANCE = "What is the capital of France?"
# As in an install without the export extra.
_CORE_ONLY = "import sys; sys.modules.update(torch=None, transformers=None, openvino=None); "
_MAIN = "from ovbench.cli.main import main; raise SystemExit(main())"


def ovbench(*words: object, cwd: Path | None = None, core: bool = False) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", _CORE_ONLY * core + _MAIN, *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=cwd, check=False)


def doctor(*words: object, **options: Any) -> tuple[int, dict[str, Any]]:
    done = ovbench("doctor", *words, "--json", **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def codes(report: dict[str, Any]) -> list[str]:
    return [f"{finding['severity']} {finding['code']}" for finding in report["findings"]]


def contents(folder: Path) -> str:
    return hash_files(folder, sorted(path.name for path in folder.iterdir()))


@pytest.fixture
def copy(smol_ir: Path, tmp_path: Path) -> Path:
    return damage.copy_of(smol_ir, tmp_path / "my model")


def wrong_eos(folder: Path) -> None:
    damage.set_eos(folder, "<|endoftext|>", 0)


def swapped_markers(folder: Path) -> None:
    damage.swap_ids(folder, "<|im_start|>", "<|im_end|>")


def doubled_bos(folder: Path) -> None:
    damage.set_template(folder, "{{ bos_token }}" + damage.own_template(folder))


def hot_sampling(folder: Path) -> None:
    damage.edit_json(folder / "generation_config.json", do_sample=True, temperature=2.0)


def one_nan(folder: Path) -> None:
    damage.edit_weights(folder, "layers.9.mlp.up_proj*/scale", lambda values: values.put(5, np.nan))


@pytest.mark.parametrize(
    ("spoil", "expected", "cure"),
    [
        (wrong_eos, "error end-token-not-stop", "stop set"),
        (lambda folder: damage.set_template(folder, None), "error no-chat-template", "template"),
        (lambda folder: damage.set_template(folder, damage.INST), "error wrong-chat-template", "template"),
        (doubled_bos, "warning double-bos", None),
        (hot_sampling, "warning sampling-defaults", "sampler"),
        (one_nan, "error broken-weights", None),
    ],
    ids=["eos", "no template", "foreign template", "bos", "sampling", "nan"],
)
def test_a_fault_is_the_only_finding(
    copy: Path, spoil: Callable[[Path], None], expected: str, cure: str | None
) -> None:
    spoil(copy)
    status, report = doctor(copy, core=True)
    assert codes(report) == [expected]
    assert status == expected.startswith("error")
    cured = [experiment for experiment in report["experiments"] if experiment["cured"]]
    assert [experiment["name"] for experiment in cured] == ([cure] if cure else [])
    assert all("Paris" in one["after"] and one["before"] != one["after"] for one in cured)


def test_a_healthy_model_gets_a_clean_bill_and_the_forced_length_explained(smol_ir: Path) -> None:
    done = ovbench("doctor", smol_ir, "-p", FRANCE, core=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[0].endswith("no fault found")
    assert [
        line for line in done.stdout.splitlines() if line.startswith(("error", "warning", "info", "failed"))
    ] == ["info: forced-length"]
    assert "ends at token 8" in " ".join(done.stdout.split())


@pytest.mark.usefixtures("smol_hf")
def test_int4_against_an_export_of_its_source() -> None:
    reference = materialize(locate(SMOL), Recipe(weights="fp16"), Progress()).path
    status, report = doctor(SMOL, "--weights", "int4", "--reference", reference)
    assert (status, codes(report)) == (0, ["warning quantization-damage"])
    (finding,) = report["findings"]
    expected = {"perplexity_change": 0.235, "kl_mean": 0.22, "top1_agreement": 0.74}
    assert finding["evidence"] == pytest.approx(expected, abs=0.05)
    assert f"ovbench export {SMOL} --weights int8" in finding["remedy"]


@pytest.mark.slow
def test_damage_that_only_perplexity_shows(tmp_path: Path) -> None:
    folder = damage.copy_of(materialize(locate(DISTILGPT2), None, Progress()).path, tmp_path / "model")
    damage.edit_weights(folder, "wte.weight", damage.shuffle_columns)
    status, report = doctor(folder)
    assert (status, codes(report)[0]) == (1, "error broken-weights")
    assert report["findings"][0]["message"].startswith("Perplexity")


@pytest.mark.slow
def test_a_base_model_loops_by_itself_and_a_long_prompt_overflows() -> None:
    status, report = doctor(DISTILGPT2, "-p", "The meaning of life is", "-p", "word " * 1100)
    assert (status, codes(report)) == (
        1,
        ["error context-overflow", "info greedy-loop", "info no-chat-template"],
    )


def test_the_pasted_remedy_repairs_faults_that_hide_one_another(copy: Path, tmp_path: Path) -> None:
    for spoil in (doubled_bos, hot_sampling, wrong_eos, swapped_markers):
        spoil(copy)
    before = contents(copy)
    # The checks of `run` find the first of them.
    with Worker() as worker:
        first = quick(worker, copy)[0]
    status, report = doctor(*shlex.split(first.remedy.splitlines()[-1])[2:], cwd=tmp_path)

    assert codes(report) == ["error tokenizer-mismatch", "warning sampling-defaults"]
    fix = report["fix"]
    repaired = {repair["code"] for repair in fix["repairs"]}
    assert repaired == {"tokenizer-mismatch", "sampling-defaults", "end-token-not-stop", "double-bos"}
    assert (status, fix["clean"], fix["out"]) == (0, True, "my model-fixed")
    assert fix["answers"][0]["text"] == "The capital of France is Paris.<|im_end|>"
    assert contents(copy) == before


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_model.xml", "openvino_tokenizer.xml"])
def test_an_incomplete_export_is_a_finding(copy: Path, name: str) -> None:
    if "tokenizer" in name:
        (copy / name).unlink()
    else:
        damage.halve(copy / name)
    status, report = doctor(copy)
    assert (status, codes(report)) == (1, ["error incomplete-export"])
    assert name in report["findings"][0]["message"]
    assert ("--fix" in report["findings"][0]["remedy"]) == ("tokenizer" in name)
    assert {check["status"] for check in report["checks"][1:]} == {"not checked"}


def test_a_stateless_model_is_a_finding_that_fix_cannot_repair(copy: Path, tmp_path: Path) -> None:
    xml = copy / "openvino_model.xml"
    xml.write_bytes(xml.read_bytes().replace(b'type="ReadValue"', b'type="Identity"'))
    status, report = doctor(copy, "--fix", "--out", tmp_path / "out")
    assert (status, codes(report), report["fix"]) == (1, ["error stateless-model"], None)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["./no/such/folder"], "no/such/folder"),
        (["{model}", "--fix"], "--out"),
        (["{model}", "--fix", "--out", "{model}"], "not an empty folder"),
        (["{model}", "--fix", "--out", "{model}/inside"], "inside the model"),
        (["{model}", "--device", "TPU"], "no device"),
    ],
)
def test_bad_usage_is_refused(tiny_ir: Path, words: list[str], expected: str) -> None:
    done = ovbench("doctor", *(word.format(model=tiny_ir) for word in words))
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr
