"""Run one trial of a language model: warm up, then answer each turn of the prompt.

A `Slot` names the trial to run: a workload and its repeat, where repeat 0 is a warm-up of full length. In
"eos" mode the model may stop at its end token, and in "fixed" mode it is forced on to the full length. A
"short" trial times only the first tokens. `runs_in_worker` is false for a server's model.
"""

from collections.abc import Sequence

from ovbench.devices import ran_on_gpu
from ovbench.pipelines.text.checks.quick import quick_findings
from ovbench.pipelines.text.conversation import (
    answer_message,
    first_question,
    messages_after,
)
from ovbench.pipelines.text.depth import generate_turn
from ovbench.pipelines.text.rules import (
    cautions,
    why_case_is_impossible,
    why_memory_is_short,
    why_unloadable,
    why_workload_is_impossible,
)
from ovbench.pipelines.text.sizing import memory_needs
from ovbench.pipelines.text.template_variables import unused_variables
from ovbench.pipelines.text.thinking import Thinker
from ovbench.pipelines.text.workloads import workloads_for
from ovbench.runner.pipeline import Pipeline
from ovbench.runner.session import CaseSession, Slot, TrialFailedError
from ovbench.schema.backend import Shape
from ovbench.schema.case import Case, Message, Workload
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel
from ovbench.schema.trial import Failure, Generation, Phase, Trial
from ovbench.store.writer import timestamp
from ovbench.worker.calls import Measured
from ovbench.worker.supervisor import Worker

# Enough to run the prompt's shape and the first decode steps; benchmarks/warm_up.py shows that it is.
WARM_UP_TOKENS = 4


def shape_of(worker: Worker, workload: Workload) -> Shape:
    """Return the most room that a workload takes in the KV cache, which is at its longest turn."""
    earlier_answers = len(workload.prompt.turns) - 1
    stand_ins = [Message(role="assistant", content=".")] * earlier_answers

    def tokens_after(answer_count: int) -> int:
        messages = messages_after(workload, stand_ins[:answer_count])
        return len(worker.backend.prepare(workload, messages).token_ids)

    if workload.is_replay:
        # The last turn need not be the longest, since a template may drop earlier thought.
        input_tokens = max(map(tokens_after, range(earlier_answers + 1)))
    else:
        # Twice the limit, since an answer's text can tokenize to more tokens than the model wrote.
        input_tokens = tokens_after(earlier_answers) + 2 * workload.max_new_tokens * earlier_answers
    return Shape(
        batch=workload.batch * workload.beams,
        input_tokens=input_tokens,
        new_tokens=workload.max_new_tokens,
        beams=workload.beams,
    )


def run_trial(session: CaseSession, slot: Slot) -> None:
    """Answer each turn of the slot's prompt, and record a trial for each. A failure is recorded too."""
    workload = session.prepared.workloads[slot.workload_id]
    phase: Phase = "measured" if slot.repeat else "warm-up"
    turn = 1
    started_at = timestamp()
    try:
        # This starts the worker process and loads the model, if that has not happened yet.
        session.worker()
        _warm_up(session, slot, workload)
        worker = session.worker()
        answers: list[Message] = []
        if session.description.varies_prompts:
            _ask_as_written(session, slot, workload)
        for turn in range(1, len(workload.prompt.turns) + 1):
            messages = messages_after(workload, answers)
            with session.stage("generate"):
                if _starts_cold(session.prepared.case, workload, turn):
                    worker.backend.forget()
                started_at = timestamp()
                prepared = session.make_input(workload, messages)
                measured = generate_turn(session, workload, prepared, turn)
            # The text of a prompt that was made to a length is stored only with the first trials.
            if slot.repeat <= 1 or slot.workload_id not in session.measured:
                payload = measured.payload.model_copy(update={"made_up_prompt": prepared.made_up})
                measured = measured.model_copy(update={"payload": payload})
            # A resumed conversation has to run its stored turns again, but only to get past them.
            if not session.stored_kind(slot, turn):
                _record(session, slot, turn, phase, started_at, measured)
            answers.append(answer_message(measured.payload.outputs[0]))
    except TrialFailedError as failed:
        # The failure goes to the first turn that is not stored yet.
        while session.stored_kind(slot, turn):
            turn += 1
        _record(session, slot, turn, "measured", started_at, failed.failure)


def _starts_cold(case: Case, workload: Workload, turn: int) -> bool:
    """Tell whether all that is cached has to be dropped before this turn.

    A replay is there to show what the prefix cache gains. Without that cache, each turn is read whole.
    With it, a turn may reuse the turns before it, but not its own copy from an earlier repeat.
    """
    if workload.is_replay:
        return turn == 1 or not case.prefix_cache
    return turn == 1 and not case.prefix_cache


def same_trials(session: CaseSession, slot: Slot) -> list[Trial]:
    """Return the trials of fixed mode that did the very work that this slot of eos mode would do.

    Where fixed mode met no end token, eos mode would be the same work again. A short trial of fixed mode
    always serves, since both modes start alike. The list is empty if the slot has to be run.
    """
    if short_trials := _fixed_mode_trials(session, slot, "short"):
        return short_trials
    trials = _fixed_mode_trials(session, slot, "measured")
    turns = session.prepared.workloads[slot.workload_id].prompt.turns
    if len(trials) == len(turns) and all(_has_no_end_token(trial) for trial in trials):
        return trials
    return []


def _fixed_mode_trials(session: CaseSession, slot: Slot, phase: Phase) -> list[Trial]:
    """Find the trials that did the same as this slot of eos mode would, up to an end token."""
    workload = session.prepared.workloads[slot.workload_id]
    if workload.mode != "eos" or not slot.repeat:
        return []
    # The modes differ here: eos mode looks for stop strings at each step, and beams end by their scores. A
    # server may not show whether an end token came.
    if workload.stop_strings or workload.beams != 1 or not session.prepared.case.model.runs_in_worker:
        return []
    fixed_workload = workload.model_copy(update={"mode": "fixed"})
    return session.trials_of(fixed_workload.id, slot.repeat, phase)


def _has_no_end_token(trial: Trial) -> bool:
    if not isinstance(trial.payload, Generation):
        return False
    return all(output.end_token_at is None for output in trial.payload.outputs)


def has_short_trials(case: Case, workload: Workload) -> bool:
    """Tell whether a trial's first tokens can be timed without the later ones.

    A later turn needs the answers before it, and the draft tokens of a step depend on the output's length.
    """
    return not workload.is_conversation and not case.speculation


def run_short(session: CaseSession, slot: Slot, tokens: int) -> None:
    """Run and record a short trial, which generates at most this many tokens."""
    workload = session.prepared.workloads[slot.workload_id]
    short_workload = workload.model_copy(update={"max_new_tokens": min(tokens, workload.max_new_tokens)})
    started_at = timestamp()
    try:
        session.worker()
        _warm_up(session, slot, workload)
        with session.stage("generate"):
            if not session.prepared.case.prefix_cache:
                session.worker().backend.forget()
            started_at = timestamp()
            prepared = session.make_input(workload, first_question(workload))
            measured = generate_turn(session, short_workload, prepared)
    except TrialFailedError as failed:
        _record(session, slot, 1, "measured", started_at, failed.failure)
    else:
        _record(session, slot, 1, "short", started_at, measured)


def as_warm_up(workload: Workload) -> Workload:
    """Return the workload cut down to a warm-up of a few tokens."""
    length = min(WARM_UP_TOKENS, workload.max_new_tokens)
    return workload.model_copy(update={"mode": "fixed", "max_new_tokens": length})


def _warm_up(session: CaseSession, slot: Slot, workload: Workload) -> None:
    """Run a warm-up, unless this process has had one that covers the workload.

    The first call after loading is slow, and so is the first of each input shape. A slot with repeat 0 is
    the warm-up itself, so it is only noted.
    """
    case = session.prepared.case
    # A GPU builds kernels in the background for each shape that it meets, also those of later turns.
    # With a picture, the KV cache has to grow to its size.
    needs_full_length = workload.image_count or ran_on_gpu(case.device, session.description)
    # Workloads with the same key share a warm-up.
    key: object
    if case.prefix_cache or needs_full_length:
        key = slot.workload_id
    else:
        prompt = workload.prompt
        key = (
            prompt.id,
            prompt.json_schema,
            workload.depth,
            workload.batch,
            workload.beams,
            workload.thinking,
        )
    if key in session.warmed:
        return
    if slot.repeat and needs_full_length:
        run_trial(session, Slot(slot.workload_id, repeat=0))
    elif slot.repeat:
        brief_workload = as_warm_up(workload)
        started_at = timestamp()
        with session.stage("warm-up"):
            prepared = session.make_input(brief_workload, first_question(workload))
            measured = session.generate(brief_workload, prepared)
        _record(session, slot, 1, "warm-up", started_at, measured)
    if case.prefix_cache:
        # Only the latest prompt is sure to be cached.
        session.warmed.clear()
    session.warmed.add(key)


def _ask_as_written(session: CaseSession, slot: Slot, workload: Workload) -> None:
    """Get the answer to the unchanged prompt, from a server whose timed prompts start with a new number.

    The number defeats the server's prompt cache. This extra trial is made once in a run, for its text alone.
    Its times are not used, since an earlier run may have left the prompt in that cache.
    """
    last_turn = (session.prepared.case_id, slot.workload_id, len(workload.prompt.turns))
    for trial in session.recorder.stored.trials:
        if trial.phase == "as-written" and (trial.case_id, trial.workload_id, trial.turn) == last_turn:
            return
    answers: list[Message] = []
    for turn in range(1, len(workload.prompt.turns) + 1):
        messages = messages_after(workload, answers)
        started_at = timestamp()
        with session.stage("warm-up"):
            prepared = session.make_input(workload, messages)
            measured = session.generate(workload, prepared.as_written or prepared)
        _record(session, Slot(slot.workload_id, repeat=1), turn, "as-written", started_at, measured)
        answers.append(answer_message(measured.payload.outputs[0]))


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


def _inspect(worker: Worker, model: LocalModel, workloads: Sequence[Workload]) -> list[Finding]:
    return [*quick_findings(worker, model, workloads), *unused_variables(worker.tokenizer, workloads)]


PIPELINE = Pipeline(
    workloads=workloads_for,
    shape=shape_of,
    tailor=Thinker,
    inspect=_inspect,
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
