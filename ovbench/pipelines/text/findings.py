"""Find what the generated text shows that a reader of its timings has to know.

Each `Code` is a kind of finding, and `text_findings` runs the rules that raise them. A row sums up the trials
of one workload on one case, and its `samples` are those that ovbench generated itself. In "fixed" mode the
model is forced on past its end token: the "answer" is the output up to there, and the "tail" is the rest.
`runs_in_worker` is false for a server's row.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.analysis.same_work import drafts_forced_text
from ovbench.models.recipe import as_options
from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.cache_findings import cache_hits, uncached_context
from ovbench.pipelines.text.prompting import SHORTEST_REQUEST, common_prefix_length
from ovbench.pipelines.text.structured import invalid_json
from ovbench.pipelines.text.thinking_findings import thinking_not_off, unfinished_thinking
from ovbench.pipelines.text.twins import sound_with_larger_weights
from ovbench.pipelines.text.unused_head import unused_mtp_head
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted, excerpt, shell_line
from ovbench.schema.trial import why_steps_are_wrong

_MOST_TAILS_IN_EVIDENCE = 50
_RECOGNISABLE_CHARACTERS = 40
"""A prompt of --input-tokens is cut from a text. If this much of that text is left, it is not too short."""
_CHARACTERS_BEFORE_A_DIFFERENCE = 15

FORCED_LENGTH = Code(
    "forced-length",
    severity="info",
    symptom="repeats",
    cause="Fixed mode went on after the model had ended its answer. What follows the end token is made up "
    "and may repeat. The timings hold, except for speculative decoding, where this is a warning unless eos "
    "mode ran too.",
    cure="Judge the text in eos mode, which runs by default and with `--mode eos`.",
)
GREEDY_LOOP = Code(
    "greedy-loop",
    severity="info",
    symptom="repeats",
    cause="A small or base model loops by itself under greedy decoding. `doctor` says so only if a penalty "
    "or sampling ends the loop.",
    cure="Try `--repetition-penalty 1.2` or `--temperature 0.7`.",
)
BROKEN_OUTPUT = Code(
    "broken-output",
    severity="error",
    symptom="empty",
    cause="The answer was empty, or nothing but line breaks, or one token over and over, or bytes that are "
    "not text.",
    cure="Run `ovbench doctor MODEL` to find the cause.",
    spoils_output=True,
)
SHORT_OUTPUT = Code(
    "short-output",
    severity="warning",
    symptom="figures",
    cause="Fixed mode gave fewer tokens than were asked for, usually at a device's length limit.",
    cure="Raise that limit, or lower `--max-new-tokens`.",
)
SCHEMA_REMEDY = "A server cannot be held to both a length and a schema, so use --mode eos."
NONDETERMINISTIC_OUTPUT = Code(
    "nondeterministic-output",
    severity="warning",
    symptom="figures",
    cause="Greedy decoding gave different outputs for one input.",
    cure="Compare with `--device CPU --set INFERENCE_PRECISION_HINT=f32`. `trials.jsonl` has each output.",
    bends_timings=False,
)
SPECULATION_CHANGED_OUTPUT = Code(
    "guessing-changed-output",
    severity="warning",
    symptom="figures",
    cause="A draft model or head, or prompt lookup, gave other greedy text than the same case without it.",
    cure="Checking several tokens at once rounds differently, which can turn a close choice. To tell that "
    "from a fault, compare both with `--weights fp32 --set INFERENCE_PRECISION_HINT=f32 --kv-precision f32`.",
    bends_timings=False,
)
NO_ROOM_FOR_A_REQUEST = Code(
    "no-room-for-a-request",
    severity="info",
    symptom="empty",
    cause="The chat template takes nearly all of `--input-tokens`, so the model was asked nothing that makes "
    "sense. The timings hold.",
    cure="Ask for more `--input-tokens`, or use `--raw`.",
)
IMPOSSIBLE_TIMING = Code(
    "impossible-timing",
    severity="error",
    symptom="figures",
    cause="The runtime reported steps that do not add up to the trial's tokens, or do not fit inside its "
    "call. That trial's TTFT and speeds are left out.",
    cure="Report it with the file from `ovbench devices --check`. `e2e_ms` is timed by ovbench, and holds.",
)
WRONG_POSITIONS = Code(
    "wrong-positions",
    severity="warning",
    symptom="figures",
    cause="One attention backend gives this model's tokens the wrong positions, so its text is not quite the "
    "model's. The timings hold. `doctor` reports it where ovbench avoids that backend, but GenAI would not.",
    cure="Use the other `--attention`.",
    check="files",
    bends_timings=False,
)
RANDOM_WEIGHTS = Code(
    "random-weights",
    severity="info",
    symptom="figures",
    cause="The model has [random weights](models.md#without-the-weights), so only its timings and memory "
    "mean anything. This is a warning for a mixture of experts, which then chooses other experts than it "
    "would.",
    cure="Confirm what you choose with the real weights.",
    bends_timings=False,
)
WARM_UP_ONLY = Code(
    "warm-up-only",
    severity="warning",
    symptom="imported",
    cause="Only the warm-up was run, so each figure is that of one first call, which is slow.",
    cure="Run `ovbench llm-bench` with `-n 3` or more.",
)


def text_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Run every rule. The text of a model with random weights is not judged, but its timings are."""
    sampled = [row for row in rows if row.samples]
    judged = [row for row in sampled if not row.case.model.has_random_weights]
    yield from _random_weights([row for row in sampled if row.case.model.has_random_weights])
    for model_rows in group_rows(judged, "model", "weights", "device"):
        yield from _broken_output(model_rows)
    yield from _impossible_timing(sampled)
    yield from _short_output(sampled)
    yield from _nondeterministic(judged)
    yield from _speculation_changed_output(judged)
    yield from unused_mtp_head(judged)
    yield from cache_hits(sampled)
    yield from uncached_context(sampled)
    yield from unfinished_thinking(judged)
    yield from thinking_not_off(judged)
    yield from invalid_json(judged)
    yield from _wrong_positions(judged)
    yield from _no_room_for_a_request(judged)
    yield from _forced_length(judged)
    yield from _looping_answer(judged)
    yield from _warm_up_only(rows)


def _impossible_timing(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    wrong = [row for row in rows if _timing_fault(row)]
    if wrong:
        names = rows_in_words(wrong, _timing_fault)
        message = f"The runtime's own timings cannot be right, and are left out: {names}."
        yield IMPOSSIBLE_TIMING.about(wrong, message)


def _timing_fault(row: SpeedRow) -> str:
    """Say why the steps of one of the row's trials cannot be right, or return an empty string."""
    for sample in row.samples:
        if fault := why_steps_are_wrong(sample.generation):
            return fault
    return ""


def _wrong_positions(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    # With SDPA, GenAI 2026.4 counts the prompt of this one family from 1, and its answer from 0.
    shifted = []
    for row in rows:
        model = row.case.model
        is_gemma3 = model.kind == "vision" and model.architecture == "gemma3"
        if is_gemma3 and row.description and row.description.attention == "SDPA":
            shifted.append(row)
    if shifted:
        yield WRONG_POSITIONS.about(
            shifted,
            "With SDPA, OpenVINO GenAI puts each token of Gemma 3's answer one position too early, so the "
            "text can differ from the model's. The timings hold.",
            "Judge its text with --attention PA, on a device that has it.",
        )


def _random_weights(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    for model_rows in group_rows(rows, "label"):
        first = model_rows[0]
        code = RANDOM_WEIGHTS
        message = f"{first['label']} ran with random weights. Its text is nonsense, and is not judged."
        footprint = first.case.model.footprint
        if footprint and footprint.has_experts:
            code = code.with_severity("warning")
            message += (
                " It is a mixture of experts, and a random router spreads tokens over them differently, so "
                "the real model may be faster or slower."
            )
        yield code.about(model_rows, message)


def made_up_prompt(row: SpeedRow) -> str | None:
    """Return the stored text of a prompt that was made to a length, or None for any other prompt."""
    for sample in row.samples:
        if sample.generation.made_up_prompt:
            return sample.generation.made_up_prompt
    return None


def _no_room_for_a_request(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    cramped = [row for row in rows if _asks_nothing(row)]
    if cramped:
        names = rows_in_words(cramped)
        message = f"The template leaves no room for a request in {names}, so the answer means little."
        yield NO_ROOM_FOR_A_REQUEST.about(cramped, message)


def _asks_nothing(row: SpeedRow) -> bool:
    """Tell whether a prompt was made so short that its chat template left no room for a request."""
    sent = made_up_prompt(row)
    if not row["templated"] or not sent:
        return False
    prose_start = row.workload.prompt.turns[0][:_RECOGNISABLE_CHARACTERS]
    return SHORTEST_REQUEST not in sent and prose_start not in sent


def _forced_length(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    forced = [row for row in rows if row["end_token_at"] and row["end_token_at"] < row["output_tokens"]]
    yield from _drafted_tail([row for row in forced if drafts_forced_text(row)], rows)
    forced = [row for row in forced if not drafts_forced_text(row)]
    if not forced:
        return
    distinct = [alike[0] for alike in group_rows(forced, "prompt_id", "end_token_at")]
    names = rows_in_words(
        distinct, lambda row: f"ended at token {row['end_token_at']} of {row['output_tokens']}"
    )
    yield FORCED_LENGTH.about(
        forced,
        f"Fixed mode ran on after the model had ended its answer: {names}. What follows an end token is made "
        "up and may repeat. That is no fault of the model, and the timings hold.",
        tails=[_tail_evidence(row) for row in forced[:_MOST_TAILS_IN_EVIDENCE]],
    )


def _drafted_tail(drafting: Sequence[SpeedRow], rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report speculative decoding past the end token. That is a warning unless eos mode ran too."""
    if not drafting:
        return
    message = (
        f"Fixed mode ran on after the answer to {rows_in_words(drafting)}. The speed of speculative decoding "
        "depends on the text, so that of this made-up text says little."
    )
    in_eos_mode = {(row.place, row["workload"]) for row in rows if row["mode"] == "eos"}
    if all((row.place, row["workload"]) in in_eos_mode for row in drafting):
        yield FORCED_LENGTH.about(drafting, f"{message} The cases are compared by their eos rows there.", "")
    else:
        remedy = "Measure with --mode eos, or ask for an answer that fills the length."
        yield FORCED_LENGTH.with_severity("warning").about(drafting, message, remedy)


def _tail_evidence(row: SpeedRow) -> dict[str, object]:
    tail = row.samples[0].generation.outputs[0].tail or ""
    return {
        "prompt_id": row["prompt_id"],
        "end_token_at": row["end_token_at"],
        "output_tokens": row["output_tokens"],
        "tail_repeat_4gram": row["tail_repeat_4gram"],
        "tail": excerpt(tail, 120),
    }


def _short_output(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report the rows of fixed mode that gave fewer tokens than were asked for, by their remedy."""
    rows_by_remedy: dict[str, list[SpeedRow]] = {}
    for row in rows:
        is_forced = row["mode"] == "fixed" and row["finish_reason"] not in ("cancelled", "repetition")
        if is_forced and _fewest_tokens(row) < row["max_new_tokens"]:
            rows_by_remedy.setdefault(_short_output_remedy(row), []).append(row)
    for remedy, short_rows in rows_by_remedy.items():
        names = rows_in_words(
            short_rows, lambda row: f"{_fewest_tokens(row)} of {row['max_new_tokens']} tokens"
        )
        message = (
            f"Fixed mode came back short: {names}. These timings cover fewer tokens than were asked for."
        )
        lengths = [_fewest_tokens(row) for row in short_rows]
        yield SHORT_OUTPUT.about(short_rows, message, remedy, output_tokens=lengths)


def _fewest_tokens(row: SpeedRow) -> int:
    """Return the length of the shortest output in any of the row's trials."""
    lengths = []
    for sample in row.samples:
        lengths += [output.token_count for output in sample.generation.outputs]
    return min(lengths)


def _short_output_remedy(row: SpeedRow) -> str:
    if not row.runs_in_worker and row["json_schema"]:
        return SCHEMA_REMEDY
    if row["length_forced_by"] == "none":
        return "This server cannot force a length. Ask for a long answer, or lower --max-new-tokens."
    if not row.runs_in_worker:
        return "The server ignored ignore_eos, or reached its context or token limit. Raise that."
    if row["beams"] > 1:
        return "Beam search always stops at an end token, so use --mode eos with it."
    return f"The device has probably reached its length limit. {SHORT_OUTPUT.remedy}"


def _broken_output(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report the plainly broken answers among the rows of one model, with a command to find the cause."""
    broken = [row for row in rows if _output_fault(row) and not _only_lacked_its_template(row)]
    if not broken:
        return
    first = broken[0]
    command = ["ovbench", "doctor", first.case.model.source]
    if first.runs_in_worker:
        command += ["--device", first.case.device]
    if first.case.model.recipe:
        command += as_options(first.case.model.recipe).split()
    lead = "To find the cause:\n"
    if all(_is_empty_on_raw_prompt(row) for row in broken):
        lead = "A sound chat model may end at once on a prompt without its template. If that is not it:\n"
    yield BROKEN_OUTPUT.about(
        broken,
        f"These timings are of broken output: {rows_in_words(broken, _output_fault)}.",
        lead + shell_line(command),
        text=excerpt(first["answer"], 200),
    )


def _output_fault(row: SpeedRow) -> str:
    """Say what is plainly wrong with any answer of the row's batch, or return an empty string."""
    for number, output in enumerate(row.shown.outputs, start=1):
        if fault := broken_output(output, templated=row.shown.templated):
            return fault if number == 1 else f"{fault} in sequence {number} of the batch"
    return ""


def _is_empty_on_raw_prompt(row: SpeedRow) -> bool:
    return row.workload.formatting.raw and not row["answer"].strip()


def _only_lacked_its_template(row: SpeedRow) -> bool:
    """Tell whether a chat model ended at once on bare text, as it may, and wrote text when forced on."""
    is_chat_model = row.description and row.description.chat_template
    ended_at_once = _is_empty_on_raw_prompt(row) and row["end_token_at"]
    return bool(is_chat_model and ended_at_once and row["text"].strip())


def _is_greedy(row: SpeedRow) -> bool:
    return row.workload.sampling.temperature == 0


def _looping_answer(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report greedy answers that loop. Those that do not loop with larger weights get their own finding."""
    looping = [row for row in rows if row["answer_loop_period"] and _is_greedy(row)]
    damaged = []
    sound_rows = []
    others = []
    for row in looping:
        if sound_row := sound_with_larger_weights(row, rows):
            damaged.append(row)
            sound_rows.append(sound_row)
        else:
            others.append(row)
    if damaged:
        sound_weights = sound_rows[0]["weights"]
        yield GREEDY_LOOP.about(
            damaged,
            f"{_loop_sentence(damaged)} With {sound_weights} weights it does not, so these may be damaged.",
            "Give this result's folder to ovbench doctor, which holds the two against each other.",
            text=excerpt(damaged[0]["answer"], 200),
        )
    if others:
        yield GREEDY_LOOP.about(
            others,
            f"{_loop_sentence(others)} Small and base models do this under greedy decoding, and so do "
            "damaged ones.",
            text=excerpt(others[0]["answer"], 200),
        )


def _loop_sentence(rows: Sequence[SpeedRow]) -> str:
    names = rows_in_words(
        rows, lambda row: f"every {counted(row['answer_loop_period'], row.repetition_unit)}"
    )
    return f"The answer itself loops, before any end token: {names}."


def _nondeterministic(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    # A row has `as_written` where each trial's prompt was changed to defeat a server's cache. Its outputs
    # may well differ.
    same_input = [row for row in rows if not row.as_written]
    changing = [row for row in same_input if _is_greedy(row) and _distinct_outputs(row) > 1]
    if not changing:
        return
    names = rows_in_words(changing, lambda row: f"{_distinct_outputs(row)} in {row['trials']} trials")
    remedy = None
    if not any(row.runs_in_worker for row in changing):
        remedy = "A server's answers vary with its cache and its other requests. trials.jsonl has each."
    yield NONDETERMINISTIC_OUTPUT.about(
        changing,
        f"Greedy decoding gave different outputs for the same input: {names}. "
        "The text shown is the first trial's.",
        remedy,
        distinct_outputs=[_distinct_outputs(row) for row in changing],
    )


def _distinct_outputs(row: SpeedRow) -> int:
    """Count the different results among a row's trials. All sequences of a batch make one result."""
    results = set()
    for sample in row.samples:
        results.add(tuple((output.token_ids, output.text) for output in sample.generation.outputs))
    return len(results)


def _speculation_changed_output(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report greedy text that no trial of the same case gave without speculative decoding.

    The model verifies each draft token, so the text ought to be the same.
    """
    greedy = [row for row in rows if _is_greedy(row)]
    plain_rows = {_key_without_speculation(row): row for row in greedy if not row.case.speculation}
    speculative_rows = [row for row in greedy if row.case.speculation]
    changed = []
    for row in speculative_rows:
        plain_row = plain_rows.get(_key_without_speculation(row))
        if not plain_row:
            continue
        plain_texts = {sample.generation.outputs[0].text for sample in plain_row.samples}
        if row["text"] not in plain_texts:
            changed.append(row)
    if not changed:
        return
    first_plain_row = plain_rows[_key_without_speculation(changed[0])]
    where, evidence = first_difference((first_plain_row, changed[0]))
    yield SPECULATION_CHANGED_OUTPUT.about(
        changed,
        f"Speculative decoding changed the greedy text of {rows_in_words(changed)}, "
        f"so its speed is that of other text. {where}",
        **evidence,
    )


def _key_without_speculation(row: SpeedRow) -> tuple[str, str, str, int]:
    case = row.case.model_copy(update={"speculation": None})
    return row["host"], case.id, row.workload_id, row["turn"]


def first_difference(pair: tuple[SpeedRow, SpeedRow]) -> tuple[str, dict[str, int | str]]:
    """Return where the texts of two rows first differ, as a sentence and as a finding's evidence."""
    old_row, new_row = pair
    position = common_prefix_length(old_row["text"], new_row["text"])
    start = max(0, position - _CHARACTERS_BEFORE_A_DIFFERENCE)
    before = excerpt(old_row["text"][start:], 50)
    after = excerpt(new_row["text"][start:], 50)
    where = f'It first parts at character {position + 1}: "{before}" became "{after}".'
    return where, {"character": position + 1, "a": before, "b": after}


def _warm_up_only(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    cold = [row for row in rows if row.readings and row.readings[0].trial.phase == "warm-up"]
    if cold:
        yield WARM_UP_ONLY.about(
            cold,
            "Only the warm-up was run, so these figures are of one first call each. Its first token can take "
            "many times as long as later ones.",
        )
