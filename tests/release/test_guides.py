"""The guides' commands run, and still print and write what the guides show.

A guide's fenced blocks are taken in their order, in a folder of its own:

    ```sh                      Each line is a command.
    ```python                  It is executed.
    ```toml title=plan.toml    It is saved under that name.
    ```text                    Output of the block before, which must still print the tables' headings.
    ```text keeps="a phrase"   The block before must also still print this phrase.
"""

import contextlib
import re
import shlex
import threading
from pathlib import Path

import pytest

from ovbench.cli.main import main
from ovbench.pipelines.genai.loading import recording_settings
from ovbench.pipelines.text import batching, llm
from ovbench.worker import launch
from tests.features.doctor.damage import copy_of, set_eos
from tests.features.llm_bench.reports import csv_text, one_run
from tests.features.nights import save_night
from tests.features.servers.scripted import Script, serving
from tests.in_process import launch_in_process
from tests.reciting_model import cached_reciter
from tests.release.commands import commands
from tests.release.test_manual import ROOT, blocks, flags, links, text

pytestmark = [pytest.mark.slow, pytest.mark.charts]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
COMMANDS = dict(commands())

# Each further format would cost an export. Other tests export the tiny model as int8 and fp32 anyway.
TINY_WEIGHTS = {"fp32": "int8", "fp16": "fp32", "int4": "int8"}
# A command that has such an option gets this value. Two rounds are the fewest that give an interval.
LEAST_WORK = {"--rounds": "2", "--repeats": "1", "--max-new-tokens": "16", "--requests": "16"}
# A command with one of these options gets only the values beside it.
LEAST_WORK_WITH = {
    "--duration": {"--duration": "1s", "--max-new-tokens": "16"},
    "--thinking": {"--rounds": "2", "--repeats": "1"},
}
# These columns come and go with what the model writes, and with the processor.
OPTIONAL_HEADINGS = {"loops", "in", "KV", "cache"}


@pytest.fixture
def stand_ins(tiny_hf, session_cache):
    """What takes the place of the guides' models, formats and server."""
    reciter = cached_reciter(session_cache)
    with serving(Script(dialect="llama-server", model_path="smol-Q8_0.gguf")) as server:
        yield TINY_WEIGHTS | {
            "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_hf.as_posix(),
            "HuggingFaceTB/SmolLM2-360M-Instruct": reciter.as_posix(),
            "HuggingFaceTB/SmolLM3-3B": reciter.as_posix(),
            "llama-8b": tiny_hf.as_posix(),
            "http://127.0.0.1:8080": server.url,
        }


@pytest.fixture
def _readers_folder(tiny_ir, tmp_path, monkeypatch):
    """Work in a folder with what the guides say that the reader has already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")  # So no table is split in two.
    copy_of(tiny_ir, tmp_path / "smol-int8")
    set_eos(copy_of(tiny_ir, tmp_path / "my-export"), "<|endoftext|>", 0)
    (tmp_path / "old.csv").write_text(csv_text(one_run(inputs=7, outputs=64)), encoding="utf-8")
    for night, tok_s in enumerate([100, 101, 99, 100, 80, 81, 80]):
        save_night(tmp_path / "results", night, tok_s)


@pytest.fixture
def _workers_in_threads(monkeypatch):
    """They use the real runtime, and save the second in which a process would import it."""
    monkeypatch.setattr(launch, "_start", lambda runtime, python: launch_in_process(runtime))
    one_at_a_time = threading.Lock()

    @contextlib.contextmanager
    def recording_alone():
        # Loading redirects the process's stdout, which threads share.
        with one_at_a_time, recording_settings() as settings:
            yield settings

    for module in (llm, batching):
        monkeypatch.setattr(module, "recording_settings", recording_alone)


def with_stand_ins(source, stand_ins):
    """Replace whole names only, so that the folder smol-int4 keeps its name."""
    any_name = "|".join(map(re.escape, stand_ins))
    return re.sub(rf"(?<![\w-])({any_name})\b", lambda name: stand_ins[name[0]], source)


def with_least_work(words):
    """Set the options of LEAST_WORK that the command has."""
    if words[0] == "llm-bench":
        return words  # It has other flags, and measures in one process.
    if words[0] == "compare" and any(word.endswith(".csv") for word in words):
        return words  # Stored results are not measured again.
    values = LEAST_WORK
    for option, other_values in LEAST_WORK_WITH.items():
        if option in words:
            values = other_values
    words = list(words)
    for option, value in values.items():
        if option in words:
            words[words.index(option) + 1] = value
        elif option in flags(COMMANDS[words[0]]):
            words += [option, value]
    return words


def run_command(line, stand_ins, capsys):
    """Return what the command printed."""
    program, *words = shlex.split(line, comments=True)
    if program == "llama-server":
        return ""  # The scripted server is listening in its place.
    assert program == "ovbench"
    words = [with_stand_ins(word, stand_ins) for word in with_least_work(words)]
    exit_code = main([*words, "--debug"])
    printed, progress = capsys.readouterr()

    # A gate may fail on noise, and a model with random weights is never healthy. With --debug, a 1 is such a
    # verdict, since an error is raised instead.
    may_fail = words[0] == "doctor" or "--fail-slower" in words
    assert exit_code in ((0, 1) if may_fail else (0,)), f"{line}\n{progress}\n{printed}"
    assert "case-failed" not in printed, f"{line}\n{printed}"
    return printed


def table_headings(output):
    """Return the words above the rule of each table. Numbers are left out, as in "32-token"."""
    headings = []
    for paragraph in output.split("\n\n"):
        above, rule, _ = paragraph.partition("───")
        if rule:
            headings.append(set(re.findall(r"[A-Za-z]+", above)) - OPTIONAL_HEADINGS)
    return headings


def check_output(shown, phrase, printed):
    assert table_headings(shown) or phrase, f"give this block a phrase that it keeps:\n{shown}"
    for words in table_headings(shown):
        is_printed = any(words <= printed_words for printed_words in table_headings(printed))
        assert is_printed, f"the guide shows\n{shown}\nbut ovbench prints\n{printed}"
    if phrase:
        assert phrase in " ".join(shown.split())
        assert phrase in " ".join(printed.split()), printed


@pytest.mark.usefixtures("_readers_folder", "_workers_in_threads")
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_can_be_followed(guide, stand_ins, capsys):
    printed = ""
    for block in blocks(guide):
        assert block.type != "code_block", "an indented block would not be checked"
        if block.type != "fence":
            continue
        language, *details = shlex.split(block.info)
        detail = dict(pair.split("=", 1) for pair in details)
        if language == "sh":
            lines = block.content.replace("\\\n", "").splitlines()
            printed = "\n".join(run_command(line, stand_ins, capsys) for line in lines)
        elif language == "python":
            exec(with_stand_ins(block.content, stand_ins), {})
            printed = capsys.readouterr().out
        elif language == "text":
            check_output(block.content, detail.get("keeps"), printed)
        else:
            Path(detail["title"]).write_text(with_stand_ins(block.content, stand_ins), encoding="utf-8")

    named_files = re.findall(r"`([\w-]+/[\w/-]+\.\w+)`", text(guide))
    assert [name for name in named_files if not Path(name).is_file()] == []
    shown_pictures = {Path(link).name for link in links(guide) if link.endswith(".png")}
    assert shown_pictures <= {path.name for path in Path().rglob("*.png")}
