"""Options that several commands share. Values stay text here; the Plan is what checks them."""

import json
import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from ovbench.schema.errors import InputError

_SWITCH_LISTS = {"prefix_cache", "prompt_lookup"}
_FREE_TEXT = Parameter(allow_leading_hyphen=True)
MODEL_HELP = (
    "A Hugging Face id or folder, an OpenVINO IR folder, a .gguf file, or a server's http(s):// address. "
    "LABEL=MODEL names it in reports."
)
Number = Annotated[str | None, Parameter(metavar="N")]
Numbers = Annotated[str | None, Parameter(metavar="N,...")]
SwitchList = Annotated[str | None, Parameter(metavar="[off,on]")]
command_line: ContextVar[tuple[str, ...]] = ContextVar("command_line")


def _flattened(title: str, order: int) -> Parameter:
    return Parameter(name="*", group=Group(title, sort_key=order))


@_flattened("Prompts", 1)
@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    prompt: Annotated[list[str], Parameter(name=("--prompt", "-p"), metavar="TEXT"), _FREE_TEXT] = field(
        default_factory=list
    )
    "A prompt. Repeat it for several."
    prompts: Annotated[list[str], Parameter(metavar="FILE|SUITE")] = field(default_factory=list)
    "A JSONL, JSON, CSV, Excel or text file, or a suite: default, chat, code, summarize, multilingual."
    prompt_field: Annotated[str | None, Parameter(metavar="NAME")] = None
    "The field or column of those files that holds the prompt, where its name is not a usual one."
    sample: Number = None
    "Take N prompts of each file, drawn by --seed."
    input_tokens: Numbers = None
    "A synthetic prompt of exactly N tokens, template included."
    depth: Numbers = None
    "Put N more tokens of text before each prompt, to see decode speed deep in the context."


@_flattened("Other inputs", 2)
@dataclass(frozen=True, kw_only=True)
class MediaOptions:
    image: Annotated[list[str], Parameter(metavar="FILE")] = field(default_factory=list)
    "A picture that goes with each prompt of a vision-language model. Repeatable."
    image_size: Numbers = None
    "A made-up picture of N by N pixels."
    audio: Annotated[list[str], Parameter(metavar="FILE")] = field(default_factory=list)
    "A recording for a speech model: WAV, FLAC, OGG or MP3. Repeatable."
    transcript: Annotated[list[str], Parameter(metavar="FILE")] = field(default_factory=list)
    "What is said in it, for the word error rate. Give one for each --audio, in their order."
    language: Annotated[str | None, Parameter(metavar="CODE")] = None
    "The language that is spoken, such as en. Without it, the model guesses."
    documents: Annotated[str | None, Parameter(metavar="FILE")] = None
    "What a reranker ranks for each prompt, written as a prompt file."
    pooling: Annotated[str | None, Parameter(metavar="cls|mean|last_token")] = None
    "For an embedding model (default: as its own files ask)."


@_flattened("Template", 2)
@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    raw: bool = False
    "Send the prompt without the chat template."
    system: Annotated[str | None, Parameter(metavar="TEXT"), _FREE_TEXT] = None
    "A system prompt."
    chat_template: Annotated[str | None, Parameter(metavar="FILE")] = None
    "A Jinja template to use instead of the model's."
    template_var: Annotated[list[str], Parameter(metavar="KEY=VALUE")] = field(default_factory=list)
    "A variable for the template, such as enable_thinking=false."


@_flattened("Generation", 3)
@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    temperature: Number = None
    "Sample at this temperature. Without it, decoding is greedy."
    top_p: Number = None
    "Sample from the likeliest tokens that add up to this probability."
    top_k: Number = None
    "Sample from this many of the likeliest tokens."
    seed: Number = None
    "For sampling, and for --sample (default 0)."
    repetition_penalty: Number = None
    "Above 1 discourages tokens that came before (default 1)."
    stop_token: Annotated[list[str], Parameter(metavar="TOKEN"), _FREE_TEXT] = field(default_factory=list)
    "One more end token, as its text or id."
    stop_string: Annotated[list[str], Parameter(metavar="TEXT"), _FREE_TEXT] = field(default_factory=list)
    "Text that ends the answer."


@_flattened("Length and form", 4)
@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    mode: Annotated[str | None, Parameter(metavar="fixed|eos|both")] = None
    "fixed: exactly --max-new-tokens, running past end tokens. eos: stop at one. Default: both."
    max_new_tokens: Numbers = None
    "For every prompt. Default: the length in its prompt file, or else 128."
    batch: Numbers = None
    "Copies of the prompt that are generated together (default 1)."
    beams: Numbers = None
    "Beam search with this many beams (default 1)."
    json_schema: Annotated[str | None, Parameter(metavar="FILE|none,...")] = None
    "Hold each answer to this JSON Schema. The default mode is then eos."


@_flattened("Model and device", 5)
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    device: Annotated[str | None, Parameter(metavar="D,...")] = None
    "CPU (default), GPU, GPU.1, NPU, AUTO: see `ovbench devices`."
    weights: Annotated[str | None, Parameter(metavar="W,...")] = None
    "What to export to: fp32, fp16, int8 (default), int4, int4-npu."
    group_size: Number = None
    "For int4: weights that share a scale; -1 for a whole channel."
    ratio: Number = None
    "For int4: the share of weights in int4; the rest are int8."
    symmetric: bool = False
    "Quantize without a zero point."
    compression: Annotated[str | None, Parameter(metavar="METHOD,...")] = None
    "For int4: plain (default) only rounds. awq, awq+scale and gptq fit to a text. preset is optimum-cli's."
    calibration: Annotated[str | None, Parameter(metavar="FILE")] = None
    "That text, in place of the built-in one."
    random_weights: bool = False
    "Fetch only the config and tokenizer, and time the model with random weights, in fixed mode."
    trust_remote_code: bool = False
    "Let the export run Python code that comes with the model."
    threads: Numbers = None
    "CPU threads for inference."
    core_type: Annotated[str | None, Parameter(metavar="any|pcore|ecore,...")] = None
    "Which cores of a hybrid CPU to use."
    pinning: Annotated[str | None, Parameter(metavar="on|off,...")] = None
    "Pin threads to cores."
    attention: Annotated[str | None, Parameter(metavar="PA|SDPA,...")] = None
    "The attention backend (default PA, where it loads)."
    kv_precision: Annotated[str | None, Parameter(metavar="TYPE,...")] = None
    "Of the KV cache, such as u8, f16 or f32."
    set: Annotated[list[str], Parameter(metavar="KEY=VALUE,...")] = field(default_factory=list)
    "An OpenVINO property, such as DYNAMIC_QUANTIZATION_GROUP_SIZE=0,32."


@_flattened("Runtime features", 6)
@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    prefix_cache: SwitchList = None
    "Measure prefix-cache hits on purpose. --prefix-cache=off,on measures both."
    prompt_lookup: SwitchList = None
    "Guess tokens from the prompt. --prompt-lookup=off,on measures both."
    lookup_ngram: Number = None
    "The longest n-gram that prompt lookup searches for (default 3)."
    draft_model: Annotated[str | None, Parameter(metavar="MODEL|none,...")] = None
    "Guess tokens with this smaller model."
    assistant_tokens: Numbers = None
    "Tokens guessed for each step (default 5)."
    lora: Annotated[str | None, Parameter(metavar="PATH|none,...")] = None
    "A LoRA adapter: a .safetensors file or a PEFT folder."
    lora_alpha: Number = None
    "The adapter's scale (default: as it was trained, or 1)."
    compile_cache: Annotated[str | None, Parameter(metavar="off|cold|warm,...")] = None
    "Load with no compile cache (default), an empty one or a full one."
    python: Annotated[str | None, Parameter(metavar="PATH|current,...")] = None
    "The Python environment that the worker runs in, to compare OpenVINO releases."


@_flattened("Measuring", 7)
@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    repeats: Number = None
    "Measured trials in one process (default 3, or 1 where the run chooses its rounds)."
    rounds: Number = None
    "Fresh processes for each case, interleaved (default: up to 5, by how long loading takes)."
    isolate: bool = False
    "Give each prompt or input length a process of its own, so that its peak memory is its own."
    timeout: Annotated[str | None, Parameter(metavar="SECONDS")] = None
    "For one trial (default 600)."
    precision: Annotated[str | None, Parameter(metavar="P%")] = None
    "Choose the rounds, from a pilot, so that intervals are about this narrow."
    budget: Annotated[str | None, Parameter(metavar="TIME")] = None
    "Measure for at most this long, such as 90s or 10m."
    cooldown: Annotated[str | None, Parameter(metavar="TIME")] = None
    "Pause so long between trials, or with --duration between cases."


@_flattened("Sustained speed", 7)
@dataclass(frozen=True, kw_only=True)
class DurationOptions:
    duration: Annotated[str | None, Parameter(metavar="TIME")] = None
    "Let one process for each case generate without pause for this long, to see whether it holds its speed."


@_flattened("Quality", 7)
@dataclass(frozen=True, kw_only=True)
class QualityOptions:
    text: Annotated[str | None, Parameter(metavar="FILE")] = None
    "Plain text for perplexity. The built-in one suits comparing variants, not published figures."
    reference: Annotated[str | None, Parameter(metavar="MODEL")] = None
    "For KL divergence and agreement: the original Hugging Face model, an IR folder or a GGUF file."
    choices: Annotated[str | None, Parameter(metavar="FILE")] = None
    "Multiple choice as JSONL with context, choices, and answer as an index."
    tasks: Annotated[str | None, Parameter(metavar="NAME,...")] = None
    "Tasks of lm-eval, which is the eval extra."
    include_path: Annotated[str | None, Parameter(metavar="DIR")] = None
    "A folder with lm-eval tasks of your own."
    limit: Number = None
    "Score only the first N windows of the text, N greedy passages, and the first N items of each set."
    window: Number = None
    "Tokens of the text that the model sees at once (default 1024)."
    stride: Number = None
    "Tokens by which the window moves (default: half of it)."


@_flattened("Quality", 7)
@dataclass(frozen=True, kw_only=True)
class QualityBesideSpeed(QualityOptions):
    quality: bool = False
    "Score each case too, and put that in its rows. The other options of this group imply it."


@_flattened("Files", 8)
@dataclass(frozen=True, kw_only=True)
class FileOptions:
    encoding: Annotated[str | None, Parameter(metavar="NAME")] = None
    "The encoding of your files that are not Unicode, such as cp1250. Without it, one is guessed."


@_flattened("Output", 9)
@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None
    "Write exactly this folder (default results/<time>-<name>)."
    json: bool = False
    "Print one JSON object, and nothing else, on stdout."


@_flattened("Table", 9)
@dataclass(frozen=True, kw_only=True)
class TableOptions:
    columns: Annotated[str | None, Parameter(metavar="KEY,...")] = None
    "The keys of a row that the overview shows. With input_tokens or prompt_id, each workload gets a line."
    verbose: bool = False
    "Print every table, answer and finding, as the page has them."


@_flattened("Planning", 8)
@dataclass(frozen=True, kw_only=True)
class PlanningOptions:
    dry_run: bool = False
    "List the cases with a time estimate, and run nothing."
    resume: bool = False
    "Finish the run in --out: measure only what it lacks."


@_flattened("Fleet", 8)
@dataclass(frozen=True, kw_only=True)
class TrustOptions:
    tls: Annotated[Path | None, Parameter(metavar="DIR")] = None
    "A folder from `ovbench fleet certificates`. Without it, a fleet is for one user on one machine."
    insecure: bool = False
    "Do without TLS. Whoever reaches the scheduler can run any program on every host."


@_flattened("Fleet", 8)
@dataclass(frozen=True, kw_only=True)
class FleetOptions(TrustOptions):
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    "Run on every host that has joined this scheduler: see `ovbench fleet`."
    hosts: Number = None
    "Start once so many hosts have joined (default 1). Later ones take part too."
    wait: Annotated[str | None, Parameter(metavar="TIME")] = None
    "How long to wait for those, and for a lost host to come back (default 60s)."
    share: Annotated[str | None, Parameter(metavar="AXIS,...")] = None
    "Identical hosts divide the cases by these axes, such as model. Those that agree in them stay together."


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """These options stand alone or take a list, and cyclopts knows only one or the other."""
    flags = {"--" + key.replace("_", "-") for key in _SWITCH_LISTS}
    return [
        f"{word}=on" if word in flags and not set(following.lower().split(",")) <= {"on", "off"} else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]


def plan_values(*groups: Any) -> dict[str, object]:
    """The options that were given, as a Plan's fields."""
    values: dict[str, object] = {}
    for group in filter(None, groups):
        for option in fields(group):
            value = getattr(group, option.name)
            if value is not None and value is not False and value != []:
                values[option.name] = _parse(option.name, value, _takes_a_list(option.type))
    return values


def _takes_a_list(annotation: Any) -> bool:
    """As its help says."""
    settings = getattr(annotation, "__metadata__", ())
    return any("," in (setting.metavar or "") for setting in settings)


def _parse(key: str, value: Any, is_list: bool) -> object:
    if key == "device":
        # In AUTO:GPU,CPU the commas belong to the device.
        plain, colon, candidates = value.partition(":")
        *others, last = _items(plain)
        return [*others, last + colon + candidates]
    if key == "slo":
        return [item for text in value for item in _items(text)]
    if key == "set":
        properties: dict[str, list[object]] = {}
        for name, text in _assignments("--set", value):
            properties.setdefault(name, []).extend(map(_scalar, _items(text)))
        return properties
    if key == "template_var":
        return {name: _scalar(text) for name, text in _assignments("--template-var", value)}
    return _items(value) if is_list else value


def _items(text: str) -> list[str]:
    if text.endswith(","):
        raise InputError(f'the list "{text}" ends with a comma.', "Write a list without spaces, such as 1,2.")
    return [item.strip() for item in text.split(",")]


def _assignments(option: str, texts: list[str]) -> list[tuple[str, str]]:
    pairs = [text.partition("=") for text in texts]
    for name, _, text in pairs:
        if not name.strip() or not text:
            raise InputError(f'{option} "{name}" lacks a key or a value.', f"Write {option} KEY=VALUE.")
    return [(name.strip(), text) for name, _, text in pairs]


def _scalar(text: str) -> object:
    """Numbers and switches get their type: an NPU, for one, refuses "1024" as text."""
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else text
