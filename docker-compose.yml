# A Dask cluster with JupyterLab on one machine. See docs/deployment.md.
name: dask-boost

x-service: &service
  build: .
  init: true
  restart: unless-stopped

x-worker: &worker
  <<: *service
  depends_on: [scheduler]
  # Dask must know the limit that the kernel enforces, so both come from one variable.
  mem_limit: ${WORKER_MEMORY:-4GiB}
  memswap_limit: ${WORKER_MEMORY:-4GiB}
  volumes:
    - ${DATA:-./data}:/data:ro
    - spill:/spill

services:
  scheduler:
    <<: *service
    command: >-
      dask scheduler --host 0.0.0.0 --port 8786 --dashboard-address 0.0.0.0:8787
      --preload dask_boost
    # Whoever reaches the scheduler can run code, so nothing is published beyond this machine.
    ports:
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787

  worker:
    <<: *worker
    command: >-
      dask worker tcp://scheduler:8786 --nthreads ${WORKER_THREADS:-2}
      --memory-limit ${WORKER_MEMORY:-4GiB} --local-directory /spill --no-dashboard
    cpus: ${WORKER_THREADS:-2}
    scale: 2

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: gpu
    # One container starts a worker for each GPU, and they share its memory.
    command: >-
      dask cuda worker tcp://scheduler:8786 --local-directory /spill --no-dashboard
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  jupyter:
    <<: *service
    depends_on: [scheduler]
    command: jupyter lab --ip=0.0.0.0 --port=8888 --no-browser --notebook-dir=/work
    environment:
      DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
      DASK_DISTRIBUTED__DASHBOARD__LINK: http://127.0.0.1:8787/status
    ports:
      - 127.0.0.1:8888:8888
    volumes:
      - ${DATA:-./data}:/data:ro
      - work:/work

volumes:
  spill:
  work:
