"""Computes the uncached steps of a run on Dask workers."""
