"""The pipeline for embedding models and rerankers, whose trials are short calls that are timed as a whole.

Start at `run.py`, which makes the workloads and asks for trials. `worker.py` times them in the child process
with the classes of `retriever.py`, `embedder.py` and `reranker.py`, and `report.py` makes figures of them.
"""
