"""Summaries of columns and the cuts drawn from them. Pure: no Dask, no I/O."""
