"""From Dask collections to float32 blocks, and where the blocks are kept."""
