"""ovbench as a user gets it: a wheel built from the sdist, in a new environment outside the checkout."""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from ovbench.schema.text import shell_line
from tests.tiny_models import SMOL

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
PIP_INSTALL = ("python", "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt")
# Each is pinned by, or has to suit, a library that we declare.
BROUGHT_ALONG = {
    "datasets",
    "openvino",
    "openvino-tokenizers",
    "pydantic-core",
    "optimum",
    "torch",
    "dask",
    "safetensors",
    "packaging",
}


class Installed:
    def __init__(self, folder):
        self.folder = folder
        self.programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")

    def call(self, program, *words, exit_code=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [self.programs / program, *map(str, words)],
            cwd=self.folder,
            env=environment | {"OVBENCH_CACHE": str(self.folder / "cache")},
            capture_output=True,
            encoding="utf-8",
            timeout=1800,
            check=False,
        )
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self.call("ovbench", *words, "--json", **options).stdout)

    def built(self, pattern):
        (path,) = (self.folder / "dist").glob(pattern)
        return path


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    installed = Installed(tmp_path_factory.mktemp("installed"))
    venv.create(installed.folder / "venv", with_pip=True, symlinks=os.name != "nt")
    installed.call(*PIP_INSTALL, "build")
    # With no option, it makes the sdist, and the wheel from that.
    installed.call("python", "-m", "build", "--outdir", "dist", ROOT)
    installed.call(*PIP_INSTALL, installed.built("*.whl"))
    return installed


def files(folder):
    found = (
        path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_the_wheel_holds_the_package_and_the_prompts_and_no_more(core):
    with zipfile.ZipFile(core.built("*.whl")) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    prompts = {name.replace("prompts/", "ovbench/inputs/builtin/") for name in files("prompts")}
    assert held == files("ovbench") | prompts


def test_the_sdist_can_be_tested_and_read(core):
    with tarfile.open(core.built("*.tar.gz")) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    wanted = {"start.py", "constraints.txt", "README.md", "CONTRIBUTING.md"}
    assert wanted.union(*map(files, ("tests", "docs", "benchmarks", "results/example"))) - held == set()


def test_the_core_has_no_torch(core):
    listed = json.loads(core.call("python", "-m", "pip", "list", "--format", "json").stdout)
    names = {library["name"] for library in listed}
    assert "ovbench" in names
    assert not names & {"torch", "transformers", "optimum", "lm_eval", "distributed"}


def test_the_core_runs_reports_and_compares(core, tiny_ir):
    ran = core.json("run", tiny_ir, "--max-new-tokens", 8, "--repeats", 1, "--rounds", 2, "--out", "r")
    fixed = {row["prompt_id"]: row["output_tokens"] for row in ran["rows"] if row["mode"] == "fixed"}
    assert fixed == {"capital": 8, "author": 8, "story": 8}

    assert core.json("report", "r")["rows"] == ran["rows"]
    assert all((core.folder / "r" / name).stat().st_size for name in ("report.html", "summary.xlsx"))

    brief = ("-p", "Hello", "--mode", "fixed", "--max-new-tokens", 8, "--repeats", 1, "--rounds", 2)
    compared = core.json("compare", f"a={tiny_ir}", f"b={tiny_ir}", *brief)
    assert {(one["metric"], one["b_rounds"]) for one in compared["comparisons"]} == {
        ("decode_tok_s", 2),
        ("ttft_ms", 2),
    }


def test_the_cores_doctor_sees_that_the_weights_are_random(core, tiny_ir):
    diagnosis = core.json("doctor", tiny_ir, exit_code=1)
    assert diagnosis["findings"][0]["code"] == "broken-weights"
    assert {check["name"]: check["status"] for check in diagnosis["checks"]}["tokenizer"] == "passed"


@pytest.mark.parametrize("extra", ["export", "eval", "fleet"])
def test_a_missing_extra_gives_a_command_that_needs_no_clone(core, tiny_hf, tiny_ir, extra):
    words = {
        "export": ["run", tiny_hf],
        "eval": ["quality", tiny_ir, "--tasks", "piqa"],
        "fleet": ["fleet", "certificates", "keys"],
    }
    said = core.call("ovbench", *words[extra], exit_code=2).stderr
    assert shell_line(["-m", "pip", "install", *sorted(EXTRAS[extra])]) in said
    assert str(core.programs) in said


def newest(folder, below, requirement):
    """What pip gives a user today. Only libraries that are newer than those in `below` are installed."""
    installed = Installed(folder)
    venv.create(folder / "venv", with_pip=True, symlinks=os.name != "nt")
    (site_packages(folder / "venv") / "below.pth").write_text(str(site_packages(below)), encoding="utf-8")
    pip = ("python", "-m", "pip", "install", "--no-compile")
    installed.call(*pip, "--force-reinstall", "--no-deps", requirement.partition("[")[0])
    installed.call(*pip, "--upgrade", "--upgrade-strategy", "eager", requirement)
    return installed


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def test_the_core_without_constraints(core, tiny_ir, tmp_path):
    installed = newest(tmp_path, core.folder / "venv", str(core.built("*.whl")))
    # The Hub is asked first, so this refusal shows that the model was found there.
    assert (
        "exporter is not installed" in installed.call("ovbench", "run", SMOL, "--dry-run", exit_code=2).stderr
    )
    ran = installed.json("run", tiny_ir, "-p", "Hi", "--max-new-tokens", 8, "--repeats", 1, "--rounds", 1)
    assert [row["output_tokens"] for row in ran["rows"]] == [8, 8]


def test_the_extras_without_constraints(core, tiny_hf, tmp_path):
    installed = newest(tmp_path, sys.prefix, f"{core.built('*.whl')}[export,eval,fleet]")
    scoring = ("--reference", tiny_hf, "--limit", 1, "--window", 128)
    (row,) = installed.json("quality", tiny_hf, "--weights", "int4", "--compression", "gptq", *scoring)[
        "rows"
    ]
    assert row["compression"] == "gptq"
    assert 0 < row["kl_mean"] < 0.01


def library_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_what_is_imported_and_what_is_declared_agree():
    imported = set()
    for path in (ROOT / "ovbench").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                )
                imported |= {name.partition(".")[0] for name in names}
    homes = metadata.packages_distributions()
    needed = {
        library_name(home)
        for name in imported - {*sys.stdlib_module_names, "ovbench"}
        for home in homes[name]
    }
    declared = set(
        map(library_name, (*PROJECT["dependencies"], *EXTRAS["export"], *EXTRAS["eval"], *EXTRAS["fleet"]))
    )
    assert needed - declared <= BROUGHT_ALONG
    # The other two convert SentencePiece tokenizers, such as ChatGLM3's.
    assert declared - needed == {"openvino-telemetry", "sentencepiece", "protobuf"}
