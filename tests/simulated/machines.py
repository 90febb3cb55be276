"""A machine is a record of how much time each piece of work takes at each moment.

quiet.jsonl and disturbed.jsonl are steps of SmolLM2-135M on two shared Xeon cores, one turn to a line. In the
second, neighbours that no counter shows slow the machine for about three quarters of the time.
"""

import functools
import json
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

_SLICE_MS = 20.0
_SLICES = 40_000


class Machine:
    def __init__(self, work_ms, taken_ms, other_ms, process_spread):
        """For each slice: its time on a calm machine, the time that it took, and others' CPU time."""
        self._work, self._time, self._other = (
            np.r_[0, np.cumsum(ms)] for ms in (work_ms, taken_ms, other_ms)
        )
        self.process_spread = process_spread
        self.now_ms = 0.0

    def monotonic(self):
        return self.now_ms / 1000

    def ends_of(self, pieces_ms):
        """When each piece of work would end, if they began now."""
        done = np.interp(self.now_ms, self._time, self._work)
        return np.interp(done + np.cumsum(pieces_ms), self._work, self._time)

    def other_cpu_s(self, since_ms):
        before, now = np.interp([since_ms, self.now_ms], self._time, self._other)
        return float(now - before) / 1000


def calm(chance, process_spread=0.01):
    return _machine(chance, np.zeros(_SLICES, dtype=bool), False, process_spread)


def bursts(chance, seen=True, process_spread=0.01):
    """Other work of 0.2 to 3 s fills a third of the time. With `seen`, the counters show it."""
    lengths_s = np.column_stack([chance.uniform(0.4, 6, 400), chance.uniform(0.2, 3, 400)]).ravel()
    is_busy = np.repeat(np.arange(800) % 2 == 1, (1000 * lengths_s / _SLICE_MS).astype(int))
    return _machine(chance, np.roll(is_busy, -chance.integers(500))[:_SLICES], seen, process_spread)


def spells(chance, spread=0.04):
    """The speed wanders up and down with nothing to blame, and forgets its level in about three seconds."""
    memory = np.exp(-_SLICE_MS / 3000)
    pushes = chance.normal(0, spread * np.sqrt(1 - memory**2), _SLICES)
    slowdown = np.exp(lfilter([1], [1, -memory], pushes) + chance.normal(0, 0.02, _SLICES))
    taken_ms = np.full(_SLICES, _SLICE_MS)
    return Machine(taken_ms / slowdown, taken_ms, np.zeros(_SLICES), process_spread=0.01)


def busy_from(chance, start_s, seen):
    """Other work begins and never ends."""
    return _machine(chance, np.arange(_SLICES) * _SLICE_MS >= 1000 * start_s, seen, 0.01)


def _machine(chance, is_busy, seen, process_spread):
    slowdown = np.exp(chance.normal(0, 0.02, _SLICES))
    slowdown[is_busy] *= chance.uniform(1.3, 2.4, is_busy.sum())
    taken_ms = np.full(_SLICES, _SLICE_MS)
    return Machine(taken_ms / slowdown, taken_ms, 0.6 * taken_ms * is_busy * seen, process_spread)


def recorded(chance, name):
    """Play recorded steps from a random place, round and round. They hold their processes' offsets too."""
    work_ms, taken_ms = _recording(name)
    order = (chance.integers(len(work_ms)) + np.arange(_SLICES)) % len(work_ms)
    return Machine(work_ms[order], taken_ms[order], np.zeros(_SLICES), process_spread=0.015)


@functools.cache
def _recording(name):
    lines = Path(__file__).with_name(f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    turns = [(turn["model"], [turn["ttft_ms"], *turn["steps_ms"]]) for turn in map(json.loads, lines)]
    calm_percentile = {"quiet": 50, "disturbed": 15}[name]
    usual = {
        model: np.percentile([times for other, times in turns if other == model], calm_percentile, axis=0)
        for model in {model for model, _ in turns}
    }
    return np.concatenate([usual[model] for model, _ in turns]), np.concatenate([times for _, times in turns])


MACHINES = {
    "calm": calm,
    "bursts": bursts,
    "unseen bursts": functools.partial(bursts, seen=False),
    "spells": spells,
    "recorded quiet": functools.partial(recorded, name="quiet"),
    "recorded disturbed": functools.partial(recorded, name="disturbed"),
}
