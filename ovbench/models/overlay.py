"""Overlays: other releases of transformers, for the model families that the installed one cannot export.

An overlay is a folder of packages in the cache, which goes first on the exporter's PYTHONPATH. Run as a
program, this file runs pip or uv, and exits if the parent process dies.
"""

import contextlib
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from ovbench.host.children import exit_with_parent
from ovbench.host.files import rename, scratch_folder
from ovbench.host.installer import pip_install, run_installer, uses_uv
from ovbench.models.disk import cache_root, signed, unwritable_cache
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from ovbench.schema.text import shell_line

# By release of transformers, newest first: the two dependencies whose versions it is strict about. The
# releases come from the oldest and newest versions that optimum-intel allows for its model families.
RELEASES = {
    "5.20.0": ("tokenizers==0.23.3", "huggingface_hub==1.33.0"),
    "5.4.0": ("tokenizers==0.22.2", "huggingface_hub==1.33.0"),
    "5.3.0": ("tokenizers==0.22.2", "huggingface_hub==1.33.0"),
    "5.0.0": ("tokenizers==0.22.2", "huggingface_hub==1.33.0"),
    "4.57.6": ("tokenizers==0.22.2", "huggingface_hub==0.36.2"),
    "4.55.4": ("tokenizers==0.21.4", "huggingface_hub==0.36.2"),
    "4.53.3": ("tokenizers==0.21.4", "huggingface_hub==0.36.2"),
    "4.51.3": ("tokenizers==0.21.4", "huggingface_hub==0.36.2"),
}


def pins(release: str) -> tuple[str, ...]:
    """Return the requirements that make up the overlay for a release of transformers."""
    return (f"transformers=={release}", *RELEASES[release])


def overlay_folder(release: str) -> Path:
    return cache_root() / "overlays" / signed(f"transformers-{release}-{sysconfig.get_platform()}")


def install(release: str, model: str, progress: Progress) -> Path:
    """Return the folder of a release's overlay. The first time, the user's pip or uv installs it.

    Under HF_HUB_OFFLINE a missing overlay is refused. `model` is the model that needs it, for messages.
    """
    folder = overlay_folder(release)
    if _is_complete(folder, release):
        return folder
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise _not_installed_error(release, model, "HF_HUB_OFFLINE is set.")
    progress.note(f"installing transformers {release} into the cache, for the exporter alone")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(cache_root()) as scratch:
            if failure := run_installer(__name__, _pip_arguments(release, scratch / "new")):
                installer = "uv" if uses_uv() else "pip"
                raise _not_installed_error(release, model, f"{installer} could not install it:\n{failure}")
            # Another command may have installed it meanwhile, and be using it.
            if not _is_complete(folder, release):
                with contextlib.suppress(FileNotFoundError):
                    rename(folder, scratch / "damaged")
                rename(scratch / "new", folder)
    except OSError as error:
        raise unwritable_cache(error) from error
    return folder


def first_on_path(folder: Path) -> dict[str, str]:
    """Return the environment variable with which a child process imports from this folder first."""
    paths = [str(folder)]
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    return {"PYTHONPATH": os.pathsep.join(paths)}


def _not_installed_error(release: str, model: str, reason: str) -> InputError:
    arguments = _pip_arguments(release, overlay_folder(release))
    command = shell_line([*pip_install(), *arguments])
    return InputError(
        f"{model} is exported with transformers {release}, which is not in the cache yet, and {reason}",
        f"Run this where these wheels can be found, if need be with --find-links FOLDER:\n{command}",
    )


def _pip_arguments(release: str, folder: Path) -> list[str]:
    # Wheels only, since a source package would run its build script.
    options = ["--no-deps", "--only-binary", ":all:", "--upgrade"]
    if not uses_uv():
        options.append("--no-user")
    return [*options, "--target", str(folder), *pins(release)]


def _is_complete(folder: Path, release: str) -> bool:
    return all((folder / f"{pin.replace('==', '-')}.dist-info").is_dir() for pin in pins(release))


if __name__ == "__main__":
    exit_with_parent()
    if uses_uv():
        sys.exit(subprocess.call([*pip_install(), *sys.argv[1:]]))
    sys.argv.insert(1, "install")
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
