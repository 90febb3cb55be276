"""Several results in one report, and only some rows of one."""

import shutil

import pytest

import ovbench
from ovbench.analysis.analyse import analyse
from ovbench.analysis.merging import analyse_together
from ovbench.analysis.selection import select
from ovbench.report.contents import Report
from ovbench.report.tables import trial_records
from ovbench.schema.trial import Failure
from tests.builders import HOST, case, generation, on_hosts, save, stored, timed, workload
from tests.report.samples import FIXED, other_host, quality, speeds, sweep, under_load


def figures(analysed):
    return {(row["host"], row["case"]): round(row["decode_tok_s"]) for row in analysed.rows}


def test_a_case_that_was_measured_twice_is_not_pooled():
    both = analyse_together({"old": speeds({"a": 20}, noise=0), "new": speeds({"a": 30, "b": 40}, noise=0)})
    assert figures(both) == {("bench-1", "a [old]"): 20, ("bench-1", "a [new]"): 30, ("bench-1", "b"): 40}
    assert len({row["id"] for row in both.rows}) == 3
    assert [line["result"] for line in trial_records(both)] == ["old"] * 6 + ["new"] * 12
    assert Report(both, "old").summary_records[1]["decode_tok_s_speedup"] == pytest.approx(1.5)


def test_two_machines_of_one_name_stay_two():
    both = analyse_together(
        {"1": speeds({"a": 20}, noise=0), "2": speeds({"a": 30}, other_host(HOST.name), noise=0)}
    )
    assert figures(both) == {("bench-1 Some CPU", "a"): 20, ("bench-1 Another CPU", "a"): 30}
    assert "on different machines" in Report(both).conclusion[0]


def test_hosts_of_one_result_keep_their_order_and_are_named_in_findings():
    crash = Failure(cause="crash", stage="load", message="no")
    for first, second in ("xy", "yx"):
        both = analyse(on_hosts({first: [(case(), FIXED, generation())], second: [(case(), FIXED, crash)]}))
        assert [row["host"] for row in both.rows] == [first, second]
        assert both.findings[0].message.startswith(f"m on {second}: 1 trial")


def test_quality_from_another_result_stands_beside_speed():
    both = analyse_together({"speed": sweep(threads=(1, 4)), "scores": quality(with_speed=False)})
    changes = [line["perplexity_change"] for line in Report(both).overview.records]
    assert changes == pytest.approx([0.01, 0.01, 0.3, 0.3])
    assert both.findings[0].message.startswith("In scores: m int4")
    assert set(both.findings[0].rows) < {row["id"] for row in both.exported_rows}


def test_a_finding_that_several_results_have_is_told_once():
    crash = stored([(case(), FIXED, Failure(cause="crash", stage="load", message="no"))])
    three = analyse_together({"a": crash, "fine": speeds({"x": 20}), "b": crash})
    (finding,) = [one for one in three.findings if one.code == "case-failed"]
    assert finding.message.startswith("In a, b: ")
    assert [row["result"] for row in three.rows if row["id"] in finding.rows] == ["a", "b"]


def test_a_copy_that_went_on_elsewhere_has_rows_of_its_own():
    both = analyse_together({"here": under_load(["a"]), "there": under_load(["a", "b"])})
    assert len({row["id"] for row in both.of_kind("load")}) == 9
    assert len({line["case"] for line in trial_records(both)}) == 3


def test_a_copy_is_no_second_measurement_and_folders_of_one_name_are_told_apart(tmp_path):
    one, other = (save(speeds({"a": rate}), tmp_path / str(rate) / "r") for rate in (20, 30))
    copy = shutil.copytree(one, tmp_path / "copy")
    rows = ovbench.read_results(one, copy, one / "run.json", other).rows
    assert [row["result"] for row in rows] == ["20/r", "30/r"]


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        (["weights=INT4", "threads=1,4"], ["int4 1", "int4 4"]),
        (["weights != int4", "threads>=2"], ["int8 2", "int8 4"]),
        (["decode-tok-s>150", "lora=null"], ["int4 4"]),
    ],
)
def test_where_keeps_rows_and_their_trials(conditions, kept):
    some = select(analyse(sweep()), conditions)
    assert [f"{row['weights']} {row['threads']}" for row in some.rows] == kept
    assert len(trial_records(some)) == 6 * len(kept)


def test_where_drops_the_findings_of_dropped_rows_and_spares_other_kinds():
    both = analyse_together({"weights": quality(with_speed=True), "load": under_load()})
    some = select(both, ["weights=int8", "concurrency<10"])
    assert [(row["kind"], row.get("concurrency")) for row in some.exported_rows] == [
        ("speed", None),
        ("load", 1),
        ("load", 4),
    ]
    assert "quantization-damage" not in {finding.code for finding in some.findings}
    assert len(trial_records(some)) == 6 + 200
    with pytest.raises(ovbench.InputError, match="leaves no row"):
        select(analyse(under_load()), ["source=llm_bench"])


@pytest.mark.parametrize(
    ("condition", "cause", "remedy"),
    [
        ("int4", "is not a condition", "KEY=VALUE"),
        ("weight=int4", 'no row has a key "weight"', "nearest one is weights"),
        ("acc>0.5", 'no row has a key "acc"', "run with --quality"),
        ("weights=int3", "leaves no row", "int8, int4"),
        ("threads<few", '"few" is none', "use = or !="),
    ],
)
def test_a_bad_condition_is_refused_with_the_fix(condition, cause, remedy):
    with pytest.raises(ovbench.InputError, match=cause) as refusal:
        select(analyse(sweep()), [condition])
    assert remedy in refusal.value.fix


def test_a_result_of_other_work_is_not_the_baseline_of_the_ranked_cases():
    other_work = stored(timed(case("x"), workload(max_new_tokens=16)))
    pair = stored([*timed(case("a"), workload(), 50), *timed(case("b"), workload(), 100)])
    odd, a, b = Report(analyse_together({"odd": other_work, "pair": pair})).summaries
    assert (odd.ranked, b.baseline) == (False, a)
    assert b.comparisons["decode_tok_s"].speed_up == pytest.approx(2, rel=0.05)
