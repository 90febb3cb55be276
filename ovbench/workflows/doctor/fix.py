"""Write a repaired copy, and prove it by examining the copy."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ovbench.models.disk import Need, require_space
from ovbench.models.source import part_names
from ovbench.schema.address import is_address
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from ovbench.workflows.doctor.diagnose import Diagnosis, Request, diagnose
from ovbench.workflows.doctor.repairs import Repair

# One fault can hide the next: the tokenizer, then the template, then the stop set.
_ROUNDS = 3
_CHOOSE_ANOTHER = "Give --out a new or empty folder."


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
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"--out {out} is not an empty folder.", _CHOOSE_ANOTHER)
        if Path(model).is_dir() and out.resolve().is_relative_to(Path(model).resolve()):
            raise InputError(
                f"--out {out} is inside the model, which is never changed.", "Give one beside it."
            )
    except OSError as error:
        raise _unwritable(out, error) from error


def fix(request: Request, diagnosis: Diagnosis, out: Path, progress: Progress) -> Fixed | None:
    """None, with nothing written, where no repair is certain."""
    if not diagnosis.repairs:
        return None
    existed = out.exists()
    done: list[Repair] = []
    try:
        copy = _copy(diagnosis.folder, out, progress)
        for _ in range(_ROUNDS):
            # The same repair again would do no more than the first time.
            new = {one.description: one for one in diagnosis.repairs}
            for earlier in done:
                new.pop(earlier.description, None)
            if not new:
                break
            for repair in new.values():
                progress.status(f"repairing {repair.code}")
                repair.apply(out)
                done.append(repair)
            diagnosis = diagnose(replace(request, model=str(copy), weights=None), progress)
    except BaseException as error:
        _remove(out, keep_folder=existed)
        if isinstance(error, OSError):
            raise _unwritable(out, error) from error
        raise
    return Fixed(copy, done, diagnosis)


def _copy(model: Path, out: Path, progress: Progress) -> Path:
    """Returns the copy as a MODEL: the folder, or the GGUF file in it."""
    if model.is_file():
        files = [model.with_name(name) for name in part_names(model.name)]
    else:
        files = [path for path in model.iterdir() if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    require_space(Need("the copy", out, size, "Free some space, or give --out a folder on a larger disk."))
    progress.status(f"copying the model to {out}")
    out.mkdir(parents=True, exist_ok=True)
    for path in files:
        # Copied, not linked: no edit may reach the original.
        shutil.copyfile(path, out / path.name)
    return out / model.name if model.is_file() else out


def _remove(out: Path, *, keep_folder: bool) -> None:
    if not keep_folder:
        shutil.rmtree(out, ignore_errors=True)
        return
    for path in out.iterdir():
        path.unlink()


def _unwritable(out: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot write to --out {out}: {error.strerror}.", "Give a folder that you can write to."
    )
