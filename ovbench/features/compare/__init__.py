"""`ovbench compare`: whether case B is faster than case A, slower or the same, and a gate for CI.

Start at `run.py`, which reads stored results or has `measure.py` measure the models in paired rounds.
`analysis.py` then gathers the comparisons (`pairs.py`), the findings and the gate's decision, and `report.py`
shows them.
"""
