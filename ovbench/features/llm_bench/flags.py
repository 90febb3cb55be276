"""Parse the command line of `ovbench llm-bench`, which has the flags of llm_bench.

Every flag of llm_bench is accepted by the parser. Those in IGNORED and REFUSED are hidden from the help, and
`ignored_flags.py` later turns them into a note or an error.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ovbench.features.llm_bench.tasks import TASKS
from ovbench.schema.errors import InputError


def _flags(names: str, reason: str) -> dict[tuple[str, ...], str]:
    """Give several flags the same reason. Spaces part the flags, and a slash the spellings of one flag.

    Each key holds the spellings of one flag, with the long one last.
    """
    return {tuple(flag.split("/")): reason for flag in names.split()}


IGNORED = {
    **_flags(
        "--torch_compile_backend --torch_compile_dynamic --torch_compile_options "
        "--torch_compile_input_module",
        "OpenVINO GenAI is measured, where llm_bench may switch to PyTorch",
    ),
    **_flags("--set_torch_thread --convert_tokenizer --full_chat", "it is for Optimum or PyTorch"),
    **_flags("--memory_consumption_interval --memory_sampler", "peak memory is recorded without a sampler"),
    **_flags(
        "--num_steps --height --width --static_reshape --frame_rate --num_frames --negative_prompt "
        "-mi/--mask_image --strength --taylorseer_config",
        "it is for generating images or video",
    ),
    **_flags(
        "--speaker_embeddings --vocoder_path --speech_language --speech_voice", "it is for generating speech"
    ),
    **_flags("-vf/--video_frames", "it is for a video"),
    **_flags("--relevance_weight", "it is for --pruning_ratio"),
    **_flags("--embedding_prompt", "it is for embedding pictures"),
    **_flags("--embedding_normalize", "vectors are normalized as the model's files ask"),
    **_flags("--embedding_padding_side", "a batch holds copies of one text, so nothing is padded"),
    **_flags("--reranking_top_n", "all documents are scored either way, and the result has their ranking"),
}
"""The flags that have no effect here, each with the reason that its note gives."""
REFUSED = {
    **_flags(
        "--optimum --from_onnx",
        "ovbench runs OpenVINO GenAI, not Optimum. Leave it out, or keep llm_bench for this run.",
    ),
    **_flags("-v/--video", "Give pictures with --media, or keep llm_bench for this run."),
    **_flags("--pruning_ratio", "All tokens of a picture are kept. Leave it out, or keep llm_bench."),
    **_flags("--embedding_pad_to_max_length", "Measure that length with `ovbench run --input-tokens`."),
    **_flags(
        "-mc_dir/--memory_consumption_dir", "Only the peak is recorded, which -mc reports. Leave it out."
    ),
    **_flags(
        "--streaming -tl/--tokens_len",
        "A streamer slows down what is timed, and every token's time is recorded without one. Leave it out, "
        "or see streamed output with `ovbench chat`.",
    ),
    **_flags("--empty_lora", "Run once with --lora and once without."),
    **_flags(
        "--draft_cb_config", "The draft model gets its share of the main model's cache. Use --cb_config."
    ),
}
"""The flags that are an error in any task where llm_bench would read them, each with what to do instead."""


class _Parser(argparse.ArgumentParser):
    """A parser that raises an InputError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.", "See `ovbench llm-bench --help`.")


def parse_flags(words: Sequence[str]) -> argparse.Namespace | None:
    """Parse the words of the command line. Return None if they asked for the help, which is then printed."""
    parser = _Parser(
        prog="ovbench llm-bench",
        usage="ovbench llm-bench -m MODEL [FLAGS]",
        description="Run with the flags of llm_bench, and write its reports beside an ordinary result. "
        "A flag that is not listed here is ignored with a note, or refused by name.",
    )
    _add_model(parser)
    _add_prompts(parser)
    _add_other_inputs(parser)
    _add_generation(parser)
    _add_speculative_decoding(parser)
    _add_output(parser)
    _add_ovbench_options(parser)
    for names in IGNORED | REFUSED:
        parser.add_argument(*names, nargs="*", help=argparse.SUPPRESS)
    try:
        return parser.parse_args(words)
    except SystemExit:
        return None


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Model").add_argument
    add("-m", "--model", required=True, help="an IR folder, a GGUF file, or any MODEL of `ovbench run`")
    add("-d", "--device", default="cpu", help="default cpu")
    add("-lc", "--load_config", metavar="JSON", help="OpenVINO properties: a JSON object, or its file")
    add("--cb_config", metavar="JSON", help="scheduler settings: a JSON object, or its file")
    add("--lora", nargs="*", default=[], metavar="FILE", help="one LoRA adapter")
    add("--lora_alphas", nargs="*", type=float, default=[], metavar="ALPHA", help="its weight")
    add("--lora_mode", metavar="MODE", help="auto, fuse, static, static_rank or dynamic")
    add("-f", "--framework", default="ov", help="only ov")
    add("--genai", "--use_cb", action="store_true", help="what runs anyway")


def _add_prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Prompts").add_argument
    add("-p", "--prompt", metavar="TEXT", help=f'default "{TASKS["text_gen"].prompt}"')
    add("-pf", "--prompt_file", nargs="+", metavar="FILE", help='JSON Lines, with the key "prompt"')
    add("-pi", "--prompt_index", nargs="+", type=int, metavar="N", help="only these prompts, counted from 0")
    add("-np", "--num_prefill_tokens", type=int, metavar="N", help="send only a prompt's first N tokens")
    add("--apply_chat_template", action="store_true", help="by default a prompt is sent as it is")
    add("--disable_prompt_permutation", action="store_true", help="no prompt is altered without it either")
    add("-t", "--task", help=f"{', '.join(TASKS)} (default: by the model)")
    add("--chat_iter", type=int, metavar="N", help="in a chat, ask the one prompt N times")


def _add_other_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Pictures, speech and retrieval").add_argument
    add("--media", metavar="PATH", help="a recording, a picture, or a folder of pictures")
    add("-i", "--images", metavar="PATH", help="a picture, or a folder of pictures")
    add("--embedding_pooling", metavar="NAME", help="cls, mean or last_token (default: the model's own)")
    add("--embedding_max_length", type=int, metavar="N", help="a longer text is refused, not cut")
    add("--reranking_max_length", type=int, metavar="N", help="the same, of a document with its query")
    add("--texts", nargs="+", metavar="TEXT", help="the documents of a reranker")
    add("--texts_file", nargs="+", metavar="FILE", help='or JSON Lines, with the key "text"')


def _add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Generation").add_argument
    add("-ic", "--infer_count", type=int, default=512, metavar="N", help="output tokens (default 512)")
    add("-n", "--num_iters", type=int, default=0, metavar="N", help="runs after the warm-up (default 0)")
    add("-bs", "--batch_size", type=int, default=1, metavar="N", help="copies of the prompt at once")
    add("--num_beams", type=int, default=1, metavar="N", help="more than 1 is beam search")
    add("-s", "--seed", type=int, default=42, metavar="N", help="recorded; decoding is greedy")
    add("--end_token_stopping", action="store_true", help="stop at an end token")
    add("--subsequent", action="store_true", help="all iterations of one prompt before the next prompt")


def _add_speculative_decoding(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Speculative decoding").add_argument
    add("--draft_model", metavar="MODEL", help="the small model or the head that drafts tokens")
    add("--draft_device", metavar="DEVICE", help="default: that of the main model")
    add("--num_assistant_tokens", type=int, metavar="N", help="draft tokens in each step")
    add("--assistant_confidence_threshold", type=float, metavar="P", help="or draft while this sure")
    add("--sd_generation_config", metavar="JSON", help="those two and an EAGLE-3 tree, as JSON or its file")
    add("--max_ngram_size", type=int, metavar="N", help="prompt lookup, with --num_assistant_tokens")


def _add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Output").add_argument
    add("-r", "--report", type=Path, metavar="FILE", help="llm_bench's CSV report")
    add("-rj", "--report_json", type=Path, metavar="FILE", help="llm_bench's JSON report")
    add("-od", "--output_dir", type=Path, metavar="DIR", help="a file for each input and output text")
    add(
        "-mc",
        "--memory_consumption",
        type=int,
        default=0,
        choices=range(5),
        metavar="N",
        help="report memory: 1 or 3 for loading and the warm-up, 2 or 4 for all iterations",
    )
    add("--memory_consumption_cooldown", type=int, metavar="SECONDS", help="a pause between two trials")


def _add_ovbench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("As in `ovbench run`").add_argument
    add("--out", type=Path, metavar="DIR", help="the result folder (default results/<time>-<name>)")
    add("--resume", action="store_true", help="measure only what --out lacks")
    add("--timeout", metavar="SECONDS", help="for one trial (default 600)")
    add("--encoding", metavar="NAME", help="of your files that are not Unicode, such as cp1250")
    add("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
