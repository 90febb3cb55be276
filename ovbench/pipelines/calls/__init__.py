"""What the pipelines share whose trial is a plain call, such as embedding, reranking and speech.

`backend.py` loads the model in the worker, `run.py` runs one trial, and `report.py` has the latency
metric with its table and charts. Start with `run.py`.
"""
