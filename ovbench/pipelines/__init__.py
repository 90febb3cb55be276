"""One folder for each kind of model: `text`, `retrieval` and `speech`.

Each has a `run.py` that runs a trial, a `backend.py` that holds the model in the worker process, and a
`report.py` that shows the results. `genai` and `calls` hold what they share. `speech` is the shortest
to read.
"""
