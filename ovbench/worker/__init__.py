"""The worker, which is the child process that holds a model and measures it, and the parent's handle on it.

Start with `Worker` in `supervisor.py`, which is the parent's side. `child.py` is the worker's main loop,
`calls.py` has the functions that it can be asked to run, and `watch.py` reads the counters around a trial.
"""
