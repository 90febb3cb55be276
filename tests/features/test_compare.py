"""What --fail-slower has to fail, each for its own reason, and what it has to pass."""

import re

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.differences import differences_in_words
from ovbench.analysis.matching import matches_between, matches_within
from ovbench.features.compare.analysis import compare
from ovbench.features.compare.decided import verdicts_stand
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.report import comparison_markdown
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_settings
from ovbench.schema.trial import Failure
from tests.builders import case, stored, timed, workload

FOUR = {f"p{number}": {} for number in range(1, 5)}


def side(label, prompts, **shared):
    return [
        entry
        for name, own in prompts.items()
        for entry in timed(case(label), workload(name, mode="fixed", max_new_tokens=1), **shared | own)
    ]


@pytest.fixture(params=["one result", "two results"])
def gate_of(request):
    def judged(a, b, require_decided=False, **shared):
        entries = side("a", a, **shared), side("b", b, **shared)
        if request.param == "one result":
            runs = [analyse(stored(entries[0] + entries[1]))]
            matches = matches_within(runs[0], None)
        else:
            runs = [analyse(stored(own)) for own in entries]
            matches = matches_between(*runs, ("old", "new"))
        return compare(runs, matches, Criteria(fail_slower="5%", require_decided=require_decided))

    return judged


def test_a_prompt_that_b_lacks(gate_of):
    (reason,) = gate_of(FOUR, {"p1": {}}).gate.reasons
    prompts = '"p2" (fixed), "p3" (fixed), "p4" (fixed)'
    assert reason == f"There is no figure of B for {prompts}: it lacks or could not run what A ran."
    assert gate_of({"p1": {}}, FOUR).gate.passed


def test_one_token_gives_no_decode_figure(gate_of):
    one_token = {"p1": {"ids": (5,)}}
    (reason,) = gate_of({"p1": {}}, one_token).gate.reasons
    assert reason == 'There is no decode speed of B for "p1" (it gave one token): A has one.'
    assert gate_of(one_token, one_token).gate.passed


@pytest.mark.parametrize(
    ("faster", "slower", "figure"),
    [({"tok_s": 140}, {"tok_s": 100 / 2.3}, "decode speed"), ({"ttft_ms": 70}, {"ttft_ms": 230}, "TTFT")],
)
def test_one_prompt_that_is_surely_slower_among_faster_ones(gate_of, faster, slower, figure):
    (reason,) = gate_of(FOUR, dict.fromkeys(FOUR, faster) | {"p3": slower}).gate.reasons
    assert re.fullmatch(
        f'The {figure} of B measured .* worse for "p3" in fixed mode, .* is "slower".', reason
    )


def test_a_pooled_estimate_past_the_limit_needs_no_interval(gate_of):
    compared = gate_of({"p1": {"tok_s": 86}}, {"p1": {"tok_s": 10}}, rounds=1, noise=0)
    assert compared.gate.reasons == (
        "The decode speed of B measured 88.4% worse over all prompts, which is past the limit. "
        'That is 0.12 times as fast (no interval), and the verdict is "inconclusive".',
    )


@pytest.mark.parametrize(("rounds", "decided"), [(1, False), (6, True)])
def test_identical_models_pass_and_require_decided_wants_proof(gate_of, rounds, decided):
    gate, strict = (gate_of(FOUR, FOUR, required, rounds=rounds).gate for required in (False, True))
    assert (gate.passed, gate.decided, strict.passed, strict.decided) == (True, decided, decided, decided)


def test_require_decided_needs_a_limit():
    with pytest.raises(InputError, match="Add --fail-slower"):
        parse_settings(Criteria, {"require_decided": True})


def test_a_prompts_name_stays_text_in_the_gates_line(gate_of):
    _, reason, *rest = comparison_markdown(gate_of({"p1": {}, "<b>*": {}}, {"p1": {}})).split("\n\n")
    assert r"\<b\>\*" in reason
    assert "<b>" not in "".join(rest)


def test_a_run_that_is_compared_with_itself_is_told_so():
    a, b = (analyse(stored(timed(case(), workload()))) for _ in "AB")
    compared = compare([a, b], matches_between(a, b, ("A", "B")), Criteria())
    assert "A and B are one and the same run." in [finding.message for finding in compared.findings]


def rounds_of(label, speeds_tok_s, ttfts_ms=(100, 100, 100), prompt="p1", **fields):
    """Three rounds of one prompt, each with its own figures."""
    asked = workload(prompt, prompt, mode="fixed")
    entries = []
    for index, (tok_s, ttft_ms) in enumerate(zip(speeds_tok_s, ttfts_ms, strict=True)):
        entries.append(timed(case(label), asked, tok_s, ttft_ms, repeats=1, noise=0, **fields)[index])
    return entries


STEADY = (100, 100, 100)
UNSURE = (95, 100, 105)
CRASH = (case("b"), workload("p1", "p1", mode="fixed"), Failure(cause="crash", stage="generate", message=""))
MAY_STOP = {
    "surely slower, TTFT open": (rounds_of("b", (76, 77, 78), UNSURE), True),
    "TTFT surely slower, decode open": (rounds_of("b", UNSURE, (149, 150, 151)), True),
    "slower only at the confidence shown": (rounds_of("b", (74, 77, 80), UNSURE), False),
    "a failed trial": ([*rounds_of("b", UNSURE), CRASH], True),
    "broken output": (rounds_of("b", UNSURE, text="\ufffd" * 40), True),
    "no loss, TTFT open": (rounds_of("b", STEADY, UNSURE), False),
    "no loss, and perhaps a gain": (rounds_of("b", (103, 104, 105)), True),
}


@pytest.mark.parametrize(("b_entries", "stops"), MAY_STOP.values(), ids=MAY_STOP)
def test_measuring_ends_once_the_gates_outcome_stands(b_entries, stops):
    result = stored([*rounds_of("a", STEADY), *b_entries], status="running")
    assert verdicts_stand(result, Criteria(fail_slower="5%")) is stops
    assert not verdicts_stand(result, Criteria())


@pytest.mark.parametrize(("speeds_tok_s", "stops"), [((69.9, 70, 70.1), True), ((93.5, 94, 94.5), False)])
def test_one_prompt_ends_measuring_only_if_it_is_surely_past_the_limit(speeds_tok_s, stops):
    entries = [*rounds_of("a", STEADY), *rounds_of("b", speeds_tok_s)]
    entries += [*rounds_of("a", STEADY, prompt="p2"), *rounds_of("b", (140, 140, 140), prompt="p2")]
    assert verdicts_stand(stored(entries), Criteria(fail_slower="5%")) is stops


NAME = {"model": ("old", "new"), "model source": ("b/old", "b/new")}
FILES = {"model files": ("c6d8", "2255")}
SIZE = {"model size": ("129 MiB", "257 MiB")}


@pytest.mark.parametrize(
    ("differences", "words"),
    [
        (
            {"os": ("6.1", "6.2")} | NAME | SIZE | FILES | {"weights": ("int8", "fp16")},
            "weights: int8 to fp16; model: old to new (129 MiB to 257 MiB); os: 6.1 to 6.2",
        ),
        (NAME | FILES, "model: old to new (other files)"),
        (NAME, "model: old to new"),
        (FILES, "model files: c6d8 to 2255"),
        (SIZE, "model size: 129 MiB to 257 MiB"),
    ],
)
def test_a_change_of_model_is_said_once(differences, words):
    assert differences_in_words(differences) == words
