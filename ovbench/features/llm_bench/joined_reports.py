"""Split the lines of llm_bench's reports into runs, where a user has joined several reports into one file.

A line (`Iteration`) is one generation or one turn of a chat, and a run is the lines that one process wrote.
Only the first line of a run has a load time (`compile_time`), and a run counts the iterations of each prompt
upwards. The user may also have sorted the lines in a spreadsheet.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ovbench.features.llm_bench.formats import Iteration, Run, iso_time
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN


def split_into_runs(lines: Iterable[Iteration], path: Path) -> list[Run]:
    """Split the lines into runs, and drop any line that repeats another.

    The runs are in the order in which they ran, as far as that is known, since the first is the baseline.
    """
    lines_by_settings: dict[tuple[object, ...], list[Iteration]] = defaultdict(list)
    for line in dict.fromkeys(lines):
        settings = (line.model, line.framework, line.device, line.precision, line.batch_size, line.num_beams)
        lines_by_settings[settings].append(line)
    runs = []
    for alike_lines in lines_by_settings.values():
        for run in _split_alike_lines(alike_lines, path):
            runs.append(sorted(run, key=_running_order))
    return sorted(runs, key=lambda run: iso_time(run[0].start))


def _split_alike_lines(lines: list[Iteration], path: Path) -> list[Run]:
    """Split lines that have the same settings: by their start times, or else by their order in the file."""
    load_count = sum(1 for line in lines if line.compile_time)
    distinct_iterations = {(_prompt_key(line), line.iteration) for line in lines}
    if load_count <= 1 and len(distinct_iterations) == len(lines):
        return [lines]

    if all(iso_time(line.start) != UNKNOWN for line in lines):
        runs = _consecutive_runs(sorted(lines, key=_running_order))
        if runs and load_count in (0, len(runs)):
            return runs

    # Runs on several machines overlap in time. Their load times show where each begins in the file.
    runs = _consecutive_runs(lines)
    if runs and len(runs) == load_count:
        return runs
    raise InputError(
        f"{path} joins several runs of {excerpt(lines[0].model)}, and which row belongs to which cannot be "
        "told: rows were sorted or edited, and their start times do not settle it.",
        "Join the reports again, as llm_bench wrote them.",
    )


def _consecutive_runs(lines: Sequence[Iteration]) -> list[Run]:
    """Cut the lines wherever a model is loaded, or the count of a prompt's iterations starts again.

    Return an empty list unless every prompt of every run starts at the same first iteration.
    """
    first_iteration = min(line.iteration for line in lines)
    runs: list[Run] = []
    latest_iterations: dict[object, int] = {}
    for line in lines:
        prompt = _prompt_key(line)
        starts_again = prompt in latest_iterations and line.iteration <= latest_iterations[prompt]
        if not runs or line.compile_time or starts_again:
            runs.append([])
            latest_iterations = {}
        if prompt not in latest_iterations and line.iteration != first_iteration:
            return []
        latest_iterations[prompt] = line.iteration
        runs[-1].append(line)
    return runs


def _prompt_key(line: Iteration) -> tuple[int | None, ...]:
    """Return a key that is equal for the lines of one prompt, or of one turn of a chat."""
    # Two prompt files both count from 0, so only the input length tells their prompts apart. In a chat the
    # length is of no use, since that of a turn may vary between iterations.
    length = line.input_size if line.chat_idx is None else None
    return line.chat_idx, line.prompt_idx, length


def _running_order(line: Iteration) -> tuple[str, int, bool, int, int]:
    """Return a key that sorts lines by start time. The rest breaks ties, as between the turns of a chat."""
    is_after_loading = not line.compile_time
    return iso_time(line.start), line.iteration, is_after_loading, line.chat_idx or 0, line.prompt_idx
