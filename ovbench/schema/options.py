"""Every option of a Plan, declared once. The Plan's field of the same name has its type and its default.

`--help` reads this module, so it imports nothing heavy.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ovbench.schema.model import Kind

# model.py has these kinds too, but it imports pydantic. A test checks that the two agree.
_LANGUAGE: tuple[Kind, ...] = ("text", "vision")
_RETRIEVAL: tuple[Kind, ...] = ("embedding", "reranking")
ANY_KIND: tuple[Kind, ...] = (*_LANGUAGE, *_RETRIEVAL, "speech")


@dataclass(frozen=True)
class Option:
    """One option. `help` and `metavar` are only shown, and the other fields say how it is treated."""

    key: str
    help: str = ""
    _: KW_ONLY
    metavar: str = ""
    """What --help calls one value."""
    short: str = ""
    """A short flag, such as -p."""
    is_switch: bool = False
    """It needs no value. If it is a list too, it may take off,on."""
    is_list: bool = False
    """Commas separate several values."""
    is_repeatable: bool = False
    is_keyed: bool = False
    """It is written as KEY=VALUE, or as a table in a plan file."""
    is_path: bool = False
    """It may name a file or a folder, which is looked for beside a plan file and may move before --resume.

    Since the path may change, the file's content has to be part of the id of a case, workload or evaluation.
    """
    is_labelled: bool = False
    """LABEL= may stand before a value."""
    is_text: bool = False
    """It is sent to the model, so it is stored and shown as it is, however much it looks like a path."""
    is_load_time: bool = False
    """It decides how a model is made or loaded, so it does not reach a server."""
    kinds: tuple[Kind, ...] = _LANGUAGE
    """The kinds of model that take it."""

    @property
    def flags(self) -> tuple[str, ...]:
        """Its long flag, and its short one if it has one."""
        if self.short:
            return option_name(self.key), self.short
        return (option_name(self.key),)


def option_name(key: str) -> str:
    """Return what the command line calls a key of the plan, such as --max-new-tokens."""
    if key == "models":
        return "MODEL"
    return "--" + key.replace("_", "-")


# Each tuple is a section of --help, in the order that is shown there.
PROMPTS = (
    Option(
        "prompt",
        "A prompt. Repeat it for several.",
        metavar="TEXT",
        short="-p",
        is_repeatable=True,
        is_text=True,
        kinds=(*_LANGUAGE, *_RETRIEVAL),
    ),
    Option(
        "prompts",
        "A JSONL, JSON, CSV, Excel or text file, or a suite: default, chat, code, summarize, multilingual.",
        metavar="FILE|SUITE",
        is_repeatable=True,
        is_path=True,
        kinds=(*_LANGUAGE, *_RETRIEVAL),
    ),
    Option(
        "prompt_field",
        "The field or column of those files that holds the prompt, where its name is not a usual one.",
        metavar="NAME",
        kinds=(*_LANGUAGE, *_RETRIEVAL),
    ),
    Option(
        "sample",
        "Take N prompts of each file, drawn by --seed.",
        metavar="N",
        kinds=(*_LANGUAGE, *_RETRIEVAL),
    ),
    Option(
        "input_tokens",
        "A synthetic prompt of exactly N tokens, template included.",
        metavar="N",
        is_list=True,
        kinds=(*_LANGUAGE, "embedding"),
    ),
    Option(
        "depth",
        "Put N more tokens of text before each prompt, to see speed deep in the context. "
        "With --prefix-cache they are cached, and only the prompt is read.",
        metavar="N",
        is_list=True,
    ),
)
MEDIA = (
    Option(
        "image",
        "A picture that goes with each prompt of a vision-language model. Repeatable.",
        metavar="FILE",
        is_repeatable=True,
        is_path=True,
        kinds=("vision",),
    ),
    Option("image_size", "A made-up picture of N by N pixels.", metavar="N", is_list=True, kinds=("vision",)),
    Option(
        "audio",
        "A recording for a speech model: WAV, FLAC, OGG or MP3. Repeatable.",
        metavar="FILE",
        is_repeatable=True,
        is_path=True,
        kinds=("speech",),
    ),
    Option(
        "transcript",
        "What is said in it, for the word error rate. Give one for each --audio, in their order.",
        metavar="FILE",
        is_repeatable=True,
        is_path=True,
        kinds=("speech",),
    ),
    Option(
        "language",
        "The language that is spoken, such as en. Without it, the model guesses.",
        metavar="CODE",
        kinds=("speech",),
    ),
    Option(
        "documents",
        "What a reranker ranks for each prompt, written as a prompt file.",
        metavar="FILE",
        is_path=True,
        kinds=("reranking",),
    ),
    Option(
        "pooling",
        "For an embedding model (default: as its own files ask).",
        metavar="cls|mean|last_token",
        is_load_time=True,
        kinds=("embedding",),
    ),
)
TEMPLATE = (
    Option("raw", "Send the prompt without the chat template.", is_switch=True),
    Option("system", "A system prompt.", metavar="TEXT", is_text=True),
    Option("chat_template", "A Jinja template to use instead of the model's.", metavar="FILE", is_path=True),
    Option(
        "template_var",
        "A variable for the template, such as reasoning_effort=low.",
        metavar="KEY=VALUE",
        is_repeatable=True,
        is_keyed=True,
        is_text=True,
    ),
    Option(
        "thinking",
        "Whether a reasoning model thinks before it answers (default: as its template has it).",
        metavar="on|off",
        is_list=True,
    ),
)
DECODING = (
    Option("temperature", "Sample at this temperature. Without it, decoding is greedy.", metavar="N"),
    Option("top_p", "Sample from the likeliest tokens that add up to this probability.", metavar="N"),
    Option("top_k", "Sample from this many of the likeliest tokens.", metavar="N"),
    Option(
        "seed", "For sampling, and for --sample (default 0).", metavar="N", kinds=(*_LANGUAGE, *_RETRIEVAL)
    ),
    Option("repetition_penalty", "Above 1 discourages tokens that came before (default 1).", metavar="N"),
    Option(
        "stop_token",
        "One more end token, as its text or id.",
        metavar="TOKEN",
        is_repeatable=True,
        is_text=True,
    ),
    Option("stop_string", "Text that ends the answer.", metavar="TEXT", is_repeatable=True, is_text=True),
)
LENGTH = (
    Option(
        "mode",
        "fixed: exactly --max-new-tokens, running past end tokens. eos: stop at one. Default: both.",
        metavar="fixed|eos|both",
    ),
    Option(
        "max_new_tokens",
        "For every prompt. Default: the length in its prompt file, or else 128. "
        "In eos mode, a model that thinks gets 4096.",
        metavar="N",
        is_list=True,
    ),
    Option(
        "batch",
        "Copies of the prompt that are generated together (default 1).",
        metavar="N",
        is_list=True,
        kinds=(*_LANGUAGE, "embedding"),
    ),
    Option("beams", "Beam search with this many beams (default 1).", metavar="N", is_list=True),
    Option(
        "json_schema",
        "Hold each answer to this JSON Schema. The default mode is then eos.",
        metavar="FILE|none",
        is_list=True,
        is_path=True,
    ),
)
MODEL = (
    Option(
        "device",
        "CPU (default), GPU, GPU.1, NPU, AUTO: see `ovbench devices`.",
        metavar="D",
        is_list=True,
        is_load_time=True,
        kinds=ANY_KIND,
    ),
    Option(
        "weights",
        "What to export to: fp32, fp16, int8 (default), int4, int4-npu.",
        metavar="W",
        is_list=True,
        is_load_time=True,
        kinds=ANY_KIND,
    ),
    Option(
        "group_size",
        "For int4: weights that share a scale; -1 for a whole channel.",
        metavar="N",
        is_load_time=True,
        kinds=ANY_KIND,
    ),
    Option(
        "ratio",
        "For int4: the share of weights in int4; the rest are int8.",
        metavar="N",
        is_load_time=True,
        kinds=ANY_KIND,
    ),
    Option("symmetric", "Quantize without a zero point.", is_switch=True, is_load_time=True, kinds=ANY_KIND),
    Option(
        "compression",
        "For int4: plain (default) only rounds. awq, awq+scale and gptq fit to a text. "
        "preset is optimum-cli's.",
        metavar="METHOD",
        is_list=True,
        is_load_time=True,
    ),
    Option(
        "calibration",
        "That text, in place of the built-in one.",
        metavar="FILE",
        is_path=True,
        is_load_time=True,
    ),
    Option(
        "random_weights",
        "Fetch only the config and tokenizer, and time the model with random weights, in fixed mode.",
        is_switch=True,
        is_load_time=True,
    ),
    Option(
        "trust_remote_code",
        "Let the export run Python code that comes with the model.",
        is_switch=True,
        kinds=ANY_KIND,
    ),
    Option(
        "threads", "CPU threads for inference.", metavar="N", is_list=True, is_load_time=True, kinds=ANY_KIND
    ),
    Option(
        "core_type",
        "Which cores of a hybrid CPU to use.",
        metavar="any|pcore|ecore",
        is_list=True,
        is_load_time=True,
        kinds=ANY_KIND,
    ),
    Option(
        "pinning", "Pin threads to cores.", metavar="on|off", is_list=True, is_load_time=True, kinds=ANY_KIND
    ),
    Option(
        "attention",
        "The attention backend (default PA, where it loads).",
        metavar="PA|SDPA",
        is_list=True,
        is_load_time=True,
    ),
    Option(
        "kv_precision",
        "Of the KV cache, such as u8, f16 or f32.",
        metavar="TYPE",
        is_list=True,
        is_load_time=True,
    ),
    Option(
        "set",
        "An OpenVINO property, such as DYNAMIC_QUANTIZATION_GROUP_SIZE=0,32.",
        metavar="KEY=VALUE",
        is_list=True,
        is_repeatable=True,
        is_keyed=True,
        is_load_time=True,
        kinds=ANY_KIND,
    ),
)
RUNTIME = (
    Option(
        "prefix_cache",
        "Measure prefix-cache hits on purpose. --prefix-cache=off,on measures both.",
        is_switch=True,
        is_list=True,
    ),
    Option(
        "prompt_lookup",
        "Speculative decoding with draft tokens from the prompt. --prompt-lookup=off,on measures both.",
        is_switch=True,
        is_list=True,
        is_load_time=True,
    ),
    Option(
        "lookup_ngram",
        "The longest n-gram that prompt lookup searches for (default 3).",
        metavar="N",
        is_load_time=True,
    ),
    Option(
        "draft_model",
        "Speculative decoding with this smaller model or EAGLE-3 head. mtp is the model's own MTP head.",
        metavar="MODEL|mtp|none",
        is_list=True,
        is_path=True,
        is_load_time=True,
    ),
    Option(
        "assistant_tokens",
        "Draft tokens for each step (default 5).",
        metavar="N",
        is_list=True,
        is_load_time=True,
    ),
    Option(
        "lora",
        "A LoRA adapter: a .safetensors file or a PEFT folder.",
        metavar="PATH|none",
        is_list=True,
        is_path=True,
        is_load_time=True,
    ),
    Option(
        "lora_alpha",
        "The adapter's scale (default: as it was trained, or 1).",
        metavar="N",
        is_load_time=True,
    ),
    Option(
        "compile_cache",
        "Load with no compile cache (default), an empty one, or one that is filled first.",
        metavar="off|cold|warm",
        is_list=True,
        is_load_time=True,
        kinds=ANY_KIND,
    ),
    Option(
        "python",
        "The Python environment that the worker runs in, to compare OpenVINO releases.",
        metavar="PATH|current",
        is_list=True,
        is_path=True,
        is_labelled=True,
        is_load_time=True,
        kinds=ANY_KIND,
    ),
)
MEASURING = (
    Option(
        "repeats",
        "Measured trials in one process (default 3 with --rounds, and else chosen by their length).",
        metavar="N",
        kinds=ANY_KIND,
    ),
    Option(
        "rounds",
        "Fresh processes for each case, interleaved (default: 3 to 10, until the answer is clear).",
        metavar="N",
        kinds=ANY_KIND,
    ),
    Option(
        "isolate",
        "Give each prompt or input length a process of its own, for its peak memory, and load one at a time.",
        is_switch=True,
        kinds=ANY_KIND,
    ),
    Option("timeout", "For one trial (default 600).", metavar="SECONDS", kinds=ANY_KIND),
    Option(
        "precision",
        "Choose the rounds, from a pilot, so that intervals are about this narrow.",
        metavar="P%",
        kinds=ANY_KIND,
    ),
    Option("budget", "Measure for at most this long, such as 90s or 10m.", metavar="TIME", kinds=ANY_KIND),
    Option(
        "cooldown",
        "Pause so long between trials, or with --duration between cases.",
        metavar="TIME",
        kinds=ANY_KIND,
    ),
)
DURATION = (
    Option(
        "duration",
        "Let one process for each case generate without pause for this long, "
        "to see whether it holds its speed.",
        metavar="TIME",
    ),
)
SCORING = (
    Option(
        "text",
        "Plain text for perplexity. The built-in one suits comparing variants, not published figures.",
        metavar="FILE",
        is_path=True,
    ),
    Option(
        "reference",
        "For KL divergence and agreement: the original Hugging Face model, an IR folder or a GGUF file.",
        metavar="MODEL",
        is_path=True,
        kinds=(*_LANGUAGE, *_RETRIEVAL),
    ),
    Option(
        "choices",
        "Multiple choice as JSONL with context, choices, and answer as an index.",
        metavar="FILE",
        is_path=True,
    ),
    Option("tasks", "Tasks of lm-eval, which is the eval extra.", metavar="NAME", is_list=True),
    Option("include_path", "A folder with lm-eval tasks of your own.", metavar="DIR", is_path=True),
    Option(
        "limit",
        "Score only the first N windows of the text, N greedy passages, and the first N items of each set.",
        metavar="N",
    ),
    Option("window", "Tokens of the text that the model sees at once (default 1024).", metavar="N"),
    Option("stride", "Tokens by which the window moves (default: half of it).", metavar="N"),
    Option(
        "max_quality_loss",
        "How far the recommended case's perplexity may lie over the best, or the reference's (default 2%).",
        metavar="P%",
    ),
)
QUALITY = (
    *SCORING,
    Option(
        "quality",
        "Score each case too, and put that in its rows. The other options of this group imply it.",
        is_switch=True,
    ),
)
FILES = (
    Option(
        "encoding",
        "The encoding of your files that are not Unicode, such as cp1250. Without it, one is guessed.",
        metavar="NAME",
        kinds=ANY_KIND,
    ),
)

# These have no flag. docs/reference/sweeps.md describes them as keys of a plan file.
WITHOUT_FLAG = (
    Option("models", is_path=True, is_labelled=True, kinds=ANY_KIND),
    Option("exclude", kinds=ANY_KIND),
    Option("order", kinds=ANY_KIND),
    Option("scheduler_config", is_load_time=True),
    Option("draft_device", is_load_time=True),
    Option("assistant_confidence", is_load_time=True),
    Option("tree_depth", is_load_time=True),
    Option("branching_factor", is_load_time=True),
    Option("lora_mode", is_load_time=True),
    Option("max_input_tokens"),
    Option("require_template"),
    Option("speed"),
    Option("warm_up"),
)

_SECTIONS = (PROMPTS, MEDIA, TEMPLATE, DECODING, LENGTH, MODEL, RUNTIME, MEASURING, DURATION, QUALITY, FILES)
OPTIONS = {option.key: option for option in chain(*_SECTIONS, WITHOUT_FLAG)}
