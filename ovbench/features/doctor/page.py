"""A diagnosis as a page to hand over."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ovbench.features.doctor.run import Diagnosis, Fixed
from ovbench.host.files import write_atomically
from ovbench.host.machine import describe_environment, describe_host
from ovbench.host.privacy import without_home
from ovbench.pipelines.text.repetition import find_loop, loop_in_text
from ovbench.report.page import is_page, page_templates
from ovbench.report.part import Piece
from ovbench.report.provenance import machine_in_words
from ovbench.schema.errors import InputError
from ovbench.schema.text import printable, shell_line
from ovbench.store.writer import disk_errors, timestamp


def check_place(path: Path) -> None:
    """Before the examination, which takes a while. Only an earlier diagnosis is written over."""
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):  # noqa: PTH112
        raise InputError(f"cannot write {path}.", "Give --report a file in a folder that you can write to.")
    if os.path.lexists(path) and not is_page(path, "ovbench doctor: "):
        raise InputError(f"{path} would be written over.", "Give --report a new name.")


def write_page(path: Path, diagnosis: Diagnosis, fixed: Fixed | None, command: Sequence[str]) -> None:
    versions = describe_environment(()).versions
    facts = {
        "Date": timestamp()[:10],
        "Machine": machine_in_words(describe_host()),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "Command": shell_line(command),
    }
    template = files("ovbench.features.doctor").joinpath("page.html").read_text(encoding="utf-8")
    page = (
        page_templates()
        .from_string(template)
        .render(
            diagnosis=diagnosis,
            cause=diagnosis.root_cause,
            fixed=fixed,
            facts=facts,
            looping=_looping_texts(diagnosis),
            pieces=_pieces,
        )
    )
    with disk_errors(path):
        write_atomically(path, printable(without_home(page)))


def _looping_texts(diagnosis: Diagnosis) -> set[str]:
    texts = {answer.shown for answer in diagnosis.answers if answer.loop_period}
    for experiment in diagnosis.experiments:
        # An experiment keeps only its texts, so their words have to show the loop.
        texts.update(text for text in (experiment.before, experiment.after) if find_loop(text.split()))
    return texts


def _pieces(text: str, loops: bool) -> list[Piece]:
    if loops and (loop := loop_in_text(text)):
        return [Piece(text[: loop.start], ()), Piece(text[loop.start :], ("loop",))]
    return [Piece(text or "(no text)", ())]
