"""Sensors as Linux shows them in sysfs."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from ovbench.worker.watch import ContentionWatch, on_battery_in_sysfs

MOUSE = {"hidpp_battery_0": {"type": "Battery", "scope": "Device", "status": "Discharging", "online": "1"}}


def battery(status):
    return {"type": "Battery", "status": status}


def charger(online):
    return {"type": "Mains", "online": online}


@pytest.mark.parametrize(
    ("supplies", "expected"),
    [
        ({}, None),
        (MOUSE, None),
        (MOUSE | {"BAT0": battery("Discharging"), "AC": charger("0")}, True),
        (MOUSE | {"BAT0": battery("Not charging"), "ADP1": charger("1")}, False),
        (MOUSE | {"macsmc-battery": battery("Full")}, False),
        ({"BAT0": battery("Not charging"), "BAT1": battery("Discharging")}, True),
        ({"CMB0": battery("Discharging"), "ACAD": charger("0")}, True),
        ({"BAT1": battery("Discharging"), "ACAD": charger("1")}, False),
    ],
)
def test_only_the_machines_own_battery_counts(supplies, expected, tmp_path, monkeypatch):
    for name, attributes in supplies.items():
        (tmp_path / name).mkdir()
        for attribute, value in attributes.items():
            (tmp_path / name / attribute).write_text(f"{value}\n", encoding="ascii")
    assert on_battery_in_sysfs(tmp_path) is expected
    if sys.platform == "linux":
        monkeypatch.setattr("ovbench.worker.watch.POWER_SUPPLIES", tmp_path)
        assert ContentionWatch().read().on_battery is expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells temperatures")
@pytest.mark.parametrize(("readings", "expected"), [({"Tctl": 95, "Tdie": 68}, 68), ({"Tctl": 80}, 80)])
def test_amds_offset_for_the_fans_is_no_temperature(readings, expected, monkeypatch):
    sensors = [SimpleNamespace(label=label, current=now, critical=None) for label, now in readings.items()]
    graphics = [SimpleNamespace(label="edge", current=99, critical=100)]
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: {"k10temp": sensors, "amdgpu": graphics})
    assert ContentionWatch().read().cpu_c == expected
