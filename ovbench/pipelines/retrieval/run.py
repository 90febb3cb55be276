"""The workloads of an embedding model or a reranker, its trials, and its reference.

This runs in the parent, which asks a worker process for everything that needs the model. The reference is
the model of --reference, which gives the output that each case (a model with its device and settings) is
compared with.
"""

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

# The built-in query and documents, which a language model wrote. The fifth document answers the query, and
# the others range from related to unrelated.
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
    """Make a workload for each text to embed, or for each query with the documents to rank."""
    documents: tuple[str, ...] = ()
    is_reranking = "reranking" in kinds
    if is_reranking:
        has_query = bool(plan.prompt or plan.prompts)
        if has_query != bool(plan.documents):
            raise InputError(
                "a reranker needs both a query and its documents.",
                "Give -p QUERY and --documents FILE, or neither for the built-in ones.",
            )
        documents = _read_documents(plan, plan.documents) if plan.documents else _DOCUMENTS
    needs_built_in_query = is_reranking and not plan.documents
    # Texts and queries are given by the same options as a language model's prompts.
    workloads = [Workload(prompt=_QUERY)] if needs_built_in_query else expand_workloads(plan)
    for workload in workloads:
        _require_plain_text(workload.prompt, workload.formatting.tools)
    # A prompt has a workload for each of a language model's modes, "fixed" and "eos". Nothing is generated
    # here, so one is enough.
    changes = {"documents": documents, "max_new_tokens": 1}
    return [workload.model_copy(update=changes) for workload in workloads if workload.mode == "eos"]


def _read_documents(plan: Plan, file: str) -> tuple[str, ...]:
    """Read --documents. --prompt-field may be meant for that file, for a file of queries, or for both.

    If the file cannot be read with that field, and a file of queries has it, the file is read without it.
    """
    try:
        documents = load_prompts(file, plan.encoding, field=plan.prompt_field)
    except InputError:
        queries_have_field = any(has_field(path, plan.encoding, plan.prompt_field) for path in plan.prompts)
        if not queries_have_field:
            raise
        documents = load_prompts(file, plan.encoding)
    for document in documents:
        _require_plain_text(document, document.tools)
    return tuple(document.turns[0] for document in documents)


def _require_plain_text(prompt: Prompt, tools: str | None) -> None:
    if len(prompt.turns) > 1 or prompt.history or prompt.images or tools:
        raise InputError(
            f'"{prompt.id}" is a conversation, or has a system prompt, tools or a picture.',
            "Give this model plain texts.",
        )


def _shape(worker: Worker, workload: Workload) -> Shape:
    """Return the size of a workload's call, as the model that the worker has open counts its tokens."""
    _, lengths = worker.call(retrieval.text_and_lengths, workload)
    return Shape(batch=len(lengths), input_tokens=max(lengths), new_tokens=0)


def _why_impossible(case: Case, workload: Workload, _: int | None) -> InputError | None:
    """Return an error if a case cannot run a workload. This needs no tokenizer, so --dry-run sees it too."""
    if workload.batch > 1 and kind_of(case.device) == "NPU":
        return InputError("an NPU embeds one text at a time.", "Use --batch 1, or another device.")
    limit = case.model.context_length
    if limit and workload.input_tokens and workload.input_tokens > limit:
        return TooLongError(
            f"{workload.input_tokens:,} input tokens were asked for, and {case.model.name} takes {limit:,}.",
            "Lower --input-tokens.",
        )
    return None


def _run_trial(session: CaseSession, slot: Slot) -> None:
    workload = session.prepared.workloads[slot.workload_id]
    expected = session.prepared.expected.get(slot.workload_id)

    def call() -> retrieval.Retrieved:
        worker = session.worker().within(session.timeout_s)
        return worker.call(retrieval.measure, workload, expected)

    run_call(session, slot, call)


def _add_reference(reference: LocalModel, prepared: PreparedCase, worker: Worker) -> PreparedCase:
    """Return the prepared case with the reference's output for each of its workloads.

    The reference runs on the CPU at f32, and gets the very texts that the case's tokenizer makes.
    """
    worker.call(calls.open_model, prepared.case, prepared.location)
    reference_workloads = {}
    for workload_id, workload in prepared.workloads.items():
        text, _ = worker.call(retrieval.text_and_lengths, workload)
        prompt = Prompt(id=workload.prompt.id, turns=(text,))
        changes = {"prompt": prompt, "input_tokens": None, "batch": 1}
        reference_workloads[workload_id] = workload.model_copy(update=changes)

    reference_case = Case(label="", model=reference.info, properties=EXACT)
    worker.call(calls.open_model, reference_case, reference.location)
    shapes = [_shape(worker, workload) for workload in reference_workloads.values()]
    # The lengths of --input-tokens raise the reference's maximum length too, so that it cuts none of them.
    shapes += [_shape(worker, workload) for workload in prepared.workloads.values() if workload.input_tokens]
    worker.call(calls.load_model, Demand(shapes=tuple(shapes)))

    expected = {}
    for workload_id, workload in reference_workloads.items():
        expected[workload_id] = worker.call(retrieval.reference_values, workload)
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
