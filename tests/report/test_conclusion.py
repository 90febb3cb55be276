"""The first sentences claim what the figures show, and no more."""

import pytest

from ovbench import InputError
from ovbench.analysis.analyse import analyse
from ovbench.report.contents import Report
from ovbench.schema.load import Load, LoadTest, Request
from ovbench.schema.trial import Contention, Failure
from tests.builders import case, generation, stored, timed, workload
from tests.report.samples import FIXED, both_modes, scores, speeds, sweep, under_load, variant

A = timed(case("a"), FIXED, 20, noise=0)
BUSY = {"contention": Contention(wall_s=1, own_cpu_s=1, other_cpu_s=3)}
DROPPED = (
    Load(workload_ids=[FIXED.id], concurrency=1),
    LoadTest(requests=[Request(outcome="dropped", due_ms=0, sent_ms=0, ended_ms=1)], wall_ms=1),
)
SAID = {
    "one case": (
        both_modes(),
        "m generates 50.0 to 100 tokens/s, and gives its first token after 90.0 to 100 ms",
    ),
    "winner": (
        speeds({"a": 20, "b": 50}, noise=0),
        "b generates fastest: 50.0 tokens/s, 2.50 times as fast as a",
    ),
    "soonest": (
        speeds({"a": 20, "b": 50}, noise=0),
        "b starts answering soonest: 200 ms, 2.50 times as fast",
    ),
    "short names": (sweep(), "times as fast as the next, int4 2 threads ("),
    "perplexity": (stored(scores(variant("int8"), 20.2)), "is 20.20 for m."),
    "load": (
        under_load(),
        "1,600 tokens/s in all, at 16 users; the highest load that met the SLO was 4 users.",
    ),
    "a server": (
        stored([*A, *timed(case("b"), FIXED, 50, noise=0, clock="client")]),
        "b generates fastest: 50.0 tokens/s",
    ),
    "all dropped": (
        stored([(case(), *DROPPED)], workloads={FIXED.id: FIXED}),
        "Under load, m completed no request.",
    ),
    "nothing": (stored([]), "No trial was finished."),
}
UNDECIDED = {
    "level": (speeds({"a": 50, "b": 50.5}, noise=0.001), "b and a are level on the highest decode speed"),
    "scatter": (speeds({"a": 50, "b": 52}, noise=0.08), "too noisy or too short to decide"),
    "one round": (speeds({"a": 20, "b": 50}, rounds=1), "a single process cannot show a difference"),
    "noise": (
        stored([*timed(case("b"), FIXED, 50), *((*entry, more | BUSY) for *entry, more in A)]),
        "but that is not certain, since the figures carry a warning (noisy-machine).",
    ),
    "streamed": (stored([*A, *timed(case("b"), FIXED, 50, streamed=True)]), "not measured alike (streamed)"),
    "other work": (stored([*A, *timed(case("b"), workload("other", "Bye"), 50)]), "so they are not ranked"),
    "failed": (
        stored(
            [
                *A,
                *timed(case("b"), FIXED, 50),
                (case("b"), FIXED, Failure(cause="crash", stage="load", message="")),
            ]
        ),
        "b failed or gave wrong output",
    ),
}


def conclusion(result, baseline=None):
    return " ".join(Report(analyse(result), baseline).conclusion)


@pytest.mark.parametrize(("result", "words"), SAID.values(), ids=SAID)
def test_it_says_what_was_found(result, words):
    assert words in conclusion(result)


@pytest.mark.parametrize(("result", "words"), UNDECIDED.values(), ids=UNDECIDED)
def test_no_winner_is_named_without_evidence(result, words):
    assert words in conclusion(result)
    assert "fastest" not in conclusion(result)


@pytest.mark.parametrize("name", ["level", "scatter", "one round", "noise", "streamed"])
def test_a_title_claims_no_lead_that_the_conclusion_does_not(name):
    title = Report(analyse(UNDECIDED[name][0])).statements[0].title
    assert "are level" in title or title.endswith("no case is shown to lead")


def test_a_baseline_by_a_setting_meets_the_most_alike_case():
    report = Report(analyse(sweep(threads=(1, 4))), "int8")
    gains = {row["case"]: (row["baseline"], row["decode_tok_s_speedup"]) for row in report.summary_records}
    assert gains["m int4 4 threads"] == ("m int8 4 threads", pytest.approx(1.6, rel=0.03))
    assert gains["m int8 4 threads"] == (None, None)
    assert "decode speed is higher in 2 cases." in " ".join(report.conclusion)


@pytest.mark.parametrize("result", [sweep(), both_modes(), under_load()])
def test_an_unknown_baseline_is_refused(result):
    with pytest.raises(InputError, match='is called "int3"'):
        conclusion(result, "int3")


def test_a_speed_up_is_the_quotient_of_the_figures_beside_it():
    base, other = Report(analyse(speeds({"a": 50, "b": 55}, noise=0.2))).summary_records
    assert other["decode_tok_s_speedup"] == pytest.approx(other["decode_tok_s"] / base["decode_tok_s"])
    assert other["ttft_ms_speedup"] == pytest.approx(base["ttft_ms"] / other["ttft_ms"])


def test_where_every_case_is_broken_that_is_said_first_and_once():
    stuck = generation(ids=(0,) * 40, text="!" * 40)
    report = Report(analyse(stored([(case(threads=threads), FIXED, stuck) for threads in (1, 2)])))
    assert report.conclusion[0].startswith("m 1 thread and m 2 threads failed or gave wrong output")
    assert [len(found.rows) for found in report.analysed.findings if found.code == "broken-output"] == [2]


def test_it_is_that_quotient_also_where_a_round_is_missing():
    a = [*timed(case("a"), FIXED, 50)[:2], *timed(case("a"), FIXED, 100)[2:]]
    base, other = Report(analyse(stored([*a, *timed(case("b"), FIXED)[2:]]))).summary_records
    assert other["decode_tok_s_speedup"] == pytest.approx(other["decode_tok_s"] / base["decode_tok_s"])
    assert other["decode_tok_s_verdict"] == "inconclusive", "the rounds that both ran show no difference"


def test_a_prompt_under_another_name_is_the_same_work():
    renamed = FIXED.model_copy(update={"prompt": FIXED.prompt.model_copy(update={"id": "renamed"})})
    assert "b generates fastest" in conclusion(stored([*A, *timed(case("b"), renamed, 50, noise=0)]))


def by_round(label, speeds_tok_s):
    entries = []
    for index, tok_s in enumerate(speeds_tok_s):
        entries.append(timed(case(label), FIXED, tok_s, repeats=1, noise=0)[index])
    return entries


def test_figures_far_apart_are_called_undecided_and_not_alike():
    result = stored([*by_round("a", [28.1] * 3), *by_round("b", [60.9 / 1.4, 60.9, 60.9 * 1.4])])
    statement = Report(analyse(result)).statements[0]
    # Student's factor for three rounds is 4.303, so the interval is 2.167 times exp(±4.303 ln(1.4) / √3).
    assert statement.text == (
        "b measured the highest decode speed, 60.9 tokens/s against 28.1 tokens/s for a, but the run was too "
        "noisy or too short to decide: it may be 0.94 to 5.00 times as fast (95% interval). "
        "Measure again with more --rounds, or on a quieter machine."
    )


def test_the_advice_is_given_once_and_each_open_rival_is_named():
    text = conclusion(speeds({"a": 50, "b": 51, "c": 52}, noise=0.08))
    assert (text.count("too short to decide"), text.count("is open too"), text.count("--rounds")) == (2, 2, 1)
