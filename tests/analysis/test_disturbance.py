"""What is set aside in trials that are written by hand."""

import numpy as np
import pytest

from ovbench.analysis.comparison import compare_rows
from ovbench.analysis.noise import set_aside_in_words
from ovbench.analysis.speed_rows import build_rows
from ovbench.schema.case import Case
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.record import Schedule
from ovbench.schema.trial import Contention, Memory
from tests.builders import case, generation, stored, workload

SETS_ASIDE = Schedule(repeats=3, sets_aside=True)


def trials(measured_case, steps_by_round, other_cores=0.0):
    """Other work shows in the trials that are slow."""
    entries = []
    for number, steps in enumerate(steps_by_round, start=1):
        for repeat, step_ms in enumerate(steps, start=1):
            other_cpu_s = other_cores * (step_ms > 10)
            where = {
                "round": number,
                "repeat": repeat,
                "process_id": f"{measured_case.label}{number}",
                "contention": Contention(wall_s=1, own_cpu_s=1, other_cpu_s=other_cpu_s),
            }
            entries.append((measured_case, workload(), generation(100, step_ms, tuple(range(20))), where))
    return entries


def rows(entries, schedule=SETS_ASIDE):
    return build_rows(stored(sorted(entries, key=lambda entry: entry[3]["round"]), schedule=schedule))


def test_an_earlier_result_sets_nothing_aside():
    entries = trials(case(), [[20, 20, 10], [10, 10, 10]])
    (new,), (old,) = rows(entries), rows(entries, Schedule(repeats=3))
    assert (new["tpot_ms"], new["disturbed_share"]) == pytest.approx((10, 2 * 380 / 2120))
    assert (old["tpot_ms"], old["disturbed_share"]) == pytest.approx((200**0.5, 0))


def test_a_remote_server_keeps_all_its_trials_and_their_median():
    remote = Case(label="m", model=ModelInfo(source="https://example.org", name="m", format="server"))
    (row,) = rows(trials(remote, [[20, 80, 10]]))
    assert (row["tpot_ms"], row["disturbed_share"]) == pytest.approx((20, 0))


def test_a_spell_that_lasts_for_one_case_stays_for_its_neighbour_too():
    spell = [[10, 10, 10], [20, 20, 20]]
    a, b = rows([*trials(case("a"), spell), *trials(case("b"), spell, other_cores=1)])
    assert a["tpot_ms"] == b["tpot_ms"] == pytest.approx(200**0.5)


def test_a_case_that_stalls_far_more_keeps_that_although_the_other_has_a_stall():
    a_steps = [[10, 13, 10], [10, 10, 10], [10, 10, 10]]
    a, b = rows([*trials(case("a"), a_steps), *trials(case("b"), [[20, 20, 10]] * 3)])
    assert (a["disturbed_share"], b["disturbed_share"]) == (0, 0)
    assert b["tpot_ms"] == pytest.approx(4000 ** (1 / 3))


def test_two_rounds_that_were_asked_for_always_give_an_interval():
    entries = trials(case(), [[20], [10]], other_cores=1)
    (row,) = build_rows(stored(entries, schedule=SETS_ASIDE, plan=Plan(models="m", rounds=2)))
    assert (row["disturbed_share"], row["interval_basis"]) == (0, "processes")
    assert row["tpot_ms_low"] < 10 < 20 < row["tpot_ms_high"]


def test_two_rounds_stay_comparable_when_a_resumed_one_has_two_processes():
    entries = trials(case(), [[10, 10], [20, 20]], other_cores=1)
    entries[1][3]["process_id"] = "resumed"
    (row,) = build_rows(stored(entries, schedule=SETS_ASIDE, plan=Plan(models="m", rounds=2)))
    comparison = compare_rows([(row, row)], "decode_tok_s")
    assert comparison.rounds == (2, 2)
    assert comparison.low is not None


def test_one_lucky_process_does_not_give_the_figure():
    (row,) = rows(trials(case(), [[20], [30], [10]]))
    assert (row["tpot_ms"], row["interval_basis"]) == (pytest.approx(6000 ** (1 / 3)), "processes")


@pytest.mark.parametrize(("other_cores", "words"), [(1, "Other work disturbed"), (0, "of unknown cause")])
def test_the_machine_is_blamed_only_where_the_counters_agree(other_cores, words):
    assert words in set_aside_in_words(rows(trials(case(), [[10, 20, 10]], other_cores)))


def whole_trial(prompt_id, steps_ms, other_cpu_s=0.0, **where):
    times_ms = np.cumsum([100, *steps_ms]).tolist()
    payload = generation(ids=tuple(range(len(times_ms))), step_times_ms=times_ms, e2e_ms=times_ms[-1] + 1)
    contention = Contention(wall_s=1, own_cpu_s=1, other_cpu_s=other_cpu_s)
    return case(), workload(prompt_id), payload, {"round": 1, "contention": contention, **where}


@pytest.mark.parametrize(("other_cpu_s", "tpot_ms"), [(0.5, 10), (0, 13)])
def test_a_rows_only_trial_is_held_against_other_prompts_if_the_counters_agree(other_cpu_s, tpot_ms):
    with_a_burst = [10] * 40 + [20] * 30 + [10] * 30
    entries = [whole_trial("a", with_a_burst, other_cpu_s), whole_trial("b", [8] * 100)]
    assert [row["tpot_ms"] for row in rows(entries)] == pytest.approx([tpot_ms, 8])


def test_a_calm_trial_is_no_luck_however_many_made_up_for_a_burst():
    entries = [whole_trial("a", [10] * 20)]
    for repeat in range(4, 16):
        entries.append(whole_trial("a", [20] * 20, 1.0, round=2, repeat=repeat, process_id="second"))
    assert rows(entries)[0]["tpot_ms"] == pytest.approx(10)


def test_peak_memory_is_of_processes_that_did_the_whole_work():
    def memory(peak_mb):
        return Memory(rss_before_mb=1, rss_after_mb=1, peak_rss_mb=peak_mb, process_peak_rss_mb=peak_mb)

    whole = whole_trial("a", [10] * 100, memory=memory(500))
    short = whole_trial("a", [11] * 15, round=2, process_id="second", phase="short", memory=memory(300))
    (row,) = rows([whole, short])
    assert (row["processes"], row["peak_rss_mb"], row["generation_peak_rss_mb"]) == (2, 500, 500)
    assert row["tpot_ms"] == pytest.approx(110**0.5)


def test_the_note_says_that_the_figures_leave_slow_stretches_out():
    # The slow steps took 380 ms of 1,060.
    assert set_aside_in_words(rows(trials(case(), [[10, 20, 10]], 0))) == (
        "Slow stretches of unknown cause took 36% of the measured time. They often come from other work on "
        "the machine, so the figures leave them out."
    )
