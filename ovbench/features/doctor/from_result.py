"""Let `doctor` take a result folder as its MODEL, and find in it the model and the prompts that looped.

A case is a model with its settings. A speed row holds what was measured for one case and one prompt.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ovbench.analysis.rows import SpeedRow
from ovbench.features.doctor.run import DoctorRequest
from ovbench.pipelines.text.findings import made_up_prompt
from ovbench.pipelines.text.prompting import question_in
from ovbench.pipelines.text.twins import sound_with_larger_weights
from ovbench.report.results import analysis_of, read_results
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from ovbench.schema.text import listed
from ovbench.store.listing import LATEST, named_folder
from ovbench.store.reader import RUN_FILE


def resolve_result(request: DoctorRequest, progress: Progress) -> DoctorRequest:
    """Turn a request about a result into one about its first case that looped, with the prompts that did.

    A request whose model is no result is returned as it is.
    """
    folder = Path(request.model)
    if request.model == LATEST:
        folder = named_folder(folder)
    # Path.is_file can raise an error for a MODEL that is no valid path, such as a very long name.
    if not os.path.isfile(folder / RUN_FILE):  # noqa: PTH113
        return request

    analysed = analysis_of(read_results(folder))
    rows = [row for row in analysed.rows if row.samples and _single_question(row)]
    # A loop within the answer comes before one that only the whole output has, past its end token.
    looping_rows = [row for row in rows if row["answer_loop_period"]]
    looping_rows += [row for row in rows if row["loop_period"]]
    if not looping_rows:
        raise InputError(
            f"nothing loops in the result {folder}, "
            "conversations, prompts with tools and long filled prompts aside.",
            "Give doctor the model itself, and the prompt with -p.",
        )

    first = looping_rows[0]
    case = first.case
    prompts_by_id = {}
    for row in looping_rows:
        if row.case == case:
            prompts_by_id[row["prompt_id"]] = str(_single_question(row))
    progress.note(f"{first['case']} looped on {listed(prompts_by_id)} in {folder}")

    # A server chooses its own device, so only a local case passes one on.
    case_device = case.device if first.runs_in_worker else None
    return replace(
        request,
        model=case.model.source,
        prompts=(*request.prompts, *prompts_by_id.values()),
        reference=request.reference or _reference_from_result(first, rows, progress),
        device=request.device or case_device,
        recipe=request.recipe or case.model.recipe,
    )


def _reference_from_result(looping_row: SpeedRow, rows: Sequence[SpeedRow], progress: Progress) -> str | None:
    """Return the path or id of the same model with larger weights, if the result has it without a loop."""
    sound_row = sound_with_larger_weights(looping_row, rows)
    if not sound_row:
        return None
    reference = sound_row.case.model.source
    progress.note(f"{sound_row['case']} did not on {sound_row['prompt_id']}, so the reference is {reference}")
    if sound_row["model"] != looping_row["model"]:
        progress.note("Only its shape says that it is the same model. If it is not, give --reference")
    return reference


def _single_question(row: SpeedRow) -> str | None:
    """Return a row's prompt without its chat template.

    Return None if the prompt was more than one question, had tools, or was made to a length and cannot be
    recovered.
    """
    workload = row.workload
    if row["turn"] > 1 or workload.depth or workload.prompt.history or workload.formatting.tools:
        return None
    text = workload.prompt.turns[0]
    if workload.input_tokens:
        # The prompt was made up from that text, to have the length that was asked for.
        return question_in(made_up_prompt(row) or "", text)
    return text
