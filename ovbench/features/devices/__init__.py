"""`ovbench devices`: list the devices, check their output, and measure what they can do at most.

Start at `cli.py`. `check.py` does --check. For --probe, `run.py` has a worker run `probe.py`, and keeps the
limits that it measures. `report.py` then shows, for later runs, how far they are from those limits.
"""
