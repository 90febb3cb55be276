"""Draw charts with Matplotlib.

Start at `style.py`, which has `Chart` and the look that all charts share. `bars`, `against`, `heat` and
`timeline` each draw one kind. `cases` has the charts of every report, and `described` picks the kind for
--x and --y.
"""
