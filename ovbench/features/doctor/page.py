"""Write a diagnosis as an HTML page to hand over, for `doctor --report`. The template is page.html."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ovbench.features.doctor.fix import Fixed
from ovbench.features.doctor.run import Diagnosis
from ovbench.host.files import write_atomically
from ovbench.host.machine import describe_environment, describe_host
from ovbench.host.privacy import without_home
from ovbench.pipelines.text.repetition import find_loop, loop_in_text
from ovbench.report.page import is_page, page_templates
from ovbench.report.part import OutputSpan
from ovbench.report.provenance import machine_in_words
from ovbench.schema.errors import InputError
from ovbench.schema.text import printable, shell_line
from ovbench.store.writer import disk_errors, timestamp


def check_page_path(path: Path) -> None:
    """Refuse a path that cannot be written to, or that holds anything but an earlier diagnosis.

    This is done before the examination, which takes a while.
    """
    # Unlike Path.is_dir, this never raises an error, such as for a name that is too long.
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):  # noqa: PTH112
        raise InputError(f"cannot write {path}.", "Give --report a file in a folder that you can write to.")
    if os.path.lexists(path) and not is_page(path, "ovbench doctor: "):
        raise InputError(f"{path} would be written over.", "Give --report a new name.")


def write_page(path: Path, diagnosis: Diagnosis, fixed: Fixed | None, command: Sequence[str]) -> None:
    """Write the page. `fixed` is the repaired copy of --fix, and `command` is the command line as typed."""
    versions = describe_environment(()).versions
    facts = {
        "Date": timestamp()[:10],
        "Machine": machine_in_words(describe_host()),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "Command": shell_line(command),
    }
    template_text = files("ovbench.features.doctor").joinpath("page.html").read_text(encoding="utf-8")
    template = page_templates().from_string(template_text)
    page = template.render(
        diagnosis=diagnosis,
        cause=diagnosis.root_cause,
        fixed=fixed,
        facts=facts,
        looping=_looping_texts(diagnosis),
        pieces=_split_at_loop,
    )
    with disk_errors(path):
        write_atomically(path, printable(without_home(page)))


def _looping_texts(diagnosis: Diagnosis) -> set[str]:
    """Collect the texts of the answers and experiments that loop, for the page to highlight."""
    texts = {answer.shown for answer in diagnosis.answers if answer.loop_period}
    for experiment in diagnosis.experiments:
        for text in (experiment.before, experiment.after):
            # An experiment keeps only its texts, so their words have to show the loop.
            if find_loop(text.split()):
                texts.add(text)
    return texts


def _split_at_loop(text: str, loops: bool) -> list[OutputSpan]:
    """Split a text that `loops` into its plain start and the marked loop. Any other stays one piece."""
    loop = loop_in_text(text) if loops else None
    if not loop:
        return [OutputSpan(text or "(no text)", marks=())]
    return [OutputSpan(text[: loop.start], marks=()), OutputSpan(text[loop.start :], marks=("loop",))]
