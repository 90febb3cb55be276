import itertools

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.names import case_names
from ovbench.pipelines.text import charts
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.report.contents import Report
from ovbench.report.subject import Subject
from ovbench.schema.case import Speculation
from ovbench.schema.trial import speculation_counts
from tests.builders import case, generation, output, stored, timed, workload


# The steps and the counters are as GenAI 2026.4 gave them, at 5 draft tokens a step.
@pytest.mark.parametrize(
    ("lengths", "steps", "counters", "expected"),
    [
        pytest.param([12], [1, 6, 5], (5, 5), (9, 9), id="the last step"),
        pytest.param([4], [1, 3], (0, 2), (2, 2), id="short"),
        pytest.param([2], [1, 1], (0, 0), (0, 0), id="nothing to draft"),
        pytest.param([4], [1, 6], (0, 5), (2, 2), id="cut at a stop string"),
        pytest.param([20], [1, 4, 2, 6, 6, 1], (18, 14), (18, 14), id="past an end token"),
        pytest.param([20], [1, 3, 2, 2, 6, 2, 6, 2], (30, 11), (31, 12), id="sampled"),
        pytest.param([12] * 3, [3, 18, 15], (15, 15), (27, 27), id="a batch"),
        pytest.param([4] * 2, [2, 6], (0, 5), (4, 4), id="a short batch"),
        pytest.param([20] * 2, [1, 6, 6, 6, 2, 2, 6, 6, 4], (31, 27), None, id="a batch read in parts"),
    ],
)
def test_counts_and_the_rate_of_old_and_new_trials(lengths, steps, counters, expected):
    assert speculation_counts(lengths, steps, *counters) == expected
    rate = expected[1] / expected[0] if expected and expected[0] else None
    for drafted, accepted in (counters, expected or (None, None)):
        trial = generation(
            outputs=[output(tuple(range(length))) for length in lengths],
            step_times_ms=range(100, 100 + len(steps)),
            step_tokens=steps,
            drafted_tokens=drafted,
            accepted_tokens=accepted,
        )
        assert generation_figures(trial)["acceptance_rate"] == rate


def test_counters_that_never_moved_give_no_counts():
    assert speculation_counts([12], [1, 6, 5], 0, 9) is None


@pytest.mark.parametrize("guesser", [{"lookup_ngram": 3}, {"draft": case().model}])
@pytest.mark.parametrize(
    ("text", "settings", "temperature", "found"),
    [
        ("a fog", {}, 0, True),
        ("a fox", {}, 0, False),
        ("a fog", {"threads": 1}, 0, False),
        ("a fog", {}, 1, False),
    ],
)
def test_guessing_that_changes_greedy_text_is_a_finding(guesser, text, settings, temperature, found):
    asked = workload(sampling={"temperature": temperature})
    guessing = case(speculation=Speculation(tokens=5, **guesser), **settings)
    result = analyse(
        stored([(case(), asked, generation(text="a fox")), (guessing, asked, generation(text=text))])
    )
    findings = [one for one in result.findings if one.code == "guessing-changed-output"]
    expected = ((result.rows[1]["id"],), {"character": 5, "a": "a fox", "b": "a fog"})
    assert [(one.rows, one.evidence) for one in findings] == [expected] * found


def test_cases_are_named_by_their_draft_length():
    cases = {str(tokens): case(speculation=Speculation(tokens=tokens, lookup_ngram=3)) for tokens in (1, 5)}
    assert case_names(cases) == {"1": "m draft length 1", "5": "m draft length 5"}


def forced_and_natural(modes):
    """Prompt lookup is five times as fast on the text after the end token, and no faster on the answer."""
    lookup = case(speculation=Speculation(tokens=5, lookup_ngram=3))
    entries = []
    for one, forced_tok_s in ((case(), 100), (lookup, 500)):
        if "fixed" in modes:
            entries += timed(one, workload(mode="fixed", max_new_tokens=8), forced_tok_s, noise=0, end=4)
        if "eos" in modes:
            entries += timed(
                one, workload(mode="eos", max_new_tokens=8), 100, noise=0, ids=(20, 21, 22, 23), end=4
            )
    return analyse(stored(entries))


def test_the_speed_up_is_not_taken_from_the_text_after_the_end_token():
    result = forced_and_natural(("fixed", "eos"))
    assert Report(result).summary_records[1]["decode_tok_s_speedup"] == pytest.approx(1)
    assert not any(row["warnings"] for row in result.rows)


def test_nor_is_a_curve(monkeypatch):
    drawn = {}
    monkeypatch.setattr(charts, "trend_chart", lambda rows, x, y, caption: drawn.setdefault((x, y), rows))
    lookup = case(speculation=Speculation(tokens=5, lookup_ngram=3))
    entries = []
    for one, depth in itertools.product((case(), lookup), (0, 512)):
        entries += timed(one, workload(mode="fixed", depth=depth), 500, noise=0, end=4)
        entries += timed(one, workload(mode="eos", depth=depth), 100, noise=0, ids=(20, 21, 22, 23), end=4)
    charts_by_name = charts.text_charts(Subject(analyse(stored(entries))))
    next(chart for name, chart in charts_by_name if name == "speed_by_depth")
    assert [row["decode_tok_s"] for row in drawn["depth", "decode_tok_s"]] == pytest.approx([100] * 4)


def test_in_fixed_mode_alone_such_a_speed_is_warned_of():
    plain, drafting = forced_and_natural(("fixed",)).rows
    assert (plain["warnings"], drafting["warnings"]) == ([], ["forced-length"])
