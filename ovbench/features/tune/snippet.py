"""Write the Python code that runs a model in OpenVINO GenAI with the settings of a measured row."""

from ovbench.analysis.rows import SpeedRow
from ovbench.schema.case import Sampling
from ovbench.schema.description import Description

# GenAI's default. ovbench raises it to the number of KV cache blocks, so the written code does too.
_DEFAULT_MAX_NUM_SEQS = 256


def pipeline_code(row: SpeedRow, location: str) -> str | None:
    """Write code that loads the model at `location`, with the properties that the worker gave its pipeline.

    Every value is written as a literal. Return None if the row's model was never loaded.
    """
    if not row.description:
        return None
    model_path = f"Path({location!r})"
    # A stored path has ~ for the home directory.
    if location.startswith("~"):
        model_path += ".expanduser()"
    lines = [
        *_imports_and_properties(row.description),
        f"model = {model_path}",
        f"pipe = ov_genai.{row['pipeline']}(model, {row.case.device!r}, **properties)",
        *_generation_config(row),
        "# pipe.generate(prompt, config)",
    ]
    return "\n".join(lines)


def _imports_and_properties(description: Description) -> list[str]:
    """Write the lines that build `properties`, with a scheduler's settings if the pipeline had one."""
    properties = dict(description.requested)
    kv_blocks = properties.pop("num_kv_blocks", None)
    lines = ["from pathlib import Path", "import openvino_genai as ov_genai", "", "properties = {"]
    lines += [f"    {key!r}: {value!r}," for key, value in properties.items()]
    lines.append("}")
    if kv_blocks is None:
        return lines

    lines.insert(0, "import sys")
    lines += [
        "scheduler = properties['scheduler_config'] = ov_genai.SchedulerConfig()",
        f"scheduler.enable_prefix_caching = {description.prefix_cache!r}  # True speeds up repeated prompts.",
        "scheduler.max_num_batched_tokens = sys.maxsize  # A prompt in one step, as by default.",
    ]
    if int(kv_blocks) > _DEFAULT_MAX_NUM_SEQS:
        lines.append(f"scheduler.max_num_seqs = {kv_blocks!r}")
    lines += [
        "# It was measured with a KV cache that need not grow, but that refuses longer requests:",
        f"# scheduler.num_kv_blocks = {kv_blocks!r}",
    ]
    return lines


def _generation_config(row: SpeedRow) -> list[str]:
    """Write the lines that build `config`: the length, prompt lookup, sampling and stops."""
    workload = row.workload
    speculation = row.case.speculation
    lines = [f"config = ov_genai.GenerationConfig(max_new_tokens={workload.max_new_tokens})"]
    if speculation:
        values = f"{speculation.tokens}, {speculation.lookup_ngram}"
        lines.append(f"config.num_assistant_tokens, config.max_ngram_size = {values}")
    lines += _sampling_config(workload.sampling)
    # A pipeline with prompt lookup reports no end tokens, so they have to be named.
    if (workload.stop_tokens or speculation) and row.samples:
        stop_ids = set(row.samples[0].generation.stop_token_ids or ())
        lines.append(f"config.stop_token_ids = {stop_ids!r}")
    if workload.stop_strings:
        lines.append(f"config.stop_strings = set({workload.stop_strings!r})")
    return lines


def _sampling_config(sampling: Sampling) -> list[str]:
    lines = []
    if sampling.repetition_penalty != 1:
        lines.append(f"config.repetition_penalty = {sampling.repetition_penalty!r}")
    if sampling.temperature:
        settings = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "do_sample": True,
            "rng_seed": sampling.seed,
        }
        for key, value in settings.items():
            if value is not None:
                lines.append(f"config.{key} = {value!r}")
    return lines
