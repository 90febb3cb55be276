"""Check that each device generates what the CPU does, for `ovbench devices --check`.

It uses a tiny built-in model, so that it needs no download. The CPU at f32 is the reference, and scores each
token that a device has generated. A token's shortfall is how far its log-probability lies below that of the
reference's own choice, in nats. SDPA is OpenVINO's plain attention, as against PagedAttention.
"""

import json
import zipfile
from collections.abc import Iterator, Sequence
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
# In nats. Rounding can swap two nearly equal tokens, but a random token is about 15 below this model's best.
_LARGEST_SHORTFALL = 2.0


class DeviceCheck(Frozen):
    """The outcome of checking one device with one implementation of attention."""

    device: str
    fault: str | None = None
    """What is wrong, or None if the device passed."""
    process: Process | None = None
    """How the model was loaded, or None if it did not load."""
    generations: tuple[Generation, ...] = ()
    shortfalls: tuple[float, ...] = ()
    """The shortfall of each generated token, which is 0 where the reference chooses the same."""


def check_devices(environment: Environment, progress: Progress) -> list[DeviceCheck]:
    """Check every device, each in a process of its own, so that one crash spares the others."""
    with scratch_folder() as folder, Worker() as reference:
        with zipfile.ZipFile(MODEL_ZIP) as archive:
            archive.extractall(folder)
        model = LocalModel(folder, inspect_ir(folder, "check"))
        reference_case = Case(label="", model=model.info, properties=EXACT)
        reference.call(calls.open_model, reference_case, model.location)
        checks: list[DeviceCheck] = []
        for device in environment.devices:
            checks += _check_device(device.name, model, reference, progress)
        return checks


def write_check(host: Host, environment: Environment, checks: list[DeviceCheck]) -> Path:
    """Write a file for a bug report into the current folder, without the host's name or home directory."""
    path = Path(f"ovbench-check-{datetime.now():%Y%m%d-%H%M%S}.json")
    nameless_host = host.model_copy(update={"name": ""})
    content = {
        "host": nameless_host.model_dump(mode="json"),
        "environment": environment.model_dump(mode="json"),
        "checks": [check.model_dump(mode="json") for check in checks],
    }
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump(without_home(content), file, indent=1)
    except OSError as error:
        raise OvbenchError(f"cannot write {path}: {error.strerror}.", "Run it in another folder.") from None
    return path


def _check_device(
    device: str, model: LocalModel, reference: Worker, progress: Progress
) -> Iterator[DeviceCheck]:
    """Check a device with its default attention, and again with SDPA unless it used that or is an NPU."""
    case = Case(label="check", model=model.info, device=device)
    progress.status(f"checking {device}")
    default_check = _check_case(case, model, reference)
    yield default_check

    process = default_check.process
    used_sdpa = process is not None and process.description.attention == "SDPA"
    if kind_of(device) != "NPU" and not used_sdpa:
        progress.status(f"checking {device} with SDPA")
        sdpa_case = case.model_copy(update={"properties": {ATTENTION: "SDPA"}})
        yield _check_case(sdpa_case, model, reference)


def _check_case(case: Case, model: LocalModel, reference: Worker) -> DeviceCheck:
    """Generate from each prompt in a new worker, and have the reference score the tokens."""
    prompts = [tuple(reference.tokenizer.encode(text)) for text in _PROMPTS]
    shapes = tuple(Shape(input_tokens=len(prompt), new_tokens=_WORKLOAD.max_new_tokens) for prompt in prompts)
    process = None
    generations = []
    token_shortfalls = []
    try:
        with Worker() as worker:
            timed_worker = worker.within(_TIMEOUT_S)
            timed_worker.call(calls.open_model, case, model.location)
            process = timed_worker.call(calls.load_model, Demand(shapes=shapes))
            for prompt in prompts:
                turn_input = TurnInput(token_ids=prompt, templated=False)
                generations.append(timed_worker.call(calls.generate, _WORKLOAD, turn_input).payload)
        for prompt, generation in zip(prompts, generations, strict=True):
            generated_ids = generation.outputs[0].token_ids or ()
            token_shortfalls += reference.call(shortfalls, prompt, generated_ids)
    except OvbenchError as error:
        return DeviceCheck(device=case.device, fault=f"it failed: {error.cause}", process=process)
    return DeviceCheck(
        device=case.device,
        fault=_find_fault(generations, token_shortfalls),
        process=process,
        generations=tuple(generations),
        shortfalls=tuple(token_shortfalls),
    )


def _find_fault(generations: Sequence[Generation], token_shortfalls: Sequence[float]) -> str | None:
    """Say what is wrong with the number of tokens, their choice or their step times, or return None."""
    expected_count = len(_PROMPTS) * _WORKLOAD.max_new_tokens
    if len(token_shortfalls) != expected_count:
        return f"it gave {len(token_shortfalls)} of {expected_count} tokens"
    too_large = [shortfall for shortfall in token_shortfalls if shortfall > _LARGEST_SHORTFALL]
    if too_large:
        return f"{len(too_large)} of its tokens are further from the CPU's than rounding explains"
    for generation in generations:
        if reason := why_steps_are_wrong(generation):
            return reason
    return None
