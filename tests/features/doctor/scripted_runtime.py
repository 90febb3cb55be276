"""A Runtime with a real tokenizer and scripted weights. DOCTOR_SCRIPT says what goes wrong."""

import os
from collections.abc import Sequence
from pathlib import Path

from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.backend import Demand, TextSink, TurnInput
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.machine import Device
from ovbench.schema.trial import Generation, Output
from tests.in_process import crash

_LOOP = " one two three"
WRITES = "writes: "
"""After this, a script is the text to write, with {city} for the right answer."""
WRONG_TEXTS = {
    "overflow": "!",
    "fluent": "The capital of France is Lyon.",
    "tie": "The capital city is Paris, or Tokyo.",
    "silent": "",
}


def list_devices() -> list[Device]:
    return [Device(name=name) for name in ("CPU", "GPU", "NPU")]


def check_case(case: Case) -> None:
    """Every setting is accepted."""


def open_backend(case: Case, location: str) -> GenAIBackend:
    return Scripted(case, Path(location))


class Scripted(GenAIBackend):
    path = "scripted"

    def __init__(self, case: Case, path: Path) -> None:
        super().__init__(case, path)
        self.device, self.script = case.device, os.environ.get("DOCTOR_SCRIPT", "")
        exact = case.properties.get("INFERENCE_PRECISION_HINT") == "f32"
        # Only an overflow is a matter of precision.
        self.faulty = not exact if self.script in ("overflow", "rounding") else case.device != "CPU"

    def load(self, demand: Demand) -> None:
        if (self.script == "crash" and self.faulty) or (self.script == "large" and self.device == "CPU"):
            crash(3)

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        question = self.decode(prepared.token_ids)
        if self.script.startswith(WRITES):
            return self._write(workload, prepared, "Tokyo" if "Japan" in question else "Paris")
        text = "The capital of Japan is Tokyo." if "Japan" in question else "The capital of France is Paris."
        if self.script == "nonsense":
            text = "Seven \x1b[2J green ideas."
        elif self.faulty:
            text = WRONG_TEXTS.get(self.script, text)
        if self.script == "blank" and workload.sampling.repetition_penalty == 1:
            text = "\n"
        if self.script == "loop" and "Count" in question and workload.sampling.repetition_penalty == 1:
            text = _LOOP
        if self.script == "late crash" and workload.mode == "fixed":
            crash(3)
        ids = self.encode(text) if text else []
        ended = text not in ("!", "\n", _LOOP)
        ids = [*ids, *self.describe().stop_token_ids] if ended else ids * workload.max_new_tokens
        output = Output(
            token_ids=tuple(ids),
            token_count=len(ids),
            finish_reason="stop" if ended else "length",
            end_token_at=len(ids) if ended else None,
            text=self.decode(ids),
            answer=self.decode(ids),
        )
        return Generation(
            input_tokens=len(prepared.token_ids),
            outputs=(output,),
            step_times_ms=(),
            step_tokens=(),
            e2e_ms=1,
        )

    def _write(self, workload: Workload, prepared: TurnInput, city: str) -> Generation:
        """Write the script's own text and an end token, as far as the limit allows."""
        text = self.script.removeprefix(WRITES).format(city=city)
        stop_ids = self.describe().stop_token_ids
        ids = [*self.encode(text), stop_ids[0]][: workload.max_new_tokens]
        output = self._output(ids, self.decode(ids), prepared, workload, set(stop_ids), cancelled=False)
        input_tokens = len(prepared.token_ids)
        return Generation(
            input_tokens=input_tokens, outputs=(output,), step_times_ms=(), step_tokens=(), e2e_ms=1
        )

    def scorer(self):
        return self

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        if self.device == "NPU":
            raise OvbenchError("scoring needs PagedAttention.")
        if self.script == "overflow" and self.faulty:
            return [(None,) * span.scored for span in spans]
        if self.script == "rounding" and self.faulty:
            return [(-3.5,) * span.scored for span in spans]
        unlikely = self.encode(" Lyon")[0]
        return [tuple(-9.0 if token == unlikely else -1.0 for token in span.targets) for span in spans]
