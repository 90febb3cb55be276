"""ovbench as a user gets it: from a wheel, a git address or a clone, by pip, pipx, uv or start.py.

The real libraries are installed once, into `core`. Where the installer is under test, stand-ins will do.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from ovbench.models import overlay
from ovbench.schema.text import shell_line
from tests.commands import ROOT
from tests.release.installed import (
    EXTRAS,
    PIPX,
    PROJECT,
    UNTESTED_VERSION,
    UV,
    Installed,
    library_name,
    link_or_copy,
    pinned_versions,
    site_packages,
    write_stand_ins,
)
from tests.tiny_models import SMOL
from tests.wheels import write_wheel

PIP = (sys.executable, "-m", "pip")
BRIEF = ("-p", "Hi", "--max-new-tokens", 8, "--repeats", 1, "--rounds", 1)
# Each is pinned by, or has to suit, a library that we declare.
BROUGHT_ALONG = {
    "openvino",
    "openvino-tokenizers",
    "pydantic-core",
    "pyyaml",
    "optimum",
    "torch",
    "dask",
    "safetensors",
    "packaging",
}


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    installed = Installed(tmp_path_factory.mktemp("installed"))
    # With no option, it makes the sdist, and the wheel from that.
    installed.run(UV, "build", "--python", sys.executable, "--out-dir", "dist", ROOT)
    installed.run(UV, "venv", "--python", sys.executable, "venv")
    pinned = ("--constraint", ROOT / "constraints.txt")
    wheel = built(installed, "*.whl")
    installed.borrow(installed.resolve(f"ovbench @ {wheel.as_uri()}", *pinned))
    installed.run(UV, "pip", "install", "--python", "venv", *pinned, wheel)
    return installed


def built(core, pattern):
    (path,) = (core.folder / "dist").glob(pattern)
    return path


@pytest.fixture(scope="module")
def stand_ins(core):
    folder = core.folder / "stand-ins"
    # These are real, since they do the building and installing.
    core.run(*PIP, "download", "--dest", folder, "pip", "hatchling", "editables")
    write_stand_ins(folder, core.venv)
    return folder


@pytest.fixture(scope="module")
def clone(core):
    """A git repository with all that it takes to install, under a path with a space."""
    folder = core.folder / "my clone"
    for name in ("ovbench", "prompts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "README.md", "start.py"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.invalid")
    core.run(*git, "init", "--initial-branch", "trunk")
    core.run(*git, "add", "--all")
    core.run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "All")
    return folder


@pytest.fixture
def sources(core, clone, tmp_path):
    # Older pip needs the host.
    address = clone.as_uri().replace("file://", "git+file://localhost", 1)
    return {"wheel": shutil.copy(built(core, "*.whl"), tmp_path), "git": f"ovbench @ {address}@trunk"}


@pytest.fixture
def user(stand_ins, tmp_path):
    installed = Installed(tmp_path, "my venv")
    installed.use_only(stand_ins)
    return installed


def files(folder):
    found = (
        path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_the_wheel_holds_the_package_and_the_prompts_and_no_more(core):
    with zipfile.ZipFile(built(core, "*.whl")) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    prompts = {name.replace("prompts/", "ovbench/inputs/builtin/") for name in files("prompts")}
    assert held == files("ovbench") | prompts


def test_the_sdist_can_be_tested_and_read(core):
    with tarfile.open(built(core, "*.tar.gz")) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    wanted = {"start.py", "constraints.txt", "README.md", "CONTRIBUTING.md"}
    assert wanted.union(*map(files, ("tests", "docs", "benchmarks", "results/example"))) - held == set()


def test_the_core_has_no_torch(core):
    names = core.versions().keys()
    assert "ovbench" in names
    assert not names & {"torch", "transformers", "optimum", "lm-eval", "distributed"}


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
    before = core.versions()
    said = core.call("ovbench", *words[extra], exit_code=2).stderr
    assert "uv pip install --python" in said
    assert str(core.programs) in said
    assert shell_line(sorted(EXTRAS[extra])) in said
    assert core.versions() == before


def test_the_core_without_constraints(core, tiny_ir, tmp_path):
    installed = Installed(tmp_path)
    installed.variables["UV_CACHE_DIR"] = core.variables["UV_CACHE_DIR"]
    shutil.copytree(core.venv, installed.venv, symlinks=True, copy_function=link_or_copy)
    upgrade = ("--upgrade", "--reinstall-package", "ovbench", built(core, "*.whl"))
    installed.run(UV, "pip", "install", "--python", "venv", *upgrade)
    assert str(installed.venv) in installed.call("ovbench", "fleet", "scheduler", exit_code=2).stderr
    # The Hub is asked first, so this refusal shows that the model was found there.
    assert (
        "exporter is not installed" in installed.call("ovbench", "run", SMOL, "--dry-run", exit_code=2).stderr
    )
    ran = installed.json("run", tiny_ir, *BRIEF)
    assert [row["output_tokens"] for row in ran["rows"]] == [8, 8]


def test_the_extras_without_constraints(core, tiny_hf, tmp_path):
    """What a user gets today. Only libraries that differ from the tests' own are installed."""
    installed = Installed(tmp_path)
    installed.variables["UV_CACHE_DIR"] = core.variables["UV_CACHE_DIR"]
    venv.create(installed.venv, symlinks=os.name != "nt")
    (site_packages(installed.venv) / "below.pth").write_text(str(site_packages(sys.prefix)), encoding="utf-8")
    wheel = built(core, "*.whl")
    # A machine may hold pip to the torch that it has on its disk.
    caps = re.findall(r"\.constraint='(.*)'", installed.run(*PIP, "config", "list").stdout)
    options = [f"--constraint={file}" for file in caps]
    requirement = f"ovbench[export,eval,fleet] @ {wheel.as_uri()}"
    newest = installed.resolve(requirement, "--no-build-isolation", *options)
    own = {library_name(library.name): library.version for library in metadata.distributions()}
    others = [f"{name}=={version}" for name, version in newest.items() if own.get(name) != version]
    installed.run(UV, "pip", "install", "--python", "venv", "--no-deps", wheel, *others)
    scoring = ("--reference", tiny_hf, "--limit", 1, "--window", 128)
    (row,) = installed.json("quality", tiny_hf, "--weights", "int4", "--compression", "gptq", *scoring)[
        "rows"
    ]
    assert row["compression"] == "gptq"
    assert 0 < row["kl_mean"] < 0.01


def follow_the_advice_for_a_fleet(user):
    """Return the words of the command that ovbench gave."""
    said = user.call("ovbench", "fleet", "certificates", "keys", exit_code=2).stderr
    assert "distributed" not in user.versions()
    words = user.paste(said)
    user.call("ovbench", "fleet", "certificates", "keys")
    assert user.versions()["distributed"] == UNTESTED_VERSION
    return words


def follow_the_advice_for(user, extra):
    script = f"from ovbench.host.installer import install_hint; print(install_hint({extra!r}))"
    return user.paste(user.call("python", "-c", script).stdout)


def test_under_pip(user, sources):
    venv.create(user.venv, symlinks=os.name != "nt")
    user.run(*PIP, "--python", user.venv, "install", "--no-compile", sources["git"])
    assert follow_the_advice_for_a_fleet(user)[1:4] == ["-m", "pip", "install"]


def test_under_pipx_with_pip_and_a_suffix(user, sources):
    user.run(PIPX, "install", "--backend", "pip", "--suffix=-next", sources["wheel"])
    user.venv = user.folder / "pipx home" / "venvs" / "ovbench-next"
    assert follow_the_advice_for_a_fleet(user)[:2] == ["pipx", "inject"]


def test_under_pipx_with_uv_the_extra_outlasts_a_reinstall(user, sources):
    user.run(PIPX, "install", "--backend", "uv", sources["git"])
    user.venv = user.folder / "pipx home" / "venvs" / "ovbench"
    # As if another extra had brought it along.
    user.run(UV, "pip", "install", "--python", user.venv, "cryptography")
    follow_the_advice_for_a_fleet(user)
    user.run(PIPX, "reinstall", "ovbench")
    assert "distributed" in user.versions()


def install_as_uv_tool(user, *words):
    user.run(UV, "tool", "install", "--python", sys.executable, *words)
    user.venv = user.folder / "uv tools" / "ovbench"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_as_a_uv_tool_nothing_is_lost_by_the_advice_or_an_upgrade(user, sources, source):
    install_as_uv_tool(user, sources[source], "--with", "soundfile>=0.1")
    follow_the_advice_for(user, "eval")
    words = follow_the_advice_for_a_fleet(user)
    assert words[:3] == ["uv", "tool", "install"]
    assert words[-3].startswith("ovbench[eval,fleet] @ ")
    assert words[-3].endswith({"wheel": ".whl", "git": "@trunk"}[source])
    assert words[-2:] == ["--with", "soundfile>=0.1"]
    user.run(UV, "tool", "upgrade", "--reinstall", "ovbench")
    assert {"distributed", "lm-eval", "soundfile"} <= user.versions().keys()


def test_an_editable_uv_tool_stays_so_and_its_constraints_are_not_dropped_silently(user, clone):
    install_as_uv_tool(user, "--editable", clone, "--constraints", ROOT / "constraints.txt")
    said = user.call("ovbench", "fleet", "scheduler", exit_code=2).stderr
    assert f"or uv forgets them. They are in {user.venv / 'uv-receipt.toml'}" in said
    user.paste(said)
    assert str(clone) in user.call("python", "-c", "import ovbench; print(ovbench.__file__)").stdout


def test_a_uv_tool_whose_wheel_is_gone_still_gets_its_extra(user, sources):
    install_as_uv_tool(user, sources["wheel"])
    Path(sources["wheel"]).unlink()
    assert follow_the_advice_for_a_fleet(user)[:3] == ["uv", "pip", "install"]


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_in_an_environment_of_uv_with_or_without_uv_on_path(user, sources, installer):
    user.run(UV, "venv", "--python", sys.executable, user.venv)
    user.run(UV, "pip", "install", "--python", user.venv, sources["wheel"])
    if installer == "pip":
        user.variables["PATH"] = str(user.programs)
    assert (follow_the_advice_for_a_fleet(user)[0] == "uv") == (installer == "uv")

    wheels = user.folder / "overlay wheels"
    wheels.mkdir()
    user.use_only(wheels)
    if installer == "uv":
        # Only uv knows where the wheels are.
        del user.variables["PIP_FIND_LINKS"]
    script = "from ovbench.models import overlay as o; print(o.install('4.55.4', 'glm', o.Progress()))"
    refusal = user.call("python", "-c", script, exit_code=1).stderr
    assert re.search(rf"(?s){installer} could not install it:\n.*transformers.*Run this where", refusal)
    for pin in overlay.pins("4.55.4"):
        name, version = pin.split("==")
        write_wheel(wheels, name, version, {f"{name}/__init__.py": ""})
    before = user.versions()
    folder = user.call("python", "-c", script).stdout.strip()
    assert Path(folder, "transformers", "__init__.py").is_file()
    assert user.versions() == before


def test_start_installs_each_part_once_and_when_it_is_needed(user, clone, stand_ins, tiny_hf, tiny_ir):
    root = shutil.copytree(clone, user.folder / "a clone")
    user.venv = root / ".venv"
    start = (sys.executable, root / "start.py")
    nowhere = (user.folder / "nowhere").as_uri()

    def installed_parts():
        names = {"pydantic": "core", "optimum-intel": "export", "lm-eval": "eval", "distributed": "fleet"}
        names |= {"mypy": "lint", "pytest": "dev"}
        return {part for library, part in names.items() if library in user.versions()}

    # Two at once, as a fleet's scheduler and host may be. One installs, and the other waits.
    command = [*start, "run", tiny_hf, "--dry-run"]
    options = {"env": user.variables, "cwd": user.folder, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*start, "--version"], stdout=subprocess.DEVNULL, **options) as other:
        said = user.run(*command).stderr + other.stderr.read()
    assert other.returncode == 0
    assert said.count("Installing") == 1
    assert installed_parts() == {"core"}

    # An extra that cannot be installed is refused with pip's reason, and does not hold up the core.
    user.variables["PIP_FIND_LINKS"] = nowhere
    said = user.run(*start, "fleet", "certificates", "keys", exit_code=2).stderr
    assert "the fleet extra could not be installed" in said
    assert "cryptography>=43" in said
    # Nor does an export that is in the cache need the exporter.
    shutil.copytree(tiny_ir, user.folder / "cache" / "exports" / tiny_ir.name)
    assert "Installing" not in user.run(*start, "export", tiny_hf).stderr
    user.variables["PIP_FIND_LINKS"] = stand_ins.as_uri()

    # The command of the activated environment installs too, and goes on to use the libraries.
    user.call("ovbench", "fleet", "certificates", "keys")
    assert installed_parts() == {"core", "fleet"}
    assert user.versions()["distributed"] == pinned_versions()["distributed"]

    done = user.run(*start, "export", tiny_hf, "--weights", "fp32", "--json")
    assert done.stderr.count("Installing the export extra") == 1
    assert "fp32" in json.dumps(json.loads(done.stdout))
    assert len(list(user.folder.glob("cache/exports/*-fp32-*/openvino_model.xml"))) == 1
    assert installed_parts() == {"core", "fleet", "export"}
    assert user.run(*start, "install", "export").stderr == ""

    # New tested versions reach the extras that are there, and bring no other.
    constraints = root / "constraints.txt"
    pins = re.sub(r"distributed==.*", f"distributed=={UNTESTED_VERSION}", constraints.read_text("utf-8"))
    constraints.write_text(pins, encoding="utf-8")
    user.run(*start, "--version")
    assert user.versions()["distributed"] == UNTESTED_VERSION
    assert installed_parts() == {"core", "fleet", "export"}

    assert "there is no extra" in user.run(*start, "install", "exprot", exit_code=2).stderr
    user.run(*start, "test", "--version")
    stamps = {stamp.name for stamp in (user.venv / "installed-by-start").iterdir()}
    assert stamps == {"core", *EXTRAS}


def test_start_is_not_misled_by_the_shell_the_folder_or_an_earlier_try(user, clone, core):
    root = shutil.copytree(clone, user.folder / "a clone")
    user.venv = root / ".venv"
    start = (sys.executable, root / "start.py")
    elsewhere = user.folder / "elsewhere"

    # uv makes an environment without pip, and a killed pip leaves a record without its library.
    user.run(UV, "venv", "--python", sys.executable, user.venv)
    version = pinned_versions()["pydantic"]
    record = site_packages(user.venv) / f"pydantic-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: pydantic\nVersion: {version}\n", "utf-8")
    # OpenVINO's setupvars.sh sets PYTHONPATH, and only for one shell.
    shell = {"PYTHONPATH": str(site_packages(core.venv)), "PIP_USER": "1", "PIP_TARGET": str(elsewhere)}
    subprocess.run([*start, "install"], env=user.variables | shell, check=True)
    assert "openvino-genai" in user.versions()
    assert not elsewhere.exists()

    (user.folder / "cyclopts.py").write_text("raise SystemExit(9)", encoding="utf-8")
    assert "Installing" not in user.run(*start, "--version").stderr

    # The Python that made it is gone.
    python = user.programs / "python"
    python.unlink()
    python.symlink_to(user.folder / "removed")
    assert "Installing" in user.run(*start, "--version").stderr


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
    # pyproject.toml explains three. The last two convert SentencePiece tokenizers, such as ChatGLM3's.
    assert declared - needed == {"openvino-telemetry", "pip", "pytablewriter", "sentencepiece", "protobuf"}


def test_no_message_takes_pip_for_granted():
    files = (ROOT / "ovbench").rglob("*.py")
    assert [file.name for file in files if b"pip install" in file.read_bytes()] == ["installer.py"]
