"""Decides who trains on which rows, with which resources. Pure: no Dask and no I/O."""
