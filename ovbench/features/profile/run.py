"""Check and carry out the plan of a profile. rounds.py does the measuring."""

import os
from collections.abc import Mapping
from pathlib import Path

from ovbench.devices import VIRTUAL, kind_of
from ovbench.features.profile.rounds import ProfileRounds
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.report.results import Results, read_results
from ovbench.runner.run import RunRequest, open_run
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, parse_plan, split_label
from ovbench.schema.record import Schedule
from ovbench.store.reader import RUN_FILE

_DEFAULT_INPUT_TOKENS = 128
# The prefill gives the first, and two stretches of eight decode steps give the rest.
_NEW_TOKENS = 17
_PIPELINE_REPEATS = 2
_TIME_IT_INSTEAD = "`ovbench run` times it as a whole."


def profile_plan(values: Mapping[str, object]) -> Plan:
    """Make the plan of a profile from the user's options. Refuse a server before anything is sent to it."""
    # Only the number of tokens counts, and a chat template alone can be longer than --input-tokens.
    fixed_values = {"raw": True, "mode": "fixed", "max_new_tokens": _NEW_TOKENS, "repeats": _PIPELINE_REPEATS}
    plan = parse_plan({"input_tokens": _DEFAULT_INPUT_TOKENS, **values, **fixed_values})
    for model in plan.models:
        _, place = split_label(model)
        if is_address(place):
            raise InputError(
                "a server does not show the times of its operators.",
                f"Profile the model that it serves, on its machine. {_TIME_IT_INSTEAD}",
            )
        if os.path.isfile(Path(place, RUN_FILE)):  # noqa: PTH113 - Path.is_file raises for some names
            raise InputError(
                f"{place} is a stored result, and profile measures a model.",
                "`ovbench report` shows a stored profile, or compares two.",
            )
    for device in plan.device:
        _check_device(device)
    return plan


def _check_device(device: str) -> None:
    if kind_of(device) == "NPU":
        raise InputError(
            "an NPU runs a model only inside GenAI's pipeline, which gives no times of operators.",
            f"Profile it on a CPU or a GPU. {_TIME_IT_INSTEAD}",
        )
    if kind_of(device) in VIRTUAL:
        raise InputError(
            f"{device} may move or split a model, so its times would not be those of one device.",
            "Name a CPU or a GPU: see `ovbench devices`.",
        )


def execute_profile(request: RunRequest) -> Results:
    """Carry out a plan from `profile_plan`, and return the results that it stored."""
    workloads = expand_workloads(request.plan)
    with open_run(request, workloads, folder_prefix="profile-") as run:
        run.prepare()
        # The schedule is that of the real pipelines, which are usually timed in only one round.
        schedule = Schedule(rounds=1, repeats=_PIPELINE_REPEATS, sets_aside=True)
        # Findings on the model concern its template and its end tokens, and a profile uses neither.
        changes = {"schedule": schedule, "is_profile": True, "model_findings": ()}
        run.start(run.record.model_copy(update=changes))
        run.measure(ProfileRounds)
    return read_results(run.folder)
