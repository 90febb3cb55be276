"""Where -r, -rj and -od may write. It is checked before measuring, so that no run ends on a mistyped path."""

# os.path, since pathlib raises on a name that is too long, such as JSON in place of a file.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH121

import os
from argparse import Namespace
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.plan import split_label
from ovbench.store.importers import import_report
from ovbench.store.reader import RUN_FILE, TRIALS_FILE
from ovbench.store.writer import DERIVED_NAMES


def check_destinations(flags: Namespace) -> None:
    written = {
        "-r": flags.report,
        "-rj": flags.report_json,
        "-od": flags.output_dir,
        "--out": flags.out or Path("results"),
    }
    for flag in ("-r", "-rj"):
        if not (file := written[flag]):
            continue
        if os.path.isdir(file):
            raise InputError(f"the report {file} is a folder.", "Give it a file name.")
        for other, place in written.items():
            if other != flag and place and _lies_in(place, file):
                raise InputError(
                    f"{flag} would overwrite {file}, and {other} needs that path too.", "Rename it."
                )
        if _is_input(file, flags):
            raise InputError(f"{flag} would overwrite {file}, which is an input of this run.", "Rename it.")
        _check_place(flag, file, flags.out)
    if flags.output_dir:
        _check_place("-od", flags.output_dir / "file", flags.out)


def _is_input(file: Path, flags: Namespace) -> bool:
    """A model's folder may hold reports too, and an earlier one may be replaced."""
    models = [split_label(flags.model)[1], flags.draft_model, *flags.lora]
    names = [
        *models,
        *(flags.prompt_file or ()),
        flags.load_config,
        flags.cb_config,
        flags.sd_generation_config,
    ]
    inputs = [Path(os.path.expanduser(name)) for name in names if name]
    # The files of a model from the Hub's cache are links to another folder.
    inputs += [link for each in inputs if os.path.isdir(each) for link in each.iterdir() if link.is_symlink()]
    if not (os.path.isfile(file) and file.stat().st_size and any(_lies_in(file, each) for each in inputs)):
        return False
    try:
        import_report(file)
    except InputError:
        return True
    return False


def _check_place(flag: str, file: Path, out: Path | None) -> None:
    real = Path(os.path.realpath(file))
    results = [folder for folder in real.parents if os.path.exists(folder / TRIALS_FILE)]
    for folder in filter(None, [out, *results]):
        for name in (RUN_FILE, TRIALS_FILE, *DERIVED_NAMES):
            if _lies_in(file, folder / name):
                raise InputError(
                    f"{flag} would overwrite {name}, which belongs to the result folder {folder}.",
                    "Choose another name, or a place outside that folder.",
                )
    place = next(path for path in (file, *real.parents) if os.path.exists(path))
    if not os.access(place, os.W_OK) or not (place == file or place.is_dir()):
        raise InputError(f"cannot write to {place}.", "Give -r, -rj and -od a place that can be written.")


def _lies_in(path: Path, place: Path) -> bool:
    """Or is that place, however either is spelled. Some file systems ignore letter case."""
    if os.path.exists(path) and os.path.exists(place) and os.path.samefile(path, place):
        return True
    inner, outer = (Path(os.path.realpath(each).casefold()) for each in (path, place))
    return inner.is_relative_to(outer)
