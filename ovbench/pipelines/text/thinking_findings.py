"""Report where a reasoning model never came to an answer, or thought although it was told not to.

A row sums up the trials of one workload on one case, and `shown` is the generation whose text is judged.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted, excerpt
from ovbench.schema.trial import Output

UNFINISHED_THINKING = Code(
    "unfinished-thinking",
    severity="warning",
    symptom="empty",
    cause="A [reasoning model](reasoning.md) gave only thought and no answer, mostly because the limit on "
    "tokens ended it. TTFT and decode speed hold. The severity is info in fixed mode.",
    cure="Raise `--max-new-tokens`, or give `--thinking off`.",
    bends_timings=False,
    spoils_output=True,
)
THINKING_NOT_OFF = Code(
    "thinking-not-off",
    severity="warning",
    symptom="figures",
    cause="The model thought despite `--thinking off`, so the wait for its answer includes thought.",
    cure="Check that the chat template is this model's own, and that a server passes its switch on.",
    bends_timings=False,
)
_LOOP_REMEDY = "More tokens would not end it. Most reasoning models need sampling, as with --temperature 0.6."
_MOST_TOKENS_OF_MARKS = 8
_ENDED_REMEDY = "Check that the chat template is this model's own, with ovbench doctor."


def unfinished_thinking(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a finding for each way in which outputs stopped within their thought."""
    free_to_answer = {(row.place, row["workload"]) for row in rows if row["mode"] == "eos"}
    looping = []
    ended = []
    cut = []
    cut_in_fixed_mode = []
    for row in rows:
        output = _unanswered_output(row)
        is_fixed = row["mode"] == "fixed"
        # Whether the model comes to an answer is then for eos mode to show.
        if not output or (is_fixed and (row.place, row["workload"]) in free_to_answer):
            continue
        if row["thought_loop_period"]:
            looping.append(row)
        elif output.end_token_at:
            ended.append(row)
        elif is_fixed:
            cut_in_fixed_mode.append(row)
        else:
            cut.append(row)

    if looping:
        names = rows_in_words(looping, _period_in_words)
        message = f"The thought loops, and no answer came: {names}."
        yield UNFINISHED_THINKING.about(looping, message, _LOOP_REMEDY, text=_thought_excerpt(looping[0]))
    if ended:
        message = f"The model ended within its thought, and gave no answer: {rows_in_words(ended)}."
        yield UNFINISHED_THINKING.about(ended, message, _ENDED_REMEDY, text=_thought_excerpt(ended[0]))
    if cut:
        names = rows_in_words(cut, _limit_in_words)
        message = f"The limit ended the thought before any answer: {names}."
        could_turn_off = any(row["thinking"] is not False and row["server"] != "plain" for row in cut)
        yield UNFINISHED_THINKING.about(cut, message, None if could_turn_off else "Raise --max-new-tokens.")
    if cut_in_fixed_mode:
        names = rows_in_words(cut_in_fixed_mode, _limit_in_words)
        yield UNFINISHED_THINKING.with_severity("info").about(
            cut_in_fixed_mode,
            f"All that fixed mode timed was thought: {names}. The timings hold.",
            "To measure the wait for the answer, use --mode eos.",
        )


def thinking_not_off(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    thinking = [row for row in rows if row["thinking"] is False and _has_thought(row)]
    if thinking:
        message = f"The model thought despite --thinking off: {rows_in_words(thinking)}."
        yield THINKING_NOT_OFF.about(thinking, message, text=_thought_excerpt(thinking[0]))


def _has_thought(row: SpeedRow) -> bool:
    """Tell whether a row has more than the marks of an empty thought. A server may have hidden its text."""
    return bool(row["thought"]) or (row["thinking_tokens"] or 0) > _MOST_TOKENS_OF_MARKS


def _unanswered_output(row: SpeedRow) -> Output | None:
    """Return an output of the row that has thought and no answer, unless a user cancelled it."""
    for sample in row.samples:
        for output in sample.generation.outputs:
            if output.is_only_thought and output.finish_reason != "cancelled":
                return output
    return None


def _period_in_words(row: SpeedRow) -> str:
    return f"every {counted(row['thought_loop_period'], row.repetition_unit)}"


def _limit_in_words(row: SpeedRow) -> str:
    return counted(row["max_new_tokens"], "token")


def _thought_excerpt(row: SpeedRow) -> str:
    return excerpt(row.shown.outputs[0].thought, 200)
