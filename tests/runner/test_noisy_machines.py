"""The default schedules and the analysis together, on machines whose true speeds are known."""

import functools
import itertools

import numpy as np
import pytest

from ovbench.analysis.case_summaries import summarize_cases
from ovbench.pipelines.text.streams import gaps_ms
from ovbench.report.tables import trial_records
from tests.simulated import machines
from tests.simulated.machines import MACHINES, calm
from tests.simulated.runs import TWO_LENGTHS, Model, run, run_comparison

pytestmark = pytest.mark.slow
ONE_PROMPT = {"p": (32, None)}
TPOT_MS = Model().tpot_ms()


def pooled(compared):
    decode, ttft = compared.pairs[0].pooled
    return decode, ttft


@pytest.mark.parametrize("machine", ["bursts", "unseen bursts"])
def test_bursts_are_set_aside_but_stay_stored_and_in_the_gaps(machine):
    outcome = run(MACHINES[machine], {"m": Model()})
    row = outcome.row("m", "story")
    assert row["tpot_ms"] == pytest.approx(TPOT_MS, rel=0.02)
    assert row["ttft_ms"] == pytest.approx(58, rel=0.03)
    assert row["tpot_ms_high"] < 1.05 * row["tpot_ms"]
    assert outcome.seconds < 55
    assert "noisy-machine" not in outcome.codes
    all_gaps = [gap for sample in row.timed for gap in gaps_ms(sample.generation)]
    assert 1.5 * TPOT_MS < row["itl_p99_ms"] < max(all_gaps)
    lines = [line for line in trial_records(outcome.analysed) if line["prompt_id"] == "story"]
    lines = [line for line in lines if line["mode"] == "fixed" and line["phase"] != "warm-up"]
    assert max(line["tpot_ms"] for line in lines) > 1.3 * TPOT_MS
    measured_ms = sum(line["e2e_ms"] - 1 for line in lines)
    assert row["disturbed_share"] == pytest.approx(sum(line["set_aside_ms"] for line in lines) / measured_ms)
    assert row["disturbed_share"] > 0.1


@pytest.mark.parametrize("machine", ["calm", "recorded quiet"])
def test_on_a_quiet_machine_the_figures_are_the_plain_means(machine):
    ratios = []
    for seed in range(5):
        row = run(MACHINES[machine], {"m": Model()}, seed, ONE_PROMPT).row("m")
        steps_ms = [gap for sample in row.samples for gap in gaps_ms(sample.generation)]
        waits_ms = [reading.trial.payload.step_times_ms[0] for reading in (*row.readings, *row.short)]
        ratios.append((row["tpot_ms"] / np.mean(steps_ms), row["ttft_ms"] / np.mean(waits_ms)))
    assert np.mean(ratios, axis=0) == pytest.approx([1, 1], abs=0.02)


def test_a_sweep_beside_bursts_is_decided_in_three_minutes():
    models = {"a": Model(20), "b": Model(13), "c": Model(11.5)}
    outcome = run(MACHINES["bursts"], models, prompts=TWO_LENGTHS)
    assert outcome.seconds < 175
    for summary, truth in zip(summarize_cases(outcome.analysed)[1:], (20 / 13, 20 / 11.5), strict=True):
        gain = summary.comparisons["decode_tok_s"]
        assert gain.ratio == pytest.approx(truth, rel=0.03)
        assert gain.high < gain.ratio * 1.05
        assert summary.comparisons["ttft_ms"].half_width < 0.08


def stall_at_one_token(steps_ms, chance, calls):
    steps_ms[70:71] += 300
    return steps_ms


def stalls_anywhere(steps_ms, chance, calls):
    return steps_ms + 50 * (chance.random(len(steps_ms)) < 0.05)


def slow_stretches_anywhere(steps_ms, chance, calls):
    if len(steps_ms) > 100:
        steps_ms[chance.integers(100) :][:20] *= 2.2
    return steps_ms


def slow_from_one_token_on(steps_ms, chance, calls):
    steps_ms[64:] *= 1.4
    return steps_ms


@pytest.mark.parametrize("machine", ["calm", "bursts"])
@pytest.mark.parametrize(
    "own_cost", [stall_at_one_token, stalls_anywhere, slow_stretches_anywhere, slow_from_one_token_on]
)
def test_a_cost_that_only_b_has_is_its_own(machine, own_cost):
    """Each costs a little under a fifth more."""
    b = Model(own_cost=own_cost)
    holds = []
    for seed in range(5):
        _, compared = run_comparison(
            MACHINES[machine], Model(), b, seed, prompts=ONE_PROMPT, fail_slower="5%"
        )
        decode, _ = pooled(compared)
        assert not compared.gate.passed
        is_close = decode.ratio == pytest.approx(1 / 1.19, rel=0.02)
        holds.append(decode.low < 1 / 1.19 < decode.high or is_close)
    assert sum(holds) >= 4


@pytest.mark.parametrize("seed", range(6))
def test_compare_does_not_call_b_the_same_by_dropping_its_slow_requests(seed):
    slow_requests = []

    def now_and_then(steps_ms, chance, calls):
        is_slow = len(steps_ms) > 100 and chance.random() < 0.25
        slow_requests.append(is_slow)
        return steps_ms * (2 if is_slow else 1)

    outcome, compared = run_comparison(calm, Model(), Model(own_cost=now_and_then), seed)
    assert (pooled(compared)[0].verdict == "same") == (not any(slow_requests))
    assert not any(row["disturbed_share"] for row in outcome.analysed.rows)


def test_a_stall_that_few_trials_have_is_not_lost_in_a_median():
    def in_one_trial_of_three(steps_ms, chance, calls):
        steps_ms[10:11] += 400 * (calls == 2)
        return steps_ms

    row = run(calm, {"m": Model(own_cost=in_one_trial_of_three)}, 0, ONE_PROMPT, rounds=3, mode="fixed").row(
        "m"
    )
    assert row["tpot_ms"] == pytest.approx(TPOT_MS + 400 / 127 / 3, rel=0.02)


def test_a_process_that_slows_down_for_good_is_not_disturbed():
    def after_the_first_trial(steps_ms, chance, calls):
        return steps_ms * (1.5 if calls > 1 else 1)

    model = Model(step_ms=1, own_cost=after_the_first_trial)
    row = run(calm, {"m": model}, prompts=ONE_PROMPT, rounds=3, mode="fixed").row("m")
    assert row["disturbed_share"] == 0
    assert row["tpot_ms"] == pytest.approx(model.tpot_ms() * 1.5 ** (2 / 3), rel=0.02)


def test_a_slowdown_that_lasts_with_nothing_to_blame_stays_in_the_figures():
    outcome = run(
        functools.partial(machines.busy_from, start_s=12, seen=False), {"m": Model()}, 0, ONE_PROMPT
    )
    row = outcome.row("m")
    assert row["tpot_ms"] > 1.3 * TPOT_MS
    assert row["tpot_ms_high"] > 1.1 * row["tpot_ms"]
    assert "unstable-timing" in outcome.codes


@pytest.mark.parametrize("start_s", [0, 6])
def test_a_machine_that_never_calms_down_is_named(start_s):
    outcome = run(
        functools.partial(machines.busy_from, start_s=start_s, seen=True), {"m": Model()}, 0, ONE_PROMPT
    )
    assert "noisy-machine" in outcome.codes
    if start_s:
        row = outcome.row("m")
        assert row["tpot_ms"] == pytest.approx(TPOT_MS, rel=0.04)
        assert (row["tpot_ms_low"], row["interval_basis"]) == (None, None)


def test_the_recorded_machine_that_was_hardly_calm_is_named():
    outcome = run(MACHINES["recorded disturbed"], {"m": Model()})
    (finding,) = (finding for finding in outcome.analysed.findings if finding.code == "noisy-machine")
    assert "hardly ever calm" in finding.message


@pytest.mark.parametrize("machine", ["calm", "bursts"])
@pytest.mark.parametrize(("slower", "verdict"), [(1, "same"), (1.07, "slower")])
def test_compare_ends_when_its_verdicts_stand(machine, slower, verdict):
    outcome, compared = run_comparison(MACHINES[machine], Model(), Model(13 * slower), seed=1)
    decode, ttft = pooled(compared)
    assert (decode.verdict, ttft.verdict, decode.confidence) == (verdict, "same", 0.975)
    assert outcome.seconds < 100
    # A round of whole trials had one prompt, and each prompt had at least two rounds.
    workloads = outcome.analysed.record.workloads
    whole = [trial for trial in outcome.analysed.trials if trial.phase == "measured" and trial.round <= 3]
    assert len({(trial.round, workloads[trial.workload_id].prompt.id) for trial in whole}) == 3
    assert min(row["processes"] for row in outcome.analysed.rows) >= 2
    # With two rounds and no help from the other prompts, these would reach past 100%.
    assert max(single.half_width for single in compared.pairs[0].by_prompt) < 0.4


@pytest.mark.parametrize("seed", [1, 40])
def test_a_burst_in_a_prompts_first_trial_does_not_end_a_comparison(seed):
    outcome, compared = run_comparison(MACHINES["bursts"], Model(), Model(), seed)
    assert [whole.verdict for whole in pooled(compared)] == ["same", "same"]
    assert min(row["processes"] for row in outcome.analysed.rows) >= 2


def test_compare_spends_its_budget_where_it_cannot_decide():
    outcome, compared = run_comparison(functools.partial(calm, process_spread=0.06), Model(), Model())
    assert pooled(compared)[0].verdict == "inconclusive"
    assert 110 < outcome.seconds < 122


def test_compare_decides_where_its_budget_holds_some_prompts_only_once():
    prompts = {f"p{number}": (32, None) for number in range(10)}
    outcome, compared = run_comparison(calm, Model(104), Model(104 * 1.3), prompts=prompts, max_new_tokens=16)
    assert pooled(compared)[0].verdict == "slower"
    assert min(row["processes"] for row in outcome.analysed.rows) == 1
    assert "too-few-rounds" not in {finding.code for finding in compared.findings}


def test_compare_measures_the_rounds_that_were_asked_for():
    outcome, compared = run_comparison(calm, Model(), Model(), rounds=4)
    assert {(row["processes"], row["trials"]) for row in outcome.analysed.rows} == {(4, 12)}
    assert pooled(compared)[0].confidence == 0.95


def test_compare_measures_every_prompt_however_small_its_budget():
    outcome, _ = run_comparison(calm, Model(), Model(), budget="5s")
    assert [row["trials"] for row in outcome.analysed.rows] == [1] * 12


def test_loading_overlaps_other_loading_and_never_measuring():
    outcome = run(calm, {"a": Model(), "b": Model(10, load_s=5)}, prompts=ONE_PROMPT)
    loads = [worker.loading_ms for worker in outcome.workers]
    trials = [span for worker in outcome.workers for span in worker.generating_ms]

    def overlap(first, second):
        return first[0] < second[1] and second[0] < first[1]

    assert not any(itertools.starmap(overlap, itertools.product(loads, trials)))
    assert [overlap(*loads[at : at + 2]) for at in (0, 2, 4)] == [False, True, True]
    alone_s = sorted((end - start) / 1000 for start, end in loads[:2])
    assert [outcome.row(label)["load_s"] for label in "ab"] == pytest.approx(alone_s)


def test_rows_of_the_same_work_stay_equal_beside_bursts():
    extra_trials = 0
    for seed in range(5):
        outcome = run(MACHINES["bursts"], {"m": Model()}, seed, ONE_PROMPT, max_new_tokens=16)
        fixed, eos = outcome.analysed.rows
        assert all(fixed[key] == eos[key] for key in ("trials", "ttft_ms", "tpot_ms", "disturbed_share"))
        extra_trials += fixed["trials"] - 3 * fixed["processes"]
    assert extra_trials


def test_isolated_cases_are_never_loaded_together():
    outcome = run(calm, {"a": Model(), "b": Model()}, prompts=ONE_PROMPT, isolate=True)
    for earlier, later in itertools.pairwise(outcome.workers):
        assert earlier.generating_ms[-1][1] <= later.loading_ms[0]


def test_a_quick_case_does_not_choose_the_repeats_of_a_slow_one():
    models = {"quick": Model(0.1, 0.01), "slow": Model()}
    for seed in range(3):
        outcome = run(calm, models, seed, ONE_PROMPT, isolate=True, budget="40s")
        assert outcome.analysed.record.schedule.repeats <= 3


def test_cases_take_turns():
    outcome = run(calm, {"a": Model(), "b": Model()}, mode="fixed", rounds=1, repeats=1)
    order = [trial.workload_id for trial in outcome.analysed.trials if trial.phase == "measured"]
    assert [len(list(turns)) for _, turns in itertools.groupby(order)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("step_ms", "labels", "processes", "trials"), [(13, "a", 1, 3), (13, "ab", 3, 9), (150, "a", 3, 3)]
)
def test_a_model_that_loads_for_a_minute_gets_no_more_than_the_least(step_ms, labels, processes, trials):
    outcome = run(MACHINES["bursts"], dict.fromkeys(labels, Model(step_ms, load_s=60)))
    assert {(row["processes"], row["trials"]) for row in outcome.analysed.rows} == {(processes, trials)}
    assert "short" not in {trial.phase for trial in outcome.analysed.trials}


def test_a_sweep_goes_on_a_little_where_that_would_settle_its_ranking():
    """Three rounds fill its time. Only a gap that is neither plain nor hopeless gets more."""

    def rounds(slower, seed):
        models = {"a": Model(320), "b": Model(320 * slower)}
        machine = functools.partial(calm, process_spread=0.025)
        outcome = run(machine, models, seed, mode="fixed", max_new_tokens=16)
        return outcome.analysed.record.schedule.rounds

    assert {rounds(2, seed) for seed in range(4)} == {3}
    assert {rounds(1.08, seed) for seed in range(6)} <= {3, 4, 5}
    assert max(rounds(1.08, seed) for seed in range(6)) > 3


def test_a_run_goes_on_while_its_rounds_disagree():
    outcome = run(functools.partial(calm, process_spread=0.06), {"m": Model()}, 1, ONE_PROMPT)
    assert outcome.row("m")["processes"] == 10


def test_rows_of_the_same_work_stay_equal_when_the_time_to_make_up_runs_out():
    machine = functools.partial(machines.busy_from, start_s=8, seen=True)
    fixed, eos = run(machine, {"m": Model(22, 2)}, prompts=ONE_PROMPT).analysed.rows
    for key in ("trials", "short_trials", "disturbed_share", "ttft_ms", "tpot_ms"):
        assert fixed[key] == eos[key]
