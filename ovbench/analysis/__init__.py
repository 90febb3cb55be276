"""Pure functions from stored trials to rows of figures, comparisons and findings.

Start with analyse.py, which runs the steps in order, and rows.py, which defines what they produce.

- Trials to rows: speed_rows.py, with metrics.py and catalogue.py for the figures.
- Setting aside what the machine disturbed: bursts.py, slow_parts.py, disturbance.py and readings.py.
- Findings, which warn a reader of the figures: findings.py and noise.py.
- Comparing: matching.py pairs cases, same_work.py pairs their rows, comparison.py gives the verdict, and
  gate.py turns verdicts into a pass or a failure.
"""
