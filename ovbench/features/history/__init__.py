"""`ovbench history`: when a series of results, such as nightly ones, got slower, and what changed then.

`cli.py` shows the order of the work. `results.py` reads the results, `series.py` lines their figures up over
time, `analysis.py` finds the lasting steps, and `gate.py` judges the newest results. `report.py` and
`page.py` show the outcome.
"""
