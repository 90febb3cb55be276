"""Which process each line of a CSV came from, where reports were joined and perhaps sorted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.imported import UNKNOWN
from ovbench.schema.llm_bench import Iteration
from ovbench.schema.text import excerpt
from ovbench.store.importers.assemble import iso_time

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
