"""The steps of a fit: ``load``, ``group_queries``, ``cuts``, ``plan``, ``shards`` and ``boost``.

Each starts with the function that the client calls. A comment marks where its part for the workers
begins, which the client runs as Dask tasks named ``*_task``. The other modules serve several steps.
"""
