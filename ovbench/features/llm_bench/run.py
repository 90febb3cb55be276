"""Run the plan, and leave behind what llm_bench would."""

# os.path, since pathlib raises on a name that is too long, such as JSON in place of a file.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH121
import contextlib
import functools
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ovbench.cli.console import print_text, progress_display
from ovbench.cli.show import report_and_show, show_findings
from ovbench.features.llm_bench.importer import import_report
from ovbench.features.llm_bench.inputs import own_workloads
from ovbench.features.llm_bench.iterations import Line, report_lines
from ovbench.features.llm_bench.report import csv_report, json_report, log_lines, text_files
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.features.llm_bench.translate import flags_note, heading_of, to_plan
from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.registry import GENAI_RUNTIME
from ovbench.report.results import Results, analysis_of, read_results
from ovbench.runner.environments import runtime_for
from ovbench.runner.run import RunRequest, open_run
from ovbench.schema.case import Formatting, Message
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import LANGUAGE_KINDS, Kind
from ovbench.schema.plan import split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.store.reader import RUN_FILE, TRIALS_FILE
from ovbench.store.report_files import DERIVED_NAMES
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_ABOUT_WHISPER = (
    "ovbench transcribes without timestamps. llm_bench translates into English, by default with timestamps."
)


def execute_flags(flags: Namespace, runtime: str = GENAI_RUNTIME, words: Sequence[str] = ()) -> int:
    try:
        results = _measure(flags, runtime, words)
    except InputError as error:
        if note := flags_note(error.fix):
            error.add_note(note)
        raise
    analysed = analysis_of(results)
    with _chat_renderer(analysed.record, split_label(flags.model)[1], runtime) as render:
        lines = report_lines(analysed, heading_of(flags), flags.task, flags.memory_consumption, render)
    lines = [line for line in lines if line.figures.iteration <= flags.num_iters]
    _write_files(flags, lines, results.folder)
    if flags.json:
        report_and_show(results, as_json=True)
    else:
        results.write_report()
        # Scripts read stdout, so it has nothing but llm_bench's lines.
        print_text("\n".join(log_lines(lines)))
        show_findings(analysed.findings, stderr=True)
        if note := flags_note(" ".join(f"{one.message} {one.remedy}" for one in analysed.findings)):
            print_text(f"\n{note}", stderr=True)
        print_text(f"\nResults: {results.folder}\nReport:  {results.folder / 'report.html'}", stderr=True)
    return 0 if results.ok else 1


def _measure(flags: Namespace, runtime: str, words: Sequence[str]) -> Results:
    plan = to_plan(flags, _kind_of(flags))
    workloads, kind = own_workloads(flags), TASKS[flags.task].kind
    check_destinations(flags)
    with progress_display() as progress:
        for note in (*flags.notes, *[_ABOUT_WHISPER] * (kind == "speech")):
            progress.note(f"note: {note}")
        if kind in LANGUAGE_KINDS:
            workloads = expand_workloads(plan)
        request = RunRequest(
            plan, flags.out, flags.resume, ("ovbench", "llm-bench", *words), progress, runtime
        )
        with open_run(request, workloads) as run:
            run.prepare()
            shapes = [shape for prepared in run.prepared.cases for shape in prepared.demand.shapes]
            longest = max((shape.input_tokens for shape in shapes), default=0)
            if (limit := getattr(flags, f"{kind}_max_length", None)) is not None and longest > limit:
                raise InputError(
                    f"a text has {longest:,} tokens, and --{kind}_max_length would cut it to {limit:,}.",
                    "Shorten the text, or raise the limit.",
                )
            # llm_bench's figures are of whole iterations, whatever disturbed them.
            run.start_with_schedule(sets_aside=False)
            run.measure()
    return read_results(run.folder)


def _kind_of(flags: Namespace) -> Kind | None:
    """None for a model that is not found. The run says why, after the flags have been checked."""
    to_rerank = flags.task == "text_rerank"
    try:
        return locate(split_label(flags.model)[1], any_kind=True, to_rerank=to_rerank).kind
    except OvbenchError:
        return None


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


def check_destinations(flags: Namespace) -> None:
    written = {
        "-r": flags.report,
        "-rj": flags.report_json,
        "-od": flags.output_dir,
        "--out": flags.out or Path("results"),
    }
    for flag in ("-r", "-rj"):
        if not (file := written[flag]):
            continue
        if os.path.isdir(file):
            raise InputError(f"the report {file} is a folder.", "Give it a file name.")
        for other, place in written.items():
            if other != flag and place and _lies_in(place, file):
                raise InputError(
                    f"{flag} would overwrite {file}, and {other} needs that path too.", "Rename it."
                )
        if _is_input(file, flags):
            raise InputError(f"{flag} would overwrite {file}, which is an input of this run.", "Rename it.")
        _check_place(flag, file, flags.out)
    if flags.output_dir:
        _check_place("-od", flags.output_dir / "file", flags.out)


def _is_input(file: Path, flags: Namespace) -> bool:
    """A model's folder may hold reports too, and an earlier one may be replaced."""
    models = [split_label(flags.model)[1], flags.draft_model, *flags.lora]
    names = [
        *models,
        *(flags.prompt_file or ()),
        *(flags.texts_file or ()),
        flags.media,
        flags.images,
        flags.load_config,
        flags.cb_config,
        flags.sd_generation_config,
    ]
    inputs = [Path(os.path.expanduser(name)) for name in names if name]
    # The files of a model from the Hub's cache are links to another folder.
    inputs += [link for each in inputs if os.path.isdir(each) for link in each.iterdir() if link.is_symlink()]
    if not (os.path.isfile(file) and file.stat().st_size and any(_lies_in(file, each) for each in inputs)):
        return False
    try:
        import_report(file, flags.encoding)
    except InputError:
        return True
    return False


def _check_place(flag: str, file: Path, out: Path | None) -> None:
    real = Path(os.path.realpath(file))
    results = [folder for folder in real.parents if os.path.exists(folder / TRIALS_FILE)]
    for folder in filter(None, [out, *results]):
        for name in (RUN_FILE, TRIALS_FILE, *DERIVED_NAMES):
            if _lies_in(file, folder / name):
                raise InputError(
                    f"{flag} would overwrite {name}, which belongs to the result folder {folder}.",
                    "Choose another name, or a place outside that folder.",
                )
    place = next(path for path in (file, *real.parents) if os.path.exists(path))
    if not os.access(place, os.W_OK) or not (place == file or place.is_dir()):
        raise InputError(f"cannot write to {place}.", "Give -r, -rj and -od a place that can be written.")


def _lies_in(path: Path, place: Path) -> bool:
    """Or is that place, however either is spelled. Some file systems ignore letter case."""
    if os.path.exists(path) and os.path.exists(place) and os.path.samefile(path, place):
        return True
    inner, outer = (Path(os.path.realpath(each).casefold()) for each in (path, place))
    return inner.is_relative_to(outer)


@contextlib.contextmanager
def _chat_renderer(
    record: RunRecord, typed_model: str, runtime: str
) -> Iterator[Callable[[Sequence[Message]], str | None]]:
    """For the first case. The tokenizer is opened on first use; where that fails, the text is unknown."""
    case = next(iter(record.cases.values()))
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened() -> Worker:
            worker = stack.enter_context(Worker(runtime_for([typed_model], runtime)))
            worker.call(
                calls.open_model,
                case,
                materialize(locate(typed_model), case.model.recipe, Progress()).location,
            )
            return worker

        def render(messages: Sequence[Message]) -> str | None:
            try:
                return opened().tokenizer.render(Formatting(), messages)
            except OvbenchError:
                return None

        yield render
