"""Finding, downloading, exporting, caching and inspecting models.

Start at `resolve.py`. Its `locate` turns what the user typed into a `Source` without touching any weights,
and its `materialize` turns that into a `LocalModel` that is ready to load. `export.py` drives the child
process in `exporter/`, and `cache.py` keeps what it makes.
"""
