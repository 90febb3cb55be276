"""A sweep over several machines, on Dask distributed."""
