import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.analysis.change_points import find_levels
from ovbench.cli.main import main
from ovbench.report.charts.style import Chart
from ovbench.schema.machine import Environment
from ovbench.schema.model import Recipe
from ovbench.schema.plan import Plan
from ovbench.schema.quality import ChoiceScore, Evaluation, Score, ScoredItem, TextScore
from ovbench.schema.trial import Contention
from tests.builders import HOST, case, timed, workload
from tests.commands import ROOT
from tests.features.nights import noisy_history, save_night

FLAT = [100, 101, 99, 100.5, 99.5, 100, 101, 99]


def with_model(**changes):
    return case().model_copy(update={"model": case().model.model_copy(update=changes)})


def test_a_step_is_followed_through_new_files_releases_and_kernels(history, tmp_path):
    for number, tok_s in enumerate(FLAT):
        late = number >= 5
        save_night(
            tmp_path / f"deep/{number % 2}",
            number,
            tok_s * (0.8 if late else 1),
            with_model(content_hash=f"hash{late}", weights="fp16" if late else "int4"),
            name=f"n{9 - number}",
            environment=Environment(versions={"openvino": "2026.5" if late else "2026.4"}),
            host=HOST.model_copy(update={"os": f"Linux {number // 7}"}),
        )
    code, printed = history()
    (change,) = printed["changes"]
    assert (code, change["metric"], Path(change["first_result"]).name) == (0, "decode_tok_s", "n4")
    assert change["low"] < change["ratio"] == pytest.approx(0.8, abs=0.002)
    assert change["low"] < 0.8 < change["high"] < 0.82
    assert change["differences"] == {
        "model files": ["hashFalse", "hashTrue"],
        "weights": ["int4", "fp16"],
        "openvino": ["2026.4", "2026.5"],
    }


@pytest.mark.parametrize(
    ("later", "steps", "lasting"),
    [
        ([100, 100], 0, []),
        ([60, 100, 101], 0, []),
        ([100, 60], 0, [False]),
        ([100, 140], 0, []),
        ([80, 81, 80], 1, [True]),
        ([96.5, 96, 96.5, 96], 1, []),
        ([96.5, 96, 96.5, 96, 92, 92.5, 92, 92.5], 2, [True]),
        ([80, 81, 80, 100, 101, 100], 2, []),
        ([130, 131, 130, 110, 111, 110], 2, [True]),
    ],
)
def test_the_gate(history, later, steps, lasting):
    code, printed = history("--fail-slower", "5%", speeds=FLAT + later)
    assert [one["lasting"] for one in printed["gate"]["failures"]] == lasting
    assert (code, printed["gate"]["passed"], len(printed["changes"])) == (len(lasting), not lasting, steps)


@pytest.mark.parametrize("since", ["night-08", "2026-03-09"])
def test_since_accepts_a_step(history, since):
    assert history("--fail-slower", "5%", speeds=[*FLAT, 80, 81, 80])[0] == 1
    code, printed = history("--fail-slower", "5%", "--since", since)
    assert (code, len(printed["results"])) == (0, 3)


@pytest.mark.parametrize("apart_by", ["host", "threads", "weights"])
def test_unlike_things_are_not_one_series(history, tmp_path, apart_by):
    for number, tok_s in enumerate(FLAT):
        weights = "int4" if number >= 4 else "fp16"
        settings = {
            "host": {"host": HOST.model_copy(update={"name": weights})},
            "threads": {"one": case(threads=1 + number // 4)},
            "weights": {
                "one": with_model(recipe=Recipe(weights=weights)),
                "plan": Plan(models="m", weights=weights),
            },
        }
        save_night(tmp_path, number, tok_s * (1 + number // 4), **settings[apart_by])
    assert history()[1]["changes"] == []


def test_a_setting_of_zero_is_a_setting(history, tmp_path):
    for number, tok_s in enumerate(FLAT):
        properties = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} if number >= 4 else {}
        save_night(tmp_path, number, tok_s * (0.7 if properties else 1), case(properties=properties))
    assert history()[1]["changes"] == []


def test_a_swapped_model_is_shown_by_its_size(history, tmp_path):
    for number, tok_s in enumerate(FLAT):
        times = 3 if number >= 4 else 1
        model = with_model(content_hash=f"hash{times}", size_bytes=times * 100 * 2**20)
        save_night(tmp_path, number, tok_s / times, model)
    (change,) = history()[1]["changes"]
    assert change["differences"]["model size"] == ["100 MiB", "300 MiB"]


def test_a_noisy_night_is_named(history, tmp_path, capsys):
    history(speeds=FLAT)
    busy = {"contention": Contention(wall_s=1, own_cpu_s=1, other_cpu_s=3)}
    entries = [(*entry[:3], entry[3] | busy) for entry in timed(case(), workload(), 60, noise=0)]
    night = save_night(tmp_path, len(FLAT), entries=entries)
    code, printed = history("--fail-slower", "5%")
    assert (code, printed["noisy"]) == (1, [{"folder": str(night), "warnings": ["noisy-machine"]}])
    assert "The machine was noisy" in printed["gate"]["reasons"][0]
    main(["history", str(tmp_path)])
    assert "The machine was noisy in 1 result" in capsys.readouterr().out


def accuracy(right, items):
    answers = [int(number >= right) for number in range(items)]
    result = ChoiceScore(
        items=[ScoredItem(answer=one, log_likelihoods=(-1, -2), characters=(1, 1)) for one in answers]
    )
    return case(), Evaluation(kind="choices", name="quiz", limit=items), Score(elapsed_s=1, result=result)


@pytest.mark.parametrize(("later", "ratios"), [((10, 50), [0.5]), ((0, 50), [0.025]), ((20, 100), [])])
def test_accuracy_is_followed_on_the_same_items_and_down_to_zero(history, tmp_path, later, ratios):
    for number in range(8):
        save_night(tmp_path, number, entries=[accuracy(*(later if number >= 4 else (20, 50)))])
    assert [one["ratio"] for one in history()[1]["changes"]] == pytest.approx(ratios)


def test_a_step_in_perplexity_names_a_new_tokenizer(history, tmp_path):
    for number, tokens in enumerate("aaaabbbb"):
        log_probs = (-2.0 if tokens == "a" else -3.0,) * 9
        text = TextScore(log_probs=log_probs, scored_bytes=40, window=8, stride=4, tokens_hash=tokens)
        scored = case(), Evaluation(kind="text", name="prose"), Score(elapsed_s=1, result=text)
        save_night(tmp_path, number, entries=[scored])
    (change,) = history()[1]["changes"]
    assert (change["metric"], change["differences"]) == ("perplexity", {"tokenizer": ["a", "b"]})


def test_damaged_folders_are_named_copies_count_once_and_every_format_opens(history, tmp_path):
    shutil.copytree(ROOT / "tests/release/frozen", tmp_path / "frozen")
    # history does not follow profiles.
    frozen = sum(record.parent.name != "profile" for record in tmp_path.rglob("run.json"))
    history(speeds=FLAT)
    shutil.copytree(tmp_path / "night-00", tmp_path / "copy")
    (tmp_path / "night-01/run.json").write_text("{")
    (tmp_path / "night-02/run.json").unlink()
    code, printed = history()
    assert [Path(one["folder"]).name for one in printed["passed_over"]] == ["night-01", "night-02"]
    assert (code, len(printed["results"])) == (0, frozen + 6)


@pytest.mark.charts
def test_the_page_and_the_terminal_keep_text_as_text(tmp_path, capsys):
    for number, tok_s in enumerate([*FLAT, 80, 81]):
        save_night(tmp_path, number, tok_s, case("<b>$m$"))
    assert main(["history", str(tmp_path), "--fail-slower", "5%"]) == 1
    assert "-19.5%" in (said := capsys.readouterr().out)
    assert "To accept that: --since" in said
    page = (tmp_path / "history.html").read_text(encoding="utf-8")
    assert ("<b>" in page, page.count("<img"), "2026-03-09" in page) == (False, 1, True)


@pytest.mark.charts
@pytest.mark.parametrize(
    ("gate", "opening"),
    [(["--fail-slower", "5%"], "Gate FAILED"), (["--fail-slower", "50%"], "Gate passed"), ([], "10 results")],
)
def test_the_page_opens_with_the_gate_and_its_points_name_their_results(tmp_path, monkeypatch, gate, opening):
    drawn = []
    monkeypatch.setattr(Chart, "render", lambda chart, _: drawn.append(chart.laid_out()) or b"")
    nights = [save_night(tmp_path, number, tok_s).name for number, tok_s in enumerate([*FLAT, 80, 81])]
    main(["history", str(tmp_path), *gate])
    page = (tmp_path / "history.html").read_text(encoding="utf-8")
    assert page.partition("<h2>")[2].startswith(opening)
    assert ("No gate was applied" in page) == (not gate)
    assert sorted(text.get_text() for text in drawn[0].axes[0].texts if text.get_visible()) == nights
    assert "<td>night-09</td><td>2026-03-10 00:00</td>" in page


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "there is no result under"),
        (["--since", "tuesday"], "no result and no date"),
        (["--fail-slower", "5"], "percentage"),
        (["--out", "mine"], "would be written over"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    Path("mine/history.html").write_text("my own")
    assert main(["history", ".", *words]) == 2
    assert cause in capsys.readouterr().err


def test_steps_are_placed_rightly_and_flat_histories_are_quiet():
    nights = [random.Random(seed).randrange(5, 16) for seed in range(60)]
    found = [noisy_history(seed, step_at=night).trends.changes for seed, night in enumerate(nights)]
    places = [{one.index for one in own if one.series.metric.key == "decode_tok_s"} for own in found]
    assert sum(own == {night} for own, night in zip(places, nights, strict=True)) >= 54
    assert sum(noisy_history(seed).raises_an_alarm for seed in range(60)) <= 3


@pytest.mark.parametrize("nights", [4, 5, 8])
def test_a_short_flat_history_is_quiet_too(nights):
    assert sum(noisy_history(seed, nights=nights).raises_an_alarm for seed in range(200)) < 10


@pytest.mark.parametrize(("nights", "runs"), [(6, 2), (20, 3)])
def test_several_runs_a_night_count_as_one_sample(nights, runs):
    assert sum(noisy_history(seed, 1, nights, runs=runs).raises_an_alarm for seed in range(200)) < 10


@given(st.lists(st.floats(0.01, 1e6), min_size=1, max_size=30))
def test_levels_are_in_order_and_each_step_is_between_two(figures):
    levels = find_levels(figures, 0.05)
    places = [at for level in levels.indexes for at in level]
    assert (places, len(levels.steps)) == (sorted(set(places)), len(levels.indexes) - 1)
    assert all(step.gap.half_width > 0 for step in levels.steps)


@pytest.mark.parametrize(
    ("speeds", "noisy", "starts", "lasting"),
    [
        ([*FLAT, 80, 81], [], [8], [True]),
        ([*FLAT, 80, 81], [8], [], [False]),
        ([*FLAT, 80, 81], [9], [], [False]),
        ([*FLAT, 80, 81, 100, 101], [8], [], []),
        ([80, 81, *FLAT], [0], [], []),
        ([*FLAT, 80, 81, 80], range(11), [8], [True]),
        ([120, 121, *FLAT], [0], [2], [True]),
        # Nor does one noisy night hide the step of a short series.
        ([49.4, 49.1, 31, 48.8, 44.3, 44.5, 44.9], [2], [4], [True]),
    ],
)
def test_two_slow_results_are_no_step_if_one_was_noisy(history, tmp_path, speeds, noisy, starts, lasting):
    busy = {"contention": Contention(wall_s=1, own_cpu_s=1, other_cpu_s=3)}
    for number, tok_s in enumerate(speeds):
        entries = timed(case(), workload(), tok_s, rounds=2, repeats=1, noise=0)
        if number in noisy:
            entries = [(*entry[:3], entry[3] | busy) for entry in entries]
        save_night(tmp_path, number, entries=entries)
    _, printed = history("--fail-slower", "5%")
    assert [int(change["first_result"][-2:]) for change in printed["changes"]] == starts
    assert [failure["lasting"] for failure in printed["gate"]["failures"]] == lasting
