"""A model of four letters whose probabilities are known. A letter is a token, whatever came before it.

The reference gives a, b, c and d the probabilities 1/2, 1/4, 1/8 and 1/8. The property MODEL changes that,
and so does a label that starts with the same word.
"""

import os
from pathlib import Path

import numpy as np

from ovbench.pipelines.text.logits import LogitScorer
from ovbench.schema.errors import UnavailableError
from ovbench.schema.trial import Generation, Output
from tests import scripted
from tests.in_process import crash
from tests.scripted import check_case, list_devices

__all__ = ["check_case", "list_devices", "open_backend"]

RUNTIME = __name__
PROBABILITIES = {
    "swapped": [1 / 4, 1 / 2, 1 / 8, 1 / 8],
    "nan": [np.nan] * 4,
    "fitted": [0.65, 0.33, 0.01, 0.01],
}


def open_backend(case, location):
    return Letters(case)


class Letters(scripted.ScriptedBackend, LogitScorer):
    def __init__(self, case):
        super().__init__(case)
        self.kind = case.properties.get("MODEL", case.label)
        self.alphabet = "dcba" if self.kind == "foreign" else "abcd"
        self.row = np.log(np.array(PROBABILITIES.get(self.kind, [1 / 2, 1 / 4, 1 / 8, 1 / 8]), np.float32))

    def describe(self):
        reason = "no fused attention" if self.kind == "unfused" else None
        return super().describe().model_copy(update={"fallback_reason": reason})

    def encode(self, text, *, add_special_tokens=False):
        if set(text) - set("abcd \n"):
            return super().encode(text)
        letters = text.replace("d", "c") if self.kind == "lossy" else text
        return [self.alphabet.index(letter) for letter in letters if letter.strip()]

    def decode(self, ids, *, special_tokens=False):
        return "".join(self.alphabet[token] for token in ids) if max(ids) < 4 else super().decode(ids)

    def scorer(self):
        if self.case.device == "NPU":
            raise UnavailableError("an NPU gives no log-probabilities.")
        return self

    def logit_source(self):
        with Path(os.environ["SCRIPTED_FOLDER"], "logit-sources").open("a") as log:
            print(self.case.label, file=log)
        return self.scorer()

    def feed(self, ids, position):
        if self.kind == "crash" and len(ids) > 4:
            crash(3)
        return np.tile(self.row + 7, (len(ids), 1))

    def generate(self, workload, prepared, sink=None):
        if workload.prompt.id != "quality":
            return super().generate(workload, prepared, sink)
        ids = [0, 0, *[int(self.row.argmax())] * (workload.max_new_tokens - 2)]
        text = self.decode(ids)
        output = Output(token_ids=ids, token_count=len(ids), finish_reason="length", text=text, answer=text)
        return Generation(input_tokens=1, outputs=[output], step_times_ms=[], step_tokens=[], e2e_ms=1)
