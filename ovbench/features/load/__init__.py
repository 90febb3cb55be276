"""`ovbench load`: latency and throughput while a model serves many requests at once.

A level is one amount of load: so many users, an arrival rate, or a speed at which a trace is replayed.
A curve is the levels of one case, from the lightest to the heaviest.

Start at `run.py`, which measures the levels that `plan.py` makes. `worker.py` sends the requests, and
`figures.py` turns them into figures.
"""
