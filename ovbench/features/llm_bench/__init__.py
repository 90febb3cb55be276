"""Work with llm_bench, the benchmark script of OpenVINO GenAI, and read the reports of llama-bench.

This package has two halves, which share `formats.py` and `tasks.py`:

- `ovbench llm-bench` takes llm_bench's flags, measures, and writes llm_bench's reports. Start at `run.py`.
- A report that llm_bench or llama-bench wrote can stand for a result folder. Start at `importer.py`.
"""
