"""One folder for each thing that ovbench does beside `run` and `report`.

The core knows a feature only by its line in `ovbench/registry.py`. Features use the same file names for the
same jobs: `cli` has the command, `run` does the work, `worker` holds what runs in the child process,
`analysis` makes rows and findings, and `report` shows them.
"""
