"""The command line: the entry point, the shared options, the core's commands, and terminal output.

Start at `main.py`, and then `run.py`. Heavy imports stay inside functions, so that --help is quick.
"""
