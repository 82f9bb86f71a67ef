"""Finds out, on a worker, what the scheduler cannot see."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import dask.system
import distributed.system
import xgboost
from distributed import Worker

from dask_boost._version import __version__
from dask_boost.cluster.gpu_probe import probe_cuda
from dask_boost.planning.resources import Probe


def probe(worker: Worker) -> Probe:
    if hasattr(os, "sched_getaffinity"):
        affinity = frozenset(os.sched_getaffinity(0))
    else:
        affinity = frozenset(range(os.cpu_count() or 1))
    cgroup = ""
    with contextlib.suppress(OSError):
        cgroup = Path("/proc/self/cgroup").read_text()
    return Probe(
        address=worker.address,
        name=str(worker.name),
        host=worker.ip,
        nthreads=worker.state.nthreads,
        cores=dask.system.cpu_count(),
        affinity=affinity,
        cgroup=cgroup,
        memory_limit=worker.memory_manager.memory_limit,
        host_memory=distributed.system.memory_limit(),
        versions=(__version__, xgboost.__version__),
        cuda=probe_cuda(worker),
    )
