"""Set up .venv beside this file with the tested versions, then run ovbench or its tests in it.

python start.py run HuggingFaceTB/SmolLM2-135M-Instruct     any ovbench command
python start.py test [PYTEST OPTIONS]                       the tests
python start.py lint                                        ruff, mypy and import-linter
python start.py install [EXTRA...]                          only install, as before going offline

An ovbench command starts with the core alone. When it comes to need an extra, it runs `start.py install`.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from collections.abc import Collection, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / ("python.exe" if os.name == "nt" else "python"))
CORE = "core"
EXIT_INTERRUPTED = 130
# A file for each part that is installed: the core or an extra. ovbench/host/extras.py looks at them too.
STAMPS = VENV / "installed-by-start"
# By default, files with few tests come last. Those take longest, and would leave a core idle.
IN_PARALLEL = ["--numprocesses", "2", "--dist", "loadfile", "--no-loadscope-reorder"]
LINTERS = (
    ["ruff", "check"],
    ["ruff", "format", "--check"],
    ["mypy", "--platform", "linux"],
    ["mypy", "--platform", "win32", "--cache-dir", ".mypy_cache/win32", "ovbench", "start.py"],
    ["lint-imports"],
)


def set_up(extras: Collection[str]) -> None:
    """Install the core and these extras, unless they are there. Earlier extras are kept up to date too."""
    if not outdated_parts(extras):
        return
    STAMPS.mkdir(parents=True, exist_ok=True)
    with install_lock():
        # Another command may have installed them while this one waited.
        parts = outdated_parts(extras)
        if parts:
            install(parts)
        for part in parts:
            (STAMPS / part).write_text(fingerprint(), encoding="ascii")


def fingerprint() -> str:
    """Hash all that an installation rests on: the versions, the clone's place and the Python of .venv."""
    inputs = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    inputs.append(os.fsencode(ROOT))
    if Path(PYTHON).exists():
        # An upgrade of the system can point this link at another release.
        inputs.append(os.fsencode(Path(PYTHON).resolve()))
    return hashlib.sha256(b"".join(inputs)).hexdigest()


def outdated_parts(extras: Collection[str]) -> list[str]:
    stamps = {stamp.name: stamp.read_text(encoding="ascii") for stamp in STAMPS.glob("[a-z]*")}
    parts = {CORE, *extras, *stamps}
    current = fingerprint()
    return sorted(part for part in parts if stamps.get(part) != current)


@contextlib.contextmanager
def install_lock() -> Iterator[None]:
    """Wait until no other start.py installs, as when a fleet's scheduler and host start together."""
    with (VENV / "install.lock").open("ab") as lock:
        if sys.platform == "win32":
            import msvcrt

            while True:
                try:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    # It gives up with this error after ten seconds, and under Wine with none.
                    if error.errno not in (errno.EDEADLOCK, 0):
                        break
        else:
            import fcntl

            # Some network file systems have no locks, and one command alone needs none.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install(parts: Collection[str]) -> None:
    """Install with pip. uv is quicker, but would ignore the user's pip settings, such as the index."""
    print(f"Installing into {VENV}: {', '.join(parts)}. This can take a few minutes.", file=sys.stderr)
    # Without -I, pip would take what is on this shell's PYTHONPATH for installed.
    command = [PYTHON, "-I", "-m", "pip", "install", "--no-user", "--constraint", "constraints.txt"]
    if CORE in parts:
        command += ["--editable", "."]
        prepare_venv()
    forget_half_installed()
    # Not ".[extra]", which would reinstall ovbench under the command that is waiting for the extra.
    for extra, libraries in libraries_by_extra().items():
        if extra in parts:
            command += libraries

    # The downloads may not fit into a /tmp that is held in memory, and a killed pip would leave them there.
    downloads = VENV / "install.tmp"
    downloads.mkdir(exist_ok=True)
    variables = os.environ | {"TMPDIR": str(downloads)}
    for other_destination in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT"):
        variables.pop(other_destination, None)
    log = VENV / "install.log"
    with log.open("wb") as output:
        failed = subprocess.call(command, cwd=ROOT, env=variables, stdout=output, stderr=output)
    shutil.rmtree(downloads, ignore_errors=True)
    if failed:
        sys.exit(failure_message(log))


def failure_message(log: Path) -> str:
    """Word a failure of pip, and take any login out of its log, which users pass on."""
    # Python leaves this file's folder off the path under PYTHONSAFEPATH.
    sys.path.append(str(ROOT))
    from ovbench.host.installer_log import ending, without_logins

    output = without_logins(log.read_text(encoding="utf-8", errors="replace"))
    log.write_text(output, encoding="utf-8")
    return f"{ending(output)}\nerror: the installation failed. All of its output is in {log}."


def prepare_venv() -> None:
    """Make .venv, unless its Python is there. It keeps that one, whichever Python runs this file later."""
    if not Path(PYTHON).exists():
        for dead_link in PROGRAMS.glob("python*"):
            dead_link.unlink()
        venv.create(VENV, symlinks=os.name != "nt")
    # Also for a .venv that uv has made, which has no pip.
    if subprocess.call([PYTHON, "-I", "-m", "ensurepip", "--default-pip"], stdout=subprocess.DEVNULL):
        sys.exit("error: this Python cannot install pip. On Debian and Ubuntu, install python3-venv.")


def forget_half_installed() -> None:
    """Remove the record of any library that pip was unpacking when it was killed, which it would trust."""
    for site_packages in (VENV / "Lib/site-packages", *VENV.glob("lib/python*/site-packages")):
        for record in site_packages.glob("*.dist-info"):
            # pip writes this file after all of the library's own.
            if not (record / "INSTALLER").exists():
                shutil.rmtree(record)


def libraries_by_extra() -> dict[str, list[str]]:
    # Imported here, since an older Python lacks it, and is to be told that it is too old.
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return dict(project["optional-dependencies"])


def install_ahead(extras: Collection[str]) -> int:
    known = libraries_by_extra()
    for extra in extras:
        if extra not in known:
            print(f'error: there is no extra "{extra}".\nChoose from {", ".join(known)}.', file=sys.stderr)
            return 2
    set_up(extras)
    return 0


def hand_over(command: list[str]) -> int:
    if os.name != "nt":
        os.execv(command[0], command)
    # Windows has no exec. Ctrl-C reaches the command too, and how to end is up to it.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def main(words: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file runs before anything has checked
        sys.exit("error: ovbench needs Python 3.11 or newer.")
    if words[:1] == ["install"]:
        return install_ahead(words[1:])
    if words[:1] == ["lint"]:
        set_up(["lint"])
        return max(subprocess.call([str(PROGRAMS / tool), *rest], cwd=ROOT) for tool, *rest in LINTERS)
    if words[:1] == ["test"]:
        set_up(libraries_by_extra())
        os.chdir(ROOT)
        return hand_over([PYTHON, "-m", "pytest", *IN_PARALLEL, *words[1:]])
    set_up([])
    # Without -P, a file of the user's such as tokenizers.py would be imported in place of a library.
    return hand_over([PYTHON, "-P", "-m", "ovbench", *words])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
