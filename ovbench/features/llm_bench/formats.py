"""One line of an llm_bench report, for reading such reports and for writing them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt

from ovbench.features.llm_bench.entries import iso_time
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN

CSV_COLUMNS = {
    "generation_time": "generation_time(s)",
    "latency": "latency(ms)",
    "first_latency": "1st_latency(ms)",
    "second_avg_latency": "2nd_avg_latency(ms)",
    "first_infer_latency": "1st_infer_latency(ms)",
    "second_infer_avg_latency": "2nd_infer_avg_latency(ms)",
    "compile_time": "pretrain_time(s)",
    "max_rss_mem": "max_rss_mem(MiB)",
    "max_increase_rss_mem": "max_increase_rss_mem(MiB)",
    "initial_rss_mem": "initial_rss_mem(MiB)",
    "compile_max_rss_mem": "compile_max_rss_mem(MiB)",
    "compile_max_increase_rss_mem": "compile_max_increase_rss_mem(MiB)",
}
"""The fields of an Iteration whose column has another name."""
Size = Annotated[int, Field(ge=0, lt=2**50)]
Width = Annotated[int, Field(gt=0, lt=2**31)]
# A time that is next to nothing would give a speed without end.
Time = Annotated[float, Field(ge=0, lt=1e12), AfterValidator(lambda time: time if time > 1e-12 else 0.0)]


class Iteration(Frozen):
    """A field has the name of its key in the JSON report. Times are in ms unless they say otherwise."""

    iteration: NonNegativeInt
    """0 is the warm-up."""
    model: str
    framework: str = ""
    device: str
    precision: str = ""
    """The name of a folder on the model's path."""
    num_beams: Width = 1
    batch_size: Width
    prompt_idx: NonNegativeInt
    """In a chat, the turn."""
    chat_idx: NonNegativeInt | None = None

    input_size: Size
    """Over the whole batch. In a chat, only what this turn added."""
    output_size: Size
    """Over the whole batch."""
    infer_count: Size | None = None
    generation_time: Time
    """In seconds."""
    latency: Time | None = None
    first_latency: Time | None = None
    """In a chat, divided by `input_size`, as is `first_infer_latency`."""
    second_avg_latency: Time | None = None
    first_infer_latency: Time | None = None
    second_infer_avg_latency: Time | None = None
    tokenization_time: Time | None = None
    detokenization_time: Time | None = None
    result_md5: tuple[str, ...] = ()
    start: str = ""
    end: str = ""
    max_rss_mem: NonNegativeFloat | None = None
    max_increase_rss_mem: NonNegativeFloat | None = None

    compile_time: Time | None = None
    """In seconds. It and the rest stand only in the first line of a process."""
    initial_rss_mem: NonNegativeFloat | None = None
    compile_max_rss_mem: NonNegativeFloat | None = None
    compile_max_increase_rss_mem: NonNegativeFloat | None = None

    @property
    def outputs(self) -> float:
        """The tokens of one sequence."""
        return self.output_size / self.batch_size

    @property
    def steps(self) -> float:
        """With prompt lookup, `infer_count` is the number of steps. In a batch it is far more."""
        return min(self.infer_count or self.outputs, self.outputs)


Run = list[Iteration]
"""The lines of one process."""


def split_into_runs(lines: Iterable[Iteration], path: Path) -> list[Run]:
    """In the order in which they ran, as far as that is known, since the first case is the baseline."""
    alike: dict[tuple[object, ...], list[Iteration]] = defaultdict(list)
    for line in dict.fromkeys(lines):
        settings = (line.model, line.framework, line.device, line.precision, line.batch_size, line.num_beams)
        alike[settings].append(line)
    runs = [sorted(run, key=_moment) for own in alike.values() for run in _runs(own, path)]
    return sorted(runs, key=lambda run: iso_time(run[0].start))


def _runs(lines: Run, path: Path) -> list[Run]:
    loads = sum(bool(line.compile_time) for line in lines)
    if loads <= 1 and len({(_question(line), line.iteration) for line in lines}) == len(lines):
        return [lines]
    dated = all(iso_time(line.start) != UNKNOWN for line in lines)
    if dated and (runs := _one_after_another(sorted(lines, key=_moment))) and loads in (0, len(runs)):
        return runs
    # Runs on several machines overlap in time. Their load times show where each begins in the file.
    if len(runs := _one_after_another(lines)) == loads > 0:
        return runs
    raise InputError(
        f"{path} joins several runs of {excerpt(lines[0].model)}, and which row belongs to which cannot be "
        "told: rows were sorted or edited, and their start times do not settle it.",
        "Join the reports again, as llm_bench wrote them.",
    )


def _one_after_another(lines: Sequence[Iteration]) -> list[Run]:
    """Empty unless each run counts every prompt's iterations up from the same first one."""
    first = min(line.iteration for line in lines)
    runs: list[Run] = []
    reached: dict[object, int] = {}
    for line in lines:
        question = _question(line)
        if not runs or line.compile_time or line.iteration <= reached.get(question, -1):
            runs.append([])
            reached = {}
        if question not in reached and line.iteration != first:
            return []
        reached[question] = line.iteration
        runs[-1].append(line)
    return runs


def _question(line: Iteration) -> tuple[int | None, ...]:
    # Only its length tells the first prompts of two files apart. That of a chat's turn may vary.
    return line.chat_idx, line.prompt_idx, line.input_size if line.chat_idx is None else None


def _moment(line: Iteration) -> tuple[str, int, bool, int, int]:
    # The turns of a chat have one start.
    return iso_time(line.start), line.iteration, not line.compile_time, line.chat_idx or 0, line.prompt_idx
