"""One line of trials.jsonl: the raw record from which every figure is derived."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar
from ovbench.schema.description import Description, FirstTokenTime, Forcing
from ovbench.schema.load import LoadTest
from ovbench.schema.quality import Score

UNKNOWN = "unknown"
"""Stands where a name or a time is required, and the other tool's file has none."""
Tool = Literal["llm_bench", "llama-bench"]
Phase = Literal["warm-up", "as-written", "measured", "short"]
"""Where the measured prompts are varied, the one as written gives the row its text, and no timing.

A short trial is the start of a measured one, and may take its place in the schedule.
"""
TIMED_PHASES = ("measured", "short")
FinishReason = Literal["stop", "length", "cancelled", "repetition"]
"""The last is of a server that cut the output because it repeated itself."""


class Imported(Frozen):
    kind: Literal["imported"] = "imported"
    source: Tool
    figures: dict[str, int | float]
    """By the keys and definitions of our metrics. What the tool does not report is absent."""
    row_values: dict[str, Scalar | None] = {}
    """What the file says, or leaves unknown, where a row would otherwise show one of our defaults."""
    claimed_tok_s: float | None = None
    """The tool's own throughput, where that is not what its times give."""
    maybe_cached: bool = False
    """The file has the signs of a prompt that came from the prefix cache."""


class Output(Frozen):
    """One generated sequence."""

    token_ids: tuple[int, ...] | None
    token_count: int
    finish_reason: FinishReason
    end_token_at: int | None = None
    """Tokens up to and including the first end token, or the one that completed a stop string."""
    end_token: str | None = None
    """The text of the token at `end_token_at`."""
    text: str
    """The whole output as an application would show it, without special tokens."""
    answer: str
    """The text up to `end_token_at`, without the reasoning that a server sent apart."""
    tail: str | None = None
    """What was forced after the end token, with special tokens spelled out."""


class Exchange(Frozen):
    """What only a request to a server has."""

    endpoint: Literal["chat", "completions"]
    length_forced_by: Forcing | None = None
    prompt_prefix: str | None = None
    """What was put before the prompt, so that the server's cache did not hold it."""
    cached_tokens: int | None = None
    counts_estimated: bool = False
    """The server sent no usage, or one that covers only part of the stream."""
    steps_estimated: bool = False
    """Its chunks were not one token each. Where it did not say, `step_tokens` go by their text's length."""
    first_token_time: FirstTokenTime = None
    server_cpu_s: float | None = None
    """Of a server on this machine whose processes could be seen."""


class Generation(Frozen):
    kind: Literal["generation"] = "generation"
    input_tokens: int
    outputs: tuple[Output, ...]
    step_times_ms: tuple[float, ...]
    """When each step's tokens were there, counted from the start of generation."""
    step_tokens: tuple[int, ...]
    """Tokens that each step gave, over the whole batch."""
    e2e_ms: float
    tokenize_ms: float | None = None
    detokenize_ms: float | None = None
    first_inference_ms: float | None = None
    """Of the first step, the part that the device took: without scheduling and sampling."""
    later_inference_ms: float | None = None
    """The same, as the mean of the other steps."""
    vision_ms: float | None = None
    """Of the first step, the part that turned pictures into embeddings."""
    grammar_compile_ms: float | None = None
    """What this process took to compile the prompt's schema when it first met it, mostly in a warm-up."""
    templated: bool = False
    template_date: str | None = None
    """What stood for today's date, where the template asks for it."""
    stop_token_ids: tuple[int, ...] | None = None
    clock: Literal["runtime", "client"] = "runtime"
    cache: Literal["cold", "warm"] | None = "cold"
    """None where a server neither lets us decide nor tells."""
    streamed: bool = False
    beams: int = 1
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    device_memory_mb: float | None = None
    made_up_prompt: str | None = None
    """What --input-tokens sent, on the first repeat. A long one lacks its middle."""
    exchange: Exchange | None = None
    """Where a server generated."""


class Calls(Frozen):
    """Equal calls of a model that writes no text step by step, made without a pause between them."""

    calls_ms: tuple[PositiveFloat, ...] = Field(min_length=1)
    device_memory_mb: float | None = None

    @property
    def e2e_ms(self) -> float:
        return sum(self.calls_ms)


class Retrieval(Calls):
    kind: Literal["retrieval"] = "retrieval"
    item_tokens: tuple[int, ...] = Field(min_length=1)
    """Of each text, or of each document with the query."""
    uncut_tokens: int | None = None
    """Of an embedder's text that was cut to `item_tokens`."""
    is_degenerate: bool = False
    """Not a number, a vector of zeros, or one score for all documents."""
    cosine_min: float | None = None
    ranking: tuple[int, ...] | None = None
    reference_ranking: tuple[int, ...] | None = None


class Segment(Frozen):
    """The text between two of Whisper's timestamps."""

    start_s: float
    end_s: float
    text: str
    loudness_range_db: float | None = None
    """Of its sound, from the quiet moments to the loudest. None where it is too short to tell."""
    sound_repeats: bool = False
    """The window that begins with it is one short clip, played again and again."""


class Transcription(Calls):
    kind: Literal["transcription"] = "transcription"
    audio_s: PositiveFloat
    text: str
    step_times_ms: tuple[float, ...]
    language: str | None = None
    """The code of the language that the model was given or detected."""
    segments: tuple[Segment, ...] = ()


class Failure(Frozen):
    kind: Literal["failure"] = "failure"
    cause: Literal["error", "crash", "timeout"]
    stage: Literal["load", "warm-up", "generate", "score"]
    message: str


class Memory(Frozen):
    """Of the worker process, in units of 2**20 bytes."""

    rss_before_mb: float
    rss_after_mb: float
    peak_rss_mb: float
    process_peak_rss_mb: float | None = None
    """The most that the process has held since it started."""


class Contention(Frozen):
    """What the whole machine did meanwhile. CPU times are summed over all cores."""

    wall_s: float
    own_cpu_s: float
    other_cpu_s: float
    steal_s: float | None = None
    swapped_mb: float | None = None
    cpu_mhz: float | None = None
    cpu_c: float | None = None
    cpu_limit_c: float | None = None
    """Where it throttles. Both are of the sensor that is hottest."""
    on_battery: bool | None = None


class Process(Frozen):
    """One loading of one Case."""

    import_s: float | None = None
    """From starting the process until it had imported the runtime."""
    load_s: float
    memory: Memory | None = None
    description: Description
    energy_unavailable: str | None = None
    loaded_alone: bool = True
    """Beside other loading, the times of its start say nothing."""


class Trial(Frozen):
    run_id: str | None = None
    case_id: str
    workload_id: str
    """Of one of the record's `workloads`, `exams` or `loads`."""
    turn: int = 1
    host_id: str
    environment_id: str
    process_id: str
    round: int = 1
    repeat: int = 1
    phase: Phase = "measured"
    started_at: str
    process: Process | None = None
    """On the first trial of each process, so that the file only ever grows."""
    memory: Memory | None = None
    contention: Contention | None = None
    energy_j: float | None = None
    copy_of: str | None = None
    """The workload whose trial stands for this one too, since it was the same work."""
    payload: Annotated[
        Generation | Retrieval | Transcription | Failure | Score | LoadTest | Imported,
        Field(discriminator="kind"),
    ]

    @property
    def wall_s(self) -> float:
        return self.contention.wall_s if self.contention else 0

    @property
    def schedule_key(self) -> tuple[str, str, str, int, int, int]:
        """Its place in the schedule."""
        return self.host_id, self.case_id, self.workload_id, self.round, self.repeat, self.turn


def seconds_between(first: Trial, later: Trial) -> float:
    return (
        datetime.fromisoformat(later.started_at) - datetime.fromisoformat(first.started_at)
    ).total_seconds()


def unresolved_failures(trials: Iterable[Trial]) -> list[Trial]:
    """The failed trials that --resume has not run again."""
    # A brief warm-up has the slot of the trial that it comes before. A full one is repeat 0.
    scheduled = [trial for trial in trials if trial.phase in TIMED_PHASES or trial.repeat == 0]
    latest = {trial.schedule_key: trial for trial in scheduled}
    return [trial for trial in latest.values() if isinstance(trial.payload, Failure)]


def why_steps_are_wrong(generation: Generation) -> str | None:
    """The runtime's record of its steps, against what we saw of the call ourselves."""
    times, sizes = generation.step_times_ms, generation.step_tokens
    if generation.exchange or not times:
        return None
    # The runtime's TTFT is a float32, and on another clock.
    if times[0] < 0 or times[-1] > 1.01 * generation.e2e_ms + 1 or list(times) != sorted(times):
        span = f"{times[0]:,.1f} to {times[-1]:,.1f} ms"
        return f"its steps run from {span} in a call of {generation.e2e_ms:,.1f} ms"
    tokens = sum(output.token_count for output in generation.outputs)
    # A step may count guesses that were dropped, beams go on after the best has ended, and a cancel is late.
    ends_evenly = generation.beams == 1 and generation.outputs[0].finish_reason != "cancelled"
    if sum(sizes) < tokens or (ends_evenly and sum(map(bool, sizes)) > tokens):
        return f"its {len(sizes):,} steps hold {sum(sizes):,} tokens, but {tokens:,} came"
    return None


def speculation_counts(
    lengths: Sequence[int], step_tokens: Sequence[int], drafted: int, accepted: int
) -> tuple[int, int] | None:
    """Completes counts that may lack the last step, as the runtime's do. None where that cannot be done.

    Every step gives a sequence one token of the model's own, so the others were accepted guesses. The sizes
    of the steps would count too many under sampling, and at a stop string. What the last step guessed for the
    output's last token or beyond is not known, and not counted.
    """
    batch, steps = len(lengths), len(step_tokens)
    took_the_same_steps = len(set(lengths)) == 1 and all(tokens % batch == 0 for tokens in step_tokens)
    if not (steps and took_the_same_steps and step_tokens[0] == batch) or (steps > 2 and not drafted):
        return None
    rejected = max(0, drafted - accepted)
    all_accepted = sum(lengths) - batch * steps
    return all_accepted + rejected, all_accepted
