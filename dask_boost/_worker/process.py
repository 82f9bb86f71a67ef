"""Decides when glibc and Arrow hand freed memory back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
import pyarrow
from threadpoolctl import ThreadpoolController

_SAMPLE_SECONDS = 0.02
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""As glibc's ``mallopt`` numbers them."""
_REUSED_BYTES = 2**23
_ARROW_POOL = pyarrow.default_memory_pool()
"""Arrow goes on buffering files in this one while a fit has it allocate elsewhere."""
_switching = threading.RLock()


def resident() -> int:
    return _process(os.getpid()).memory_info().rss


_process = functools.cache(psutil.Process)


class PeakSampler:
    """Records the highest resident size in each phase, until stopped."""

    def __init__(self, phase: str) -> None:
        self.peaks: dict[str, int] = {}
        self._phase = phase
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dask-boost-memory", daemon=True)
        self._thread.start()

    def enter(self, phase: str) -> None:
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


def use_for_arrow(pool: pyarrow.MemoryPool) -> pyarrow.MemoryPool:
    """Returns the one that was in use."""
    with _switching:
        earlier = pyarrow.default_memory_pool()
        pyarrow.set_memory_pool(pool)
    return earlier


def trim() -> None:
    """Have the allocators hand back what is free, which would otherwise count as held."""
    with _switching:
        # Whichever pool it is called on, `release_unused` acts on the one that is in use.
        earlier = use_for_arrow(_ARROW_POOL)
        pyarrow.allocate_buffer(1)  # mimalloc ignores a thread that has never used it.
        _ARROW_POOL.release_unused()
        use_for_arrow(earlier)
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        malloc_trim(0)


@contextlib.contextmanager
def reusing_buffers() -> Iterator[None]:
    """A Nanny has glibc unmap each freed buffer at once, and our loops make the same ones again."""
    mallopt, trim_at = getattr(ctypes.CDLL(None), "mallopt", None), "MALLOC_TRIM_THRESHOLD_"
    if not (mallopt and os.environ.get(trim_at, "").isdigit()):
        yield
        return
    mallopt(_TRIM_THRESHOLD, 2 * _REUSED_BYTES)
    mallopt(_MMAP_THRESHOLD, _REUSED_BYTES)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, int(os.environ[trim_at]))
        mallopt(_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_", 2**17)))


def openmp_threads(count: int) -> AbstractContextManager[Any]:
    """Let XGBoost use so many threads from the calling thread, whatever OMP_NUM_THREADS says."""
    return _libraries().select(user_api="openmp").limit(limits=count)


@functools.cache
def _libraries() -> ThreadpoolController:
    """Those that importing us has loaded."""
    return ThreadpoolController()


class _SharedPools:
    """Arrow's and BLAS's pools belong to the process, which several workers may share."""

    def __init__(self) -> None:
        self._holders = 0
        self._lock = threading.Lock()

    @contextmanager
    def limit(self, threads: int) -> Iterator[None]:
        """BLAS gets one thread, because each of the worker's own threads may be calling it."""
        with self._lock:
            if not self._holders:
                self._arrow = pyarrow.cpu_count()
                # With its own allocator, Arrow takes 60% more memory to read a Parquet file.
                self._allocator = use_for_arrow(pyarrow.system_memory_pool())
                self._blas = _libraries().limit(limits=1, user_api="blas")
            self._holders += 1
            pyarrow.set_cpu_count(min(threads, self._arrow))
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    pyarrow.set_cpu_count(self._arrow)
                    use_for_arrow(self._allocator)
                    self._blas.restore_original_limits()


limit_shared_pools = _SharedPools().limit
