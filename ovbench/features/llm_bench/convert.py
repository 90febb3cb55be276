"""Convert the lines of llm_bench's reports into entries, with figures by ovbench's own definitions.

A line (`Iteration`) is one generation or one turn of a chat, and a `Run` holds the lines of one process. Each
line becomes an `Entry`, and later a trial of the imported result.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.features.llm_bench.formats import UNSTATED, Entry, Iteration, Run, without_none
from ovbench.schema.case import Case, Prompt, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN, Imported

# How far the stated time per token may be from the one that the whole call implies, as a share. A short call
# can be much longer than its steps, and a spreadsheet may have rounded both.
_STEP_TOLERANCE = 0.5
# In tokens. The prefix cache holds whole blocks, so a shorter prompt cannot have come from it.
_SMALLEST_CACHE_BLOCK = 16
# In the time of one decode step, a CPU prefills 5 to 10 tokens. More than this many points to the cache.
_QUICK_TOKENS_PER_STEP = 20


def llm_bench_entries(runs: Sequence[Run], path: Path) -> list[Entry]:
    """Return an entry for each distinct line of the runs. `path` is for error messages."""
    entries: list[Entry] = []
    seen_lines: set[Iteration] = set()
    for run_number, run in enumerate(runs, start=1):
        # A line that stands in the file twice was still measured once.
        new_lines = [line for line in dict.fromkeys(run) if line not in seen_lines]
        seen_lines.update(new_lines)
        for lines in _group_by_prompt(new_lines):
            entries += _prompt_entries(lines, run_number, path)
    _check_no_case_has_only_warm_ups(entries, path)
    return entries


def _group_by_prompt(lines: Sequence[Iteration]) -> list[list[Iteration]]:
    """Group the lines of one prompt or chat with the same settings, and sort each by iteration and turn."""
    groups: dict[tuple[object, ...], list[Iteration]] = defaultdict(list)
    for line in lines:
        prompt = (line.prompt_idx, line.input_size) if line.chat_idx is None else line.chat_idx
        groups[_case(line).id, prompt, line.batch_size, line.num_beams].append(line)
    for group in groups.values():
        group.sort(key=lambda line: (line.iteration, line.prompt_idx))
    return list(groups.values())


def _check_no_case_has_only_warm_ups(entries: Sequence[Entry], path: Path) -> None:
    """Refuse a case with only warm-ups beside a measured case. A file of nothing but warm-ups is fine."""
    cases = {(entry.case.label, entry.case.device) for entry in entries}
    measured_cases = {(entry.case.label, entry.case.device) for entry in entries if entry.phase == "measured"}
    unmeasured_cases = cases - measured_cases
    if measured_cases and unmeasured_cases:
        label, device = min(unmeasured_cases)
        name = excerpt(f"{label} on {device}")
        raise InputError(
            f"{path} has only warm-ups of {name}, which would be left out.",
            "Give that report as a file of its own, or measure it again with -n 3.",
        )


def _prompt_entries(lines: Sequence[Iteration], run_number: int, path: Path) -> Iterator[Entry]:
    """Yield an entry for each line of one prompt or one chat."""
    case = _case(lines[0])
    workload = _workload(lines)
    maybe_cached = _looks_cached(lines)
    # The length of a chat before a turn, by iteration and turn. A line gives only what its turn added.
    history_lengths: dict[tuple[int, int], int] = {}
    for line in lines:
        turn = 1 if line.chat_idx is None else line.prompt_idx + 1
        history_tokens = 0 if turn == 1 else history_lengths.get((line.iteration, turn))
        if history_tokens is None:
            raise InputError(
                f"{path}: chat {line.chat_idx} lacks a turn before {turn} in iteration {line.iteration}.",
                "Give the whole report: the length of a turn's input is the sum of those before it.",
            )
        history_lengths[line.iteration, turn + 1] = history_tokens + line.input_size + line.output_size
        figures = _figures(line, history_tokens)
        payload = Imported(
            source="llm_bench",
            figures=figures,
            row_values=_row_values(line, turn),
            claimed_tok_s=_wrongly_claimed_tok_s(line, figures.get("tpot_ms")),
            maybe_cached=maybe_cached,
        )
        yield Entry(
            case=case,
            workload=workload,
            payload=payload,
            run=run_number,
            turn=turn,
            phase="measured" if line.iteration else "warm-up",
            started_at=line.start,
        )


def _row_values(line: Iteration, turn: int) -> dict[str, Scalar | None]:
    """Return the values that replace ovbench's defaults in the row. None is for what the file leaves open."""
    values = dict(UNSTATED)
    values["cache"] = "warm" if turn > 1 else None
    if line.chat_idx is not None:
        values["max_new_tokens"] = None
    return values


def _wrongly_claimed_tok_s(line: Iteration, tpot_ms: float | None) -> float | None:
    """Return llm_bench's own throughput if its time per token had to be corrected, and otherwise None."""
    stated_ms = line.second_avg_latency
    if not stated_ms or tpot_ms is None or tpot_ms == stated_ms:
        return None
    return 1000 * line.batch_size / stated_ms


def _case(line: Iteration) -> Case:
    # The precision is a folder's name, which tells two models apart but proves nothing about their weights.
    name = " ".join(part for part in (line.model, line.precision) if part)
    origin = "llm_bench"
    if line.framework.startswith("pt"):
        origin += ", PyTorch"
    if line.has_vision:
        origin += ", vision"
    model = ModelInfo(source=name, name=name, kind="vision" if line.has_vision else "text")
    device = UNKNOWN if line.device == UNKNOWN else line.device.upper()
    return Case(label=f"{name} ({origin})", model=model, device=device)


def _workload(lines: Sequence[Iteration]) -> Workload:
    """Describe the work of one prompt or chat. Its turns are empty, since a report holds no prompt text."""
    first = lines[0]
    if first.chat_idx is None:
        prompt = Prompt(id=f"P{first.prompt_idx}", turns=("",))
    else:
        turn_count = len({line.prompt_idx for line in lines})
        prompt = Prompt(id=f"C{first.chat_idx}", turns=("",) * turn_count)
    return Workload(
        prompt=prompt,
        # The first prompt of every prompt file is called P0, and only the length tells them apart.
        input_tokens=first.input_size // first.batch_size,
        mode="fixed" if first.chat_idx is None else "eos",
        max_new_tokens=max(line.output_size // line.batch_size for line in lines),
        batch=first.batch_size,
        beams=first.num_beams,
    )


def _figures(line: Iteration, history_tokens: int) -> dict[str, float]:
    """Return the figures that a line gives, by the keys of our metrics.

    `history_tokens` is the length of the earlier turns of a chat.
    """
    input_tokens = history_tokens + line.input_size // line.batch_size
    e2e_ms = _e2e_ms(line)
    ttft_ms = _ttft_ms(line)
    tpot_ms = _tpot_ms(line, e2e_ms, ttft_ms)

    decode_tok_s = total_tok_s = prefill_tok_s = None
    if tpot_ms:
        decode_tok_s = 1000 / tpot_ms
        total_tok_s = 1000 * line.batch_size / tpot_ms
    if ttft_ms and input_tokens and not history_tokens:
        prefill_tok_s = 1000 * input_tokens / ttft_ms
    # Only the first line of a process has a load time.
    first_request_ttft_ms = ttft_ms if line.compile_time else None

    figures = {
        "input_tokens": input_tokens,
        "output_tokens": round(line.outputs),
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "decode_tok_s": decode_tok_s,
        "total_tok_s": total_tok_s,
        "prefill_tok_s": prefill_tok_s,
        "e2e_ms": e2e_ms or None,
        "tokenize_ms": line.tokenization_time,
        "generation_peak_rss_mb": line.max_rss_mem,
        "load_s": line.compile_time,
        "load_peak_rss_mb": line.compile_max_rss_mem,
        "first_request_ttft_ms": first_request_ttft_ms,
    }
    return without_none(figures)


def _e2e_ms(line: Iteration) -> float:
    """Return the time of the whole call, which a line gives both in seconds and in ms per token."""
    # Both have a fixed number of decimals, so the larger number has lost less to rounding.
    if line.latency and line.latency > line.generation_time:
        return line.latency * line.outputs
    return 1000 * line.generation_time


def _ttft_ms(line: Iteration) -> float | None:
    """Return the time to the first token. In a chat, llm_bench has divided it by the input tokens."""
    if not line.first_latency:
        return None
    if line.chat_idx is None:
        return line.first_latency
    return line.first_latency * (line.input_size or 1)


def _tpot_ms(line: Iteration, e2e_ms: float, ttft_ms: float | None) -> float | None:
    """Return the time per output token after the first, or None if the line does not give it.

    With GenAI, llm_bench's second-token latency is a step's time divided by the batch. With Optimum and
    PyTorch it is already a sequence's time per token. A line with fewer steps than tokens may give it per
    step. The file does not say which holds, so this tries a factor for each, and takes the candidate
    nearest to the time per token that the whole call implies. If no candidate is near, it takes that.
    """
    if not line.second_avg_latency or not ttft_ms or line.outputs <= 1:
        return None
    implied_ms = (e2e_ms - ttft_ms) / (line.outputs - 1)
    if implied_ms <= 0:
        return None
    # A single step would give a factor of 0, which has no logarithm.
    steps_per_token = (line.steps - 1) / (line.outputs - 1) or 1
    factors = (1, line.batch_size, line.batch_size * line.num_beams, steps_per_token)
    candidates_ms = [line.second_avg_latency * factor for factor in factors]
    nearest_ms = min(candidates_ms, key=lambda candidate_ms: abs(math.log(candidate_ms / implied_ms)))
    if math.isclose(nearest_ms, implied_ms, rel_tol=_STEP_TOLERANCE):
        return nearest_ms
    return implied_ms


def _looks_cached(lines: Sequence[Iteration]) -> bool:
    """Tell whether a prompt seems to have come from the prefix cache after its warm-up.

    The signs are the same output every time, as from an unaltered prompt, and a far quicker first token.
    """
    first_turns = [line for line in lines if line.chat_idx is None or line.prompt_idx == 0]
    warm_up, *later_lines = first_turns or lines
    if warm_up.iteration != 0 or not later_lines:
        return False
    if warm_up.input_size // warm_up.batch_size < _SMALLEST_CACHE_BLOCK:
        return False
    if any(line.result_md5 != warm_up.result_md5 for line in later_lines):
        return False
    if not all(_has_quick_prefill(line) for line in later_lines):
        return False
    slowest_later_ms = max(line.first_latency or math.inf for line in later_lines)
    return 2 * slowest_later_ms < (warm_up.first_latency or 0)


def _has_quick_prefill(line: Iteration) -> bool:
    """Tell whether the first token came sooner than a real prefill could give it, going by decode speed."""
    figures = _figures(line, history_tokens=0)
    fewest_steps = figures["input_tokens"] / _QUICK_TOKENS_PER_STEP
    shortest_prefill_ms = fewest_steps * figures.get("tpot_ms", math.inf)
    return figures.get("ttft_ms", math.inf) < shortest_prefill_ms
