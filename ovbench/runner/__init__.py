"""Take a plan, which is what the user asked for, and measure it into stored trials.

Start with `open_run` and `Run` in `run.py`, which call the rest in this order:

- `locate` finds the models and makes the workloads, and `expand` multiplies the plan's axes into cases.
- `fit` rules out what cannot run, and `prepare` exports and checks the rest.
- `schedule` and `rounds` say how much is measured, and `turns` runs one round.
- `session` holds one case in a worker process, and records its trials.
"""
