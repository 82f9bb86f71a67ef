"""What belongs to a worker's whole process: its size, its allocators and its thread pools.

``limited_pools`` and ``reusing_buffers`` change settings that other people's tasks on the worker
see too. A fit uses them only if ``boost.tune-process`` is set.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import psutil
import pyarrow
from threadpoolctl import ThreadpoolController

_SAMPLE_SECONDS = 0.02
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""The numbers of these two settings in glibc's ``mallopt``."""
REUSED_BYTES = 2**23


def resident() -> int:
    """Return the resident size of this process, which is what Dask holds to the memory limit."""
    return _process(os.getpid()).memory_info().rss


_process = functools.cache(psutil.Process)


class PeakSampler:
    """A thread that records the highest resident size in each phase, until it is stopped."""

    def __init__(self, phase: str) -> None:
        self.peaks: dict[str, int] = {}
        self._phase = phase
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dask-boost-memory", daemon=True)
        self._thread.start()

    def enter(self, phase: str) -> None:
        """Count the samples from now on towards this phase."""
        self._sample()
        self._phase = phase
        self._sample()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        phase = self._phase
        self.peaks[phase] = max(self.peaks.get(phase, 0), resident())


def trim() -> None:
    """Have Arrow and glibc return freed memory to the system, so that it stops counting as held."""
    _shared_pools.release_arrow_memory()
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:  # Only glibc has it.
        malloc_trim(0)


@contextlib.contextmanager
def reusing_buffers(largest: int) -> Iterator[None]:
    """Let glibc keep freed buffers of up to ``largest`` bytes for reuse.

    A Nanny sets ``MALLOC_TRIM_THRESHOLD_``, with which glibc unmaps each freed buffer at once.
    Summarising, binning and boosting allocate the same buffers over and over.
    """
    mallopt, trim_at = getattr(ctypes.CDLL(None), "mallopt", None), "MALLOC_TRIM_THRESHOLD_"
    if not (mallopt and os.environ.get(trim_at, "").isdigit()):
        yield
        return
    mallopt(_M_TRIM_THRESHOLD, 2 * REUSED_BYTES)
    mallopt(_M_MMAP_THRESHOLD, largest)
    try:
        yield
    finally:
        mallopt(_M_TRIM_THRESHOLD, int(os.environ[trim_at]))
        mallopt(_M_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_", 2**17)))


def openmp_threads(count: int) -> contextlib.AbstractContextManager[Any]:
    """Let XGBoost use so many threads from the calling thread, whatever OMP_NUM_THREADS says."""
    return find_thread_pools().select(user_api="openmp").limit(limits=count)


def allowed_openmp_threads() -> int:
    """Return how many threads XGBoost may use from the calling thread."""
    pools = find_thread_pools().select(user_api="openmp").info()
    return max((pool["num_threads"] for pool in pools), default=1)


class _SharedPools:
    """Arrow's and BLAS's pools. Several workers in one process may be limiting them at once."""

    def __init__(self) -> None:
        self._holders = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def limited(self, threads: int) -> Iterator[None]:
        """Hold Arrow to so many threads and the system's allocator, and BLAS to one thread.

        BLAS gets only one because each of the worker's own threads may be calling it.
        """
        with self._lock:
            if not self._holders:
                self._arrow_threads = pyarrow.cpu_count()
                # With its own allocator, Arrow takes 60% more memory to read a Parquet file.
                self._arrow_pool = _use_for_arrow(pyarrow.system_memory_pool())
                self._blas = find_thread_pools().limit(limits=1, user_api="blas")
            self._holders += 1
            pyarrow.set_cpu_count(min(threads, self._arrow_threads))
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    pyarrow.set_cpu_count(self._arrow_threads)
                    _use_for_arrow(self._arrow_pool)
                    self._blas.restore_original_limits()

    def release_arrow_memory(self) -> None:
        """Trim Arrow's own pool, in which it goes on buffering files while it is ``limited``."""
        with self._lock:
            # Whichever pool it is called on, `release_unused` acts on the one that is in use.
            earlier = _use_for_arrow(self._arrow_pool) if self._holders else None
            pyarrow.allocate_buffer(1)  # mimalloc ignores a thread that has never used it.
            pyarrow.default_memory_pool().release_unused()
            if earlier:
                _use_for_arrow(earlier)


_shared_pools = _SharedPools()
limited_pools = _shared_pools.limited


def _use_for_arrow(pool: pyarrow.MemoryPool) -> pyarrow.MemoryPool:
    """Make Arrow allocate from this pool, and return the one that it used before."""
    earlier = pyarrow.default_memory_pool()
    pyarrow.set_memory_pool(pool)
    return earlier


@functools.cache
def find_thread_pools() -> ThreadpoolController:
    """Find the OpenMP and BLAS libraries that importing us has loaded. Only once is it slow."""
    return ThreadpoolController()
