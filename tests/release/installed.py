"""Environments outside the checkout, and an index of stand-ins from which they install in a moment."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

from tests.commands import ROOT
from tests.wheels import write_wheel

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
TOOLS = Path(sysconfig.get_path("scripts"))
UV = TOOLS / "uv"
PIPX = TOOLS / "pipx"
PROGRAMS = "Scripts" if os.name == "nt" else "bin"
UNTESTED_VERSION = "9999"


class Installed:
    """A virtual environment, and a folder for everything that its commands and installers write."""

    def __init__(self, folder, venv="venv"):
        self.folder = folder
        self.venv = folder / venv
        # Without bytecode, each process would compile the libraries anew.
        unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        self.variables = {name: value for name, value in os.environ.items() if name not in unwanted}
        self.variables |= {
            "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
            "OVBENCH_CACHE": str(folder / "cache"),
            "PIP_CACHE_DIR": str(folder / "pip-cache"),
            "UV_CACHE_DIR": str(folder / "uv-cache"),
            "UV_PYTHON_DOWNLOADS": "never",
        }

    @property
    def programs(self):
        return self.venv / PROGRAMS

    def run(self, *words, exit_code=0):
        done = subprocess.run(
            [str(word) for word in words],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            encoding="utf-8",
            timeout=1800,
            check=False,
        )
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done

    def call(self, program, *words, exit_code=0):
        return self.run(self.programs / program, *words, exit_code=exit_code)

    def json(self, *words, **options):
        return json.loads(self.call("ovbench", *words, "--json", **options).stdout)

    def paste(self, message):
        """Run the command that a message shows on a line of its own, and return its words."""
        (line,) = re.findall(r"(?m)^  (\S.*)$", message)
        words = shlex.split(line.replace("\\", "/") if os.name == "nt" else line)
        self.run(*words)
        return words

    def versions(self):
        libraries = metadata.distributions(path=[str(site_packages(self.venv))])
        return {library_name(library.name): library.version for library in libraries}

    def resolve(self, requirement, *options):
        """Return the version that uv chooses for each library that is needed, except ovbench."""
        (self.folder / "wanted.in").write_text(requirement, encoding="utf-8")
        compile_ = (UV, "pip", "compile", "--python", sys.executable, "--no-header", "--no-annotate")
        return _versions_in(self.run(*compile_, *options, "wanted.in").stdout)

    def borrow(self, versions):
        """Copy the libraries that the tests' environment has in these versions, with their bytecode."""
        for library in metadata.distributions(path=[str(site_packages(sys.prefix))]):
            if versions.get(library_name(library.name)) != library.version:
                continue
            for path in library.files:
                if path.parts[0] != ".." and path.locate().is_file():
                    copy = site_packages(self.venv) / path
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    link_or_copy(path.locate(), copy)

    def use_only(self, wheels):
        """Give pip and uv settings that name this folder alone, and a home of their own."""
        for name in list(self.variables):
            if name.startswith(("PIP_", "PIPX_", "UV_", "XDG_")) and not name.endswith("CACHE_DIR"):
                del self.variables[name]
        uv_settings = self.folder / "uv-settings.toml"
        uv_settings.write_text(f'no-index = true\nfind-links = ["{wheels.as_uri()}"]\n', encoding="utf-8")
        self.variables |= {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_COMPILE": "0",
            "PIP_FIND_LINKS": wheels.as_uri(),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_CONFIG_FILE": str(uv_settings),
            "UV_PYTHON_DOWNLOADS": "never",
            "HOME": str(self.folder / "home"),
            "UV_TOOL_DIR": str(self.folder / "uv tools"),
            "UV_TOOL_BIN_DIR": str(self.folder / "bin"),
            "PIPX_HOME": str(self.folder / "pipx home"),
            "PIPX_BIN_DIR": str(self.folder / "bin"),
            "PIPX_MAN_DIR": str(self.folder / "man"),
        }


def link_or_copy(original, copy):
    """An installer replaces files and never writes into them, so a link will do for a copy."""
    try:
        os.link(original, copy)
    except OSError:
        shutil.copy2(original, copy)


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def library_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def pinned_versions():
    return _versions_in((ROOT / "constraints.txt").read_text(encoding="utf-8"))


def _versions_in(pins):
    return {library_name(name): version for name, version in re.findall(r"(?m)^([\w-]+)==(\S+)", pins)}


def write_stand_ins(folder, core_venv):
    """Write a wheel for each library that ovbench declares, but for pip. Most are empty.

    Yet ovbench runs with them. pydantic's stand-in puts the libraries of `core_venv` on the path, and
    optimum-intel's those of the tests' own environment, from the next start of Python on.
    """
    versions = pinned_versions()
    # ovbench reads their versions too.
    brought_by_optimum = ["optimum", "torch", "openvino", "openvino-tokenizers"]
    files = {
        "pydantic": {"z1_core.pth": str(site_packages(core_venv))},
        "optimum-intel": {"z2_everything.pth": str(site_packages(sys.prefix))},
        "cryptography": _real_files("cryptography") | _real_files("cffi"),
        "distributed": {"distributed/__init__.py": ""},
    }
    declared = [*PROJECT["dependencies"], *(line for lines in EXTRAS.values() for line in lines)]
    for name in {*map(library_name, declared), *brought_by_optimum} - {"pip"}:
        requires = {"optimum-intel": brought_by_optimum, "lm-eval": ["datasets"]}.get(name, ())
        write_wheel(folder, name, versions[name], files.get(name), requires)
    write_wheel(folder, "distributed", UNTESTED_VERSION, files["distributed"])


def _real_files(library):
    files = {}
    for path in metadata.files(library):
        if path.suffix != ".pyc" and not path.parts[0].endswith((".dist-info", "..")):
            files[path.as_posix()] = path.read_binary()
    return files
