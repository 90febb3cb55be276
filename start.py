"""Set up .venv beside this file with the tested versions, then run ovbench or its tests in it.

python start.py run HuggingFaceTB/SmolLM2-135M-Instruct     any ovbench command
python start.py test [PYTEST OPTIONS]                       the tests
python start.py lint                                        ruff, mypy and import-linter
"""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")
STAMP = VENV / "installed.sha256"
IN_PARALLEL = ["--numprocesses", "2", "--dist", "loadfile"]
LINTERS = (
    ["ruff", "check"],
    ["ruff", "format", "--check"],
    ["mypy", "--platform", "linux"],
    ["mypy", "--platform", "win32", "--cache-dir", ".mypy_cache/win32", "ovbench", "start.py"],
    ["lint-imports"],
)


def set_up() -> None:
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    wanted = hashlib.sha256(inputs + os.fsencode(ROOT)).hexdigest()
    if STAMP.exists() and STAMP.read_text(encoding="ascii") == wanted:
        return
    print(f"Installing into {VENV}. The first time takes a few minutes and up to 7 GB.", file=sys.stderr)
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    log = VENV / "install.log"
    install = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--constraint",
        "constraints.txt",
        "--editable",
        ".[export,eval,fleet,dev]",
    ]
    with log.open("wb") as output:
        failed = subprocess.run(install, cwd=ROOT, stdout=output, stderr=output, check=False).returncode
    if failed:
        ending = log.read_text(encoding="utf-8", errors="replace").splitlines()[-15:]
        sys.exit("\n".join([*ending, f"error: the installation failed. All of its output is in {log}."]))
    STAMP.write_text(wanted, encoding="ascii")


def hand_over(command: list[str]) -> int:
    if os.name != "nt":
        os.execv(command[0], command)
    # Windows has no exec. Ctrl-C reaches the command too, and how to end is up to it.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def main(words: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file runs before anything has checked
        sys.exit("error: ovbench needs Python 3.11 or newer.")
    set_up()
    if words[:1] == ["lint"]:
        return max(subprocess.call([str(PROGRAMS / tool), *rest], cwd=ROOT) for tool, *rest in LINTERS)
    if words[:1] == ["test"]:
        os.chdir(ROOT)
        return hand_over([PYTHON, "-m", "pytest", *IN_PARALLEL, *words[1:]])
    return hand_over([PYTHON, "-m", "ovbench", *words])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
