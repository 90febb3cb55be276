"""Run one sweep on several machines, with Dask.

Each machine that measures is a host, and has joined a scheduler. The coordinator is the `ovbench sweep`
command. It sends the hosts their work, and stores what comes back in one result folder.

Start with `run.py`, which is the coordinator, and `agent.py`, which measures on a host. `job.py` defines what
is sent, `link.py` and `worker.py` are the two ends of the connection, and `recorder.py` merges the results.
"""
