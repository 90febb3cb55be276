"""`doctor --fix`: copy a model, make the repairs of its diagnosis in the copy, and examine the copy.

The draft is the copy while it is worked on, under a temporary name. It becomes the --out folder at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovbench.features.doctor.repairs import Repair
from ovbench.features.doctor.run import Diagnosis, DoctorRequest, diagnose
from ovbench.host.paths import expand_home
from ovbench.models.deliver import is_free, staged_copy, try_writing, unwritable
from ovbench.models.source import GRAPHS
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress

# One fault can hide the next: the tokenizer, then the chat template, then the end tokens.
_MOST_ROUNDS = 3


@dataclass(frozen=True)
class Fixed:
    """A repaired copy of a model."""

    out: Path
    """The copy's folder, or its GGUF file."""
    repairs: list[Repair]
    """The repairs that were made."""
    diagnosis: Diagnosis
    """The diagnosis of the copy, after the last repair. It may still hold faults."""

    @property
    def clean(self) -> bool:
        """Whether the copy has no error, and nothing left to repair."""
        return self.diagnosis.ok and not self.diagnosis.repairs

    def as_json(self) -> dict[str, object]:
        """Return "out", "repairs" and "clean" beside the keys of the diagnosis, which has none of these."""
        repairs = [{"code": repair.code.name, "description": repair.description} for repair in self.repairs]
        return {"out": str(self.out), "repairs": repairs, "clean": self.clean, **self.diagnosis.as_json()}


def check_can_fix(out: Path, model: str) -> None:
    """Refuse a --fix that cannot work, before the slow examination.

    The model must not be a server, and `out` must be new or empty, outside the model, and writable.
    """
    if is_address(model):
        raise InputError(
            "--fix cannot repair a model behind a server.", "Give doctor the server's model file or folder."
        )
    model_folder = expand_home(model)
    if model_folder.name in GRAPHS:
        # The model was named by its graph's .xml file.
        model_folder = model_folder.parent
    try:
        resolved_out = out.resolve()
        if not is_free(resolved_out):
            raise InputError(f"--out {out} is not an empty folder.", "Give --out a new or empty folder.")
        if model_folder.is_dir() and resolved_out.is_relative_to(model_folder.resolve()):
            raise InputError(
                f"--out {out} is inside the model, which is never changed.", "Give one beside it."
            )
        try_writing(resolved_out)
    except OSError as error:
        raise unwritable(out, error) from error


def write_fixed_copy(
    request: DoctorRequest, diagnosis: Diagnosis, out: Path, progress: Progress
) -> Fixed | None:
    """Repair and examine a copy of the model in turns, until no new repair is found or the rounds are up.

    The copy is kept even if it still has a fault. If the diagnosis has no repair, nothing is written and
    None is returned.
    """
    if not diagnosis.repairs:
        return None
    model_path = diagnosis.path
    # The copy of a GGUF model is a file in the folder. That of any other is the folder itself.
    file_name = model_path.name if model_path.is_file() else ""
    applied: list[Repair] = []
    progress.status(f"copying the model to {out}")
    try:
        with staged_copy(model_path, out) as draft:
            # `moves_to` makes remedies name the final path. The draft is already exported, so it takes
            # no export options (`recipe`).
            draft_request = replace(
                request, model=str(draft / file_name), moves_to=out / file_name, recipe=None
            )
            for _ in range(_MOST_ROUNDS):
                repairs = _new_repairs(diagnosis.repairs, applied)
                if not repairs:
                    break
                for repair in repairs:
                    progress.status(f"repairing {repair.code.name}")
                    repair.apply(draft)
                    applied.append(repair)
                diagnosis = diagnose(draft_request, progress)
    except OSError as error:
        raise unwritable(out, error) from error
    return Fixed(out / file_name, applied, diagnosis)


def _new_repairs(proposed: Sequence[Repair], applied: Sequence[Repair]) -> list[Repair]:
    """Drop duplicates and the repairs that were already made, since repeating one changes nothing."""
    applied_descriptions = {repair.description for repair in applied}
    by_description = {}
    for repair in proposed:
        if repair.description not in applied_descriptions:
            by_description[repair.description] = repair
    return list(by_description.values())
