"""Dask imports this when it meets a frame of cuDF. The stand-in needs nothing of it."""
