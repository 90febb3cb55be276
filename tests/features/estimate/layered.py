"""A scripted runtime whose times follow the depth of the model that it opens.

The first token takes 5 ms, and 0.1 ms more for each layer and input token. A step takes 8 ms, and 2 ms more
for each layer, or 1 ms in int4. LAYERED_NOISE scatters the times of each process.
"""

import json
import os
import random
from collections import Counter
from pathlib import Path

from tests.scripted import ScriptedBackend, check_case, list_devices

__all__ = ["check_case", "list_devices", "open_backend"]
RUNTIME = __name__
calls = []
"""The label and the weights of the case of each generation, in their order."""
loads = Counter()
"""How often each probe was loaded, by its threads and layers. That seeds its noise, in any order of turns."""


def open_backend(case, location):
    config = json.loads(Path(location, "config.json").read_text(encoding="utf-8"))
    return LayeredBackend(case, config["num_hidden_layers"])


class LayeredBackend(ScriptedBackend):
    def __init__(self, case, layers):
        super().__init__(case)
        self.layers = layers
        self.slowness = 1

    def load(self, demand):
        probe = (self.case.threads, self.layers)
        loads[probe] += 1
        scatter = random.Random(f"{probe} {loads[probe]}")
        self.slowness = scatter.lognormvariate(0, float(os.environ.get("LAYERED_NOISE", "0")))
        if str(self.layers) == os.environ.get("LAYERED_UNLOADABLE"):
            raise RuntimeError("no room on the device")

    def generate(self, workload, prepared, sink=None):
        weights = self.case.model.recipe.weights
        calls.append((self.case.label, weights))
        # Words in a prompt make the scripted backend misbehave.
        self.words = []
        generation = super().generate(workload, prepared, sink)
        ttft_ms = 5 + 0.1 * self.layers * generation.input_tokens
        step_ms = 8 + self.layers * (1 if weights == "int4" else 2)
        times = [self.slowness * (ttft_ms + step_ms * step) for step in range(workload.max_new_tokens)]
        return generation.model_copy(update={"step_times_ms": tuple(times), "e2e_ms": times[-1] + 1})
