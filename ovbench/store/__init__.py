"""Result folders on disk.

A result folder has the record of a run in run.json, one line for each trial in trials.jsonl, and the report
files that are derived from those. Start with `writer.py` and `reader.py`. `listing.py` finds result folders,
and `report_files.py` keeps a report from overwriting the user's own files.
"""
