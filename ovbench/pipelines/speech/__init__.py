"""The pipeline for speech to text with Whisper.

Start at `run.py`, which makes a workload of each recording and asks for trials. `worker.py` and `backend.py`
time them in the child process. `report.py` makes the figures, and judges the text with `faults.py` and
`word_errors.py`.
"""
