"""Does each device generate what the CPU does? With a tiny built-in model, so that it needs no download."""

import json
import zipfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ovbench.devices import ATTENTION, EXACT, kind_of
from ovbench.features.devices.worker import shortfalls
from ovbench.host.files import scratch_folder
from ovbench.host.privacy import without_home
from ovbench.models.inspect import inspect_ir
from ovbench.schema.backend import Demand, Shape, TurnInput
from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.machine import Environment, Host
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Generation, Process, why_steps_are_wrong
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

MODEL_ZIP = Path(__file__).with_name("check_model.zip")
_TEXT = "Rivers run to the sea, and the sea is never full. "
_PROMPTS = (_TEXT[:12], _TEXT * 3)
_WORKLOAD = Workload(prompt=Prompt(id="check", turns=("",)), mode="fixed", max_new_tokens=12)
_TIMEOUT_S = 300.0
# In nats. Rounding can turn a close choice, but a random token is about 15 below this model's best.
_NO_TIE = 2.0


class DeviceCheck(Frozen):
    device: str
    fault: str | None = None
    process: Process | None = None
    generations: tuple[Generation, ...] = ()
    shortfalls: tuple[float, ...] = ()
    """For each token: how much less likely the CPU at f32 finds it than its own choice there, in nats."""


def check_devices(environment: Environment, progress: Progress) -> list[DeviceCheck]:
    """Each in a process of its own, so that one crash spares the others."""
    with scratch_folder() as folder, Worker() as cpu:
        with zipfile.ZipFile(MODEL_ZIP) as archive:
            archive.extractall(folder)
        model = LocalModel(folder, inspect_ir(folder, "check"))
        cpu.call(calls.open_model, Case(label="", model=model.info, properties=EXACT), model.location)
        return [
            one for device in environment.devices for one in _of_device(device.name, model, cpu, progress)
        ]


def write_check(host: Host, environment: Environment, checks: list[DeviceCheck]) -> Path:
    path = Path(f"ovbench-check-{datetime.now():%Y%m%d-%H%M%S}.json")
    parts = {"host": host.model_copy(update={"name": ""}), "environment": environment}
    content = {key: part.model_dump(mode="json") for key, part in parts.items()}
    content |= {"checks": [one.model_dump(mode="json") for one in checks]}  # type: ignore[dict-item]
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump(without_home(content), file, indent=1)
    except OSError as error:
        raise OvbenchError(f"cannot write {path}: {error.strerror}.", "Run it in another folder.") from None
    return path


def _of_device(device: str, model: LocalModel, cpu: Worker, progress: Progress) -> Iterator[DeviceCheck]:
    case = Case(label="check", model=model.info, device=device)
    progress.status(f"checking {device}")
    yield (usual := _check(case, model, cpu))
    if kind_of(device) != "NPU" and not (usual.process and usual.process.description.attention == "SDPA"):
        progress.status(f"checking {device} with SDPA")
        yield _check(case.model_copy(update={"properties": {ATTENTION: "SDPA"}}), model, cpu)


def _check(case: Case, model: LocalModel, cpu: Worker) -> DeviceCheck:
    prompts, process = [tuple(cpu.tokenizer.encode(text)) for text in _PROMPTS], None
    shapes = (Shape(input_tokens=len(ids), new_tokens=_WORKLOAD.max_new_tokens) for ids in prompts)
    try:
        with Worker() as worker:
            timed = worker.within(_TIMEOUT_S)
            timed.call(calls.open_model, case, model.location)
            process = timed.call(calls.load_model, Demand(shapes=tuple(shapes)))
            inputs = (TurnInput(token_ids=ids, templated=False) for ids in prompts)
            made = [timed.call(calls.generate, _WORKLOAD, each).payload for each in inputs]
        outputs = [one.outputs[0].token_ids or () for one in made]
        gaps = [gap for pair in zip(prompts, outputs, strict=True) for gap in cpu.call(shortfalls, *pair)]
    except OvbenchError as error:
        return DeviceCheck(device=case.device, fault=f"it failed: {error.cause}", process=process)
    fault = next(filter(None, map(why_steps_are_wrong, made)), None)
    if len(gaps) != (wanted := len(prompts) * _WORKLOAD.max_new_tokens):
        fault = f"it gave {len(gaps)} of {wanted} tokens"
    elif wrong := sum(gap > _NO_TIE for gap in gaps):
        fault = f"{wrong} of its tokens are further from the CPU's than rounding explains"
    return DeviceCheck(
        device=case.device, fault=fault, process=process, generations=tuple(made), shortfalls=tuple(gaps)
    )
