"""All that is particular to language models and vision-language models.

- To plan and run: start with `run.py`. `workloads.py` makes the workloads, and `rules.py` says what
  cannot run.
- In the worker process: start with `llm.py`, the backend. `prompting.py` turns messages into token ids.
- To report: start with `report.py`. `metrics.py` has the figures, and `findings.py` the warnings.

A workload runs in one of two modes. In "eos" mode the model may stop at its end token. In "fixed" mode it
is forced on to `max_new_tokens`. The output up to the end token is the "answer", and the rest is the "tail".
"""
