import os
import subprocess
import sys

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.schema.description import Description
from ovbench.schema.plan import Plan
from ovbench.schema.record import Schedule
from ovbench.schema.trial import Contention, Memory, Process
from ovbench.worker.watch import ContentionWatch, EnergyMeter, MemoryWatch
from tests.builders import case, generation, on_hosts, stored, workload

QUIET = {
    "wall_s": 2.0,
    "own_cpu_s": 7.8,
    "other_cpu_s": 0.05,
    "steal_s": 0.0,
    "swapped_mb": 0.0,
    "cpu_mhz": 3000,
}
LONG = tuple(range(20, 60))


def warnings_of(entries):
    return [row["warnings"] for row in analyse(stored(entries)).rows]


@pytest.mark.parametrize(
    ("reading", "code"),
    [
        ({"other_cpu_s": 1.9}, "noisy-machine"),
        ({"steal_s": 1.0}, "noisy-machine"),
        ({"swapped_mb": 30}, "noisy-machine"),
        ({"on_battery": True}, "noisy-machine"),
        ({"cpu_mhz": 1200}, "unstable-timing"),
    ],
)
def test_a_disturbance_marks_the_row_that_met_it(reading, code):
    def trial(prompt, **changes):
        return case(), workload(prompt), generation(), {"contention": Contention(**QUIET | changes)}

    assert warnings_of([trial("calm"), trial("calm")]) == [[]]
    marks = warnings_of([trial("calm"), trial("hit"), trial("hit", **reading)])
    assert marks == [[], [code]]


def test_a_slower_host_is_no_fallen_clock():
    hosts = {
        name: [(case(), workload(), generation(), {"contention": Contention(**QUIET | {"cpu_mhz": mhz})})]
        for name, mhz in (("desktop", 5000), ("server", 2500))
    }
    assert analyse(on_hosts(hosts)).findings == []


@pytest.mark.parametrize(
    ("step_ms", "marked"),
    [
        ([10, 10.3, 9.8, 10.2, 9.9, 10.1], False),
        ([10, 10.3, 10.6, 10.8, 11.2, 11.5], True),
        ([10, 15, 9, 10, 14, 9], True),
    ],
    ids=["steady", "drifting", "scattered"],
)
def test_drift_and_scatter(step_ms, marked):
    entries = [
        (case(), workload(), generation(100, each, LONG), {"round": number, "process_id": str(number)})
        for number, each in enumerate(step_ms, start=1)
    ]
    assert warnings_of(entries) == [["unstable-timing"] if marked else []]


@pytest.mark.parametrize(
    ("trials", "figure"),
    [
        ([(100, 10), (100, 12)], None),
        ([(100, 10), (100, 18)], "Decode speed"),
        ([(3400, 10), (3900, 10)], None),
        ([(3400, 10), (5800, 10)], "Time to first token"),
        ([(3400, 10), (5800, 18)], "Decode speed"),
        ([(20, 10), (40, 10)], None),
    ],
)
def test_two_trials_that_are_far_apart_are_named_once(trials, figure):
    entries = []
    for number, (ttft_ms, step_ms) in enumerate(trials, start=1):
        fields = {"round": number, "process_id": str(number)}
        entries.append((case(), workload(), generation(ttft_ms, step_ms, LONG), fields))
    findings = analyse(stored(entries)).findings
    named = [finding.message.partition(" scattered")[0] for finding in findings]
    assert named == ([figure] if figure else [])


@pytest.mark.parametrize(("quiet_processes", "is_marked"), [(1, True), (2, False)])
def test_a_burst_that_stays_in_the_figures_keeps_its_warning(quiet_processes, is_marked):
    entries = []
    for number in range(1, quiet_processes + 2):
        step_ms, other_cpu_s = (18, 1.9) if number == 1 else (10, 0.05)
        contention = Contention(**QUIET | {"other_cpu_s": other_cpu_s})
        fields = {"round": number, "process_id": str(number), "contention": contention}
        entries.append((case(), workload(), generation(100, step_ms, LONG), fields))
    plan = Plan(models=["m"], rounds=len(entries))
    (row,) = analyse(stored(entries, plan=plan, schedule=Schedule(sets_aside=True))).rows
    assert (row["tpot_ms"] > 11) == is_marked
    assert ("noisy-machine" in row["warnings"]) == is_marked


def test_another_processs_cpu_time_is_seen_and_not_taken_for_ours():
    watch = ContentionWatch()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    reading = watch.read()
    assert reading.other_cpu_s > 0.35
    assert reading.own_cpu_s < 0.2


def test_memory_that_comes_and_goes_shows_in_the_peak():
    code = """if True:
        from ovbench.worker.watch import MemoryWatch
        with MemoryWatch() as watch:
            len(b"x" * 200 * 2**20)
        print(watch.reading.model_dump_json())"""
    reading = Memory.model_validate_json(subprocess.check_output([sys.executable, "-c", code]))
    assert reading.peak_rss_mb - reading.rss_before_mb == pytest.approx(200, abs=10)
    assert reading.rss_after_mb - reading.rss_before_mb < 10
    with MemoryWatch() as idle:
        pass
    assert idle.reading.peak_rss_mb - idle.reading.rss_before_mb < 10


def zone(root, folder, name, energy_uj):
    (root / folder).mkdir(exist_ok=True)
    for file, value in {"name": name, "energy_uj": energy_uj, "max_energy_range_uj": 10_000_000}.items():
        (root / folder / file).write_text(f"{value}\n")


@pytest.mark.skipif(os.name == "nt", reason="sysfs names have colons")
def test_energy_adds_up_the_packages_alone_and_survives_a_wrap(tmp_path):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core"}
    zones |= {"intel-rapl:2": "psys", "intel-rapl-mmio:0": "package-0"}
    for folder, name in zones.items():
        zone(tmp_path, folder, name, 9_000_000 if folder == "intel-rapl:1" else 0)
    meter = EnergyMeter(tmp_path)
    start = meter.start()
    assert meter.joules_since(start) is None, "a counter that stands still is not zero energy"
    for folder, name in zones.items():
        zone(tmp_path, folder, name, 2_000_000)
    assert (meter.joules_since(start), meter.unavailable) == (2 + 3, None)


def test_no_counter_and_no_permission_each_give_their_reason(tmp_path, monkeypatch):
    assert "no RAPL" in EnergyMeter(tmp_path).unavailable

    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(EnergyMeter, "_read", refuse)
    meter = EnergyMeter(tmp_path)
    assert "only by root" in meter.unavailable
    assert meter.joules_since(meter.start()) is None


def test_resource_figures_and_the_reasons_for_nulls():
    loading = Memory(rss_before_mb=100, rss_after_mb=400, peak_rss_mb=450)
    process = Process(
        load_s=2, memory=loading, description=Description(backend="x"), energy_unavailable="none here"
    )
    during = Memory(rss_before_mb=400, rss_after_mb=420, peak_rss_mb=430, process_peak_rss_mb=450)
    entries = [
        (case(), workload("metered"), generation(), {"process": process, "memory": during, "energy_j": 4}),
        (case(), workload("unmetered"), generation(device_memory_mb=900)),
    ]
    metered, unmetered = analyse(stored(entries)).rows
    expected = {"load_peak_rss_mb": 450, "load_rss_increase_mb": 300, "generation_peak_rss_mb": 430}
    expected |= {
        "generation_rss_increase_mb": 30,
        "peak_rss_mb": 450,
        "joules_per_token": 0.5,
        "device_memory_mb": None,
    }
    assert {key: metered[key] for key in expected} == expected
    assert metered["null_reasons"] == {"device_memory_mb": "it ran on the CPU"}
    assert (unmetered["device_memory_mb"], unmetered["null_reasons"]) == (
        900,
        {"joules_per_token": "none here"},
    )
