"""The option --duration: whether a case holds its speed while it generates for a long time.

`run.py` keeps one process generating, `analysis.py` finds a slowdown and its likely cause, and `report.py`
adds both to the report.
"""
