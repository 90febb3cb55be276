"""Fitted int4 and random weights."""

import itertools
import json
import shutil

import pytest

from ovbench.features.quality.inputs import built_in_text
from ovbench.features.tune.candidates import as_settings, changes_of
from ovbench.models import cache
from ovbench.models.inspect import inspect_ir
from ovbench.models.recipe import MANIFEST, Manifest, as_options, calibration_text, with_defaults
from ovbench.models.resolve import locate
from ovbench.runner.dry_run import forecast
from ovbench.runner.run import RunRequest
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo, Recipe
from ovbench.schema.plan import parse_plan
from tests.commands import ovbench, ovbench_json
from tests.models.common import edit_config, get

METHODS = ("plain", "awq", "awq+scale", "gptq")
BRIEF = ("-p", "Hi", "--max-new-tokens", 8, "--rounds", 1, "--repeats", 1)


def test_the_cache_tells_every_recipe_apart(unexported):
    recipes = [
        Recipe(weights="int4", compression=method, calibration=text, random_weights=random)
        for method, text, random in itertools.product(METHODS, (None, "0123"), (False, True))
        if method != "plain" or not text
    ]
    source = locate(str(unexported))
    assert len({cache.request_id(source, recipe) for recipe in recipes}) == len(recipes)
    assert len({as_options(with_defaults(recipe)) for recipe in recipes}) == len(recipes)
    assert cache.request_id(source, recipes[0]) == cache.request_id(source, Recipe(weights="int4"))


def test_quality_scores_nothing_that_was_calibrated_on():
    def passages(text):
        words = text.lower().split()
        return {tuple(words[start : start + 6]) for start in range(len(words) - 5)}

    own = calibration_text(with_defaults(Recipe(weights="int4", compression="awq")), None)
    assert len(passages(own)) > 3000
    assert not passages(own) & passages(built_in_text())


def test_compression_is_an_axis_of_int4_alone(unexported, scripted_runtime, monkeypatch):
    monkeypatch.setattr("ovbench.models.cache.installed_exporter", lambda: "abcdef")
    plan = parse_plan({"models": unexported, "weights": ["int8", "int4"], "compression": ["plain", "AWQ"]})
    assert [
        (one["case"], one["compression"])
        for one in forecast(RunRequest(plan, runtime=scripted_runtime)).cases
    ] == [
        ("source int8", None),
        ("source int4 plain", "plain"),
        ("source int4 awq", "awq"),
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"compression": "awq"}, "--compression applies to int4 weights, not to int8"),
        ({"weights": "int4", "calibration": __file__}, "--calibration is the text for"),
        ({"weights": "int4", "compression": "awq", "calibration": "short.txt"}, "too few to calibrate on"),
        ({"random_weights": True, "mode": "eos"}, "only be timed in fixed mode"),
        ({"random_weights": True, "quality": True}, "only be timed in fixed mode"),
    ],
)
def test_refusals(unexported, scripted_runtime, monkeypatch, values, message):
    monkeypatch.chdir(unexported.parent)
    (unexported.parent / "short.txt").write_text("Hello", encoding="utf-8")
    with pytest.raises(InputError, match=message):
        forecast(RunRequest(parse_plan({"models": unexported, **values}), runtime=scripted_runtime))


def test_for_tune_a_fitted_int4_does_not_share_the_fate_of_a_plain_one():
    def case(**recipe):
        return Case(label="", model=ModelInfo(source="", name="", recipe=Recipe(**recipe)))

    plain, fitted = (changes_of(case(weights="int4", compression=one), case()) for one in (None, "awq+scale"))
    assert not plain <= fitted
    assert as_settings(fitted) == {"weights": "int4", "compression": "awq+scale"}


@pytest.mark.parametrize("experts", [1, 8])
def test_random_weights_are_said_and_their_text_is_not_judged(run_scripted, scripted_ir, tmp_path, experts):
    folder = shutil.copytree(scripted_ir, tmp_path / "noise")
    edit_config(folder, num_experts=experts)
    named = dict.fromkeys(("name", "hub_id", "revision", "origin", "request"), "")
    manifest = Manifest(**named, recipe=Recipe(random_weights=True))
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
    results = run_scripted(models=[str(folder), str(scripted_ir)], mode="fixed", rounds=1)
    assert [(row["random_weights"], row["repeat_4gram"] is None) for row in results.rows] == [
        (True, True),
        (False, False),
    ]
    about = [
        one
        for one in results.findings
        if results.rows[0]["id"] in one["rows"] and one["code"] != "noisy-machine"
    ]
    assert [(one["code"], one["severity"], "router" in one["message"]) for one in about] == [
        ("random-weights", "warning" if experts > 1 else "info", experts > 1)
    ]
    results.write_report()
    assert "some with random weights" in (results.folder / "report.html").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="random weights write none"):
        run_scripted(out="guess", models=[str(folder)], prompt_lookup=True)
    with pytest.raises(InputError, match="already exported, with real weights"):
        run_scripted(out="real", random_weights=True)


def test_random_weights_need_no_download_and_are_seeded(hub, tiny_hf, tiny_ir, hf_copy):
    hub.add("acme/tiny", tiny_hf)
    recipe = Recipe(random_weights=True)
    from_the_hub, _ = get("acme/tiny", recipe, random_weights=True)
    assert "model.safetensors" not in hub.downloads
    real = inspect_ir(tiny_ir, "real")
    assert from_the_hub.info.footprint.layer_parameters == real.footprint.layer_parameters
    assert from_the_hub.info.size_bytes == pytest.approx(real.size_bytes, rel=0.001)

    (hf_copy / "model.safetensors").unlink()
    (row,) = ovbench_json("run", hf_copy, "--random-weights", *BRIEF, "--out", hf_copy.parent / "out")["rows"]
    assert (row["mode"], row["output_tokens"], row["random_weights"]) == ("fixed", 8, True)
    again, _ = get(hf_copy, recipe, random_weights=True)
    weights = [(one.path / "openvino_model.bin").read_bytes() for one in (from_the_hub, again)]
    assert weights[0] == weights[1] != (tiny_ir / "openvino_model.bin").read_bytes()


def test_fitting_to_the_users_text(own_cache, tiny_hf, tmp_path):
    text = tmp_path / "mine.txt"
    text.write_text("Größere Boote liegen 12 Tage im Hafen. " * 120, encoding="utf-16")
    options = ("--weights", "int4", "--compression", "awq+scale", "--calibration", text)
    done = ovbench("run", tiny_hf, *options, *BRIEF, "--out", tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    assert "Scale Estimation (" in done.stderr
    assert {row["compression"] for row in json.loads(done.stdout)["rows"]} == {"awq+scale"}

    (entry,) = cache.entries()
    assert ovbench_json("export", tiny_hf, *options, "--group-size", 64)["path"] == str(entry.folder)
    # Without our manifest, it is as another tool's export.
    foreign = shutil.copytree(entry.folder, tmp_path / "foreign", ignore=shutil.ignore_patterns(MANIFEST))
    assert inspect_ir(foreign, "foreign").compression.compression == "awq+scale"
    with pytest.raises(InputError, match=r"with awq\+scale compression"):
        get(foreign, Recipe(weights="int4", compression="plain"))
