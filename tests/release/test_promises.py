"""What was released stays. When one of these fails, mend the code: frozen/ only ever grows."""

import json
from pathlib import Path
from statistics import median

import pytest

import ovbench
from ovbench.inputs.plan_file import read_plan
from ovbench.report.results import analysis_of
from ovbench.schema.record import FORMAT_VERSION
from ovbench.store.reader import read_store
from tests.commands import stored_trials
from tests.release.freeze import figures
from tests.release.surface import FROZEN, SURFACE, declared, printed

RELEASED = json.loads(SURFACE.read_bytes())
FORMATS = sorted(plan.parent for plan in FROZEN.glob("*/plan.toml"))
RESULTS = sorted(record.parent for record in FROZEN.glob("*/*/run.json"))


def short(path):
    return path.relative_to(FROZEN).as_posix()


def lost(now, places):
    return {place: gone for place in places if (gone := set(RELEASED[place]) - now.get(place, set()))}


def holds(new, old):
    """Whether all of `old` is in `new`, which may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_no_function_option_code_or_stored_key_is_lost():
    assert lost(declared(), [place for place in RELEASED if "--json:" not in place]) == {}


def test_what_the_last_release_could_not_read_has_a_newer_format_version():
    stored = {
        place: names for place, names in declared().items() if place.startswith(("run.json", "trials."))
    }
    is_new = any(names - set(RELEASED.get(place, ())) for place, names in stored.items())
    assert max(int(folder.name) for folder in FORMATS) + is_new == FORMAT_VERSION


@pytest.mark.charts
def test_no_json_key_is_lost(tiny_ir, tmp_path):
    now = printed(tiny_ir, tmp_path)
    # A list that depends on the machine, such as the limits of a probe, may be empty here.
    assert (
        lost(now, [place for place in RELEASED if place in now or place.startswith(("report", "compare"))])
        == {}
    )


@pytest.mark.parametrize("folder", RESULTS, ids=short)
def test_a_released_result_opens_whole(folder):
    stored = read_store(folder)
    assert stored.lost_trials == 0
    assert holds(stored.record.model_dump(mode="json"), json.loads((folder / "run.json").read_bytes()))
    assert holds([trial.model_dump(mode="json") for trial in stored.trials], stored_trials(folder))
    # --resume finds what is stored by these ids.
    for table in ("cases", "workloads", "exams", "loads", "hosts", "environments"):
        assert all(one.id == key for key, one in getattr(stored.record, table).items()), table


@pytest.mark.parametrize("folder", RESULTS, ids=short)
def test_a_released_result_gives_the_same_figures(folder):
    then, now = json.loads((folder / "figures.json").read_bytes()), figures(folder)
    if folder.parent.name == "1":
        # That release took a row's times as the median of all its trials, and its rates as their inverse.
        for row in analysis_of(ovbench.read_results(folder)).rows:
            for key, power in (("ttft_ms", 1), ("tpot_ms", 1), ("decode_tok_s", -1), ("total_tok_s", -1)):
                if row[key]:
                    now[row["id"]][key] = median(one.figures[key] ** power for one in row.readings) ** power
    if short(folder) == "2/speech":
        # That release counted "7" for "seven" as a second wrong word of the 28.
        (speech_row,) = then.values()
        assert speech_row["wer"] == pytest.approx(2 / 28)
        speech_row["wer"] = 1 / 28
    assert {row: {key: now[row][key] for key in then[row]} for row in then} == {
        row: pytest.approx(values) for row, values in then.items()
    }


@pytest.mark.parametrize("version", FORMATS, ids=short)
def test_a_released_plan_means_what_it_meant(version, monkeypatch):
    monkeypatch.chdir(version)
    meant = json.loads(Path("run/run.json").read_bytes())["plan"]
    assert holds(read_plan(Path("plan.toml")).model_dump(mode="json"), meant)


def test_every_kind_of_trial_that_is_written_is_frozen():
    kinds = {f"= {trial['payload']['kind']}" for folder in RESULTS for trial in stored_trials(folder)}
    assert kinds == set(RELEASED["trials.jsonl: payload kind"]) - {"= imported"}
