"""Check, before anything is measured, that the files of -r, -rj and -od can be written and destroy nothing.

`flags` is the parsed command line of `ovbench llm-bench`. -r and -rj name the CSV and the JSON report, -od a
folder for the generated texts, and --out ovbench's own result folder.
"""

# os.path, since pathlib raises on a name that is too long, such as JSON in place of a file.
# ruff: noqa: PTH110, PTH112, PTH113, PTH121
import os
from argparse import Namespace
from pathlib import Path

from ovbench.features.llm_bench.importer import import_report
from ovbench.host.paths import expand_home
from ovbench.schema.errors import InputError
from ovbench.schema.plan import split_label
from ovbench.store.reader import RUN_FILE, TRIALS_FILE
from ovbench.store.report_files import DERIVED_NAMES


def check_destinations(flags: Namespace) -> None:
    """Refuse a destination that cannot be written, or would overwrite an input, a result or another one."""
    destinations = {
        "-r": flags.report,
        "-rj": flags.report_json,
        "-od": flags.output_dir,
        "--out": flags.out or Path("results"),
    }
    for flag in ("-r", "-rj"):
        file = destinations[flag]
        if not file:
            continue
        if os.path.isdir(file):
            raise InputError(f"the report {file} is a folder.", "Give it a file name.")
        for other_flag, other_path in destinations.items():
            if other_flag != flag and other_path and _is_at_or_under(other_path, file):
                raise InputError(
                    f"{flag} would overwrite {file}, and {other_flag} needs that path too.", "Rename it."
                )
        if _is_input(file, flags):
            raise InputError(f"{flag} would overwrite {file}, which is an input of this run.", "Rename it.")
        _check_spares_results(flag, file, flags.out)
        _check_writable(file)
    if flags.output_dir:
        # The names of the text files are not known yet, so a made-up one is checked.
        any_text_file = flags.output_dir / "file"
        _check_spares_results("-od", any_text_file, flags.out)
        _check_writable(any_text_file)


def _is_input(file: Path, flags: Namespace) -> bool:
    """Tell whether a file is not empty, and is one of the run's inputs or lies in the folder of one.

    A file that can be imported as a report does not count, so that an earlier report in the model's folder
    can be replaced.
    """
    input_paths = _input_paths(flags)
    if not os.path.isfile(file) or file.stat().st_size == 0:
        return False
    if not any(_is_at_or_under(file, path) for path in input_paths):
        return False
    try:
        import_report(file, flags.encoding)
    except InputError:
        return True
    return False


def _input_paths(flags: Namespace) -> list[Path]:
    """Return every flag's value that may name a file or folder to read, and the links in such folders."""
    _, model = split_label(flags.model)
    names = [
        model,
        flags.draft_model,
        *flags.lora,
        *(flags.prompt_file or ()),
        *(flags.texts_file or ()),
        flags.media,
        flags.images,
        flags.load_config,
        flags.cb_config,
        flags.sd_generation_config,
    ]
    paths = [expand_home(name) for name in names if name]
    # The files of a model from the Hub's cache are links to another folder.
    links = []
    for path in paths:
        if os.path.isdir(path):
            links += [child for child in path.iterdir() if child.is_symlink()]
    return paths + links


def _check_spares_results(flag: str, file: Path, out: Path | None) -> None:
    """Refuse a file whose place ovbench needs, in the folder of --out or in an earlier result folder."""
    result_folders = [out] if out else []
    for folder in Path(os.path.realpath(file)).parents:
        if os.path.exists(folder / TRIALS_FILE):
            result_folders.append(folder)
    for folder in result_folders:
        for name in (RUN_FILE, TRIALS_FILE, *DERIVED_NAMES):
            if _is_at_or_under(file, folder / name):
                raise InputError(
                    f"{flag} would overwrite {name}, which belongs to the result folder {folder}.",
                    "Choose another name, or a place outside that folder.",
                )


def _check_writable(file: Path) -> None:
    """Refuse a file unless it can be written, or can be made in the nearest folder that exists above it."""
    parents = Path(os.path.realpath(file)).parents
    nearest = next(path for path in (file, *parents) if os.path.exists(path))
    if not os.access(nearest, os.W_OK) or (nearest != file and not nearest.is_dir()):
        raise InputError(f"cannot write to {nearest}.", "Give -r, -rj and -od a place that can be written.")


def _is_at_or_under(path: Path, place: Path) -> bool:
    """Tell whether `path` is `place` or lies in it, however either is spelled."""
    if os.path.exists(path) and os.path.exists(place) and os.path.samefile(path, place):
        return True
    # Some file systems ignore letter case.
    real_path = Path(os.path.realpath(path).casefold())
    real_place = Path(os.path.realpath(place).casefold())
    return real_path.is_relative_to(real_place)
