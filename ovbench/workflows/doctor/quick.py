"""The checks that cost only milliseconds, so that `run` can afford them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.analysis.diagnosis.bos import bos_findings
from ovbench.analysis.diagnosis.facts import Declared
from ovbench.analysis.diagnosis.order import has_error, root_cause_first
from ovbench.analysis.diagnosis.remedies import Commands
from ovbench.analysis.diagnosis.settings import sampling_findings
from ovbench.analysis.diagnosis.stops import ordinary_stop_findings, stop_findings
from ovbench.analysis.diagnosis.templates import (
    Contest,
    overridden_file_findings,
    raw_prompt_finding,
    template_findings,
)
from ovbench.analysis.diagnosis.tokenizer import tokenizer_findings
from ovbench.schema.case import Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.doctor.folder import read_declared
from ovbench.workflows.doctor.gguf_file import misreading_findings
from ovbench.workflows.doctor.reading import read_model


def quick_findings(worker: Worker, model: LocalModel, workloads: Sequence[Workload]) -> list[Finding]:
    """What would spoil these workloads' output. `worker` is open on `model`, and needs no weights."""
    if model.info.format == "server":
        return []
    declared = read_declared(model.path)
    info = model.info
    # Without it, a pasted command would export a Hugging Face model again, as int8.
    options = ("--weights", info.recipe.weights) if info.recipe and info.recipe.weights != "int8" else ()
    commands = Commands(
        info.source, info.name, model.path, options, origin=declared.origin, format=info.format
    )
    found = [*sampling_findings(declared.generation, commands), *misreading_findings(model)]
    setups = {(w.formatting.model_dump_json(), w.stop_tokens, w.stop_strings): w for w in workloads}
    for workload in setups.values():
        try:
            found += [one for one in _check(worker, model, declared, commands, workload) if one not in found]
        except WorkerLostError:
            raise
        except OvbenchError:
            # A tokenizer that refuses a probe may still take the user's prompts, and `prepare` tells.
            continue
    return root_cause_first(found)


def _check(
    worker: Worker, model: LocalModel, declared: Declared, commands: Commands, workload: Workload
) -> Iterator[Finding]:
    formatting = workload.formatting
    reading = read_model(
        worker, declared, model.info.vocab_size, formatting, stop_tokens=workload.stop_tokens
    )
    has_source = (model.path / "tokenizer.json").is_file()
    causes = list(tokenizer_findings(reading, commands, has_source=has_source))
    if not formatting.raw:
        causes += [one for one in template_findings(reading, commands, Contest()) if one.severity != "info"]
    elif worker.describe().chat_template:
        yield raw_prompt_finding()
        # With a chat model, a raw prompt may bring its own BOS.
        reading = replace(reading, bos_id=None)
    yield from causes
    if not has_error(causes):
        yield from stop_findings(reading, commands, stop_strings=workload.stop_strings)
        if not formatting.raw and not formatting.chat_template:
            yield from overridden_file_findings(reading, commands)
        yield from ordinary_stop_findings(reading, commands)
        yield from bos_findings(reading, commands)
