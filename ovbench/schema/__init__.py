"""The vocabulary of every other package: the frozen types that are stored or sent, and the errors.

Start with plan.py (what the user asked for), case.py (what that expands into), and then trial.py and
record.py (what a result folder stores). options.py and axes.py declare the options and what can be swept.
backend.py has the protocol that a worker runs a model through.
"""
