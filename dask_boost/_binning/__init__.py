"""Summaries of columns, and the cuts computed from them. Nothing here uses Dask or does I/O."""
