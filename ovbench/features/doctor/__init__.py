"""`ovbench doctor`: find out why a model's output is wrong, and what cures it.

Start at `diagnose` in `run.py`. It hands a local model to `examination.py` and a server to `server.py`, which
both write what they find into the `Notes` of `notes.py`. `repairs.py` and `fix.py` make the copy of --fix.
"""
