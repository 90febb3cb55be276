"""One line of trials.jsonl (`Trial`): the raw record from which every figure is derived.

A trial is one workload, run once on one case. What came of it is its `payload`, such as a `Generation` or a
`Failure`. Start reading at `Trial`, after the types of its fields.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar
from ovbench.schema.description import Description, FirstTokenTime, Forcing
from ovbench.schema.load import LoadTest
from ovbench.schema.operators import OperatorTimes
from ovbench.schema.quality import Score

UNKNOWN = "unknown"
"""The stand-in for a name or a time that is required, where another tool's file has none."""
Tool = Literal["llm_bench", "llama-bench"]
Phase = Literal["warm-up", "as-written", "measured", "short", "profiled"]
"""Why a trial was run.

A "short" trial generates only the start of a measured one, and may take its place in the schedule. Where the
measured prompts are varied to defeat a server's cache, an "as-written" trial sends the unchanged prompt. Its
answer is shown, and its timing is not used. A "profiled" trial times the operators of a measured one.
"""
TIMED_PHASES = ("measured", "short")
FinishReason = Literal["stop", "length", "cancelled", "repetition"]
"""Why an output ended. "repetition" means that a server cut it because it repeated itself."""


class Imported(Frozen):
    """A measurement that was read from another tool's report."""

    kind: Literal["imported"] = "imported"
    source: Tool
    figures: dict[str, int | float]
    """Its figures, by the keys and definitions of our metrics. What the tool does not report is absent."""
    row_values: dict[str, Scalar | None] = {}
    """Values that replace our defaults in its row. None stands for a setting that the file does not give."""
    claimed_tok_s: float | None = None
    """The tool's own throughput, where that is not what its times give."""
    maybe_cached: bool = False
    """Whether the file has the signs of a prompt that came from the prefix cache."""


class Output(Frozen):
    """One generated sequence."""

    token_ids: tuple[int, ...] | None
    token_count: int
    finish_reason: FinishReason
    end_token_at: int | None = None
    """The number of tokens up to and including the first end token, or the token that ends a stop string."""
    end_token: str | None = None
    """The text of the token at `end_token_at`."""
    text: str
    """The whole output as an application would show it, without special tokens."""
    answer: str
    """The text up to `end_token_at`, without any thought."""
    tail: str | None = None
    """The text that fixed mode forced after the end token, with special tokens spelled out."""
    thought: str = ""
    """What a reasoning model wrote before its answer, without the marks around it."""
    thinking_tokens: int | None = None
    """The tokens before the answer's first, marks included. Without an answer, all up to `end_token_at`.

    It is None in formats 1 and 2, which did not tell thought from answer.
    """

    @property
    def is_only_thought(self) -> bool:
        """Whether the model thought, and never came to an answer."""
        length = self.end_token_at or self.token_count
        return bool(self.thinking_tokens) and self.thinking_tokens == length


class Exchange(Frozen):
    """What only a request to a server has."""

    endpoint: Literal["chat", "completions"]
    length_forced_by: Forcing | None = None
    prompt_prefix: str | None = None
    """What was put before the prompt, so that the server's cache did not hold it."""
    cached_tokens: int | None = None
    counts_estimated: bool = False
    """Whether the server sent no token counts, or ones that cover only part of the stream."""
    steps_estimated: bool = False
    """Whether the server's chunks were not one token each.

    Unless the server counted each chunk's tokens, `step_tokens` are then estimated from the text's length.
    """
    first_token_time: FirstTokenTime = None
    first_answer_ms: float | None = None
    """When the answer's first chunk came, if there was thought before it or the first token is unseen."""
    hidden_tokens: int = 0
    """The tokens of thought, or its opening marks, that the server never sent. No step holds them."""
    thinking_estimated: bool = False
    """Whether the chunks do not show at which token the answer began."""
    server_cpu_s: float | None = None
    """The CPU time of a server on this machine whose processes could be seen."""


class Generation(Frozen):
    """One call of a language model. A "step" is one pass that gave tokens, and the first is the prefill."""

    kind: Literal["generation"] = "generation"
    input_tokens: int
    outputs: tuple[Output, ...]
    step_times_ms: tuple[float, ...]
    """When each step's tokens were there, counted from the start of generation."""
    step_tokens: tuple[int, ...]
    """The number of tokens that each step gave, over the whole batch."""
    e2e_ms: float
    """The time of the whole call."""
    tokenize_ms: float | None = None
    detokenize_ms: float | None = None
    first_inference_ms: float | None = None
    """The part of the first step that the device took, without scheduling and sampling."""
    later_inference_ms: float | None = None
    """The same, as the mean of the other steps."""
    vision_ms: float | None = None
    """The part of the first step that turned pictures into embeddings."""
    grammar_compile_ms: float | None = None
    """The time this process took to compile the prompt's JSON Schema at first use, mostly in a warm-up."""
    templated: bool = False
    template_date: str | None = None
    """The date that the chat template was given as today's, if it uses one."""
    stop_token_ids: tuple[int, ...] | None = None
    clock: Literal["runtime", "client"] = "runtime"
    """Who timed the steps: the runtime, or we as a server's client."""
    cache: Literal["cold", "warm"] | None = "cold"
    """Whether the prompt came from a prefix cache. None where a server neither lets us decide nor tells."""
    cached_depth: int | None = None
    """How many of `input_tokens` came from the cache, where it was given only the context of --depth."""
    context_ms: float | None = None
    """The time of the call that put it there, which no figure includes."""
    streamed: bool = False
    beams: int = 1
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    """How many of the `drafted_tokens` of speculative decoding the model accepted."""
    device_memory_mb: float | None = None
    made_up_prompt: str | None = None
    """The text that --input-tokens sent, stored on the first repeat. A long text has its middle cut out."""
    exchange: Exchange | None = None
    """The details of the request, where a server generated."""


class Calls(Frozen):
    """Equal calls of a model that writes no text step by step, made without a pause between them."""

    calls_ms: tuple[PositiveFloat, ...] = Field(min_length=1)
    device_memory_mb: float | None = None

    @property
    def e2e_ms(self) -> float:
        return sum(self.calls_ms)


class Retrieval(Calls):
    """The calls of an embedding model or a reranker."""

    kind: Literal["retrieval"] = "retrieval"
    item_tokens: tuple[int, ...] = Field(min_length=1)
    """The length of each text, or of each document with the query."""
    uncut_tokens: int | None = None
    """The full length of an embedder's text that was cut to `item_tokens`."""
    is_degenerate: bool = False
    """Whether the result was not a number, a vector of zeros, or one score for all documents."""
    cosine_min: float | None = None
    """The lowest cosine similarity between an embedding and the reference model's."""
    ranking: tuple[int, ...] | None = None
    """The indexes of a reranker's documents, the best first."""
    reference_ranking: tuple[int, ...] | None = None


class Segment(Frozen):
    """The text between two of Whisper's timestamps."""

    start_s: float
    end_s: float
    text: str
    loudness_range_db: float | None = None
    """The range of its sound, from the quiet moments to the loudest. None where it is too short to tell."""
    sound_repeats: bool = False
    """Whether the window of audio that begins with this segment is one short clip, played again and again."""


class Transcription(Calls):
    """The calls of a speech model on one recording."""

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
    """A "crash" means that our worker process died, also where it was only the client of a server."""
    stage: Literal["load", "warm-up", "generate", "score", "profile"]
    message: str


class Memory(Frozen):
    """The worker's resident memory around a load or a trial, in units of 2**20 bytes."""

    rss_before_mb: float
    rss_after_mb: float
    peak_rss_mb: float
    process_peak_rss_mb: float | None = None
    """The most that the process has held since it started."""


class Contention(Frozen):
    """What the whole machine did during a trial. CPU times are summed over all cores."""

    wall_s: float
    own_cpu_s: float
    other_cpu_s: float
    steal_s: float | None = None
    """The CPU time that the hypervisor took."""
    swapped_mb: float | None = None
    cpu_mhz: float | None = None
    cpu_c: float | None = None
    """The temperature of the hottest sensor, in degrees Celsius."""
    cpu_limit_c: float | None = None
    """The temperature of that sensor at which the CPU throttles."""
    on_battery: bool | None = None


class Process(Frozen):
    """One worker process, which loaded one case."""

    import_s: float | None = None
    """The time from starting the process until it had imported the runtime."""
    load_s: float
    memory: Memory | None = None
    description: Description
    energy_unavailable: str | None = None
    """Why energy could not be measured."""
    loaded_alone: bool = True
    """Whether nothing else was loading meanwhile. If something was, the times of its start say nothing."""


class Trial(Frozen):
    """One workload, or one turn of it, run once on one case. Its ids refer to the tables of run.json."""

    run_id: str | None = None
    case_id: str
    workload_id: str
    """A key of the record's `workloads`, `exams` or `loads`."""
    turn: int = 1
    host_id: str
    environment_id: str
    process_id: str
    round: int = 1
    repeat: int = 1
    phase: Phase = "measured"
    started_at: str
    process: Process | None = None
    """How its process was loaded. Only a process's first trial has this, so that the file only ever grows."""
    memory: Memory | None = None
    contention: Contention | None = None
    energy_j: float | None = None
    raised_limit: int | None = None
    """What stood in for the workload's `max_new_tokens`, to give the model room to think."""
    copy_of: str | None = None
    """If set, this trial did not run. It copies a trial of the workload with this id: the same work."""
    payload: Annotated[
        Generation | Retrieval | Transcription | Failure | Score | LoadTest | Imported | OperatorTimes,
        Field(discriminator="kind"),
    ]

    @property
    def wall_s(self) -> float:
        return self.contention.wall_s if self.contention else 0

    @property
    def schedule_key(self) -> tuple[str, str, str, int, int, int]:
        """Its slot in the schedule. A trial that --resume runs again has the same key."""
        return self.host_id, self.case_id, self.workload_id, self.round, self.repeat, self.turn


def seconds_between(first: Trial, later: Trial) -> float:
    """Return the time from the start of one trial to the start of a later one."""
    elapsed = datetime.fromisoformat(later.started_at) - datetime.fromisoformat(first.started_at)
    return elapsed.total_seconds()


def unresolved_failures(trials: Iterable[Trial]) -> list[Trial]:
    """Return the failed trials that --resume has not run again."""
    # A brief warm-up is left out, since it shares the key of the trial after it. A full one is repeat 0.
    phases = (*TIMED_PHASES, "profiled")
    scheduled = [trial for trial in trials if trial.phase in phases or trial.repeat == 0]
    latest = {trial.schedule_key: trial for trial in scheduled}
    return [trial for trial in latest.values() if isinstance(trial.payload, Failure)]


def why_steps_are_wrong(generation: Generation) -> str | None:
    """Check the runtime's record of its steps against what we saw of the call ourselves.

    Return the contradiction in words, or None if there is none. A server's steps are not checked.
    """
    times_ms = generation.step_times_ms
    if generation.exchange or not times_ms:
        return None
    # The runtime's TTFT is a float32, and on another clock, so it may be over by 1% and 1 ms.
    latest_possible_ms = 1.01 * generation.e2e_ms + 1
    is_in_order = list(times_ms) == sorted(times_ms)
    if times_ms[0] < 0 or times_ms[-1] > latest_possible_ms or not is_in_order:
        span = f"{times_ms[0]:,.1f} to {times_ms[-1]:,.1f} ms"
        return f"its steps run from {span} in a call of {generation.e2e_ms:,.1f} ms"

    step_count = len(generation.step_tokens)
    tokens_in_steps = sum(generation.step_tokens)
    output_tokens = sum(output.token_count for output in generation.outputs)
    # A step may count draft tokens that were dropped, so only the number of steps has an upper limit.
    # Even that fails for beams, which go on after the best has ended, and for a cancel, which comes late.
    ends_with_output = generation.beams == 1 and generation.outputs[0].finish_reason != "cancelled"
    steps_with_tokens = step_count - generation.step_tokens.count(0)
    has_too_many_steps = ends_with_output and steps_with_tokens > output_tokens
    if tokens_in_steps < output_tokens or has_too_many_steps:
        return f"its {step_count:,} steps hold {tokens_in_steps:,} tokens, but {output_tokens:,} came"
    return None


def speculation_counts(
    lengths: Sequence[int], step_tokens: Sequence[int], drafted: int, accepted: int
) -> tuple[int, int] | None:
    """Return the numbers of drafted and of accepted tokens of speculative decoding, last step included.

    `lengths` are those of the batch's outputs. `drafted` and `accepted` may lack the last step, as the
    runtime's counts do. Return None if they cannot be completed, as where the sequences took different steps.

    Every step gives a sequence one token of the model's own, so all its other tokens were accepted drafts.
    Counting by `step_tokens` would give too many under sampling, and at a stop string. What the last step
    drafted for the output's last token or beyond is not known, and not counted.
    """
    batch = len(lengths)
    steps = len(step_tokens)
    took_the_same_steps = len(set(lengths)) == 1 and all(tokens % batch == 0 for tokens in step_tokens)
    if not steps or not took_the_same_steps or step_tokens[0] != batch:
        return None
    # The first step is the prefill and the last may be uncounted, but any between them must have drafted.
    if steps > 2 and not drafted:
        return None
    rejected = max(0, drafted - accepted)
    all_accepted = sum(lengths) - batch * steps
    return all_accepted + rejected, all_accepted
