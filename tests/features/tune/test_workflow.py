"""Whole tuning runs, with real workers and planted speeds."""

import json

import pytest

from ovbench.features.tune import tuner
from ovbench.features.tune.analysis import FEWEST_FINAL_ROUNDS
from ovbench.features.tune.conclusion import tuning_conclusion
from ovbench.features.tune.run import tune
from ovbench.report.contents import Report
from ovbench.report.results import analysis_of, read_results
from ovbench.runner.run import RunRequest
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import Aim
from tests.commands import stored_trials
from tests.features.tune.planted import RUNTIME

GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
# One value fixes a setting, so a test opens only those that it is about.
FIXED = {
    "threads": 4,
    "pinning": True,
    "attention": "PA",
    "kv_precision": "u8",
    "prompt_lookup": False,
    "set": {GROUP: 32, "ENABLE_HYPER_THREADING": False},
}
KV = {"kv_precision": ["u8", "f16"]}


@pytest.fixture
def tuned(scripted_runtime, scripted_ir, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "_MOST_FINAL_ROUNDS", FEWEST_FINAL_ROUNDS)

    def run(planted, *, goal="decode", loss="2%", resume=False, progress=None, **values):
        monkeypatch.setenv("PLANTED", json.dumps(planted))
        usual = {"models": f"m={scripted_ir}", "prompt": "one two", "max_new_tokens": 24, "budget": "1h"}
        plan, aim = parse_plan(usual | FIXED | values), Aim(goal=goal, max_quality_loss=loss)
        results = tune(
            RunRequest(
                plan, out=tmp_path / "out", resume=resume, progress=progress or Progress(), runtime=RUNTIME
            ),
            aim,
        )
        return Report(analysis_of(results)).as_json(results.folder) | {"ok": results.ok}

    return run


def outcome(shown, **settings):
    return next(one for one in shown["tuning"]["candidates"] if one["settings"] == settings)


def codes(shown):
    return {finding["code"] for finding in shown["findings"]}


def test_the_planted_winner_is_found_and_a_faster_damaged_one_rejected(tuned, tmp_path):
    planted = {
        "kv_precision=u4": {"speed": 3, "loss": 0.3},
        "kv_precision=f16": {"speed": 1.25, "loss": 0.01, "luck": 1.2},
        "threads=2": {"speed": 1.2},
    }
    shown = tuned(planted, kv_precision=["u8", "u4", "f16"], threads=[2, 4])
    tuning, gain = shown["tuning"], shown["tuning"]["gains"]["decode_tok_s"]
    assert (tuning["winner"], tuning["settings"]) == ("tuned", {"kv_precision": "f16", "threads": 2})
    assert tuning["choice"]["search_speedup"] == pytest.approx(1.8)
    assert [gain[key] for key in ("low", "speedup", "high", "defaults")] == pytest.approx([1.5] * 3 + [100])
    assert (gain["paired"], gain["rounds"]) == (True, FEWEST_FINAL_ROUNDS)
    assert tuning["choice"]["perplexity_change"] == pytest.approx(0.01, abs=1e-5)
    assert {one["rejected"] for one in tuning["candidates"] if "u4" in one["settings"].values()} == {
        "quality"
    }
    # u8 and 4 threads are what the runtime chooses anyway.
    assert tuning["space"] == 6
    assert [(row["label"], row["mode"]) for row in shown["rows"]] == [
        ("m defaults", "eos"),
        ("m tuned", "eos"),
    ]
    assert shown["rows"][1]["perplexity"] / shown["rows"][0]["perplexity"] == pytest.approx(1.01)
    assert shown["conclusion"][0].startswith("Use KV f16, 2 threads. Decode speed with it is 150 ")
    assert shown["ok"]

    read_results(tmp_path / "out").write_report()
    for name in ("report.html", "summary.md"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert "1.50 times as fast" in text
        assert "ov_genai.LLMPipeline(" in text


def test_luck_in_the_search_is_no_gain(tuned):
    shown = tuned({"kv_precision=f16": {"luck": 1.5}}, **KV)
    assert shown["tuning"]["choice"]["search_speedup"] == pytest.approx(1.5)
    assert (shown["tuning"]["winner"], shown["tuning"]["settings"]) == ("defaults", {})
    assert shown["conclusion"][0] == "The defaults are best."


def test_under_pure_noise_the_defaults_are_best(tuned):
    shown = tuned({"all": {"noise": 0.09}}, **KV)
    gain = shown["tuning"]["gains"]["decode_tok_s"]
    assert gain["low"] < 1 < gain["high"]
    assert shown["conclusion"][0].startswith("The defaults are best")


def test_a_loop_or_a_failure_cannot_win_and_does_not_fail_the_run(tuned):
    planted = {"prompt_lookup=True": {"speed": 4, "loops": True}, "kv_precision=f16": {"refused": True}}
    shown = tuned(planted, prompt_lookup=True, **KV)
    assert outcome(shown, prompt_lookup=True)["reason"] == 'its answer to "p1" loops'
    assert outcome(shown, kv_precision="f16")["rejected"] == "failed"
    assert (shown["tuning"]["winner"], shown["ok"]) == ("defaults", True)
    assert "case-failed" not in codes(shown)


def test_a_loop_in_the_final_rounds_cannot_win(tuned):
    shown = tuned({"threads=2": {"speed": 2, "loops_later": True}}, threads=[2, 4])
    assert (shown["tuning"]["winner"], shown["tuning"]["choice"]["rejected"]) == ("defaults", "degenerate")


def test_lookup_is_not_tried_where_only_loops_could_judge_it(tuned):
    shown = tuned({"prompt_lookup=True": {"speed": 4}}, prompt="loop", prompt_lookup=True)
    assert (shown["tuning"]["winner"], len(shown["tuning"]["candidates"])) == ("defaults", 1)
    assert "looping-prompts" in codes(shown)


class Interrupting(Progress):
    def __init__(self, at):
        self.at = at

    def status(self, text, done=None, total=None):
        if text.startswith(self.at):
            raise KeyboardInterrupt


def test_it_resumes_in_the_search_and_in_the_final_rounds(tuned, tmp_path):
    planted, settings = {"kv_precision=f16": {"speed": 2, "loss": 0.03}}, {"goal": "ttft", "loss": "5%", **KV}
    earlier = []
    for stop in ("scoring", "final round 3"):
        with pytest.raises(KeyboardInterrupt):
            tuned(planted, resume=True, progress=Interrupting(stop), **settings)
        assert stored_trials(tmp_path / "out")[: len(earlier)] == earlier
        earlier = stored_trials(tmp_path / "out")
        assert "incomplete-run" in {finding["code"] for finding in read_results(tmp_path / "out").findings}
    for other, problem in (({"goal": "decode"}, "--goal ttft"), ({"threads": 2}, "other settings")):
        with pytest.raises(InputError, match=problem):
            tuned(planted, resume=True, **settings | other)
    tuning = tuned(planted, resume=True, **settings)["tuning"]
    assert (tuning["winner"], tuning["gains"]["ttft_ms"]["rounds"]) == ("tuned", FEWEST_FINAL_ROUNDS)
    assert tuning["gains"]["ttft_ms"]["speedup"] == pytest.approx(2)
    later = stored_trials(tmp_path / "out")[len(earlier) :]
    assert len({trial["process_id"] for trial in later}) == 2 * (FEWEST_FINAL_ROUNDS - 2)


def test_a_spent_budget_starts_nothing_and_claims_nothing(tuned, tmp_path):
    shown = tuned({"kv_precision=f16": {"speed": 2}}, goal="throughput", budget=0.01, **KV)
    assert len({trial["process_id"] for trial in stored_trials(tmp_path / "out")}) == 1
    assert (shown["tuning"]["winner"], shown["tuning"]["python"]) == (None, None)
    assert shown["rows"][0]["batch"] == 8
    assert "budget-too-small" in codes(shown)


def test_the_budget_holds_and_leaves_room_for_the_final_rounds(tuned, tmp_path, monkeypatch):
    class Clock:
        """Each stored trial takes 5 s, but for the brief ones that only add a first token."""

        @staticmethod
        def monotonic():
            return 5.0 * sum(trial["phase"] != "short" for trial in stored_trials(tmp_path / "out"))

    monkeypatch.setattr(tuner, "time", Clock)
    tuning = tuned({"threads=2": {"speed": 2}}, threads=[1, 2, 3], pinning=[True, False], budget=130)[
        "tuning"
    ]
    assert Clock.monotonic() == tuning["spent_s"] <= 130
    assert not tuning["settled"]
    assert tuning["gains"]["decode_tok_s"]["rounds"] >= 2


def test_defaults_that_fail_end_the_run(tuned):
    shown = tuned({"all": {"refused": True}}, **KV)
    assert (shown["ok"], shown["tuning"]["winner"]) == (False, None)
    assert "case-failed" in codes(shown)


def test_an_answer_found_on_a_busy_machine_says_so(tuned, tmp_path):
    tuned({"threads=2": {"speed": 1.5}}, threads=[2, 4])
    verdict = analysis_of(read_results(tmp_path / "out")).derived["tune"]
    said = {busy: " ".join(tuning_conclusion(verdict, disturbed=busy)) for busy in (False, True)}
    assert ["For an idle machine" in said[busy] for busy in (False, True)] == [False, True]
