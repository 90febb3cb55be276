"""One folder for each thing that ovbench does beside `run` and `report`.

The rest of ovbench knows a feature only by its entry in `ovbench/registry.py`. Features use the same file
names for the same jobs: `cli` has the command, `run` does the work, `worker` holds what runs in the child
process, `analysis` makes rows (figures) and findings (warnings and notes), and `report` shows them.
"""
