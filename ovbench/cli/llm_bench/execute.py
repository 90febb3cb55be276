"""Run the plan, and leave behind what llm_bench would."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.analysis.llm_bench_words import COMMAND, reworded_advice
from ovbench.cli.console import print_text, progress_display
from ovbench.cli.llm_bench.destinations import check_destinations
from ovbench.cli.llm_bench.translate import heading_of, to_plan
from ovbench.cli.show import report_and_show, show_findings
from ovbench.report.llm_bench.files import csv_report, json_report, text_files
from ovbench.report.llm_bench.iterations import Line, report_lines
from ovbench.report.llm_bench.log import log_lines
from ovbench.report.results import analysis_of
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import split_label
from ovbench.worker.launch import GENAI_RUNTIME
from ovbench.workflows.rendering import chat_renderer
from ovbench.workflows.run import execute


def execute_flags(flags: Namespace, runtime: str = GENAI_RUNTIME, words: Sequence[str] = ()) -> int:
    with _errors_in_its_words():
        plan = to_plan(flags)
    check_destinations(flags)
    with progress_display() as progress, _errors_in_its_words():
        results = execute(
            plan,
            out=flags.out,
            resume=flags.resume,
            command=(*COMMAND, *words),
            progress=progress,
            runtime=runtime,
        )
    analysed = analysis_of(results)
    with chat_renderer(analysed.record, split_label(flags.model)[1], runtime) as render:
        lines = report_lines(analysed, heading_of(flags), flags.memory_consumption, render)
    _write_files(flags, lines, results.folder)
    if flags.json:
        report_and_show(results, as_json=True)
    else:
        results.write_report()
        # Scripts read stdout, so it has nothing but llm_bench's lines.
        print_text("\n".join(log_lines(lines)))
        show_findings(analysed.findings, stderr=True)
        print_text(f"\nResults: {results.folder}\nReport:  {results.folder / 'report.html'}", stderr=True)
    return 0 if results.ok else 1


@contextlib.contextmanager
def _errors_in_its_words() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, reworded_advice(error.fix)) from error


def _write_files(flags: Namespace, lines: list[Line], result_folder: Path) -> None:
    if not lines:
        return
    files = {flags.output_dir / name: text for name, text in text_files(lines)} if flags.output_dir else {}
    for file, make in ((flags.report, csv_report), (flags.report_json, json_report)):
        if file:
            files[file] = make(lines)
    for file, text in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8", newline="")
        except OSError as error:
            raise OvbenchError(
                f"cannot write {file}: {error.strerror}.",
                f"Every trial is stored. Repeat the command with --resume --out {result_folder}",
            ) from None
