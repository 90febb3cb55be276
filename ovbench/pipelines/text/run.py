"""One trial of a language model: warm up, then answer each turn of the prompt."""

from ovbench.devices import ran_on_gpu
from ovbench.pipelines.text.checks.quick import quick_findings
from ovbench.pipelines.text.rules import (
    cautions,
    why_case_is_impossible,
    why_memory_is_short,
    why_unloadable,
    why_workload_is_impossible,
)
from ovbench.pipelines.text.sizing import memory_needs
from ovbench.pipelines.text.workloads import opening_messages, workloads_for
from ovbench.runner.pipeline import Pipeline
from ovbench.runner.session import CaseSession, Slot, TrialFailedError
from ovbench.schema.backend import Shape
from ovbench.schema.case import Case, Message, Workload
from ovbench.schema.trial import Failure, Generation, Phase, Trial
from ovbench.store.writer import timestamp
from ovbench.worker.calls import Measured
from ovbench.worker.supervisor import Worker

# Enough to run the prompt's shape and the first decode steps; benchmarks/warm_up.py shows that it is.
WARM_UP_TOKENS = 4


def shape_of(worker: Worker, workload: Workload) -> Shape:
    messages = opening_messages(workload)
    for turn in workload.prompt.turns:
        messages += [Message(role="user", content=turn), Message(role="assistant", content=".")]
    prepared = worker.backend.prepare(workload, messages[:-1])
    # An answer can take more tokens when it is read back than it took to write.
    answers = 2 * workload.max_new_tokens * (len(workload.prompt.turns) - 1)
    return Shape(
        batch=workload.batch * workload.beams,
        input_tokens=len(prepared.token_ids) + answers,
        new_tokens=workload.max_new_tokens,
    )


def run_trial(session: CaseSession, slot: Slot) -> None:
    workload, turn, started_at = session.prepared.workloads[slot.workload_id], 1, timestamp()
    try:
        session.worker()
        _warm_up(session, slot, workload)
        worker, messages = session.worker(), opening_messages(workload)
        if session.description.varies_prompts:
            _ask_as_written(session, slot, workload)
        for turn, question in enumerate(workload.prompt.turns, start=1):
            messages.append(Message(role="user", content=question))
            with session.stage("generate"):
                if turn == 1 and not session.prepared.case.prefix_cache:
                    worker.backend.forget()
                started_at = timestamp()
                prepared = session.make_input(workload, messages)
                measured = session.generate(workload, prepared)
            if slot.repeat <= 1 or slot.workload_id not in session.measured:
                payload = measured.payload.model_copy(update={"made_up_prompt": prepared.made_up})
                measured = measured.model_copy(update={"payload": payload})
            # A resumed conversation has to run its stored turns again, but only to get past them.
            if not session.stored_kind(slot, turn):
                _record(session, slot, turn, "measured" if slot.repeat else "warm-up", started_at, measured)
            messages.append(Message(role="assistant", content=measured.payload.outputs[0].answer))
    except TrialFailedError as failed:
        while session.stored_kind(slot, turn):
            turn += 1
        _record(session, slot, turn, "measured", started_at, failed.failure)


def same_trials(session: CaseSession, slot: Slot) -> list[Trial]:
    """Where fixed mode met no end token, eos mode would be the same work again. So is any start."""
    if short := _in_fixed_mode(session, slot, "short"):
        return short
    trials = _in_fixed_mode(session, slot, "measured")
    is_whole = len(trials) == len(session.prepared.workloads[slot.workload_id].prompt.turns)
    return trials if is_whole and all(map(_met_no_end, trials)) else []


def _in_fixed_mode(session: CaseSession, slot: Slot, phase: Phase) -> list[Trial]:
    """Find the trials that did the same as this slot of eos mode would, up to an end token."""
    workload = session.prepared.workloads[slot.workload_id]
    # Stop strings are looked for at each step, beams end by their scores, and a server may hide its end.
    is_alike = (
        session.prepared.case.model.runs_in_worker and workload.beams == 1 and not workload.stop_strings
    )
    if workload.mode != "eos" or not is_alike or not slot.repeat:
        return []
    return session.trials_of(workload.model_copy(update={"mode": "fixed"}).id, slot.repeat, phase)


def _met_no_end(trial: Trial) -> bool:
    if not isinstance(trial.payload, Generation):
        return False
    return all(output.end_token_at is None for output in trial.payload.outputs)


def has_short_trials(case: Case, workload: Workload) -> bool:
    """A later turn needs the answers before it, and what is guessed in a step depends on the length."""
    return not workload.is_conversation and not case.speculation


def run_short(session: CaseSession, slot: Slot, tokens: int) -> None:
    workload = session.prepared.workloads[slot.workload_id]
    short = workload.model_copy(update={"max_new_tokens": min(tokens, workload.max_new_tokens)})
    started_at = timestamp()
    try:
        session.worker()
        _warm_up(session, slot, workload)
        with session.stage("generate"):
            if not session.prepared.case.prefix_cache:
                session.worker().backend.forget()
            started_at = timestamp()
            measured = session.generate(short, session.make_input(workload, first_question(workload)))
    except TrialFailedError as failed:
        _record(session, slot, 1, "measured", started_at, failed.failure)
    else:
        _record(session, slot, 1, "short", started_at, measured)


def brief(workload: Workload) -> Workload:
    """The same, cut down to a warm-up."""
    length = min(WARM_UP_TOKENS, workload.max_new_tokens)
    return workload.model_copy(update={"mode": "fixed", "max_new_tokens": length})


def first_question(workload: Workload) -> list[Message]:
    return [*opening_messages(workload), Message(role="user", content=workload.prompt.turns[0])]


def _warm_up(session: CaseSession, slot: Slot, workload: Workload) -> None:
    """The first call after loading is slow, and so is the first of each input shape."""
    caches = session.prepared.case.prefix_cache
    # A GPU builds kernels in the background for each shape that it meets, also those of later turns.
    # With a picture, the KV cache has to grow to its size.
    in_full = workload.image_count or ran_on_gpu(session.prepared.case.device, session.description)
    key = (
        slot.workload_id
        if caches or in_full
        else (workload.prompt.id, workload.prompt.json_schema, workload.depth, workload.batch, workload.beams)
    )
    if key in session.warmed:
        return
    if slot.repeat and in_full:
        run_trial(session, Slot(slot.workload_id, 0))
    elif slot.repeat:
        short, started_at = brief(workload), timestamp()
        with session.stage("warm-up"):
            measured = session.generate(short, session.make_input(short, first_question(workload)))
        _record(session, slot, 1, "warm-up", started_at, measured)
    if caches:
        # Only the latest prompt is sure to be cached.
        session.warmed.clear()
    session.warmed.add(key)


def _ask_as_written(session: CaseSession, slot: Slot, workload: Workload) -> None:
    """Once in a run, for its text. Even the first time it may be cached, as by an earlier run."""
    last_turn = (session.prepared.case_id, slot.workload_id, len(workload.prompt.turns))
    if any(
        trial.phase == "as-written" and (trial.case_id, trial.workload_id, trial.turn) == last_turn
        for trial in session.recorder.stored.trials
    ):
        return
    messages = opening_messages(workload)
    for turn, question in enumerate(workload.prompt.turns, start=1):
        messages.append(Message(role="user", content=question))
        started_at = timestamp()
        with session.stage("warm-up"):
            prepared = session.make_input(workload, messages)
            measured = session.generate(workload, prepared.as_written or prepared)
        _record(session, Slot(slot.workload_id, 1), turn, "as-written", started_at, measured)
        messages.append(Message(role="assistant", content=measured.payload.outputs[0].answer))


def _record(
    session: CaseSession, slot: Slot, turn: int, phase: Phase, started_at: str, outcome: Measured | Failure
) -> None:
    session.record(
        outcome,
        workload_id=slot.workload_id,
        repeat=slot.repeat,
        turn=turn,
        phase=phase,
        started_at=started_at,
    )


PIPELINE = Pipeline(
    workloads=workloads_for,
    shape=shape_of,
    inspect=quick_findings,
    why_case_is_impossible=why_case_is_impossible,
    why_unloadable=why_unloadable,
    why_workload_is_impossible=why_workload_is_impossible,
    memory_needs=memory_needs,
    why_memory_is_short=why_memory_is_short,
    run_trial=run_trial,
    same_trials=same_trials,
    has_short_trials=has_short_trials,
    run_short=run_short,
    cautions=cautions,
)
