"""What a row of generated text has beside its metrics, and its speed in words."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of, speed_metrics
from ovbench.analysis.metrics import percentile
from ovbench.analysis.row_names import case_namer, conditions, prompt_in_words
from ovbench.analysis.rows import Sample, SpeedRow, Values, varies
from ovbench.pipelines.text.metrics import REPETITION_KEYS, estimated_keys, gaps_ms, repetition_figures
from ovbench.pipelines.text.structured import valid_share
from ovbench.schema.trial import why_steps_are_wrong

KEYS = ("finish_reason", "templated", "template_date", "endpoint", "length_forced_by", "repetition_basis")


def row_values(row: SpeedRow) -> Values:
    reasons = {
        "device_memory_mb": "it ran on the CPU"
        if row.ran_on_cpu
        else "the device's plugin does not report it",
        "joules_per_token": (row.process and row.process.energy_unavailable)
        or "the energy counter did not move",
    }
    return {
        **(repetition_figures(row.as_written) if row.as_written else {}),
        **(dict.fromkeys(REPETITION_KEYS) if row.case.model.has_random_weights else {}),
        **_gaps(row),
        "valid_share": valid_share(row),
        "null_reasons": null_reasons(row, reasons),
        **_outcome(row),
        **_method(row),
    }


def null_reasons(row: SpeedRow, reasons: Mapping[str, str]) -> dict[str, str]:
    return {
        key: why if row.samples else "no trial finished" for key, why in reasons.items() if row[key] is None
    }


def _gaps(row: SpeedRow) -> Values:
    """Give the percentiles of all the gaps that were measured, since a reader waits for each."""
    if not row.record.schedule.sets_aside or row["itl_p99_ms"] is None:
        return {}
    whole = [
        gaps_ms(sample.generation) for sample in row.samples if not why_steps_are_wrong(sample.generation)
    ]
    gaps = list(itertools.chain(*whole))
    # A short trial goes on with the gaps of a whole one, or the dear first gap would count too often.
    for short, whole_gaps in zip(row.short, itertools.cycle(whole)):
        if isinstance(short, Sample) and not why_steps_are_wrong(short.generation):
            first_gaps = gaps_ms(short.generation)
            gaps += first_gaps + whole_gaps[len(first_gaps) :]
    return {"itl_p50_ms": percentile(gaps, 50), "itl_p99_ms": percentile(gaps, 99)}


def _outcome(row: SpeedRow) -> Values:
    if not row.samples:
        return dict.fromkeys(("finish_reason", "cache", "streamed", "clock", "templated", "text", "answer"))
    generation, caches = row.shown, {sample.generation.cache for sample in row.samples}
    return {
        "finish_reason": statistics.mode(
            sample.generation.outputs[0].finish_reason for sample in row.samples
        ),
        "cache": next(state for state in ("warm", None, "cold") if state in caches),
        "streamed": generation.streamed,
        "clock": generation.clock,
        "templated": generation.templated,
        "text": generation.outputs[0].text,
        "answer": generation.outputs[0].answer,
    }


def _method(row: SpeedRow) -> Values:
    """What a reader must know before setting these figures beside another row's."""
    if not row.samples:
        return {
            "pipeline": None,
            "endpoint": None,
            "length_forced_by": None,
            "repetition_basis": None,
            "estimates": [],
        }
    exchange = row.samples[0].generation.exchange
    own_way = "ignore_eos" if row.workload.mode == "fixed" else None
    lacks_ids = any(sample.generation.outputs[0].token_ids is None for sample in row.samples)
    date = row.samples[0].generation.template_date
    return {
        "pipeline": None if exchange else "VLMPipeline" if row.case.model.kind == "vision" else "LLMPipeline",
        **({"template_date": date} if date else {}),
        "endpoint": exchange.endpoint if exchange else None,
        "length_forced_by": exchange.length_forced_by if exchange else own_way,
        "repetition_basis": "text" if lacks_ids else "tokens",
        "estimates": _estimates(row),
    }


def _estimates(row: SpeedRow) -> list[str]:
    keys = {key for sample in row.samples for key in estimated_keys(sample.generation)}
    return [key for key in speed_metrics() if key in keys and row[key] is not None]


def speed_in_words(analysed: Analysed, summary: CaseSummary) -> str:
    """Give ranges over a case's rows, since there is nothing to compare it with."""
    alike: dict[tuple[str, ...], list[SpeedRow]] = defaultdict(list)
    for row in analysed.rows_of_case(summary.first):
        if row.readings:
            alike[conditions(row)].append(row)
    (usual, rows), *others = alike.items()
    decode, ttft = (_span(key, rows) for key in ("decode_tok_s", "ttft_ms"))
    length = _span("input_tokens", [row for row in rows if row["ttft_ms"]])
    batched = " for each sequence of a batch" if any(row["batch"] > 1 for row in rows) else ""
    facts = [
        decode and f"generates {decode}{batched}",
        ttft and f"gives its first token after {ttft}" + (f" for prompts of {length}" if length else ""),
    ]
    sentence = f"{summary.name} {', and '.join(filter(None, facts)) or 'has no timing to quote'}"
    for marks, own in others:
        if ttft := _span("ttft_ms", own):
            unusual = ", ".join(mark for mark in marks if mark not in usual) or "cold cache"
            sentence += f"; with a {unusual}, the first token takes {ttft}"
    return sentence + "."


def loops_in_words(analysed: Analysed) -> Iterator[str]:
    if looping := [row for row in analysed.rows if row["answer_loop_period"]]:
        first = looping[0]
        name = case_namer(analysed.rows, short=varies(analysed.rows, "case"))
        alike = [row for row in analysed.rows if row.samples and row.work == first.work]
        sound = [row for row in alike if not row["answer_loop_period"]]
        if sound:
            cause = f"and that of {name(sound[0])} does not, so the cause is in what differs"
        else:
            cause = "before any end token, so fixed mode is not the cause; ovbench doctor looks for it"
        asked = prompt_in_words(first)
        yield f'The answer of {name(first)} to "{asked}" loops {cause}.'
    elif tails := [row for row in analysed.rows if row["loop_period"] and row["end_token_at"]]:
        asked, end = prompt_in_words(tails[0]), tails[0]["end_token_at"]
        yield (
            f'The output for "{asked}" loops only because fixed mode forced it past its end token; '
            f"the answer itself ends at token {end:,}."
        )


def _span(key: str, rows: Sequence[SpeedRow]) -> str:
    values = [row[key] for row in rows if row[key] is not None]
    about = "an estimated " * any(key in row["estimates"] for row in rows)
    return about + metric_of(key).show_range(values) if values else ""
