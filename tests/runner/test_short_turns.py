"""Later rounds run only the start of a long answer, and the figures stay those of the whole one."""

import functools
import itertools
import statistics

import numpy as np
import pytest

from ovbench.analysis.metrics import percentile
from ovbench.pipelines.text.streams import gaps_ms
from ovbench.pipelines.text.tables import legend
from ovbench.report.tables import trial_records
from tests.simulated.machines import calm, spells
from tests.simulated.runs import Model, run

SLOW_MODEL = Model(step_ms=22, prompt_token_ms=2)


def completed(row):
    return [reading for reading in row.short if "steps" not in reading.lost]


def test_the_time_goes_into_more_processes():
    outcome = run(calm, {"m": SLOW_MODEL})
    row = outcome.row("m", "story")
    assert (row["trials"], row["processes"], len(completed(row))) == (1, 5, 4)
    assert row["short_trials"] == 4
    assert row["output_tokens"] == 128
    assert row["tpot_ms_low"] < SLOW_MODEL.tpot_ms() < row["tpot_ms_high"] < 1.05 * row["tpot_ms"]
    assert row["e2e_ms"] == pytest.approx(row["ttft_ms"] + 127 * row["tpot_ms"], rel=0.005)
    assert outcome.seconds < 45
    assert "Each row is of 5 trials, up to 4 of them only 16 tokens long." in legend([row])


def test_an_answer_that_ends_early_is_always_whole():
    row = run(calm, {"m": SLOW_MODEL}).row("m", "author", "eos")
    assert (row["trials"], row["output_tokens"], completed(row)) == (5, 14, [])


def test_the_table_of_trials_has_short_ones_as_they_ran():
    lines = trial_records(run(calm, {"m": SLOW_MODEL}, mode="fixed").analysed)
    short = [line for line in lines if line["phase"] == "short" and line["repeat"] == 1]
    assert {line["output_tokens"] for line in short} == {16}
    assert max(line["e2e_ms"] for line in short) < 20 * 22 + 58 * 2


def test_a_cost_that_grows_after_the_start_counts_in_full():
    def slower_and_slower(steps_ms, chance, calls):
        return steps_ms * (1 + 0.004 * np.arange(len(steps_ms)))

    model = Model(22, 2, own_cost=slower_and_slower)
    truth_ms = slower_and_slower(model.steps_ms(127), None, 0).mean()
    rows = [run(calm, {"m": model}, seed, mode="fixed").row("m", "story") for seed in range(6)]
    assert all(map(completed, rows))
    assert statistics.fmean(row["tpot_ms"] for row in rows) == pytest.approx(truth_ms, rel=0.006)


def stall_at_one_token(steps_ms, chance, calls):
    steps_ms[70:71] += 100
    return steps_ms


def slow_stretch_anywhere(steps_ms, chance, calls):
    if len(steps_ms) > 100:
        steps_ms[chance.integers(100) :][:20] *= 1.17
    return steps_ms


@pytest.mark.parametrize("own_cost", [stall_at_one_token, slow_stretch_anywhere])
def test_a_model_that_runs_unevenly_gets_only_whole_trials(own_cost):
    row = run(calm, {"m": Model(22, 2, own_cost=own_cost)}).row("m", "story")
    assert (row["trials"], completed(row)) == (3, [])


@pytest.mark.parametrize("amount", [{"rounds": 4}, {"repeats": 2}, {"precision": "2%"}])
def test_an_amount_that_was_asked_for_is_one_of_whole_trials(amount):
    outcome = run(calm, {"m": SLOW_MODEL}, **amount)
    assert not any(map(completed, outcome.analysed.rows))
    assert all(row["trials"] >= row["processes"] for row in outcome.analysed.rows)


def test_the_first_gap_does_not_count_more_often_than_in_whole_trials():
    row = run(calm, {"m": SLOW_MODEL}).row("m", "story")
    gaps = [gap for sample in row.timed for gap in gaps_ms(sample.generation)]
    assert percentile(gaps, 99) > 1.5 * 22
    assert row["itl_p99_ms"] < 1.15 * 22


def test_the_interval_holds_the_doubt_of_completing():
    """The processes all share the whole trial's error, so their spread alone would hold 85% of the time."""
    wandering = functools.partial(spells, spread=0.02)
    outcomes = [run(wandering, {"m": SLOW_MODEL}, seed, mode="fixed") for seed in range(20)]
    rows = [row for outcome in outcomes for row in outcome.analysed.rows]
    assert all(map(completed, rows))
    holds = [row["tpot_ms_low"] < SLOW_MODEL.tpot_ms() < row["tpot_ms_high"] for row in rows]
    assert statistics.fmean(holds) >= 0.93


@pytest.mark.parametrize("seed", range(3))
def test_one_stall_in_the_first_step_does_not_scale_the_short_trials(seed):
    whole_trials = itertools.count(1)

    def stall_once(steps_ms, chance, calls):
        if len(steps_ms) > 100 and next(whole_trials) == 3:
            steps_ms[0] += 30
        return steps_ms

    rows = run(calm, {"m": Model(own_cost=stall_once)}, seed, mode="fixed").analysed.rows
    assert all(map(completed, rows))
    assert [row["tpot_ms"] for row in rows] == pytest.approx([Model().tpot_ms()] * 3, rel=0.03)


def test_a_model_that_is_slow_in_some_processes_is_not_given_the_speed_of_the_others():
    processes = itertools.count()
    factors = []

    def slow_in_the_second_and_fourth(steps_ms, chance, calls):
        if calls == 0:
            factors.append(1.5 if next(processes) in (1, 3) else 1)
        return steps_ms * factors[-1]

    outcome = run(calm, {"m": Model(own_cost=slow_in_the_second_and_fourth)}, mode="fixed")
    truth_ms = Model().tpot_ms() * statistics.geometric_mean(factors)
    assert outcome.row("m", "story")["tpot_ms"] == pytest.approx(truth_ms, rel=0.02)
    assert "unstable-timing" in outcome.codes
