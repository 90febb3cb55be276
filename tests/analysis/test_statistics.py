"""Coverage and false alarms on seeded data with the noise of a shared machine."""

import math
import random
from statistics import fmean

import pytest
from scipy import stats

from ovbench.analysis.analyse import analyse
from ovbench.analysis.case_summaries import summarize_cases
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.matching import matches_between, matches_within
from ovbench.analysis.noise import rounds_for_precision
from ovbench.analysis.speed_rows import build_rows
from ovbench.analysis.statistics import difference_half_width, geometric_median, log_mean_half_width, typical
from ovbench.features.compare.analysis import compare
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.report import notes
from ovbench.schema.case import Case
from ovbench.schema.description import Description, Served
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Limits
from ovbench.schema.model import ModelInfo
from ovbench.schema.trial import Failure, Process
from tests.builders import ENVIRONMENT, HOST, case, generation, on_hosts, stored, workload

BETWEEN, WITHIN = 0.09, 0.05


def simulate(rng, slowness, rounds, prompts=2, between=BETWEEN, machine=0.0, repeats=3):
    """`slowness` is each label's factor on 10 ms a token. `machine` is noise that a round's cases share."""
    entries = []
    for number in range(1, rounds + 1):
        shared = rng.lognormvariate(0, machine)
        for label, factor in slowness.items():
            level = factor * shared * rng.lognormvariate(0, between)
            for prompt in range(prompts):
                for repeat in range(1, repeats + 1):
                    times = (
                        100 * level * rng.lognormvariate(0, WITHIN),
                        10 * level * rng.lognormvariate(0, WITHIN),
                    )
                    where = {"round": number, "repeat": repeat, "process_id": f"{label}{number}"}
                    entries.append(
                        (case(label), workload(f"p{prompt}"), generation(*times, ids=(5, 6)), where)
                    )
    return stored(entries)


def compared_within(result, **criteria):
    run = analyse(result)
    return compare([run], matches_within(run, criteria.get("baseline")), Criteria(**criteria))


def pooled(compared, key="decode_tok_s"):
    return next(one for pair in compared.pairs for one in pair.pooled if one.metric.key == key)


def is_consistent(count, tries, rate):
    return stats.binomtest(count, tries, rate).pvalue > 0.005


def interval(ttfts_by_process):
    entries = [
        (
            case(),
            workload(),
            generation(ttft_ms),
            {"round": number, "repeat": repeat, "process_id": str(number)},
        )
        for number, ttfts in enumerate(ttfts_by_process, start=1)
        for repeat, ttft_ms in enumerate(ttfts, start=1)
    ]
    (row,) = build_rows(stored(entries))
    return row["ttft_ms_low"], row["ttft_ms_high"]


def test_a_rows_interval_is_students_on_the_processes_medians():
    logs = [math.log(value) for value in (10, 12, 15)]
    expected = stats.t.interval(0.95, 2, sum(logs) / 3, stats.sem(logs))
    assert interval([[9, 10, 99], [12], [15, 15]]) == pytest.approx([math.exp(end) for end in expected])
    assert interval([[10]]) == (None, None)
    assert interval([[10, 9, 14]]) == (9, 14)


@pytest.mark.parametrize("processes", [2, 3, 8])
def test_intervals_cover_the_truth_19_times_in_20(processes):
    rng, covered = random.Random(processes), 0
    for _ in range(2000):
        levels = [rng.lognormvariate(0, BETWEEN) for _ in range(processes)]
        values = [[level * rng.lognormvariate(0, WITHIN) for _ in range(3)] for level in levels]
        middles = list(map(geometric_median, values))
        covered += abs(math.log(typical(middles))) <= log_mean_half_width(middles)
    assert is_consistent(covered, 2000, 0.95)


def test_whole_rounds_give_students_paired_test_or_welchs():
    a, b = [0.1, 0.3, 0.2, 0.6], [0.4, 0.5, 0.3, 1.1]
    for paired, test in ((True, stats.ttest_rel(b, a)), (False, stats.ttest_ind(b, a, equal_var=False))):
        low, high = test.confidence_interval()
        half_width = difference_half_width([dict(enumerate(a))], [dict(enumerate(b))], 0.95, paired=paired)
        assert half_width == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(
    "rounds_of_rows",
    [
        ([[1, 4], [2, 5], [3, 6]], [[1, 4], [2, 5], [3, 6]]),
        ([[1, 4, 7], [2, 5], [3, 6]], [[1, 4, 7], [2, 5], [3, 6]]),
        ([[1, 2, 3, 4, 5, 6]], [[1, 2, 3, 5, 6]]),
    ],
)
def test_intervals_hold_where_rounds_lack_some_rows(rounds_of_rows):
    rng, covered = random.Random(0), 0
    for _ in range(2000):
        machine = [rng.gauss(0, 1) for _ in range(8)]
        sides = []
        for rows in rounds_of_rows:
            process = [rng.gauss(0, 1) for _ in range(8)]
            sides.append(
                [{at: 10 * row + machine[at] + process[at] for at in ats} for row, ats in enumerate(rows)]
            )
        a, b = (fmean(fmean(series.values()) for series in side) for side in sides)
        covered += abs(b - a) <= difference_half_width(*sides, 0.95, paired=True)
    assert is_consistent(covered, 2000, 0.95)


def test_a_row_of_one_round_that_lies_apart_widens_the_interval():
    a = [{1: 0.0, 4: 0.0}, {2: 0.0, 5: 0.0}, {3: 0.0}]

    def half_width(in_the_single_round):
        b = [{1: 0.002, 4: -0.002}, {2: -0.002, 5: 0.002}, {3: in_the_single_round}]
        return difference_half_width(a, b, 0.95, paired=True)

    assert half_width(0.0) < 0.01
    # The mean of the three rows is then off by 0.1.
    assert half_width(0.3) > 0.1


def test_an_interval_from_one_process_is_labelled():
    one, three = (build_rows(simulate(random.Random(0), {"a": 1}, rounds))[0] for rounds in (1, 3))
    assert (one["interval_basis"], three["interval_basis"]) == ("single-process", "processes")
    assert three["decode_tok_s_low"] < three["decode_tok_s"] < three["decode_tok_s_high"]
    assert three["decode_tok_s_low"] == pytest.approx(1000 / three["tpot_ms_high"])


def test_the_pilot_asks_for_the_rounds_that_the_precision_takes():
    pilot = build_rows(simulate(random.Random(1), {"a": 1}, rounds=60))
    spread = math.hypot(BETWEEN, 0.67 * WITHIN)
    assert rounds_for_precision(pilot, 0.03) == pytest.approx((2.02 * spread / 0.03) ** 2, rel=0.3)
    assert rounds_for_precision(pilot, 0.01) > 8 * rounds_for_precision(pilot, 0.03) * 0.95


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.slow
def test_identical_cases_are_called_different_once_in_20(paired):
    rng, tries = random.Random(paired), 300
    alarms = detail_alarms = 0
    for _ in range(tries):
        if paired:
            compared = compared_within(simulate(rng, {"a": 1, "b": 1}, rounds=4, machine=0.2), margin=0.001)
        else:
            a, b = (analyse(simulate(rng, {"a": 1}, rounds=rounds)) for rounds in (4, 5))
            compared = compare([a, b], matches_between(a, b, ("a", "b")), Criteria(margin=0.001))
        assert pooled(compared).paired == paired
        alarms += pooled(compared).verdict in ("faster", "slower")
        details = compared.pairs[0].by_prompt
        detail_alarms += any(one.verdict in ("faster", "slower") for one in details)
    assert is_consistent(alarms, tries, 0.05)
    assert stats.binomtest(detail_alarms, tries, 0.05, alternative="greater").pvalue > 0.005


def test_pairing_finds_10_percent_under_noise_that_both_sides_share():
    rng = random.Random(3)
    runs = [simulate(rng, {"a": 1, "b": 1.1}, rounds=8, between=0.03, machine=0.2) for _ in range(40)]
    results = [pooled(compared_within(run)) for run in runs]
    assert sum(one.verdict == "slower" for one in results) >= 36
    assert sum(one.low <= 1 / 1.1 <= one.high for one in results) >= 35
    assert all(one.ratio == pytest.approx(one.b / one.a) for one in results)


def test_one_round_is_inconclusive_however_many_repeats_agree():
    compared = compared_within(
        simulate(random.Random(0), {"a": 1, "b": 2}, rounds=1, repeats=50), fail_slower="5%"
    )
    assert (pooled(compared).verdict, pooled(compared).low) == ("inconclusive", None)
    assert "too-few-rounds" in [finding.code for finding in compared.findings]
    assert not compared.gate.passed


@pytest.mark.parametrize(
    ("low", "high", "on_speed", "on_time"),
    [
        (1.01, 1.04, "same", "same"),
        (0.96, 1.0499, "same", "same"),
        (0.99, 1.06, "inconclusive", "inconclusive"),
        (1.01, 1.20, "faster", "slower"),
        (0.50, 0.99, "slower", "faster"),
    ],
)
def test_verdicts(low, high, on_speed, on_time):
    middle, half_width = math.sqrt(low * high), math.log(high / low) / 2
    verdicts = [
        Comparison(metric_of(key), 1, middle, half_width).verdict for key in ("decode_tok_s", "ttft_ms")
    ]
    assert verdicts == [on_speed, on_time]


@pytest.mark.parametrize(("slowness", "passed"), [(0.8, True), (1.0, True), (1.02, True), (1.1, False)])
def test_the_gate(slowness, passed):
    result = simulate(random.Random(0), {"a": 1, "b": slowness}, rounds=40, between=0.005)
    gate = compared_within(result, fail_slower="5%").gate
    assert (gate.passed, gate.decided) == (passed, True)


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("old", [("old 1 thread", "new 1 thread"), ("old 2 threads", "new 2 threads")]),
        ("2 threads", [("old 2 threads", "old 1 thread"), ("new 2 threads", "new 1 thread")]),
        (
            "new 1 thread",
            [("new 1 thread", other) for other in ("old 1 thread", "old 2 threads", "new 2 threads")],
        ),
    ],
)
def test_each_case_meets_the_baseline_that_is_most_like_it(baseline, expected):
    cases = [case(label, threads=threads) for label in ("old", "new") for threads in (1, 2)]
    run = analyse(stored([(one, workload(), generation()) for one in cases]))
    assert [(match.a.name, match.b.name) for match in matches_within(run, baseline)] == expected
    with pytest.raises(InputError, match='"old 1 thread", "old 2 threads"'):
        matches_within(run, "older")


def test_what_differed_between_two_folders_is_shown():
    a = analyse(stored([(case(), workload(), generation(text="It is Paris."))]))
    entries = [
        (case(), workload(), generation(text="It is Rome.", cache="warm")),
        (case(), workload("p2"), generation()),
    ]
    host = HOST.model_copy(update={"name": "bench-2"})
    b = analyse(stored(entries, host, ENVIRONMENT.model_copy(update={"versions": {"openvino": "2027.0"}})))
    compared = compare([a, b], matches_between(a, b, ("A", "B")), Criteria())
    (outcome,) = compared.pairs
    assert outcome.differences == {"host": ("bench-1", "bench-2"), "openvino": ("2026.4.1", "2027.0")}
    assert outcome.output_changed
    messages = " ".join(
        f.message for f in compared.findings if f.code in ("not-comparable", "output-changed")
    )
    for expected in (
        "different machines",
        "differ in cache state",
        'do not both have figures for "p2"',
        "character 7",
    ):
        assert expected in messages


def test_lengths_that_both_folders_ran_are_not_blamed():
    def result(lengths, max_new_tokens):
        asked = [workload(input_tokens=length, max_new_tokens=max_new_tokens) for length in lengths]
        return analyse(stored([(case(), each, generation()) for each in asked]))

    a, b = result((32, 256, 1024), 16), result((32, 256), 32)
    with pytest.raises(InputError, match=r"they differ in max new tokens\."):
        compare([a, b], matches_between(a, b, ("A", "B")), Criteria())


def test_folders_with_no_work_in_common_are_refused():
    a, b = (analyse(stored([(case(), workload(text=text), generation())])) for text in ("one", "other"))
    with pytest.raises(InputError, match="nothing alike: they differ in prompt"):
        compare([a, b], matches_between(a, b, ("A", "B")), Criteria())


def test_trials_that_did_not_take_turns_are_not_paired_one_by_one():
    steps_ms = {"a": [10, 5, 20], "b": [30, 8, 12], "c": [3, 50, 11]}
    entries = [
        (
            case(label),
            workload(),
            generation(100, step),
            {"round": number, "repeat": repeat, "process_id": f"{label}{number}"},
        )
        for number in (1, 2)
        for label, steps in steps_ms.items()
        for repeat, step in enumerate(steps, start=1)
    ]
    decode = [outcome.comparisons[0] for outcome in compared_within(stored(entries)).pairs]
    assert [(one.a, one.b) for one in decode] == [
        pytest.approx((100, 1000 / 12)),
        pytest.approx((100, 1000 / 11)),
    ]


def test_a_case_without_a_partner_is_named_and_fails_the_gate_where_b_lacks_it():
    both, one = (
        analyse(simulate(random.Random(0), labels, 20, between=0.001))
        for labels in ({"a": 1, "b": 1}, {"a": 1})
    )
    for a, b, gate in ((both, one, (False, True)), (one, both, (True, False))):
        compared = compare([a, b], matches_between(a, b, ("A", "B")), Criteria(fail_slower="5%"))
        assert "no such case: b." in compared.findings[0].message
        assert (len(compared.pairs), compared.gate.passed, compared.gate.decided) == (1, *gate)


def test_a_failed_trial_fails_the_gate():
    failure = Failure(cause="crash", stage="generate", message="gone")
    entries = [
        (case("a"), workload(), generation()),
        (case("b"), workload(), generation()),
        (case("b"), workload(), failure),
    ]
    gate = compared_within(stored(entries), fail_slower="5%").gate
    assert (gate.passed, gate.trials_failed) == (False, True)


def test_a_warm_first_token_is_not_pooled_with_a_cold_one():
    entries = [
        (case(label), workload(), generation(ttft_ms, cache=cache), {"turn": turn})
        for label, ttfts_ms in {"a": (100, 10), "b": (200, 10)}.items()
        for turn, ttft_ms, cache in zip((1, 2), ttfts_ms, ("cold", "warm"), strict=True)
    ]
    compared = compared_within(stored(entries))
    ttft, decode = pooled(compared, "ttft_ms"), pooled(compared)
    assert (ttft.a, ttft.ratio, len(decode.pairs)) == pytest.approx((100, 2, 2))
    assert notes(compared.pairs[0])[-1].endswith(": TTFT ms of p1 in eos mode.")


@pytest.mark.parametrize(("modes", "ratio"), [(("fixed", "eos"), 1), (("eos",), 0.5)])
def test_answers_of_unlike_length_count_only_where_none_was_forced(modes, ratio):
    """The second token is slow, which weighs more in a short answer."""

    def answer(tokens):
        return generation(ids=range(tokens), step_times_ms=[100, *range(130, 120 + 10 * tokens, 10)])

    lengths = {"fixed": {"a": 5, "b": 5}, "eos": {"a": 5, "b": 2}}
    result = stored(
        [(case(label), workload(mode=mode), answer(lengths[mode][label])) for label in "ab" for mode in modes]
    )
    a, b = summarize_cases(analyse(result))
    figures = b.figure("decode_tok_s") / a.figure("decode_tok_s")
    ratios = pooled(compared_within(result)).ratio, b.comparisons["decode_tok_s"].speed_up, figures
    assert ratios == pytest.approx([ratio] * 3)


def test_what_a_server_does_not_tell_is_no_difference():
    def served(version):
        model = ModelInfo(source="http://127.0.0.1:8080", name="m", format="server")
        told = Description(backend="openai", server=Served(kind="vllm", version=version, model=model))
        fields = {"process": Process(load_s=0, description=told)}
        return analyse(
            stored([(Case(label="m", model=model, device="server"), workload(), generation(), fields)])
        )

    def differences(a, b):
        return compare([a, b], matches_between(a, b, ("A", "B")), Criteria()).pairs[0].differences

    local = analyse(stored([(case(threads=2), workload(), generation())]))
    assert differences(local, served("1")) == {
        "engine": ("OpenVINO GenAI", "vllm"),
        "model source": ("org/m", "http://127.0.0.1:8080"),
    }
    assert differences(served("1"), served("2")) == {"server version": ("1", "2")}


def test_a_probe_is_no_difference_between_hosts():
    limits = Limits(device="CPU", bandwidth_gb_s=1, float_gflop_s=1, quantized_gflop_s=1, measured_at="2026")
    hosts = HOST, HOST.model_copy(update={"limits": (limits,)})
    a, b = (analyse(stored([(case(), workload(), generation())], host)) for host in hosts)
    assert compare([a, b], matches_between(a, b, ("A", "B")), Criteria()).pairs[0].differences == {}


def test_hosts_are_named_and_too_few_rounds_are_told_once():
    compared = compared_within(on_hosts({name: [(case(), workload(), generation())] for name in "xyz"}))
    assert [(one.match.a.name, one.match.b.name) for one in compared.pairs] == [
        ("m on x", "m on y"),
        ("m on x", "m on z"),
    ]
    (few,) = (finding for finding in compared.findings if finding.code == "too-few-rounds")
    assert few.message.startswith("m on x and m on y, like 1 more pair, share 1 complete round.")


@pytest.mark.parametrize(("broken", "passed"), [("b", False), ("a", True), ("ab", True)])
def test_output_that_broke_fails_the_gate(broken, passed):
    stuck = generation(ids=(0,) * 40, text="!" * 40)
    entries = [(case(label), workload(), stuck if label in broken else generation()) for label in "ab"]
    gate = compared_within(stored(entries), fail_slower="5%").gate
    assert (gate.passed, gate.output_broke) == (passed, not passed)
