boost:
  # How long a fit waits for the first worker of a cluster that has none.
  wait-for-workers: 30 minutes

  memory:
    # The share of a worker's memory limit that its process may reach. Dask pauses at 0.8.
    fraction: 0.75

  disk:
    # Where workers spill. Null is each worker's local directory. $VARIABLES expand on the worker.
    directory: null
    # The most that one worker may spill, such as "200 GB". Null is whatever is free.
    limit: null
