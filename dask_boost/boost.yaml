boost:
  # Whether the client shows bars, or in a log a line now and then.
  progress: true
  # Whether a fit may change settings of a worker's whole process, which other tasks see too:
  # Arrow's threads and allocator, BLAS's threads, glibc's thresholds and NCCL's interface.
  tune-process: true
  # Whether a fit takes all workers, and not only as many as make it quicker.
  use-all-workers: false
  # Whether a running fit takes in workers that join, where that saves time.
  use-new-workers: true
  # How long a fit waits for a cluster's first worker, or for more that it needs and are asked for.
  wait-for-workers: 30 minutes
  # How long a fit that has lost a worker waits for another, before it goes on without.
  wait-for-replacement: 8 seconds
  # How long a worker may be frozen, paused or cut off before a fit gives up on it.
  worker-timeout: 60 seconds
  # The port on which a worker accepts other ranks, or a range such as "9092:9099". Null is any.
  worker-port: null

  memory:
    # The share of a worker's memory limit that its process may reach. Dask pauses at 0.8.
    fraction: 0.75

  network:
    # What one host can send to another in a second, such as "125 MB" for 1 Gbit/s. It decides how
    # many workers a fit takes. Null is the rated speed of the workers' interfaces, or 10 Gbit/s.
    bandwidth: null
    # How long a packet takes from one host to another.
    latency: 0.1 ms

  gpu:
    # The share of a GPU's free memory that a fit may plan on.
    fraction: 0.9
    # Whether XGBoost and CuPy allocate from CUDA's asynchronous pool, which speeds up paging.
    async-pool: false
    # Whether GPUs of several hosts may train together on a TLS cluster. NCCL cannot be encrypted.
    allow-unencrypted: false

  disk:
    # Where workers spill. Null is each worker's local directory. $VARIABLES expand on the worker.
    directory: null
    # The most that one worker may spill, such as "200 GB". Null is whatever is free.
    limit: null
