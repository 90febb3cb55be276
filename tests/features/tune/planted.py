"""The scripted runtime, with speeds and damage planted in its settings.

PLANTED is JSON: for each setting as "KEY=VALUE", any of `speed` (a factor), `luck` (a factor in the search
alone), `loss` (of perplexity), `loops`, `loops_later` (in the final rounds) and `refused`. Under "all" it
may have `noise` between processes.
"""

import json
import math
import os
import random
from pathlib import Path

from ovbench.schema.axes import case_traits
from ovbench.schema.machine import Device
from tests import scripted
from tests.scripted import check_case

__all__ = ["check_case", "list_devices", "open_backend"]

RUNTIME = __name__
OWN_CHOICES = {"KV_CACHE_PRECISION": "u8", "ENABLE_CPU_PINNING": "YES"}


def list_devices():
    return [Device(name="CPU")]


def open_backend(case, location):
    return Planted(case)


class Planted(scripted.ScriptedBackend):
    path = "planted"

    def __init__(self, case):
        super().__init__(case)
        names = {"all", *(f"{key}={value}" for key, value in case_traits(case).items())}
        self.effects = [effect for name, effect in json.loads(os.environ["PLANTED"]).items() if name in names]
        self.is_final = case.label.endswith(" tuned")

    def planted(self, key):
        return [effect[key] for effect in self.effects if key in effect]

    def describe(self):
        return super().describe().model_copy(update={"effective": OWN_CHOICES | self.asked()})

    def asked(self):
        return {key: str(value) for key, value in self.case.properties.items()}

    def load(self, demand):
        if self.planted("refused"):
            raise RuntimeError("this device does not offer that")
        # Seeded by how often this case has run, so that a run is the same each time.
        with Path(os.environ["SCRIPTED_FOLDER"], self.case.id).open("a") as count:
            count.write(".")
            chance = random.Random(f"{self.is_final} {self.case.threads} {self.asked()} {count.tell()}")
        self.speed = math.prod(self.planted("speed") + ([] if self.is_final else self.planted("luck")))
        self.speed *= chance.lognormvariate(0, sum(self.planted("noise")))

    def generate(self, workload, prepared, sink=None):
        if self.planted("loops") or (self.is_final and self.planted("loops_later")):
            self.words.append("loop")
        made = super().generate(workload, prepared, sink)
        times = [ms / self.speed for ms in made.step_times_ms]
        return made.model_copy(update={"step_times_ms": times, "e2e_ms": made.e2e_ms / self.speed})

    def scorer(self):
        return self

    def score(self, spans):
        nats = 2 + sum(map(math.log1p, self.planted("loss")))
        return [(-nats,) * span.scored for span in spans]
