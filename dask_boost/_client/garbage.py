"""Spares the client Python's full garbage collections while it works on very many partitions.

The graphs and catalogs of such a table are millions of objects, and none of them is garbage. Python
would go through them all again each time that they have grown by a quarter.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_MANY_PARTITIONS = 10_000
_RARER = 100
_changing = threading.Lock()


@contextlib.contextmanager
def rare_full_collections(partitions: int) -> Iterator[None]:
    """Make them rarer, if there are many partitions and no other call has done so."""
    if partitions < _MANY_PARTITIONS or not _changing.acquire(blocking=False):
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, middle, _RARER * old)
        yield
    finally:
        gc.set_threshold(young, middle, old)
        _changing.release()
