"""Summaries of columns, and the bin edges drawn from them. Pure: no Dask and no I/O."""
