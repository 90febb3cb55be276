"""The workloads of an embedding model or a reranker, its trials, and its reference."""

import math
from collections.abc import Collection
from dataclasses import replace

from ovbench.devices import EXACT, kind_of
from ovbench.inputs.prompts import has_field, load_prompts
from ovbench.pipelines.calls.run import run_call
from ovbench.pipelines.retrieval import worker as retrieval
from ovbench.pipelines.retrieval.memory import memory_needs, why_memory_is_short
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.runner.pipeline import Pipeline
from ovbench.runner.session import CaseSession, PreparedCase, Slot
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.model import Kind, LocalModel
from ovbench.schema.plan import Plan
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

# Model-written. The fifth answers the query, and the others are ever further from it.
_QUERY = Prompt(id="bread", turns=("Why does bread dough rise?",))
_DOCUMENTS = (
    "The ferry leaves the north pier every forty minutes, and takes bicycles free of charge.",
    "A loaf keeps longer in a paper bag at room temperature than in the refrigerator, where it goes stale.",
    "Sea level rises as the oceans warm, because warm water takes more room than cold water does.",
    "Kneading joins the proteins of wheat flour into gluten, a net that lets dough stretch without tearing.",
    "Bread dough rises because yeast turns sugar into carbon dioxide, and the gas is trapped in bubbles.",
    "A chess opening aims to bring out the pieces, hold the centre, and get the king to safety early.",
    "Baking powder gives off gas when it is wetted and heated, which is why a cake needs no time to prove.",
    "To change a flat tyre, loosen the nuts a little before you lift the car with the jack.",
)


def _workloads(plan: Plan, kinds: Collection[Kind]) -> list[Workload]:
    documents: tuple[str, ...] = ()
    if "reranking" in kinds:
        if bool(plan.documents) != bool(plan.prompt or plan.prompts):
            raise InputError(
                "a reranker needs both a query and its documents.",
                "Give -p QUERY and --documents FILE, or neither for the built-in ones.",
            )
        documents = _read_documents(plan, plan.documents) if plan.documents else _DOCUMENTS
    if "reranking" in kinds and not plan.documents:
        of_prompts = [Workload(prompt=_QUERY)]
    else:
        # Texts and queries are given by the same options as a language model's prompts.
        of_prompts = expand_workloads(plan)
    for workload in of_prompts:
        _text_of(workload.prompt)
    own = {"documents": documents, "max_new_tokens": 1}
    return [workload.model_copy(update=own) for workload in of_prompts if workload.mode == "eos"]


def _read_documents(plan: Plan, file: str) -> tuple[str, ...]:
    """--prompt-field may be meant for the documents, for a file of queries, or for both."""
    try:
        documents = load_prompts(file, plan.encoding, field=plan.prompt_field)
    except InputError:
        if not any(has_field(queries, plan.encoding, plan.prompt_field) for queries in plan.prompts):
            raise
        documents = load_prompts(file, plan.encoding)
    return tuple(_text_of(document) for document in documents)


def _text_of(prompt: Prompt) -> str:
    if len(prompt.turns) > 1 or prompt.history or prompt.images:
        raise InputError(
            f'"{prompt.id}" is a conversation, or has a system prompt or a picture.',
            "Give this model plain texts.",
        )
    return prompt.turns[0]


def _shape(worker: Worker, workload: Workload) -> Shape:
    _, lengths = worker.call(retrieval.text_and_lengths, workload)
    return Shape(batch=len(lengths), input_tokens=max(lengths), new_tokens=0)


def _why_impossible(case: Case, workload: Workload, _: int | None) -> InputError | None:
    """Known without a tokenizer, so --dry-run sees it too."""
    if workload.batch > 1 and kind_of(case.device) == "NPU":
        return InputError("an NPU embeds one text at a time.", "Use --batch 1, or another device.")
    if (workload.input_tokens or 0) > (limit := case.model.context_length or math.inf):
        return TooLongError(
            f"{workload.input_tokens:,} input tokens were asked for, and {case.model.name} takes {limit:,}.",
            "Lower --input-tokens.",
        )
    return None


def _run_trial(session: CaseSession, slot: Slot) -> None:
    workload, expected = (
        session.prepared.workloads[slot.workload_id],
        session.prepared.expected.get(slot.workload_id),
    )
    run_call(
        session,
        slot,
        lambda: session.worker().within(session.timeout_s).call(retrieval.measure, workload, expected),
    )


def _add_reference(reference: LocalModel, prepared: PreparedCase, worker: Worker) -> PreparedCase:
    """On the CPU at f32, and with the very texts that the case's tokenizer makes."""
    worker.call(calls.open_model, prepared.case, prepared.location)
    asked = {}
    for key, workload in prepared.workloads.items():
        prompt = Prompt(id=workload.prompt.id, turns=(worker.call(retrieval.text_and_lengths, workload)[0],))
        asked[key] = workload.model_copy(update={"prompt": prompt, "input_tokens": None, "batch": 1})
    worker.call(calls.open_model, Case(label="", model=reference.info, properties=EXACT), reference.location)
    shapes = [_shape(worker, workload) for workload in asked.values()]
    # With these, the reference cuts no text of --input-tokens either.
    shapes += [_shape(worker, workload) for workload in prepared.workloads.values() if workload.input_tokens]
    worker.call(calls.load_model, Demand(shapes=tuple(shapes)))
    expected = {key: worker.call(retrieval.values, workload) for key, workload in asked.items()}
    return replace(prepared, expected=expected)


PIPELINE = Pipeline(
    workloads=_workloads,
    shape=_shape,
    run_trial=_run_trial,
    why_workload_is_impossible=_why_impossible,
    memory_needs=memory_needs,
    why_memory_is_short=why_memory_is_short,
    add_reference=_add_reference,
)
