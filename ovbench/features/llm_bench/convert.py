"""llm_bench's iterations, in our terms."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.features.llm_bench.formats import UNSTATED, Entry, Iteration, Run, known
from ovbench.schema.case import Case, Prompt, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN, Imported

# A short call can be much longer than its steps, and a spreadsheet may have rounded both.
_STEP_TOLERANCE = 0.5
_SMALLEST_CACHE_BLOCK = 16
# A CPU needs the time of a decode step to read 5 to 10 tokens of a prompt.
_QUICK_TOKENS_PER_STEP = 20


def llm_bench_entries(runs: Sequence[Run], path: Path) -> list[Entry]:
    entries: list[Entry] = []
    seen: set[Iteration] = set()
    for number, run in enumerate(runs, start=1):
        # A line that stands in the file twice was still measured once.
        fresh = [line for line in dict.fromkeys(run) if line not in seen]
        seen.update(fresh)
        series: dict[tuple[object, ...], list[Iteration]] = defaultdict(list)
        for line in fresh:
            asked = line.chat_idx if line.chat_idx is not None else (line.prompt_idx, line.input_size)
            series[_case(line).id, asked, line.batch_size, line.num_beams].append(line)
        for lines in series.values():
            lines.sort(key=lambda line: (line.iteration, line.prompt_idx))
            entries += _entries(lines, number, path)
    measured = {(entry.case.label, entry.case.device) for entry in entries if entry.phase == "measured"}
    cold = {(entry.case.label, entry.case.device) for entry in entries} - measured
    if measured and cold:
        raise InputError(
            f"{path} has only warm-ups of {excerpt(' on '.join(min(cold)))}, which would be left out.",
            "Give that report as a file of its own, or measure it again with -n 3.",
        )
    return entries


def _entries(lines: Sequence[Iteration], run: int, path: Path) -> Iterator[Entry]:
    """Of one prompt or one chat."""
    case, workload, maybe_cached = _case(lines[0]), _workload(lines), _looks_cached(lines)
    tokens_before: dict[tuple[int, int], int] = {}
    for line in lines:
        turn = 1 if line.chat_idx is None else line.prompt_idx + 1
        history = 0 if turn == 1 else tokens_before.get((line.iteration, turn))
        if history is None:
            raise InputError(
                f"{path}: chat {line.chat_idx} lacks a turn before {turn} in iteration {line.iteration}.",
                "Give the whole report: the length of a turn's input is the sum of those before it.",
            )
        tokens_before[line.iteration, turn + 1] = history + line.input_size + line.output_size
        figures = _figures(line, history)
        row_values: dict[str, Scalar | None] = UNSTATED | {"cache": "warm" if turn > 1 else None}
        if line.chat_idx is not None:
            row_values["max_new_tokens"] = None
        stated_ms = line.second_avg_latency
        is_wrong = figures.get("tpot_ms") not in (None, stated_ms)
        yield Entry(
            case=case,
            workload=workload,
            payload=Imported(
                source="llm_bench",
                figures=figures,
                row_values=row_values,
                claimed_tok_s=1000 * line.batch_size / stated_ms if stated_ms and is_wrong else None,
                maybe_cached=maybe_cached,
            ),
            run=run,
            turn=turn,
            phase="measured" if line.iteration else "warm-up",
            started_at=line.start,
        )


def _case(line: Iteration) -> Case:
    # The precision is a folder's name, which tells two models apart but proves nothing about their weights.
    name = " ".join(filter(None, [line.model, line.precision]))
    tool = "llm_bench, PyTorch" if line.framework.startswith("pt") else "llm_bench"
    model = ModelInfo(source=name, name=name, kind="vision" if line.has_vision else "text")
    device = line.device if line.device == UNKNOWN else line.device.upper()
    return Case(label=f"{name} ({tool}{', vision' * line.has_vision})", model=model, device=device)


def _workload(lines: Sequence[Iteration]) -> Workload:
    first = lines[0]
    if first.chat_idx is None:
        prompt = Prompt(id=f"P{first.prompt_idx}", turns=("",))
    else:
        prompt = Prompt(id=f"C{first.chat_idx}", turns=("",) * len({line.prompt_idx for line in lines}))
    return Workload(
        prompt=prompt,
        # Only this tells the P0 of two prompt files apart.
        input_tokens=first.input_size // first.batch_size,
        mode="fixed" if first.chat_idx is None else "eos",
        max_new_tokens=max(line.output_size // line.batch_size for line in lines),
        batch=first.batch_size,
        beams=first.num_beams,
    )


def _figures(line: Iteration, history_tokens: int) -> dict[str, float]:
    inputs, outputs = history_tokens + line.input_size // line.batch_size, line.outputs
    # Of the two ways to the same time, the larger number has lost less to rounding.
    precise = line.latency and line.latency > line.generation_time
    e2e_ms = line.latency * outputs if line.latency and precise else 1000 * line.generation_time
    ttft_ms = line.first_latency or None
    if ttft_ms and line.chat_idx is not None:
        ttft_ms *= line.input_size or 1
    tpot_ms = _tpot_ms(line, (e2e_ms - ttft_ms) / (outputs - 1) if ttft_ms and outputs > 1 else None)
    return known(
        {
            "input_tokens": inputs,
            "output_tokens": round(outputs),
            "ttft_ms": ttft_ms,
            "tpot_ms": tpot_ms,
            "decode_tok_s": tpot_ms and 1000 / tpot_ms,
            "total_tok_s": tpot_ms and 1000 * line.batch_size / tpot_ms,
            "prefill_tok_s": 1000 * inputs / ttft_ms if ttft_ms and inputs and not history_tokens else None,
            "e2e_ms": e2e_ms or None,
            "tokenize_ms": line.tokenization_time,
            "generation_peak_rss_mb": line.max_rss_mem,
            "load_s": line.compile_time,
            "load_peak_rss_mb": line.compile_max_rss_mem,
            "first_request_ttft_ms": ttft_ms if line.compile_time else None,
        }
    )


def _tpot_ms(line: Iteration, from_whole_call_ms: float | None) -> float | None:
    """Its second-token latency is a step's time over the batch with GenAI, and per step with prompt lookup.

    With Optimum and PyTorch it is neither. The file does not say which ran, so the whole call's time decides.
    """
    if not line.second_avg_latency or not from_whole_call_ms or from_whole_call_ms <= 0:
        return None
    steps_per_token = (line.steps - 1) / (line.outputs - 1) or 1
    factors = (1, line.batch_size, line.batch_size * line.num_beams, steps_per_token)
    nearest = min(
        (line.second_avg_latency * factor for factor in factors),
        key=lambda each: abs(math.log(each / from_whole_call_ms)),
    )
    return (
        nearest if math.isclose(nearest, from_whole_call_ms, rel_tol=_STEP_TOLERANCE) else from_whole_call_ms
    )


def _started_quickly(line: Iteration) -> bool:
    figures = _figures(line, history_tokens=0)
    steps = figures["input_tokens"] / _QUICK_TOKENS_PER_STEP
    return figures.get("ttft_ms", math.inf) < steps * figures.get("tpot_ms", math.inf)


def _looks_cached(lines: Sequence[Iteration]) -> bool:
    """The same output every time, as from an unaltered prompt, and a far quicker start than at first."""
    warm_up, *later = [line for line in lines if line.chat_idx is None or line.prompt_idx == 0] or lines
    return (
        warm_up.iteration == 0
        and bool(later)
        and warm_up.input_size // warm_up.batch_size >= _SMALLEST_CACHE_BLOCK
        and all(line.result_md5 == warm_up.result_md5 for line in later)
        and all(map(_started_quickly, later))
        and all(2 * (line.first_latency or math.inf) < (warm_up.first_latency or 0) for line in later)
    )
