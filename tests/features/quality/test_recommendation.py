"""The case to ship, on scores and speeds whose truth is known."""

import json
import math
import random

import numpy as np
import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.merging import analyse_together
from ovbench.cli.main import main
from ovbench.features.quality.change import change_from, paired_change
from ovbench.report.chart_files import charts_for
from ovbench.report.contents import Report
from ovbench.schema.plan import Plan
from ovbench.schema.quality import Evaluation, Score, TextScore
from ovbench.schema.trial import Failure
from tests.builders import HOST, generation, save, stored, timed
from tests.report.samples import FIXED, LOOPING, holding, quality, variant

TOKENS = 1280
SOUND = tuple(range(20, 54))
TEXT = Evaluation(kind="text", name="a text")
CHOICE_TASK = Evaluation(kind="choices", name="a task")
CRASH = Failure(cause="crash", stage="load", message="")
PHRASE = (20, 21, 22, 23, 24, 25) * 2
REPEATING = (*PHRASE, 30, *PHRASE, 31, *PHRASE, 32, 33, 34, 35, 36)


def text_score(loss, seed, tokens=TOKENS, scatter=0.02):
    """The passages differ widely in difficulty, alike for every model."""
    of_text, of_model = random.Random(0), random.Random(seed)
    difficulties = [of_text.uniform(1, 5) for _ in range(tokens // 64)]
    nats = [difficulties[at // 64] + math.log1p(loss) + of_model.gauss(0, scatter) for at in range(tokens)]
    windows = {"window": 512, "stride": 256, "scored_bytes": 5000, "tokens_hash": str(tokens)}
    return Score(elapsed_s=1, result=TextScore(log_probs=[-value for value in nats], **windows))


def result(loops=(), more=(), plan=None, noise=0.01, **formats):
    """Each format has its speed, or None, and its loss."""
    entries = []
    for weights, (tok_s, loss) in formats.items():
        if loss is not None:
            entries.append((variant(weights), TEXT, text_score(loss, weights)))
        ids = LOOPING if weights in loops else SOUND
        for *entry, fields in timed(variant(weights), FIXED, tok_s, ids=ids, noise=noise) if tok_s else ():
            entries.append((*entry, fields | {"memory": holding(variant(weights).model.size_mb + 300)}))
    return stored([*entries, *more], plan=plan)


def once(weights, step_ms):
    return [(variant(weights), FIXED, generation(step_ms=step_ms, ids=SOUND))]


def recommended(scored, **options):
    report = Report(analyse(scored), **options)
    recommendation = report.as_json("")["recommendation"]
    assert report.conclusion[: len(recommendation["reasons"])] == recommendation["reasons"]
    return recommendation["case"], " ".join(recommendation["reasons"])


USUAL = {"fp16": (25, 0), "int8": (50, 0.005), "int4": (80, 0.25)}
CHOICES = {
    "a loss rules out": (result(**USUAL), "m int8", "int4 is ruled out: it has 2"),
    "the order is of no account": (result(**dict(reversed(USUAL.items()))), "m int8", "Against fp16"),
    "a loop rules out": (
        result(["int4"], fp16=(25, 0), int8=(50, 0), int4=(80, 0.01)),
        "m int8",
        "int4 is ruled out: it loops.",
    ),
    "a loop that every good case has does not, and is not called sound": (
        result(["fp16", "int8"], fp16=(25, 0), int8=(50, 0.01), int4=(80, 0.25)),
        "m int8",
        "the best choice with a perplexity within 2% of the best. It loops, but no case within that limit",
    ),
    "the best score excuses no loop": (
        result(["int8"], fp16=(25, 0.004), int8=(50, 0)),
        "m fp16",
        "int8 is ruled out: it loops.",
    ),
    "an answer of mostly repeats rules out": (
        result(more=timed(variant("int8"), FIXED, 50, ids=REPEATING), fp16=(25, 0), int8=(None, 0)),
        "m fp16",
        "int8 is ruled out: it repeats itself.",
    ),
    "a wide lead is no tie for want of rounds": (
        result(more=[*once("fp16", 10), *once("int8", 50)], fp16=(None, 0), int8=(None, 0.005)),
        "m fp16",
        "Its lead over int8 is not certain (5.00 times as fast, no interval)",
    ),
    "a case that was only scored still sets the standard": (
        result(fp16=(None, 0), int8=(50, 0.015), int4=(80, 0.03)),
        "m int8",
        "int4 is ruled out: it has 3.1% more perplexity than fp16",
    ),
    "a failed task rules out where nothing was timed": (
        result(more=[(variant("int8"), CHOICE_TASK, CRASH)], fp16=(None, 0), int8=(None, 0.005)),
        "m fp16",
        "int8 is ruled out: it fails",
    ),
    "a near miss is said": (
        result(fp16=(25, 0), int8=(50, 0.021)),
        "m fp16",
        "a longer --text might show it to be within the limit",
    ),
    "a ruined case is said in times": (
        result(fp16=(25, 0), int8=(50, 499)),
        "m fp16",
        "it has 500 times the perplexity of fp16",
    ),
    "a factor in the thousands is spelled out": (
        result(fp16=(25, 0), int8=(50, 12_299)),
        "m fp16",
        "it has 12,300 times the perplexity of fp16 (95% interval 12,300x to 12,300x)",
    ),
    "the smaller of two level ones": (
        result(fp16=(51, 0), int8=(50, 0.005), noise=0.03),
        "m int8",
        "It is smaller than fp16, and their speeds cannot be told apart",
    ),
    "the faster before the smaller": (
        result(fp16=(60, 0), int8=(50, 0.005)),
        "m fp16",
        "int8 is smaller, but has 0.8",
    ),
    "no score is no pass": (
        result(fp16=(25, 0), int8=(50, 0.005), int4=(80, None)),
        "m int8",
        "int4 is ruled out: it has no score",
    ),
    "a failure rules out": (
        result(more=[(variant("int8"), FIXED, CRASH)], **USUAL),
        "m fp16",
        "int8 is ruled out: it fails",
    ),
    "a close call is said": (
        result(fp16=(25, 0), int8=(50, 0.0195)),
        "m int8",
        "That interval reaches past the limit",
    ),
    "without speed": (
        result(fp16=(None, 0), int8=(None, 0.005), int4=(None, 0.25)),
        "m int8",
        "it is the smallest case",
    ),
    "against a reference": (quality(with_speed=True), "m int8", "1.0% more perplexity than the reference"),
    "the plan's limit": (
        result(plan=Plan(models="m", max_quality_loss="30%"), **USUAL),
        "m int4",
        "within 30% of the best",
    ),
}


@pytest.mark.parametrize(("scored", "case", "words"), CHOICES.values(), ids=CHOICES)
def test_the_case_to_ship(scored, case, words):
    chosen, reasons = recommended(scored)
    assert (chosen, words in reasons) == (case, True), reasons
    assert reasons.startswith(f"Ship {case}: ")


def test_where_no_case_is_within_the_limit_none_is_recommended():
    scored = quality(with_speed=True)
    trials = tuple(trial for trial in scored.trials if trial.case_id != variant("fp16").id)
    chosen, reasons = recommended(type(scored)(scored.record, trials), max_quality_loss=0.005)
    assert (chosen, reasons.startswith("None can be recommended")) == (None, True)


def test_one_score_leaves_nothing_to_choose():
    assert Report(analyse(result(fp16=(25, 0), int8=(50, None)))).as_json("")["recommendation"] is None


def test_a_report_can_choose_again_with_another_limit(tmp_path, capsys):
    folder = str(save(result(**USUAL), tmp_path / "r"))
    assert main(["report", folder, "--json", "--max-quality-loss", "30%"]) == 0
    assert json.loads(capsys.readouterr().out)["recommendation"]["case"] == "m int4"
    assert main(["report", folder, "--max-quality-loss", "30"]) == 2
    assert "--max-quality-loss cannot be 30" in capsys.readouterr().err


def test_a_model_with_other_tokens_is_held_to_the_reference_too():
    text = Evaluation(kind="text", name="a text", reference=variant("fp16").model)
    reference = {"reference_log_probs": text_score(0, 0).result.log_probs}
    entries = [(variant("fp16", "other"), text, text_score(0.9, 1, tokens=TOKENS + 64))]
    for weights, loss in {"int8": 0.1, "int4": 0.11}.items():
        score = text_score(loss, weights)
        held = score.model_copy(update={"result": score.result.model_copy(update=reference)})
        entries.append((variant(weights), text, held))
    assert recommended(stored(entries))[0] is None
    assert recommended(stored(entries), max_quality_loss=0.2)[0] == "m int4"


def test_merged_results_keep_the_strictest_limit_and_say_that_their_machines_differ():
    strict = result(plan=Plan(models="m", max_quality_loss="3%"), **USUAL)
    elsewhere = stored(
        timed(variant("int8", "n"), FIXED, 10, ids=SOUND),
        HOST.model_copy(update={"name": "other", "cpu": "Another CPU"}),
        plan=Plan(models="m", max_quality_loss="60%"),
    )
    for results in ({"a": strict, "b": elsewhere}, {"b": elsewhere, "a": strict}):
        recommendation = Report(analyse_together(results)).as_json("")["recommendation"]
        assert (recommendation["case"], recommendation["max_quality_loss"]) == ("m int8", 0.03)
        assert recommendation["reasons"][-1].startswith("The cases ran on different machines.")


def test_a_choice_among_some_rows_says_so(tmp_path, capsys):
    folder = str(save(result(**USUAL), tmp_path / "r"))
    assert main(["report", folder, "--json", "--where", "weights=int8,int4", "--out", f"{folder}2"]) == 0
    reasons = json.loads(capsys.readouterr().out)["recommendation"]["reasons"]
    assert reasons[-1] == "Only the rows with weights=int8,int4 were considered."


def test_a_ruined_baseline_leaves_the_report_whole():
    assert recommended(result(fp16=(25, 1e20), int8=(50, 0)))[0] == "m int8"


def test_the_overview_says_once_what_the_change_is_from():
    assert Report(analyse(quality(with_speed=True))).overview.legend.count("is from the reference") == 1


def scores_of(*payloads):
    entries = [(variant(name), TEXT, score) for name, score in zip(("fp16", "int8"), payloads, strict=True)]
    return analyse(stored(entries)).of_kind("quality")


def test_no_case_is_called_the_fastest_where_the_table_is_undecided():
    verdicts = set()
    for int8_tok_s in np.linspace(40, 50, 41):
        scored = result(noise=0.03, fp16=(50, 0), int8=(int8_tok_s, 0.005), int4=(30, 0.25))
        verdict = Report(analyse(scored)).summaries[1].comparisons["decode_tok_s"].verdict
        _, reasons = recommended(scored)
        assert ("the fastest case" in reasons) == (verdict == "slower")
        verdicts.add(verdict)
    assert verdicts >= {"slower", "inconclusive"}


def test_the_paired_interval_is_narrow_and_holds_the_truth():
    holds = []
    for seed in range(100):
        base, other = scores_of(text_score(0, -seed - 1, scatter=0.3), text_score(0.1, seed, scatter=0.3))
        change = paired_change(other, base)
        assert change.high - change.low < base["perplexity_stderr"] / base["perplexity"]
        holds.append(change.low < 0.1 < change.high)
    assert 90 <= sum(holds) < 100


def test_other_tokens_are_compared_by_the_bits_for_the_same_text():
    base, other = scores_of(text_score(0, 1, scatter=0), text_score(0, 1, tokens=TOKENS + 64, scatter=0))
    nats = [-row["mean_log_likelihood"] * row["scored_tokens"] for row in (base, other)]
    assert paired_change(other, base) is None
    assert change_from(other, base).share == pytest.approx(math.expm1((nats[1] - nats[0]) / TOKENS))


def test_the_tables_give_the_change_its_interval_and_not_the_texts_own_spread():
    overview, *sections = Report(analyse(result(**USUAL))).sections
    (table,) = next(section for section in sections if section.title == "Quality").tables
    cells = dict(zip(table.headings, table.cells[2], strict=True))
    assert "±" not in cells["perplexity"]
    low, high = (float(end.strip("%")) for end in cells["95% interval"].split(" to "))
    assert 24.5 < low < 25 < high < 25.5
    assert overview.tables[0].cells[2][-1].startswith(f"{cells['perplexity change']} ±0.")


@pytest.mark.charts
def test_equal_scores_are_not_titled_as_a_range():
    equal = [(variant(weights), TEXT, text_score(0, seed=1)) for weights in ("int8", "int4")]
    charts = dict(charts_for(Report(analyse(result(more=equal, int8=(50, None), int4=(80, None))))))
    assert charts["quality"].title.endswith(" for every case")


@pytest.mark.charts
def test_the_decision_leads_the_charts_and_marks_its_case():
    name, chart = next(charts_for(Report(analyse(result(["int4"], **USUAL)))))
    speed, memory, loss = ([bar.get_width() for bar in axes.patches] for axes in chart.figure.axes)
    assert (name, chart.title.partition(":")[0]) == ("decision", "Ship int8")
    assert speed == pytest.approx([25, 50, 80], rel=0.02)
    assert memory == [560, 430, 380]
    assert loss == pytest.approx([0, 0.005, 0.25], abs=0.003)
    assert [text.get_text() for text in chart.figure.axes[0].texts[3:]] == [
        "fp16",
        "► int8",
        "int4, which loops",
    ]


@pytest.mark.parametrize("tokens", [TOKENS, 2 * TOKENS], ids=["the same tokens", "other tokens"])
def test_a_model_with_enormous_logits_is_ruled_out_without_an_overflow(tokens):
    score = text_score(0, "int8", tokens)
    log_probs = tuple(2000 * value for value in score.result.log_probs)
    ruined = score.model_copy(update={"result": score.result.model_copy(update={"log_probs": log_probs})})
    case, reasons = recommended(result(more=[(variant("int8"), TEXT, ruined)], fp16=(25, 0), int8=(50, None)))
    assert case == "m fp16"
    assert "int8 is ruled out: it has 1.01e+304 times the perplexity of fp16." in reasons
