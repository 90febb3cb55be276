"""The workloads of a speech model, and its trials."""

from pathlib import Path

from ovbench.inputs.media import describe_media
from ovbench.inputs.text import read_user_text
from ovbench.part import Pipeline
from ovbench.pipelines.calls.run import memory_needs, run_call
from ovbench.pipelines.speech import worker as speech
from ovbench.pipelines.speech.sound import BUILT_IN_TRANSCRIPT, encoded_sound
from ovbench.runner.session import CaseSession, Slot
from ovbench.schema.backend import Shape
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan
from ovbench.schema.text import counted
from ovbench.worker.supervisor import Worker


def _workloads(plan: Plan, *_: object) -> list[Workload]:
    if plan.transcript and len(plan.transcript) != len(plan.audio):
        given = counted(len(plan.transcript), "transcript")
        raise InputError(
            f"{given} cannot go with {counted(len(plan.audio), 'recording')}.",
            "Give one --transcript for each --audio, in their order.",
        )
    language = plan.language and plan.language.strip("<|>").lower()
    if not plan.audio:
        return [
            Workload(
                prompt=Prompt(id="train", turns=("",)), language=language, transcript=BUILT_IN_TRANSCRIPT
            )
        ]
    workloads, stems = [], [Path(file).stem for file in plan.audio]
    for at, (file, stem) in enumerate(zip(plan.audio, stems, strict=True)):
        encoded_sound(audio := describe_media(Path(file)))
        said = read_user_text(Path(plan.transcript[at]), plan.encoding).strip() if plan.transcript else None
        if said is not None and not any(map(str.isalnum, said)):
            raise InputError(f"{plan.transcript[at]} holds no word.", "Write into it what is said.")
        prompt = Prompt(id=stem if stems.count(stem) == 1 else file, turns=("",))
        workloads.append(Workload(prompt=prompt, audio=audio, language=language, transcript=said))
    return workloads


def _shape(worker: Worker, workload: Workload) -> Shape:
    if workload.language:
        worker.call(speech.language_token, workload.language)
    return Shape(input_tokens=0, new_tokens=0)


def _run_trial(session: CaseSession, slot: Slot) -> None:
    workload = session.prepared.workloads[slot.workload_id]

    def call() -> speech.Transcribed:
        timed = session.worker().within(session.timeout_s)
        return timed.call(speech.transcribe, encoded_sound(workload.audio), workload.language)

    run_call(session, slot, call)


PIPELINE = Pipeline(
    options={"speech": ("audio", "transcript", "language")},
    workloads=_workloads,
    shape=_shape,
    run_trial=_run_trial,
    memory_needs=memory_needs,
)
