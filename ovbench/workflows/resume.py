"""Whether a stored run may be added to."""

from ovbench.analysis.differences import setup_differences
from ovbench.schema.errors import InputError
from ovbench.schema.record import RunRecord

_FIX = "Give the same command as before, or another --out."


def check_same_setup(stored: RunRecord, now: RunRecord) -> None:
    if stored.hosts.keys() == now.hosts.keys() and stored.environments.keys() == now.environments.keys():
        return
    changes = [
        f"{what} was {then} and is {since}" for what, (then, since) in setup_differences(stored, now).items()
    ]
    listed = "; ".join(changes) or "see its run.json"
    raise InputError(
        f"that run was made with another host or other library versions: {listed}.",
        "Resume it where it began, or choose another --out and use `ovbench compare`.",
    )


def resumed(stored: RunRecord, now: RunRecord) -> RunRecord:
    """The record to go on with. Rounds may be added; what each round holds may not change."""
    if stored.cases.keys() != now.cases.keys():
        raise InputError("that run has other cases: a model's files, a label or a setting differs.", _FIX)
    if stored.workloads.keys() != now.workloads.keys():
        raise InputError(
            "that run has other workloads: a prompt, a length or a decoding option differs.", _FIX
        )
    before, wanted = stored.schedule, now.schedule
    if wanted.repeats not in (None, before.repeats):
        raise InputError(
            f"that run has {before.repeats} repeats in each process, not {wanted.repeats}.", _FIX
        )
    limits = {"precision", "budget", "rounds"}
    if (
        stored.plan
        and now.plan
        and stored.plan.model_dump(include=limits) != now.plan.model_dump(include=limits)
    ):
        if wanted.rounds and before.rounds and wanted.rounds < before.rounds:
            raise InputError(f"that run has {before.rounds} rounds, and rounds can only be added.", _FIX)
        before = before.model_copy(update={"rounds": wanted.rounds, "rounds_needed": None})
    return stored.model_copy(
        update={"schedule": before, "plan": now.plan, "status": "running", "finished_at": None}
    )
