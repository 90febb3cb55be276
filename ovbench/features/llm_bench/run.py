"""Do the work of `ovbench llm-bench`: measure, then write the log and the files that llm_bench would.

`flags` is the parsed command line. The run also leaves an ordinary result folder.
"""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of
from ovbench.cli.console import print_text, progress_display
from ovbench.cli.show import report_and_show, show_findings
from ovbench.features.llm_bench.advice import advice_in_flags, finding_in_flags
from ovbench.features.llm_bench.destinations import check_destinations
from ovbench.features.llm_bench.file_writer import csv_report, json_report, text_files
from ovbench.features.llm_bench.inputs import workloads_beyond_plan
from ovbench.features.llm_bench.iterations import Line, Render, report_lines
from ovbench.features.llm_bench.log_writer import log_lines
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.features.llm_bench.translate import heading_of, to_plan
from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.registry import GENAI_RUNTIME
from ovbench.report.results import Results, analysis_of, read_results
from ovbench.runner.environments import runtime_for
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.schema.case import Formatting, Message
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import LANGUAGE_KINDS, Kind
from ovbench.schema.plan import split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_WHISPER_NOTE = (
    "ovbench transcribes without timestamps. llm_bench translates into English, by default with timestamps."
)


def execute_flags(flags: Namespace, runtime: str = GENAI_RUNTIME, words: Sequence[str] = ()) -> int:
    """Run the command and return its exit code. `words` is the command line as typed, for the record."""
    try:
        measured = _measure(flags, runtime, words)
    except OvbenchError as error:
        error.fix = advice_in_flags(error.fix, flags)
        raise
    analysed = analysis_of(measured)
    findings = [finding_in_flags(finding, flags) for finding in analysed.findings]
    analysed = replace(analysed, findings=findings)
    results = Results(measured.folder, analysed)
    _, model = split_label(flags.model)
    with _chat_renderer(analysed.record, model, runtime) as render:
        lines = report_lines(analysed, heading_of(flags), flags.task, flags.memory_consumption, render)
    # With -n 0, a model that is no language model is still measured once. That line is not reported.
    lines = [line for line in lines if line.figures.iteration <= flags.num_iters]
    _write_files(flags, lines, results.folder)
    if flags.json:
        report_and_show(results, as_json=True)
    else:
        results.write_report()
        _show(lines, analysed, results.folder)
    return 0 if results.ok else 1


def _measure(flags: Namespace, runtime: str, words: Sequence[str]) -> Results:
    plan = to_plan(flags, _model_kind(flags))
    workloads = workloads_beyond_plan(flags)
    kind = TASKS[flags.task].kind
    check_destinations(flags)
    with progress_display() as progress:
        for note in flags.notes:
            progress.note(f"note: {note}")
        if kind == "speech":
            progress.note(f"note: {_WHISPER_NOTE}")
        if kind in LANGUAGE_KINDS:
            workloads = expand_workloads(plan)
        command = ("ovbench", "llm-bench", *words)
        request = RunRequest(plan, flags.out, flags.resume, command, progress, runtime)
        with open_run(request, workloads) as run:
            run.prepare()
            _check_max_length(run, flags, kind)
            # llm_bench reports whole iterations, so no disturbed part of a trial is set aside.
            run.start_with_schedule(sets_aside=False)
            run.measure()
    return read_results(run.folder)


def _model_kind(flags: Namespace) -> Kind | None:
    """Return the kind of the model, or None if it is not found.

    The error is dropped because the run raises it again, after the flags have been checked.
    """
    try:
        _, model = split_label(flags.model)
        return locate(model, any_kind=True, to_rerank=flags.task == "text_rerank").kind
    except OvbenchError:
        return None


def _check_max_length(run: Run, flags: Namespace, kind: Kind) -> None:
    """Refuse a text that llm_bench would cut to --embedding_max_length or --reranking_max_length."""
    limit = getattr(flags, f"{kind}_max_length", None)
    if limit is None:
        return
    longest = 0
    for prepared in run.prepared.cases:
        for shape in prepared.demand.shapes:
            longest = max(longest, shape.input_tokens)
    if longest > limit:
        raise InputError(
            f"a text has {longest:,} tokens, and --{kind}_max_length would cut it to {limit:,}.",
            "Shorten the text, or raise the limit.",
        )


def _write_files(flags: Namespace, lines: list[Line], result_folder: Path) -> None:
    """Write the files that -od, -r and -rj ask for."""
    if not lines:
        return
    contents: dict[Path, str] = {}
    if flags.output_dir:
        for name, text in text_files(lines):
            contents[flags.output_dir / name] = text
    if flags.report:
        contents[flags.report] = csv_report(lines)
    if flags.report_json:
        contents[flags.report_json] = json_report(lines)
    for file, text in contents.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8", newline="")
        except OSError as error:
            raise OvbenchError(
                f"cannot write {file}: {error.strerror}.",
                f"Every trial is stored. Repeat the command with --resume --out {result_folder}",
            ) from None


def _show(lines: list[Line], analysed: Analysed, result_folder: Path) -> None:
    """Print llm_bench's log on stdout, which scripts read, and everything else on stderr."""
    print_text("\n".join(log_lines(lines)))
    for row in analysed.rows:
        if row["acceptance_rate"] is not None:
            rate = metric_of("acceptance_rate").show(row["acceptance_rate"])
            print_text(f"Draft tokens accepted for {row['workload']}: {rate}", stderr=True)
    show_findings(analysed.findings, stderr=True)
    print_text(f"\nResults: {result_folder}\nReport:  {result_folder / 'report.html'}", stderr=True)


@contextlib.contextmanager
def _chat_renderer(record: RunRecord, model: str, runtime: str) -> Iterator[Render]:
    """Provide a function that applies the chat template of the first case, or returns None if that fails.

    A worker with the tokenizer is started on first use, and ends with this context.
    """
    case = next(iter(record.cases.values()))
    with contextlib.ExitStack() as stack:

        @functools.cache
        def open_worker() -> Worker:
            worker = stack.enter_context(Worker(runtime_for([model], runtime)))
            location = materialize(locate(model), case.model.recipe, Progress()).location
            worker.call(calls.open_model, case, location)
            return worker

        def render(messages: Sequence[Message]) -> str | None:
            try:
                return open_worker().tokenizer.render(Formatting(), messages)
            except OvbenchError:
                return None

        yield render
