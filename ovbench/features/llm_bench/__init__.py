"""llm_bench's flags and reports, and the reports of llama-bench."""
