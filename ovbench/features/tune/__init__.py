"""`ovbench tune`: find the fastest settings that keep a model's quality.

A search times and scores candidates, each a set of changes to the default settings. Fresh final rounds then
measure its choice against the defaults, and only those count as evidence of a gain.

Start at `run.py`, which makes the candidates, and `tuner.py`, which spends the budget on them. `search.py`
decides what to try next, and `analysis.py` gives the verdict.
"""
