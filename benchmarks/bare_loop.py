"""LLMPipeline with none of ovbench around it: so many timed generations, or one for each line on stdin.

Usage: bare_loop.py MODEL_FOLDER PROMPT NEW_TOKENS [GENERATIONS]
"""

import json
import sys

import openvino_genai as genai


def main(folder: str, prompt: str, new_tokens: str, generations: str | None = None) -> None:
    # The least that keeps a repeated prompt out of the prefix cache.
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = sys.maxsize
    scheduler.num_kv_blocks = 8
    pipeline = genai.LLMPipeline(folder, "CPU", scheduler_config=scheduler)
    tokenizer = pipeline.get_tokenizer()
    text = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    inputs = tokenizer.encode(text, add_special_tokens=False)
    config = genai.GenerationConfig(max_new_tokens=int(new_tokens), ignore_eos=True)
    for _ in range(int(generations)) if generations else sys.stdin:
        metrics = pipeline.generate(inputs, config).perf_metrics
        print(
            json.dumps({"ttft_ms": metrics.get_ttft().mean, "tpot_ms": metrics.get_tpot().mean}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
