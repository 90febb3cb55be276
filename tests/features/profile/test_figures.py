"""The figures, sentences and files of a profile, from times that are known."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.analysis.analyse import analyse
from ovbench.cli.main import main
from ovbench.features.profile.analysis import SHARES, profiles_of
from ovbench.features.profile.changes import compared_profiles
from ovbench.features.profile.conclusion import _reason
from ovbench.schema.trial import Failure
from tests.builders import case, save, stored, timed, workload
from tests.features.profile.profiles import DECODE_MS, IDS, profiled, report_of, stored_profile

A = case("old")
B = case("new")


def printed(entries):
    return report_of(entries).as_json("folder")


def by_group(records, phase, key):
    return {record["group"]: record[key] for record in records if record["phase"] == phase}


def test_the_groups_and_the_time_outside_them_make_up_the_step():
    content = printed(profiled(A))
    expected = dict.fromkeys(SHARES, 0) | DECODE_MS | {"outside operators": 1.5}
    assert by_group(content["operators"], "decode", "ms") == pytest.approx(expected)
    assert by_group(content["operators"], "decode", "share")["mlp"] == pytest.approx(0.4)
    assert by_group(content["operators"], "prefill", "ms")["mlp"] == pytest.approx(40)
    assert {record["case"] for record in content["operators"]} == {"old"}
    assert content["changes"] == content["findings"] == []
    assert content["conclusion"][0].startswith(
        "A decode step takes 10.0 ms, mostly in the MLP (40%), the output head (20%) and"
    )


@given(st.lists(st.floats(0.01, 1000), min_size=4, max_size=4), st.sets(st.integers(0, 11)))
def test_the_shares_add_up_to_one(times_ms, hits):
    operators = printed(profiled(A, dict(zip(DECODE_MS, times_ms, strict=True)), hits=hits))["operators"]
    for phase in ("prefill", "decode"):
        assert sum(by_group(operators, phase, "share").values()) == pytest.approx(1)


def test_other_work_in_a_minority_of_the_stretches_changes_nothing():
    assert printed(profiled(A, hits=(0, 1, 5, 6, 11)))["operators"] == printed(profiled(A))["operators"]


def test_products_have_their_rates_and_the_head_works_on_one_token():
    records = printed(profiled(A, types={"mlp": "u4"}))["single_operators"]
    # Each has two million weights. One of the MLP takes 2 ms in decode, and 20 ms for 50 tokens.
    assert by_group(records, "decode", "gb_per_s") == pytest.approx(
        {"attention": None, "projections": 2 / 0.75, "mlp": 0.5, "output head": 2}
    )
    flops = by_group(records, "prefill", "gflop_per_s")
    assert (flops["mlp"], flops["output head"]) == pytest.approx((10, 0.4))


def test_two_cases_name_the_groups_the_weights_and_the_kernels_that_changed():
    faster = DECODE_MS | {"mlp": 2.0, "projections": 1.0}
    types = {"mlp": "u4", "projections": "u4"}
    content = printed(profiled(A) + profiled(B, faster, types=types, kernel="amx"))
    changes = by_group(content["changes"], "decode", "change_ms")
    assert list(changes)[:2] == ["mlp", "projections"]
    assert (changes["mlp"], changes["output head"]) == pytest.approx((-2, 0))
    (text,) = content["conclusion"]
    assert text.startswith(
        "A decode step takes 10.0 ms with old and 7.50 ms with new: the difference is in the MLP (-2.00 ms, "
        "95% interval -2.00 to -2.00) and attention's projections (-0.50 ms"
    )
    assert (
        "int8 to int4 in attention's projections and the MLP, but are still int8 in the output head" in text
    )
    assert text.endswith(
        "prefill, the kernels went from FullyConnected jit to FullyConnected amx in the MLP."
    )


def test_an_interval_is_students_for_the_paired_rounds():
    from scipy.stats import ttest_rel

    entries = profiled(A, noise=0.1, rounds=4) + profiled(B, DECODE_MS | {"mlp": 90}, noise=0.3, rounds=4)
    (compared,) = compared_profiles(profiles_of(report_of(entries).analysed.rows))
    a, b = [
        [shares["mlp"] for shares in profile.steps["prefill"].by_round.values()]
        for profile in (compared.a, compared.b)
    ]
    largest = compared.changes("prefill")[0]
    assert (largest.low_ms, largest.high_ms) == pytest.approx(tuple(ttest_rel(b, a).confidence_interval()))


def test_a_clear_group_that_explains_little_is_not_called_the_difference():
    def clear(share, ms):
        return SimpleNamespace(
            share=share, ms=ms, low_ms=ms - 0.1, high_ms=ms + 0.1, half_width_ms=0.1, is_clear=True
        )

    unclear = SimpleNamespace(share="other", ms=0.5, half_width_ms=2, is_clear=False)
    assert _reason([clear("mlp", 0.65), unclear]).startswith(": the difference is in the MLP")
    assert _reason([clear("mlp", 0.65), unclear, unclear]).startswith(
        ": part of the difference is in the MLP"
    )


def test_like_cases_seldom_get_a_group_blamed():
    blamed = 0
    for number in range(40):
        entries = profiled(case(f"a{number}"), noise=0.02) + profiled(case(f"b{number}"), noise=0.02)
        blamed += "the difference is in" in printed(entries)["conclusion"][0]
    assert blamed <= 2


def test_one_round_confirms_nothing():
    content = printed(profiled(A, rounds=1) + profiled(B, DECODE_MS | {"mlp": 6}, rounds=1))
    assert "change is in the MLP (+2.00 ms), but one round cannot confirm it" in content["conclusion"][0]
    assert not any(change["clear"] or change["change_ms_low"] for change in content["changes"])


def test_two_lengths_are_compared_unless_there_are_two_cases_for_each():
    long = workload("in900", input_tokens=900)
    one_case = profiled(A) + profiled(A, DECODE_MS | {"attention": 3}, asked=long)
    content = printed(one_case)
    assert by_group(content["changes"], "decode", "change_ms")["attention"] == pytest.approx(2)
    assert "10.0 ms with 50 input tokens and 12.0 ms with 900 input tokens" in content["conclusion"][0]

    rows = report_of(one_case + profiled(B) + profiled(B, asked=long)).analysed.rows
    pairs = [(pair.a.row, pair.b.row) for pair in compared_profiles(profiles_of(rows))]
    assert [(a["case"], b["case"], a.work == b.work) for a, b in pairs] == [("old", "new", True)] * 2


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"ids": (1, 2, 3, *IDS[3:])}, "9 of its 75 tokens are others"),
        ({"ids": (1, *IDS[1:])}, None),
        ({"pipeline_factors": [2, 2]}, "its decode step takes 10.0 ms and the pipeline's 19.5 ms"),
        ({"pipeline_factors": [0.5, 0.5]}, "its prefill step takes 86.5 ms and the pipeline's 43.5 ms"),
        ({"pipeline_factors": [2, 1]}, None),
    ],
)
def test_it_says_when_it_is_not_profiling_the_same_thing(fields, said):
    content = printed(profiled(A, **fields))
    messages = [finding["message"] for finding in content["findings"] if finding["code"] == "profile-differs"]
    assert [said in message for message in messages] == ([True] if said else [])
    assert ("profile-differs" in content["conclusion"][-1]) == bool(said)


def test_a_failed_profile_is_an_error():
    entries = profiled(A, rounds=1)
    one, asked, _, place = entries.pop()
    entries.append((one, asked, Failure(cause="error", stage="profile", message="No counters."), place))
    (finding,) = analyse(stored_profile(entries)).findings
    assert (finding.severity, finding.message.endswith("failed at profile: No counters.")) == ("error", True)


@pytest.mark.charts
def test_the_folder_has_one_chart_and_a_page_with_the_operators(tmp_path, capsys):
    folder = save(
        stored_profile(profiled(A) + profiled(case("<b>new"), types={"mlp": "u4"})), tmp_path / "out"
    )
    assert main(["report", str(folder)]) == 0
    assert [path.name for path in (folder / "plots").glob("*.png")] == ["profile.png"]
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("u4 1000x2000", "2026.4.1", "Some CPU", "&lt;b&gt;new"))
    assert "<b>new" not in page
    assert "real pipeline" in capsys.readouterr().out


def test_two_stored_profiles_are_compared_by_report_but_a_run_beside_one_gets_the_usual(tmp_path, capsys):
    first = save(stored_profile(profiled(A, noise=0.01)), tmp_path / "first")
    slower = profiled(B, DECODE_MS | {"attention": 3}, noise=0.01)
    second = save(stored_profile(slower), tmp_path / "second")
    plain = save(stored(timed(B, workload())), tmp_path / "plain")

    assert main(["report", str(first), str(second), "--out", str(tmp_path / "both"), "--json"]) == 0
    largest = json.loads(capsys.readouterr().out)["changes"][0]
    assert (largest["group"], largest["clear"]) == ("attention", True)
    assert main(["report", str(first), str(plain), "--out", str(tmp_path / "mixed"), "--json"]) == 0
    mixed = json.loads(capsys.readouterr().out)
    assert "operators" not in mixed
    assert any("Report it alone to see its groups" in sentence for sentence in mixed["conclusion"])


def test_long_names_leave_the_table_of_changes_whole():
    groups, *_ = report_of(profiled(A) + profiled(case("a rather long name"))).sections
    assert groups.tables[0].headings[1:4] == ["A ms", "share", "B ms"]
    assert groups.legend.startswith("A is old, and B is a rather long name.")


def test_a_baseline_becomes_a(tmp_path, capsys):
    folder = save(stored_profile(profiled(A) + profiled(B, DECODE_MS | {"mlp": 6})), tmp_path / "out")
    assert main(["report", str(folder), "--baseline", "new", "--json"]) == 0
    largest = json.loads(capsys.readouterr().out)["changes"][0]
    assert (largest["a"], largest["b"], largest["change_ms"]) == ("new", "old", pytest.approx(-20))


def test_a_group_that_got_faster_is_not_blamed_for_a_slowdown():
    slower = DECODE_MS | {"mlp": 6, "output head": 1}
    (text,) = printed(profiled(A) + profiled(B, slower))["conclusion"]
    assert "is in the MLP (+2.00 ms, 95% interval +2.00 to +2.00), while the output head (-1.00 ms" in text


def test_history_passes_over_a_profile_and_list_marks_it(tmp_path, history, capsys, monkeypatch):
    profile = save(stored_profile(profiled(A) + profiled(B)), tmp_path / "profile")
    code, followed = history("--fail-slower", "5%", speeds=[100, 101, 99, 100])
    assert (code, len(followed["results"]), followed["gate"]["not_judged"]) == (0, 4, [])
    monkeypatch.chdir(tmp_path)
    assert main(["list", "profile"]) == 0
    assert "a profile of" in capsys.readouterr().out
    assert main(["profile", str(profile)]) == 2
    assert "`ovbench report` shows a stored profile" in capsys.readouterr().err
