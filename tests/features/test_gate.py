"""The one gate of `compare` and `history` fails closed."""

import json
import re
from pathlib import Path

import pytest

from ovbench.cli.main import main
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure, Transcription
from tests.builders import HOST, case, generation, save, stored, timed, workload
from tests.features.nights import save_night

GATE = ("--fail-slower", "5%")
FLAT = [100, 101, 99, 100.5, 99.5, 100]
CRASH = Failure(cause="crash", stage="generate", message="the worker died")
SAID = "one two three four five six red green blue black white grey dog cat"
MINUTE = 1 / 24 / 60


def typed(source):
    """A case as `run SOURCE` makes it, which is labelled by the folder's name."""
    name = Path(source).name
    return Case(label=name, model=ModelInfo(source=source, name=name, weights="int8", content_hash=source))


def runner(name):
    return HOST.model_copy(update={"name": name})


def failed_cases(printed):
    return [failure["case"] for failure in printed["gate"]["failures"]]


def heard(text):
    whisper = case().model_copy(update={"model": case().model.model_copy(update={"kind": "speech"})})
    payload = Transcription(calls_ms=(500,), audio_s=10, text=text, step_times_ms=(100, 110))
    return [(whisper, workload(transcript=SAID), payload)]


def answered(text):
    prompt = Prompt(id="p1", turns=("Hello",), json_schema='{"type": "object"}')
    return [(case(), Workload(prompt=prompt), generation(text=text, end=8))]


def test_a_newest_night_that_crashed_fails(history, tmp_path):
    history(speeds=FLAT)
    save_night(tmp_path, 6, entries=[(case(), workload(), CRASH)])
    code, printed = history(*GATE)
    assert (code, printed["gate"]["trials_failed"]) == (1, True)
    save_night(tmp_path, 7)
    assert history(*GATE)[0] == 0


def test_a_crash_is_not_hidden_by_a_later_result_of_another_case(history, tmp_path):
    history(speeds=FLAT)
    save_night(tmp_path, 6, entries=[(case(), workload(), CRASH)])
    save_night(tmp_path, 7, one=case("other"))
    assert history(*GATE)[0] == 1


def test_a_crash_is_not_hidden_by_other_work_of_the_same_case(history, tmp_path):
    long = workload("long", "A long prompt")
    history(speeds=FLAT)
    save_night(tmp_path, 6, entries=[(case(), long, CRASH)])
    save_night(tmp_path, 7)
    assert history(*GATE)[0] == 1
    save_night(tmp_path, 8, entries=timed(case(), long))
    assert history(*GATE)[0] == 0


@pytest.mark.parametrize("later", [[60, 50], [60, 40, *FLAT, 75]])
def test_slow_nights_do_not_pass_for_noise(history, later):
    assert history(*GATE, speeds=[*FLAT, *later])[0] == 1


@pytest.mark.parametrize("nights", [1, 2, 3, 4, 8])
def test_a_slowdown_right_after_the_seeding_fails_every_night(history, tmp_path, nights):
    for number, tok_s in enumerate(FLAT):
        save_night(tmp_path, number * MINUTE, tok_s, name=f"seed-{number}")
    for night in range(1, nights + 1):
        save_night(tmp_path, night, 50 + night % 3)
    assert history(*GATE)[0] == 1


@pytest.mark.parametrize("speeds", [[100, 101, 99, 67, 50], [100, 101, 99, 100, 77, 50]])
def test_a_regression_that_grows_still_fails(history, speeds):
    assert history(*GATE, speeds=speeds)[0] == 1


def test_two_models_on_alternate_nights_are_a_young_history(history, tmp_path):
    for night in range(6):
        save_night(tmp_path, night, one=typed("ab"[night % 2]))
    code, printed = history(*GATE)
    assert (code, printed["gate"]["judged"]) == (0, [])


def test_retiring_a_case_spares_its_successor_of_the_same_label(history, tmp_path):
    history(speeds=FLAT)
    for night, tok_s in enumerate([*FLAT, 50], 10):
        save_night(tmp_path, night, tok_s, case(threads=1))
    assert failed_cases(history(*GATE, "--retire", "m")[1]) == ["m 1 thread"]


def test_a_prompt_that_a_changed_command_dropped_is_missing(history, tmp_path):
    for night in range(6):
        prompts = ["kept", "dropped"] if night < 5 else ["kept"]
        entries = [entry for text in prompts for entry in timed(case(), workload(text, text))]
        save_night(tmp_path, night, entries=entries, plan=Plan(models="m", prompt=prompts))
    code, printed = history(*GATE)
    assert (code, 'for "dropped"' in printed["gate"]["reasons"][0]) == (1, True)


@pytest.mark.parametrize("later", [[60], [90, 91, 90, 80, 81, 80, 70, 71, 70]])
def test_the_since_that_a_failure_shows_accepts_it(history, tmp_path, capsys, later):
    history(speeds=[*FLAT, *later])
    assert main(["history", str(tmp_path), *GATE]) == 1
    (since,) = re.findall(
        r"night-\d+", capsys.readouterr().out.partition("To accept that")[2].replace("\n", "")
    )
    assert history(*GATE, "--since", since)[0] == 0


def test_a_slowdown_past_a_narrow_limit_is_not_called_the_same(tmp_path, capsys):
    a, b = (
        save(stored(timed(case(), workload(), tok_s, noise=0)), tmp_path / str(tok_s)) for tok_s in (100, 97)
    )
    assert main(["compare", str(a), str(b), "--fail-slower", "2%", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["comparisons"][0]["verdict"] == "slower"


def test_a_fast_first_result_leaves_a_pass_undecided(history):
    code, printed = history(*GATE, speeds=[200, *FLAT])
    assert (code, printed["gate"]["decided"]) == (0, False)


def test_a_copy_from_before_a_resume_does_not_stand_for_the_run(history, tmp_path):
    history(speeds=FLAT)
    save_night(
        tmp_path, 6, name="a-backup", entries=timed(case(), workload(), rounds=1, repeats=1), status="running"
    )
    save_night(tmp_path, 6)
    code, printed = history(*GATE)
    assert (code, Path(printed["results"][-1]).name, len(printed["results"])) == (0, "night-06", 7)


@pytest.mark.parametrize("names", [range(8), [0, 1, 2, 3, 4, 5, 6, 2]])
def test_a_job_may_cross_midnight_and_a_runners_name_may_come_again(history, tmp_path, names):
    for night, (name, tok_s) in enumerate(zip(names, [*FLAT, 100, 50], strict=True), 1):
        for number, minutes in enumerate((-5, 5)):
            entries = timed(case(), workload(text=f"Prompt {number}"), tok_s, noise=0)
            place = {"name": f"{night}-{number}", "host": runner(f"runner-{name}")}
            save_night(tmp_path, night + minutes * MINUTE, entries=entries, **place)
    assert history(*GATE)[0] == 1


@pytest.mark.parametrize(("also_ran_alone", "expected"), [(False, 1), (True, 0)])
def test_a_model_that_was_dropped_from_a_command_is_missing(history, tmp_path, also_ran_alone, expected):
    def run(night, labels):
        entries = [entry for label in labels for entry in timed(typed(label), workload())]
        save_night(tmp_path, night, entries=entries, plan=Plan(models=list(labels)))

    run(0, "a" if also_ran_alone else "ab")
    for night in range(1, 6):
        run(night, "ab")
    run(6, "a")
    code, printed = history(*GATE)
    assert code == expected
    assert ("TTFT of b on bench-1 (as of 2026-03-06)" in printed["gate"]["judged"]) == also_ran_alone


def test_compare_is_not_decided_while_one_prompt_may_be_slow_or_for_one_run_twice(tmp_path):
    def result(name, doubtful_tok_s, other_tok_s):
        entries = timed(case(), workload("doubtful", "Hm"), doubtful_tok_s, rounds=4, noise=0.2)
        for number in range(20):
            entries += timed(
                case(), workload(f"p{number}", f"Hi {number}"), other_tok_s, rounds=4, noise=0.001
            )
        return str(save(stored(entries), tmp_path / name))

    a, b = result("a", 100, 100), result("b", 80, 108)
    for sides in ((a, b), (a, a)):
        assert main(["compare", *sides, *GATE]) == 0
        assert main(["compare", *sides, *GATE, "--require-decided"]) == 1


def test_renamed_hosts_meet_those_with_their_processor(tmp_path):
    def fleet(name):
        parts = []
        for cpu, tok_s in (("Xeon", 100), ("Atom", 50)):
            host = HOST.model_copy(update={"name": f"{name}-{cpu}", "cpu": cpu})
            entries = [
                (*entry, fields | {"process_id": cpu + fields["process_id"]})
                for *entry, fields in timed(case(), workload(), tok_s)
            ]
            parts.append(stored(entries, host))
        first, second = parts
        record = first.record.model_copy(update={"hosts": first.record.hosts | second.record.hosts})
        return str(save(Stored(record, first.trials + second.trials), tmp_path / name))

    assert main(["compare", fleet("old"), fleet("new"), *GATE]) == 0


def test_a_night_that_broke_off_before_its_first_trial_fails(history, tmp_path):
    history(speeds=FLAT)
    (save_night(tmp_path, 6, status="running") / "trials.jsonl").write_text("")
    assert history(*GATE)[0] == 1


def test_a_series_is_judged_whatever_its_rhythm(history, tmp_path):
    for number, tok_s in enumerate(FLAT):
        save_night(tmp_path, number * MINUTE, tok_s, typed("a"), name=f"seed-{number}")
    for night in (1, 2):
        save_night(tmp_path, night, 50, typed("a"), name=f"a-{night}")
        save_night(tmp_path, night + 30 * MINUTE, 100, typed("b"), name=f"b-{night}")
    code, printed = history(*GATE)
    assert (code, failed_cases(printed)) == (1, ["a"])
    assert {left_out["reason"] for left_out in printed["gate"]["not_judged"]} == {
        "it has fewer than 4 results"
    }


def test_a_runner_with_a_new_name_for_each_job_is_one_machine(history, tmp_path):
    for number, tok_s in enumerate(FLAT):
        save_night(tmp_path, number * MINUTE, tok_s, typed("a"), name=f"seed-{number}", host=runner("first"))
    for night, tok_s in enumerate([100, 50], 1):
        host = runner(f"runner-{night}")
        save_night(tmp_path, night, tok_s, typed("a"), name=f"a-{night}", host=host)
        save_night(tmp_path, night + MINUTE, 100, typed("b"), name=f"b-{night}", host=host)
    code, printed = history(*GATE)
    assert (code, failed_cases(printed)) == (1, ["a"])


def test_two_machines_that_take_turns_on_one_day_stay_apart(history, tmp_path):
    for number, tok_s in enumerate(FLAT):
        save_night(tmp_path, 2 * number * MINUTE, tok_s, name=f"x{number}", host=runner("x"))
        save_night(tmp_path, (2 * number + 1) * MINUTE, tok_s / 2, name=f"y{number}", host=runner("y"))
    code, printed = history(*GATE)
    assert (code, len(printed["gate"]["judged"])) == (0, 4)


def test_models_in_folders_of_one_name_are_two_series(history, tmp_path):
    for night, tok_s in enumerate([*FLAT, 50]):
        save_night(tmp_path, night, 3 * tok_s, typed("A/int8"), name=f"a-{night}")
        save_night(tmp_path, night + MINUTE, 100, typed("B/int8"), name=f"b-{night}")
    code, printed = history(*GATE)
    assert (code, failed_cases(printed)) == (1, ["A/int8"])


def test_a_case_is_judged_until_the_user_retires_it(history, tmp_path):
    history(speeds=[*FLAT, 80, 81, 80])
    for night, tok_s in enumerate(FLAT, 30):
        save_night(tmp_path, night, tok_s, case("other"))
    assert history(*GATE)[0] == 1
    code, printed = history(*GATE, "--retire", "other", "--retire", "mistyped")
    assert (code, failed_cases(printed)) == (1, ["m"])
    code, printed = history(*GATE, "--retire", "m on bench-1", "--require-decided")
    assert (code, printed["gate"]["not_judged"]) == (
        0,
        [{"series": "m on bench-1", "reason": "it is retired"}],
    )
    assert printed["gate"]["judged"] == ["decode speed of other on bench-1", "TTFT of other on bench-1"]


def test_a_case_that_its_command_no_longer_gives_fails(history, tmp_path):
    plan = Plan(models=["a", "b"])
    for night, tok_s in enumerate(FLAT):
        labels = "ab" if night < 5 else "a"
        entries = [entry for label in labels for entry in timed(typed(label), workload(), tok_s)]
        save_night(tmp_path, night, entries=entries, plan=plan)
    code, printed = history(*GATE)
    assert (code, "There is no decode speed of b" in printed["gate"]["reasons"][0]) == (1, True)
    assert history(*GATE, "--retire", "b")[0] == 0


def test_a_history_that_is_too_short_passes_unless_it_has_to_decide(history):
    code, printed = history(*GATE, speeds=FLAT[:3])
    assert (code, printed["gate"]["decided"], printed["gate"]["judged"]) == (0, False, [])
    assert len(printed["gate"]["not_judged"]) == 2
    assert history(*GATE, "--require-decided")[0] == 1


def test_a_long_history_in_which_nothing_can_be_judged_fails(history, tmp_path):
    for night in range(5):
        save_night(tmp_path, night, one=typed(f"build-{night}/model"))
    code, printed = history(*GATE)
    assert (code, printed["gate"]["reasons"]) == (1, ["Nothing could be judged."])


def test_a_result_that_cannot_be_read_fails_until_its_command_has_run_again(history, tmp_path):
    plan = Plan(models="m")
    for night, tok_s in enumerate(FLAT):
        newest = save_night(tmp_path, night, tok_s, plan=plan)
    (newest / "trials.jsonl").write_text("damaged\n" * 3)
    assert history(*GATE)[0] == 1
    save_night(tmp_path, 6, plan=plan)
    assert history(*GATE)[0] == 0


def test_history_finds_results_wherever_list_does(tmp_path, monkeypatch, capsys):
    (tmp_path / "work/results").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    for night, tok_s in enumerate(FLAT):
        save_night(Path("results") if night % 2 else Path(), night, tok_s)
    Path("results/linked").symlink_to(save_night(tmp_path / "elsewhere", 6, 50))
    if not Path("results/linked").is_symlink():
        pytest.skip("Wine makes no symbolic links")
    Path("results/back").symlink_to(tmp_path / "work")
    main(["list", "--json"])
    listed = [result["folder"] for result in json.loads(capsys.readouterr().out)["results"]]
    for place in ([], ["."]):
        assert main(["history", *place, *GATE, "--json"]) == 1
        assert json.loads(capsys.readouterr().out)["results"] == listed


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        (heard(SAID.replace("cat", "hat")), heard("thank you all"), "word error rate went from"),
        (answered("{}"), answered("no"), "valid answers went from 100% to 0%"),
        (
            [(case(), workload(), generation())],
            [(case(), workload(), generation(ids=(0,) * 40, text="!" * 40))],
            "it has broken-output",
        ),
    ],
)
def test_output_that_became_wrong_fails_both_commands(history, tmp_path, capsys, right, wrong, reason):
    a, b = save_night(tmp_path, 0, entries=right), save_night(tmp_path, 1, entries=wrong)
    assert main(["compare", str(b), str(a), *GATE]) == 0
    capsys.readouterr()
    assert main(["compare", str(a), str(b), *GATE, "--json"]) == 1
    gates = [json.loads(capsys.readouterr().out)["gate"], history(*GATE)[1]["gate"]]
    for gate in gates:
        assert (gate["passed"], gate["output_broke"], reason in gate["reasons"][0]) == (False, True, True)


def test_the_gate_claims_no_more_than_the_table(tmp_path, capsys):
    a = save(stored(timed(case(), workload(), 100, noise=0.3)), tmp_path / "a")
    b = save(stored(timed(case(), workload(), 80, noise=0.3)), tmp_path / "b")
    assert main(["compare", str(a), str(b), *GATE, "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed["comparisons"][0]["verdict"] == "inconclusive"
    (reason,) = printed["gate"]["reasons"]
    assert 'the verdict is "inconclusive"' in reason
    assert "slower" not in reason
