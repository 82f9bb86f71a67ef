"""The steps of a fit, which ``Fit._steps`` calls in order.

Each starts with the function that the client calls. A comment marks where its part for the workers
begins, which the client runs as Dask tasks named ``*_task``.
"""
