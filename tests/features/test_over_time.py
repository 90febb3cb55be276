"""--duration, --cooldown and cold starts."""

import json
import random
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import psutil
import pytest

from ovbench.analysis.analyse import analyse
from ovbench.report.chart_files import charts_for
from ovbench.report.contents import Report
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Contention, Process, seconds_between
from ovbench.store.reader import read_store
from ovbench.worker.watch import ContentionWatch
from tests.builders import case, generation, stored, workload
from tests.commands import OVBENCH, stored_trials, wait_until

START = datetime(2026, 1, 1, tzinfo=UTC)
QUIET = {"wall_s": 2, "own_cpu_s": 4, "other_cpu_s": 0, "cpu_mhz": 4000, "cpu_c": 70, "cpu_limit_c": 100}


def sustained(speeds, changed_from=20, **counters):
    """A trial every two seconds, of an easy and a hard workload in turn."""
    entries = [
        (
            case(),
            workload(f"p{number % 2}"),
            generation(step_ms=1000 / speed * (1 + number % 2) * (1 + number % 3 / 100)),
            {
                "started_at": (START + timedelta(seconds=2 * number)).isoformat(),
                "repeat": 1 + number // 2,
                "contention": Contention(**QUIET | (counters if number >= changed_from else {})),
            },
        )
        for number, speed in enumerate(speeds)
    ]
    return analyse(stored(entries, plan=Plan(models="m", duration=2 * len(speeds))))


def causes(analysed):
    return [(one.code, one.message) for one in analysed.findings if "slowdown_at_s" in one.evidence]


@pytest.mark.parametrize(
    ("counters", "code", "words"),
    [
        ({"cpu_mhz": 2800}, "thermal-throttling", "clock fell from 4,000 to 2,800 MHz"),
        ({"cpu_c": 99}, "thermal-throttling", "at 99 °C, with a limit of 100 °C"),
        ({"cpu_c": 90}, "unstable-timing", "cause is not known"),
        ({"cpu_c": 99, "cpu_limit_c": None}, "unstable-timing", "cause is not known"),
        ({"other_cpu_s": 2, "cpu_mhz": 3500}, "noisy-machine", "other processes kept 1.0 cores busy"),
    ],
)
def test_the_cause_is_the_one_that_the_counters_support(counters, code, words):
    analysed = sustained([100] * 20 + [70] * 20, **counters)
    assert [(row["sustained_ratio"], row["slowdown_at_s"]) for row in analysed.rows] == [
        (pytest.approx(0.7, abs=0.01), 40)
    ] * 2
    ((found, message),) = causes(analysed)
    assert (found, words in message, "slowed by 30% after 40 s" in message) == (code, True, True)
    assert (
        Report(analysed).conclusion[0] == "m slowed after 40 s of 80 s, and ended at 70% of its first speed."
    )


@pytest.mark.parametrize(
    ("speeds", "ratio", "at_s"),
    [
        ([100] * 40, 1, None),
        ([100] * 20 + [50] + [100] * 19, 1, None),
        ([100] * 16 + [50] * 4 + [100] * 20, 1, None),
        ([70] * 20 + [100] * 20, 1.43, None),
        ([100] * 4 + [70] * 96, 0.7, 8),
        ([100] * 3, None, None),
    ],
)
def test_only_a_lasting_fall_is_a_slowdown(speeds, ratio, at_s):
    analysed = sustained(speeds, cpu_c=100)
    assert analysed.rows[0]["sustained_ratio"] == (ratio and pytest.approx(ratio, abs=0.02))
    assert (analysed.rows[0]["slowdown_at_s"], len(causes(analysed))) == (at_s, int(bool(at_s)))


def test_a_slow_start_hides_no_later_slowdown():
    analysed = sustained([60] * 3 + [100] * 17 + [70] * 20)
    assert Report(analysed).conclusion[0].startswith("m slowed after 40 s of 80 s, and ended at")
    assert analysed.rows[0]["sustained_ratio"] == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("seed", range(30))
def test_a_run_that_ended_slower_is_never_said_to_have_held_its_speed(seed):
    chance = random.Random(seed)
    levels = [chance.choice([60, 70, 100]) for _ in range(8)]
    analysed = sustained([level * chance.lognormvariate(0, 0.1) for level in levels for _ in range(3)])
    has_held = "no lasting slowdown" in Report(analysed).conclusion[0]
    row = analysed.rows[0]
    assert has_held == (row["slowdown_at_s"] is None and row["sustained_ratio"] >= 0.95)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells temperatures")
def test_the_hottest_core_is_read_from_sysfs(tmp_path, monkeypatch):
    # psutil would take an underscore in the path for that of a sensor's file.
    monkeypatch.chdir(tmp_path)
    sensors = {"hwmon0": ("nvme", [(105, 110)]), "hwmon1": ("coretemp", [(81, 100), (98, 100)])}
    for folder, (name, cores) in sensors.items():
        (place := tmp_path / "sys/class/hwmon" / folder).mkdir(parents=True)
        (place / "name").write_text(name)
        for number, (now, limit) in enumerate(cores, start=1):
            (place / f"temp{number}_input").write_text(f"{now}000")
            (place / f"temp{number}_crit").write_text(f"{limit}000")
    real = psutil._pslinux.glob.glob
    monkeypatch.setattr("glob.glob", lambda pattern: real(f".{pattern}"))
    reading = ContentionWatch().read()
    assert (reading.cpu_c, reading.cpu_limit_c) == (98, 100)


def measured(results):
    return [trial for trial in read_store(results.folder).trials if trial.phase == "measured"]


def test_one_process_generates_until_the_time_is_up_and_a_finished_one_is_not_resumed(run_scripted):
    settings = {"duration": "2s", "repeats": None, "set": {"PAUSE_S": 0.05}}
    trials = measured(results := run_scripted(**settings))
    assert (len({trial.process_id for trial in trials}), results.ok) == (1, True)
    before_last, last = (seconds_between(trials[0], trial) + trial.wall_s for trial in trials[-2:])
    assert before_last < 2 <= last
    assert [(row["sustained_ratio"], row["slowdown_at_s"]) for row in results.rows] == [(1, None)] * 2
    report = Report(analyse(read_store(results.folder)))
    assert (report.overview.table.headings[-1], report.overview.table.cells[0][-1]) == ("speed kept", "100%")
    assert report.glance is None
    assert measured(run_scripted(resume=True, **settings)) == trials


def cut_short(folder, lines):
    """Leaves the folder as a kill after so many trials would have."""
    kept = (folder / "trials.jsonl").read_bytes().splitlines(keepends=True)[:lines]
    (folder / "trials.jsonl").write_bytes(b"".join(kept))
    record = json.loads((folder / "run.json").read_bytes())
    (folder / "run.json").write_text(json.dumps(record | {"status": "running", "trial_count": 0}))


def test_a_restarted_case_is_not_pooled_with_its_killed_process(run_scripted):
    settings = {"duration": "1s", "repeats": None, "mode": "fixed", "set": {"PAUSE_S": 0.05}}
    folder = run_scripted(**settings).folder
    cut_short(folder, 4)
    (killed,) = {trial["process_id"] for trial in stored_trials(folder)}
    results = run_scripted(resume=True, **settings)
    restarted = [trial for trial in measured(results) if trial.process_id != killed]
    assert seconds_between(restarted[0], restarted[-1]) + restarted[-1].wall_s >= 1
    assert [(row["processes"], row["trials"]) for row in results.rows] == [(1, len(restarted))]
    assert results.ok


def test_a_process_that_was_killed_before_its_last_prompt_has_not_lasted(run_scripted):
    settings = {"duration": 0.01, "repeats": None, "mode": "fixed", "set": {"PAUSE_S": 0.05}}
    cut_short(run_scripted(prompt=["a", "b"], **settings).folder, 2)
    results = run_scripted(resume=True, prompt=["a", "b"], **settings)
    assert [(row["prompt_id"], row["trials"]) for row in results.rows] == [("p1", 1), ("p2", 1)]


def test_cooldown_pauses_between_trials(run_scripted):
    trials = measured(run_scripted(cooldown=0.2, repeats=2))
    assert [seconds_between(*pair) >= 0.199 for pair in pairwise(trials)] == [True] * 3


@pytest.mark.parametrize("other", [{"rounds": 2}, {"repeats": 3}, {"budget": "1m"}, {"precision": "5%"}])
def test_duration_takes_no_other_schedule(other):
    with pytest.raises(InputError, match="one process until the time is up"):
        parse_plan({"models": "m", "duration": "1m", **other})


def test_a_cold_start_is_the_sum_of_its_parts_and_opens_the_conclusion(run_scripted):
    results = run_scripted(compile_cache=["cold", "warm"], rounds=3, repeats=1, mode="fixed")
    for row in results.rows:
        assert row["cold_start_s"] == pytest.approx(
            0.5 + row["load_s"] + row["first_request_ttft_ms"] / 1000, abs=0.25
        )
        assert row["cold_start_s_low"] <= row["cold_start_s"] <= row["cold_start_s_high"]
    report = Report(analyse(read_store(results.folder)))
    assert [name for name, _ in charts_for(report)][:2] == ["cold_start", "cases"]
    assert [line["cold_start_s"] for line in report.overview.records] == [
        summary.lead["cold_start_s"] for summary in report.summaries
    ]
    said = report.conclusion[0]
    assert said.startswith("From starting the process, the first token takes")
    assert all(
        f"{row['cold_start_s']:.2f} s for compile cache {row['compile_cache']}" in said
        for row in results.rows
    )


@pytest.mark.parametrize(
    ("warm_loads_s", "ending"),
    [
        ((2.98, 2.99, 2.98), "the same for practical purposes"),
        ((1.5, 4.5, 2.8), "more --rounds are needed"),
    ],
)
def test_cold_starts_that_are_the_same_are_not_called_undecided(warm_loads_s, ending):
    entries = []
    for cache, loads_s in {"cold": (3.0, 3.0, 3.0), "warm": warm_loads_s}.items():
        for number, load_s in enumerate(loads_s, start=1):
            process = Process(import_s=0.5, load_s=load_s, description=Description(backend=""))
            fields = {"round": number, "process_id": f"{cache}{number}", "process": process}
            entries.append((case(compile_cache=cache), workload(mode="fixed"), generation(), fields))
    assert ending in Report(analyse(stored(entries))).conclusion[0]


@pytest.mark.parametrize(("attention", "notes"), [([], 1), (["SDPA"], 0)])
def test_a_cache_that_would_be_ignored_is_told_before_measuring(
    scripted_ir, scripted_runtime, tmp_path, attention, notes
):
    told, progress = [], Progress()
    progress.note = lambda text: told.append((text, (tmp_path / "out" / "run.json").exists()))
    plan = Plan(models=str(scripted_ir), prompt="a", compile_cache="warm", attention=attention, repeats=1)
    execute(RunRequest(plan, tmp_path / "out", progress=progress, runtime=scripted_runtime))
    assert [started for text, started in told if "--attention SDPA uses the cache" in text] == [False] * notes


def running_processes():
    """A load is felt only if it is several times what the machine is doing already."""
    statuses = [process.info["status"] for process in psutil.process_iter(["status"])]
    return statuses.count(psutil.STATUS_RUNNING)


@pytest.mark.slow
def test_a_real_competing_load_is_named(check_ir, tmp_path):
    words = ["run", check_ir, "-p", "Hi", "--mode", "fixed", "--max-new-tokens", 128, "--duration", "8s"]
    # Threads that wait for each other make the speed erratic if the machine is busy from the start.
    words += ["--threads", 1]
    # It ends by itself, since a kill of the tests does not reach another session.
    busy_loop = "import time\nwhile time.process_time() < 60: pass"
    with subprocess.Popen([*OVBENCH, *map(str, words), "--out", tmp_path / "r"]) as command:
        wait_until(lambda: len(stored_trials(tmp_path / "r")) >= 2)
        time.sleep(3)
        # Linux shares the CPU out by session, and other tests may already use all of this one's share.
        busy = [
            subprocess.Popen([sys.executable, "-c", busy_loop], start_new_session=True)
            for _ in range(4 * max(psutil.cpu_count(), running_processes()))
        ]
        try:
            wait_until(lambda: read_store(tmp_path / "r").record.status == "complete")
        finally:
            for process in busy:
                process.kill()
                process.wait()
    analysed = analyse(read_store(tmp_path / "r"))
    assert (command.returncode, analysed.rows[0]["sustained_ratio"] < 0.8) == (0, True)
    assert "noisy-machine" in analysed.rows[0]["warnings"]
    assert "thermal-throttling" not in analysed.rows[0]["warnings"]
    assert (tmp_path / "r" / "plots" / "timeline.png").stat().st_size > 10_000
