"""Give a row of generated text the values that no single trial has, and put its speed and loops into words.

A row sums up the trials of one workload on one case. Its `readings` are those trials, and its `samples` are
the ones that ovbench generated itself, and did not import. Its `short` trials time only the first tokens.
A generation has an `exchange` if a server made it. In "fixed" mode the model is forced past its end token.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of, speed_metrics
from ovbench.analysis.metrics import percentile
from ovbench.analysis.row_names import case_namer, condition_marks, prompt_in_words
from ovbench.analysis.rows import (
    GenerationReading,
    SpeedRow,
    Values,
    group_rows,
    one_row_per_workload,
    varies,
)
from ovbench.pipelines.text.metrics import REPETITION_KEYS, repetition_figures
from ovbench.pipelines.text.streams import estimated_keys, gaps_ms
from ovbench.pipelines.text.structured import valid_share
from ovbench.schema.trial import why_steps_are_wrong

KEYS = (
    "finish_reason",
    "thought",
    "templated",
    "template_date",
    "endpoint",
    "length_forced_by",
    "repetition_basis",
)
"""The keys that only rows of generated text have."""


def row_values(row: SpeedRow) -> Values:
    """Return the values that are added to a row, or that replace those that its trials gave."""
    values: Values = {}
    if row.as_written:
        # The timed prompts were changed to defeat a server's cache, so their text is not the one to judge.
        values |= repetition_figures(row.as_written)
    if row.case.model.has_random_weights:
        values |= dict.fromkeys(REPETITION_KEYS)
    if row.samples and row.samples[0].trial.raised_limit:
        values["max_new_tokens"] = row.samples[0].trial.raised_limit
    if row["thinking_tokens"] == 0 and row.runs_in_worker:
        # The same times, from which a disturbance of the later steps would otherwise set other trials aside.
        for suffix in ("", "_low", "_high"):
            values[f"first_answer_ms{suffix}"] = row[f"ttft_ms{suffix}"]
    values |= _gap_percentiles(row)
    values["valid_share"] = valid_share(row)
    values["null_reasons"] = null_reasons(row, _why_figures_may_be_null(row))
    values |= _outcome(row)
    values |= _method(row)
    return values


def _why_figures_may_be_null(row: SpeedRow) -> dict[str, str]:
    no_memory = "it ran on the CPU" if row.ran_on_cpu else "the device's plugin does not report it"
    no_energy = "the energy counter did not move"
    if row.process and row.process.energy_unavailable:
        no_energy = row.process.energy_unavailable
    return {"device_memory_mb": no_memory, "joules_per_token": no_energy}


def null_reasons(row: SpeedRow, reasons: Mapping[str, str]) -> dict[str, str]:
    """Say why each of the row's missing figures is missing. `reasons` has the usual reason by figure key."""
    null_keys = [key for key in reasons if row[key] is None]
    if not row.samples:
        return dict.fromkeys(null_keys, "no trial finished")
    return {key: reasons[key] for key in null_keys}


def _gap_percentiles(row: SpeedRow) -> Values:
    """Give percentiles of the gaps between steps of all trials together, since a user waits for each.

    These replace the average of the trials' own percentiles, in a run that sets disturbed time aside
    (`sets_aside`). Any other run keeps that average, and gets an empty dict.
    """
    if not row.record.schedule.sets_aside or row["itl_p99_ms"] is None:
        return {}
    gaps_by_trial = []
    for sample in row.samples:
        if not why_steps_are_wrong(sample.generation):
            gaps_by_trial.append(gaps_ms(sample.generation))
    gaps = list(itertools.chain.from_iterable(gaps_by_trial))
    # A short trial is padded with the later gaps of a whole one, or the slow first gap would count too often.
    for short, whole_gaps in zip(row.short, itertools.cycle(gaps_by_trial)):
        if isinstance(short, GenerationReading) and not why_steps_are_wrong(short.generation):
            first_gaps = gaps_ms(short.generation)
            gaps += first_gaps + whole_gaps[len(first_gaps) :]
    return {"itl_p50_ms": percentile(gaps, 50), "itl_p99_ms": percentile(gaps, 99)}


def _outcome(row: SpeedRow) -> Values:
    """Describe how the row's generations ended, and give the text of the one that is shown."""
    if not row.samples:
        return dict.fromkeys(
            ("finish_reason", "cache", "streamed", "clock", "templated", "text", "thought", "answer")
        )
    generation = row.shown
    finish_reasons = [sample.generation.outputs[0].finish_reason for sample in row.samples]
    return {
        "finish_reason": statistics.mode(finish_reasons),
        "cache": _cache_state(row),
        "streamed": generation.streamed,
        "clock": generation.clock,
        "templated": generation.templated,
        "text": generation.outputs[0].text,
        "thought": generation.outputs[0].thought or None,
        "answer": generation.outputs[0].answer,
    }


def _cache_state(row: SpeedRow) -> str | None:
    """Return "warm" if any trial's prompt was cached, "cold" if none was, and None if that is not known."""
    states = {sample.generation.cache for sample in row.samples}
    if "warm" in states:
        return "warm"
    return None if None in states else "cold"


def _method(row: SpeedRow) -> Values:
    """Describe how the row was measured, which a reader must know to compare it with another."""
    if not row.samples:
        return {
            "pipeline": None,
            "endpoint": None,
            "length_forced_by": None,
            "repetition_basis": None,
            "estimates": [],
        }
    generation = row.samples[0].generation
    exchange = generation.exchange
    values: Values = {"pipeline": None}
    if not exchange:
        values["pipeline"] = "VLMPipeline" if row.case.model.kind == "vision" else "LLMPipeline"
    if generation.template_date:
        values["template_date"] = generation.template_date
    if exchange:
        values["endpoint"] = exchange.endpoint
        values["length_forced_by"] = exchange.length_forced_by
    else:
        values["endpoint"] = None
        values["length_forced_by"] = "ignore_eos" if row.workload.mode == "fixed" else None
    lacks_ids = any(sample.generation.outputs[0].token_ids is None for sample in row.samples)
    values["repetition_basis"] = "text" if lacks_ids else "tokens"
    values["estimates"] = _estimates(row)
    return values


def _estimates(row: SpeedRow) -> list[str]:
    """List the keys of the row's figures that are only estimates in any of its trials."""
    estimated = set()
    for sample in row.samples:
        estimated |= estimated_keys(sample.generation)
    return [key for key in speed_metrics() if key in estimated and row[key] is not None]


def speed_in_words(analysed: Analysed, summary: CaseSummary) -> str:
    """Describe the speed of a case that has nothing to be compared with, by ranges over its rows.

    Rows that were measured under other conditions than the first, such as a warm cache, are told apart.
    """
    rows_by_conditions: dict[tuple[str, ...], list[SpeedRow]] = defaultdict(list)
    for row in analysed.rows_of_case(summary.first):
        if row.readings:
            rows_by_conditions[condition_marks(row)].append(row)
    usual_conditions, *other_conditions = rows_by_conditions
    sentence = f"{summary.name} {_speed_clause(rows_by_conditions[usual_conditions])}"
    for marks in other_conditions:
        if ttft := range_in_words("ttft_ms", rows_by_conditions[marks]):
            unusual_marks = [mark for mark in marks if mark not in usual_conditions]
            difference = ", ".join(unusual_marks) or "cold cache"
            sentence += f"; with a {difference}, the first token takes {ttft}"
    return sentence + "."


def _speed_clause(rows: Sequence[SpeedRow]) -> str:
    """Return words such as "generates 20 tokens/s, and gives its first token after 90 ms"."""
    clauses = []
    if decode_speed := range_in_words("decode_tok_s", rows):
        clause = f"generates {decode_speed}"
        if any(row["batch"] > 1 for row in rows):
            clause += " for each sequence of a batch"
        clauses.append(clause)
    if ttft := range_in_words("ttft_ms", rows):
        clause = f"gives its first token after {ttft}"
        rows_with_ttft = [row for row in rows if row["ttft_ms"]]
        if lengths := range_in_words("input_tokens", rows_with_ttft):
            clause += f" for prompts of {lengths}"
        if any(row["cached_depth"] for row in rows_with_ttft):
            clause += f", of which {range_in_words('cached_depth', rows_with_ttft)} were cached"
        clauses.append(clause)
    return ", and ".join(clauses) or "has no timing to quote"


def range_in_words(key: str, rows: Sequence[SpeedRow]) -> str:
    """Return words such as "3 to 5 ms" for a metric, or an empty string if no row has it."""
    values = [row[key] for row in rows if row[key] is not None]
    if not values:
        return ""
    words = metric_of(key).show_range(values)
    if any(key in row["estimates"] for row in rows):
        return f"an estimated {words}"
    return words


def prefill_at_depth_in_words(rows: Sequence[SpeedRow]) -> Iterator[str]:
    """Yield a sentence on the first prompt that was read after a cached context, at its outermost depths."""
    timed_rows = [row for row in one_row_per_workload(rows) if row["prefill_tok_s"]]
    name = case_namer(rows)
    for prompt_rows in group_rows(timed_rows, "host", "case", "prompt_id", "batch", "beams"):
        deepest = max(prompt_rows, key=lambda row: row["cached_depth"] or 0)
        if not deepest["cached_depth"]:
            continue
        shallowest = min(prompt_rows, key=lambda row: row["depth"])
        sentence = f'{name(deepest)} reads "{prompt_in_words(deepest, "prompt_id")}" '
        if shallowest["depth"] < deepest["depth"]:
            sentence += f"{_prefill_clause(shallowest)}, and "
        yield f"{sentence}{_prefill_clause(deepest)}."
        return


def _prefill_clause(row: SpeedRow) -> str:
    speed = range_in_words("prefill_tok_s", [row])
    if row["cached_depth"]:
        return f"at {speed} after {range_in_words('cached_depth', [row])} in the cache"
    return f"at {speed} with an empty cache"


def replay_gain_in_words(rows: Sequence[SpeedRow]) -> Iterator[str]:
    """Yield a sentence on what the prefix cache saves in the later turns of recorded conversations.

    It is about the first case that ran both with the cache and without.
    """
    later_turns = []
    for row in one_row_per_workload(rows):
        if row.workload.is_replay and row["turn"] > 1 and row["ttft_ms"]:
            later_turns.append(row)
    uncached_by_key = {_key_without_cache(row): row for row in later_turns if not row.case.prefix_cache}
    cached_rows = []
    for row in later_turns:
        if row.case.prefix_cache and _key_without_cache(row) in uncached_by_key:
            cached_rows.append(row)
    if not cached_rows:
        return
    cached_rows = group_rows(cached_rows, "host", "case")[0]
    uncached_rows = [uncached_by_key[_key_without_cache(row)] for row in cached_rows]
    yield (
        f"After the first turn of a replay, {case_namer(rows)(uncached_rows[0])} gives its first token after "
        f"{range_in_words('ttft_ms', uncached_rows)}, and with the prefix cache after "
        f"{range_in_words('ttft_ms', cached_rows)}."
    )


def _key_without_cache(row: SpeedRow) -> tuple[str, str, str]:
    case = row.case.model_copy(update={"prefix_cache": False})
    return row["host"], case.id, row["workload"]


def loops_in_words(analysed: Analysed) -> Iterator[str]:
    """Yield a sentence on the first answer that loops, or else on the first loop after an end token."""
    looping_answers = [row for row in analysed.rows if row["answer_loop_period"]]
    looping_tails = [row for row in analysed.rows if row["loop_period"] and row["end_token_at"]]
    if looping_answers:
        yield _answer_loop_in_words(looping_answers[0], analysed.rows)
    elif looping_tails:
        row = looping_tails[0]
        yield (
            f'The output for "{prompt_in_words(row)}" loops only because fixed mode forced it past its end '
            f"token; the answer itself ends at token {row['end_token_at']:,}."
        )


def _answer_loop_in_words(looping: SpeedRow, rows: Sequence[SpeedRow]) -> str:
    name = case_namer(rows, short=varies(rows, "case"))
    same_work = [row for row in rows if row.samples and row.work == looping.work]
    sound = [row for row in same_work if not row["answer_loop_period"]]
    if sound:
        cause = f"and that of {name(sound[0])} does not, so the cause is in what differs"
    else:
        cause = "before any end token, so fixed mode is not the cause; ovbench doctor looks for it"
    return f'The answer of {name(looping)} to "{prompt_in_words(looping)}" loops {cause}.'
