"""Python lines that build the pipeline which a row was measured on."""

from ovbench.analysis.rows import Row

_DEFAULT_MAX_NUM_SEQS = 256


def pipeline_code(row: Row, location: str) -> str | None:
    """From what the worker gave to LLMPipeline. Every value is written as a literal."""
    if not (ran := row.description):
        return None
    properties = dict(ran.requested)
    blocks = properties.pop("num_kv_blocks", None)
    # A stored path has ~ for the home directory.
    place = f"Path({location!r})" + (".expanduser()" if location.startswith("~") else "")
    lines = ["import sys"] * (blocks is not None)
    lines += ["from pathlib import Path", "import openvino_genai as ov_genai", "", "properties = {"]
    lines += [f"    {key!r}: {value!r}," for key, value in properties.items()]
    lines.append("}")
    if blocks is not None:
        lines += [
            "scheduler = properties['scheduler_config'] = ov_genai.SchedulerConfig()",
            f"scheduler.enable_prefix_caching = {ran.prefix_cache!r}  # True speeds up repeated prompts.",
            "scheduler.max_num_batched_tokens = sys.maxsize  # A prompt in one step, as by default.",
            *([f"scheduler.max_num_seqs = {blocks!r}"] * (int(blocks) > _DEFAULT_MAX_NUM_SEQS)),
            "# It was measured with a KV cache that need not grow, but that refuses longer requests:",
            f"# scheduler.num_kv_blocks = {blocks!r}",
        ]
    lines += [
        f"model = {place}",
        f"pipe = ov_genai.LLMPipeline(model, {row.case.device!r}, **properties)",
        f"config = ov_genai.GenerationConfig(max_new_tokens={row.workload.max_new_tokens})",
    ]
    if guessing := row.case.speculation:
        lines.append(
            f"config.num_assistant_tokens, config.max_ngram_size = {guessing.tokens}, {guessing.lookup_ngram}"
        )
    sampling = row.workload.sampling
    if sampling.repetition_penalty != 1:
        lines.append(f"config.repetition_penalty = {sampling.repetition_penalty!r}")
    if sampling.temperature:
        settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        settings |= {"do_sample": True, "rng_seed": sampling.seed}
        lines += [f"config.{key} = {value!r}" for key, value in settings.items() if value is not None]
    if (row.workload.stop_tokens or guessing) and row.samples:
        lines.append(f"config.stop_token_ids = {set(row.samples[0].generation.stop_token_ids or ())!r}")
    if row.workload.stop_strings:
        lines.append(f"config.stop_strings = set({row.workload.stop_strings!r})")
    return "\n".join([*lines, "# pipe.generate(prompt, config)"])
