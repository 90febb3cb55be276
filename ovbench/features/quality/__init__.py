"""Score models: perplexity, distance from a reference model, and accuracy.

Start at `run.py`, which scores each case and stores the raw scores. `analysis.py` turns those into rows,
with the formulas of `metrics.py`. `report.py` shows the rows, and `recommendation.py` picks the case to ship.
"""
