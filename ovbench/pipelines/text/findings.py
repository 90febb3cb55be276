"""What the generated text shows that a reader of its timings has to know."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.models.recipe import as_options
from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.prompting import SHORTEST_REQUEST
from ovbench.pipelines.text.structured import invalid_json
from ovbench.pipelines.text.twins import sound_with_larger_weights
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted, excerpt, shell_line
from ovbench.schema.trial import why_steps_are_wrong

_MOST_EVIDENCE = 50

FORCED_LENGTH = Code(
    "forced-length",
    "info",
    "repeats",
    "Fixed mode went on after the model had ended its answer. What follows the end token is made up and may "
    "repeat. The timings hold.",
    "Judge the text by the eos rows, or run with `--mode eos`.",
)
GREEDY_LOOP = Code(
    "greedy-loop",
    "info",
    "repeats",
    "A small or base model loops by itself under greedy decoding. `doctor` says so only if a penalty or "
    "sampling ends the loop.",
    "Try `--repetition-penalty 1.2` or `--temperature 0.7`.",
)
BROKEN_OUTPUT = Code(
    "broken-output",
    "error",
    "empty",
    "The answer was empty, or nothing but line breaks, or one token over and over, or bytes that are not "
    "text.",
    "Run `ovbench doctor MODEL` to find the cause.",
    spoils_output=True,
)
PREFIX_CACHE_HIT = Code(
    "prefix-cache-hit",
    "warning",
    "figures",
    "The prompt came from the cache, so TTFT does not include reading it. It is only info where "
    "`--prefix-cache` asked for that.",
    "Compare this TTFT only with other warm ones.",
)
SHORT_OUTPUT = Code(
    "short-output",
    "warning",
    "figures",
    "Fixed mode gave fewer tokens than were asked for, usually at a device's length limit.",
    "Raise that limit, or lower `--max-new-tokens`.",
)
SCHEMA_REMEDY = "A server cannot be held to both a length and a schema, so use --mode eos."
NONDETERMINISTIC_OUTPUT = Code(
    "nondeterministic-output",
    "warning",
    "figures",
    "Greedy decoding gave different outputs for one input.",
    "Compare with `--device CPU --set INFERENCE_PRECISION_HINT=f32`. `trials.jsonl` has each output.",
    bends_timings=False,
)
GUESSING_CHANGED_OUTPUT = Code(
    "guessing-changed-output",
    "warning",
    "figures",
    "A draft model or prompt lookup gave other greedy text than the same case without it.",
    "Checking several tokens at once rounds differently, which can turn a close choice. To tell that from a "
    "fault, compare both with `--weights fp32 --set INFERENCE_PRECISION_HINT=f32 --kv-precision f32`.",
    bends_timings=False,
)
NO_ROOM_FOR_A_REQUEST = Code(
    "no-room-for-a-request",
    "info",
    "empty",
    "The chat template takes nearly all of `--input-tokens`, so the model was asked nothing that makes "
    "sense. The timings hold.",
    "Ask for more `--input-tokens`, or use `--raw`.",
)
IMPOSSIBLE_TIMING = Code(
    "impossible-timing",
    "error",
    "figures",
    "The runtime reported steps that do not add up to the trial's tokens, or do not fit inside its call. "
    "That trial's TTFT and speeds are left out.",
    "Report it with the file from `ovbench devices --check`. `e2e_ms` is timed by ovbench, and holds.",
)
WRONG_POSITIONS = Code(
    "wrong-positions",
    "warning",
    "figures",
    "One attention backend gives this model's tokens the wrong positions, so its text is not quite the "
    "model's. The timings hold. `doctor` reports it where ovbench avoids that backend, but GenAI would not.",
    "Use the other `--attention`.",
    check="files",
    bends_timings=False,
)
RANDOM_WEIGHTS = Code(
    "random-weights",
    "info",
    "figures",
    "The model has [random weights](models.md#without-the-weights), so only its timings and memory mean "
    "anything. This is a warning for a mixture of experts, which then chooses other experts than it would.",
    "Confirm what you choose with the real weights.",
    bends_timings=False,
)
WARM_UP_ONLY = Code(
    "warm-up-only",
    "warning",
    "imported",
    "Only the warm-up was run, so each figure is that of one first call, which is slow.",
    "Run `ovbench llm-bench` with `-n 3` or more.",
)


def text_findings(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    sampled = [row for row in rows if row.samples]
    judged = [row for row in sampled if not row.case.model.has_random_weights]
    yield from _random_weights([row for row in sampled if row.case.model.has_random_weights])
    for own in group_rows(judged, "model", "weights", "device"):
        yield from _broken_output(own)
    yield from _impossible_timing(sampled)
    yield from _short_output(sampled)
    yield from _nondeterministic(judged)
    yield from guessing_changed_output(judged)
    yield from _cache_hits(sampled)
    for rule in (invalid_json, _wrong_positions, _no_room, _forced_length, _looping_answer):
        yield from rule(judged)
    yield from _warm_up_only(rows)


def _impossible_timing(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    def why(row: SpeedRow) -> str:
        return next(filter(None, (why_steps_are_wrong(sample.generation) for sample in row.samples)), "")

    if wrong := list(filter(why, rows)):
        message = f"The runtime's own timings cannot be right, and are left out: {naming(wrong, why)}."
        yield IMPOSSIBLE_TIMING.about(wrong, message)


def _wrong_positions(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    # With SDPA, GenAI 2026.4 counts the prompt of this one family from 1, and its answer from 0.
    shifted = []
    for row in rows:
        is_gemma3 = (row.case.model.kind, row.case.model.architecture) == ("vision", "gemma3")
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
    for own in group_rows(rows, "label"):
        code, footprint = RANDOM_WEIGHTS, own[0].case.model.footprint
        message = f"{own[0]['label']} ran with random weights. Its text is nonsense, and is not judged."
        if footprint and footprint.has_experts:
            code = code.at("warning")
            message += (
                " It is a mixture of experts, and a random router spreads tokens over them differently, so "
                "the real model may be faster or slower."
            )
        yield code.about(own, message)


def made_up_prompt(row: SpeedRow) -> str | None:
    return next(filter(None, (sample.generation.made_up_prompt for sample in row.samples)), None)


def _no_room(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    cramped = [
        row
        for row in rows
        if row["templated"]
        and (sent := made_up_prompt(row))
        and not any(start in sent for start in (SHORTEST_REQUEST, row.workload.prompt.turns[0][:40]))
    ]
    if cramped:
        message = (
            f"The template leaves no room for a request in {naming(cramped)}, so the answer means little."
        )
        yield NO_ROOM_FOR_A_REQUEST.about(cramped, message)


def _forced_length(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    forced = [row for row in rows if row["end_token_at"] and row["end_token_at"] < row["output_tokens"]]
    if not forced:
        return
    yield FORCED_LENGTH.about(
        forced,
        "Fixed mode ran on after the model had ended its answer: "
        + naming(
            [own[0] for own in group_rows(forced, "prompt_id", "end_token_at")],
            lambda row: f"ended at token {row['end_token_at']} of {row['output_tokens']}",
        )
        + ". What follows an end token is made up and may repeat. That is no fault of the model, "
        "and the timings hold.",
        tails=[
            {
                **{
                    key: row[key]
                    for key in ("prompt_id", "end_token_at", "output_tokens", "tail_repeat_4gram")
                },
                "tail": excerpt(row.samples[0].generation.outputs[0].tail or "", 120),
            }
            for row in forced[:_MOST_EVIDENCE]
        ],
    )


def _short_output(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    def shortest(row: SpeedRow) -> int:
        return min(output.token_count for sample in row.samples for output in sample.generation.outputs)

    by_remedy: dict[str, list[SpeedRow]] = {}
    for row in rows:
        forced = row["mode"] == "fixed" and row["finish_reason"] not in ("cancelled", "repetition")
        if forced and shortest(row) < row["max_new_tokens"]:
            by_remedy.setdefault(_why_short(row), []).append(row)
    for remedy, short in by_remedy.items():
        listed = naming(short, lambda row: f"{shortest(row)} of {row['max_new_tokens']} tokens")
        message = (
            f"Fixed mode came back short: {listed}. These timings cover fewer tokens than were asked for."
        )
        yield SHORT_OUTPUT.about(short, message, remedy, output_tokens=[*map(shortest, short)])


def _why_short(row: SpeedRow) -> str:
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
    firsts = {row["id"]: row.shown for row in rows}
    faults = {
        key: broken_output(first.outputs[0], templated=first.templated) for key, first in firsts.items()
    }
    if broken := [row for row in rows if faults[row["id"]] and not _only_lacked_its_template(row)]:
        case = broken[0].case
        options = [] if not broken[0].runs_in_worker else ["--device", case.device]
        options += as_options(case.model.recipe).split() if case.model.recipe else []
        lead = "To find the cause:\n"
        if all(row.workload.formatting.raw and not row["answer"].strip() for row in broken):
            lead = "A sound chat model may end at once on a prompt without its template. If that is not it:\n"
        yield BROKEN_OUTPUT.about(
            broken,
            f"These timings are of broken output: {naming(broken, lambda row: str(faults[row['id']]))}.",
            lead + shell_line(["ovbench", "doctor", case.model.source, *options]),
            text=excerpt(broken[0]["answer"], 200),
        )


def _only_lacked_its_template(row: SpeedRow) -> bool:
    """It ended at once on bare text, as a chat model may, and what was forced after that is text."""
    is_chat_model = bool(row.description and row.description.chat_template)
    ended_at_once = row.workload.formatting.raw and not row["answer"].strip() and row["end_token_at"]
    return bool(is_chat_model and ended_at_once and row["text"].strip())


def _looping_answer(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    looping = [row for row in rows if row["answer_loop_period"] and row.workload.sampling.temperature == 0]
    sound_twins = {row: twin for row in looping if (twin := sound_with_larger_weights(row, rows))}
    if damaged := list(sound_twins):
        twin = sound_twins[damaged[0]]
        yield GREEDY_LOOP.about(
            damaged,
            f"{_loops(damaged)} With {twin['weights']} weights it does not, so these may be damaged.",
            "Give this result's folder to ovbench doctor, which holds the two against each other.",
            text=excerpt(damaged[0]["answer"], 200),
        )
    if others := [row for row in looping if row not in sound_twins]:
        yield GREEDY_LOOP.about(
            others,
            f"{_loops(others)} Small and base models do this under greedy decoding, and so do damaged ones.",
            text=excerpt(others[0]["answer"], 200),
        )


def _loops(rows: Sequence[SpeedRow]) -> str:
    named = naming(rows, lambda row: f"every {counted(row['answer_loop_period'], row.repetition_unit)}")
    return f"The answer itself loops, before any end token: {named}."


def _nondeterministic(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    def variants(row: SpeedRow) -> int:
        return len(
            {
                (sample.generation.outputs[0].token_ids, sample.generation.outputs[0].text)
                for sample in row.samples
            }
        )

    same_input = [row for row in rows if not row.as_written]
    changing = [row for row in same_input if row.workload.sampling.temperature == 0 and variants(row) > 1]
    if changing:
        yield NONDETERMINISTIC_OUTPUT.about(
            changing,
            "Greedy decoding gave different outputs for the same input: "
            + naming(changing, lambda row: f"{variants(row)} in {row['trials']} trials")
            + ". The text shown is the first trial's.",
            "A server's answers vary with its cache and its other requests. trials.jsonl has each."
            if not any(row.runs_in_worker for row in changing)
            else None,
            distinct_outputs=[variants(row) for row in changing],
        )


def _cache_hits(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    warm = [
        row
        for row in rows
        if row["cache"] == "warm"
        and row["turn"] == 1
        and not row.workload.interactive
        and (row.case.prefix_cache or row.runs_in_worker)
    ]
    if warm:
        yield PREFIX_CACHE_HIT.at("info" if all(row.case.prefix_cache for row in warm) else "warning").about(
            warm,
            f"The prompt of {naming(warm)} came from the prefix cache, so TTFT does not include reading it.",
            f"{PREFIX_CACHE_HIT.remedy} Without --prefix-cache it is the cold figure.",
        )


def guessing_changed_output(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Guesses are checked by the model, so greedy text ought to be what it writes without them."""

    def without_guessing(row: SpeedRow) -> tuple[str, str, str, int]:
        case = row.case.model_copy(update={"speculation": None})
        return row["host"], case.id, row.workload_id, row["turn"]

    def texts(row: SpeedRow) -> set[str]:
        return {sample.generation.outputs[0].text for sample in row.samples}

    greedy = [row for row in rows if row.workload.sampling.temperature == 0]
    plain = {without_guessing(row): row for row in greedy if not row.case.speculation}
    pairs = [(plain.get(without_guessing(row)), row) for row in greedy if row.case.speculation]
    if changed := [(a, b) for a, b in pairs if a and b["text"] not in texts(a)]:
        hit = [b for _, b in changed]
        where, evidence = first_difference(changed[0])
        yield GUESSING_CHANGED_OUTPUT.about(
            hit,
            f"Guessing changed the greedy text of {naming(hit)}, so its speed is that of other text. {where}",
            **evidence,
        )


def first_difference(pair: tuple[SpeedRow, SpeedRow]) -> tuple[str, dict[str, int | str]]:
    one, other = (row["text"] for row in pair)
    parting = next(
        (index for index, (x, y) in enumerate(zip(one, other, strict=False)) if x != y),
        min(len(one), len(other)),
    )
    before, after = (excerpt(text[max(0, parting - 15) :], 50) for text in (one, other))
    where = f'It first parts at character {parting + 1}: "{before}" became "{after}".'
    return where, {"character": parting + 1, "a": before, "b": after}


def _warm_up_only(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    if cold := [row for row in rows if row.readings and row.readings[0].trial.phase == "warm-up"]:
        yield WARM_UP_ONLY.about(
            cold,
            "Only the warm-up was run, so these figures are of one first call each. Its first token can take "
            "many times as long as later ones.",
        )
