"""Decides when glibc and Arrow hand freed memory back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator

import pyarrow

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""As glibc's ``mallopt`` numbers them."""
_REUSED_BYTES = 2**23
_ARROW_POOL = pyarrow.default_memory_pool()
"""Arrow goes on buffering files in this one while a fit has it allocate elsewhere."""
_switching = threading.RLock()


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
