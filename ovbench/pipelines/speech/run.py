"""The workloads of a speech model, and its trials. This runs in the parent, and a worker has the model."""

import base64
from collections.abc import Collection
from pathlib import Path

from ovbench.pipelines.calls.run import run_call
from ovbench.pipelines.speech import worker as speech
from ovbench.pipelines.speech.memory import memory_needs, why_memory_is_short
from ovbench.pipelines.speech.sound import BUILT_IN_TRANSCRIPT, describe_recording, sample_blocks
from ovbench.pipelines.speech.transcripts import read_transcript
from ovbench.runner.pipeline import Pipeline
from ovbench.runner.session import CaseSession, Slot
from ovbench.schema.backend import Shape
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import Kind
from ovbench.schema.plan import Plan
from ovbench.schema.text import counted
from ovbench.worker.supervisor import Worker


def recording_named(name: str) -> Prompt:
    """Make the prompt that gives a recording its name.

    A stored workload needs a prompt with at least one turn of text, so the prompt gets one empty turn.
    That turn is part of the content from which the workload's id is made.
    """
    return Prompt(id=name, turns=("",))


def _workloads(plan: Plan, kinds: Collection[Kind]) -> list[Workload]:
    """Make a workload of each recording and its transcript, or one of the built-in recording."""
    if plan.transcript and len(plan.transcript) != len(plan.audio):
        transcripts = counted(len(plan.transcript), "transcript")
        raise InputError(
            f"{transcripts} cannot go with {counted(len(plan.audio), 'recording')}.",
            "Give one --transcript for each --audio, in their order.",
        )
    language = plan.language
    if language:
        # It may be typed as its token, such as <|de|>.
        language = language.strip("<|>").lower()
    if not plan.audio:
        return [Workload(prompt=recording_named("train"), language=language, transcript=BUILT_IN_TRANSCRIPT)]

    stems = [Path(file).stem for file in plan.audio]
    workloads = []
    for index, file in enumerate(plan.audio):
        audio = describe_recording(Path(file))
        transcript = None
        if plan.transcript:
            transcript = read_transcript(Path(plan.transcript[index]), plan.encoding, language)
        stem = stems[index]
        # Recordings whose file names are alike go by their whole paths.
        name = stem if stems.count(stem) == 1 else file
        prompt = recording_named(name)
        workloads.append(Workload(prompt=prompt, audio=audio, language=language, transcript=transcript))
    return workloads


def _shape(worker: Worker, workload: Workload) -> Shape:
    """Refuse a language that the model lacks. A recording has no lengths in tokens, so the shape is empty."""
    if workload.language:
        worker.call(speech.language_token, workload.language)
    return Shape(input_tokens=0, new_tokens=0)


def _run_trial(session: CaseSession, slot: Slot) -> None:
    """Send the recording to the worker block by block, and have it transcribed once."""
    workload = session.prepared.workloads[slot.workload_id]

    def call() -> speech.Transcribed:
        worker = session.worker()
        worker.call(speech.begin_recording)
        for block in sample_blocks(workload.audio):
            encoded = base64.b64encode(block.tobytes()).decode()
            worker.call(speech.add_samples, encoded)
        return worker.within(session.timeout_s).call(speech.transcribe, workload.language)

    run_call(session, slot, call)


PIPELINE = Pipeline(
    workloads=_workloads,
    shape=_shape,
    run_trial=_run_trial,
    memory_needs=memory_needs,
    why_memory_is_short=why_memory_is_short,
)
