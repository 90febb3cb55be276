"""Where a report goes."""

from pathlib import Path

from ovbench.analysis.analysed import Analysed
from ovbench.schema.errors import InputError
from ovbench.store.reader import RUN_FILE
from ovbench.store.writer import new_folder


def report_folder(read_from: Path, analysed: Analysed, out: Path | None) -> Path:
    """A result folder's own report shows all of that result. Of lost trials, it may be the last copy."""
    is_whole = not (analysed.merged or analysed.selection or analysed.lost_trials)
    own = read_from if read_from.is_dir() and is_whole else None
    try:
        if out is None:
            return own or new_folder("report")
        if (out / RUN_FILE).exists() and not (own and out.samefile(own)):
            raise InputError(
                f"{out} is a result folder, whose own report this one would replace.", "Choose another --out."
            )
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"cannot write the report to {out or 'results'}: {reason}.",
            "Give --out a folder that you can write to.",
        ) from None
    return out
