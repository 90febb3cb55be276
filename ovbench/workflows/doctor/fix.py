"""Write a repaired copy, and prove it by examining the copy."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ovbench.models.deliver import drafted, is_free, try_writing, unwritable
from ovbench.models.source import MODEL_XML
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.diagnose import Diagnosis, Request, diagnose
from ovbench.workflows.doctor.repairs import Repair

# One fault can hide the next: the tokenizer, then the template, then the stop set.
_ROUNDS = 3


@dataclass(frozen=True)
class Fixed:
    out: Path
    repairs: list[Repair]
    proof: Diagnosis

    @property
    def clean(self) -> bool:
        return self.proof.ok and not self.proof.repairs

    def as_json(self) -> dict[str, object]:
        repairs = [{"code": repair.code, "description": repair.description} for repair in self.repairs]
        return {"out": str(self.out), "repairs": repairs, "clean": self.clean, **self.proof.as_json()}


def check_out(out: Path, model: str) -> None:
    """Refuse before the examination what would be refused after it."""
    if is_address(model):
        raise InputError(
            "--fix cannot repair a model behind a server.", "Give doctor the server's model file or folder."
        )
    folder = Path(os.path.expanduser(model.removesuffix(MODEL_XML)))  # noqa: PTH111 - no error for ~nobody
    try:
        if not is_free(out.resolve()):
            raise InputError(f"--out {out} is not an empty folder.", "Give --out a new or empty folder.")
        if folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"--out {out} is inside the model, which is never changed.", "Give one beside it."
            )
        try_writing(out.resolve())
    except OSError as error:
        raise unwritable(out, error) from error


def fix(request: Request, diagnosis: Diagnosis, out: Path, progress: Progress) -> Fixed | None:
    """None, with nothing written, where no repair is certain."""
    if not diagnosis.repairs:
        return None
    model, done = diagnosis.folder, list[Repair]()
    # The copy as a MODEL: the folder, or the GGUF file in it.
    inside = model.name if model.is_file() else ""
    progress.status(f"copying the model to {out}")
    try:
        with drafted(model, out) as draft:
            again = replace(request, model=str(draft / inside), moves_to=out / inside, weights=None)
            for _ in range(_ROUNDS):
                # The same repair again would do no more than the first time.
                new = {one.description: one for one in diagnosis.repairs}
                for earlier in done:
                    new.pop(earlier.description, None)
                if not new:
                    break
                for repair in new.values():
                    progress.status(f"repairing {repair.code}")
                    repair.apply(draft)
                    done.append(repair)
                diagnosis = diagnose(again, progress)
    except OSError as error:
        raise unwritable(out, error) from error
    return Fixed(out / inside, done, diagnosis)
