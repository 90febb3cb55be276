"""Where a report goes. It replaces an earlier report, and nothing else."""

from pathlib import Path

from ovbench.analysis.analysed import Analysed
from ovbench.report.page import SIGNATURE
from ovbench.schema.errors import InputError
from ovbench.store.reader import RUN_FILE
from ovbench.store.writer import DERIVED_NAMES, has_content, new_folder


def report_folder(read_from: Path, analysed: Analysed, out: Path | None) -> Path:
    """A result folder's own report always shows that result, and all of it."""
    own = read_from if read_from.is_dir() and not analysed.merged and not analysed.selection else None
    try:
        if out is None:
            return own or new_folder("report")
        if not (own and out.exists() and out.samefile(own)):
            _refuse_if_taken(out)
            out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"cannot write the report to {out or 'results'}: {reason}.",
            "Give --out a folder that you can write to.",
        ) from None
    return out


def _refuse_if_taken(out: Path) -> None:
    if (out / RUN_FILE).exists():
        raise InputError(
            f"{out} is a result folder, whose own report this one would replace.", "Choose another --out."
        )
    taken = [name for name in DERIVED_NAMES if has_content(out / name)]
    if taken and not _is_our_page(out / "report.html"):
        raise InputError(
            f"{out / taken[0]} would be written over, and is not from an earlier report.",
            "Choose another --out, or move that away.",
        )


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as page:
        return SIGNATURE.encode() in page.read(1024)
