"""What runs in the exporter's child process, the one that imports torch, optimum-intel and NNCF.

Start at `export` in `child.py`, which has the steps in order. `ovbench/models/export.py` starts the process.
"""
