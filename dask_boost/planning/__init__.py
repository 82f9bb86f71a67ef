"""Who trains on what, and with which resources. Pure: no Dask, no I/O."""
