"""Carries a worker's events to the scheduler, in order, without holding the worker up."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from distributed import Worker

from dask_boost._version import __version__
from dask_boost.cluster import messages
from dask_boost.events import Advanced

_BATCH_SECONDS = 0.2


class Outbox:
    """Dask's own events would do, but the scheduler keeps them, and these hold trees."""

    def __init__(self, worker: Worker, lease: str) -> None:
        self._worker, self._lease = worker, lease
        self._events: deque[Any] = deque()
        self._sending = asyncio.Lock()
        self._is_pumping = False
        self._closed = False

    def put(self, event: Any) -> None:
        """From any thread."""
        self._events.append(event)
        if not self._is_pumping:
            self._is_pumping = True
            self._worker.loop.add_callback(self._pump)

    async def flush(self) -> None:
        async with self._sending:
            batch = [self._events.popleft() for _ in range(len(self._events))]
            if not batch:
                return
            handler = getattr(self._worker.scheduler, messages.HANDLER)
            request = messages.request("report", self._lease, batch)
            try:
                await handler(version=__version__, request=request)
            except OSError:
                self._events.extendleft(reversed(batch))

    def close(self) -> None:
        self._closed = True

    async def _pump(self) -> None:
        while self._events and not self._closed:
            await self.flush()
            await asyncio.sleep(_BATCH_SECONDS)
        self._is_pumping = False
        if self._events and not self._closed:  # It came after the loop's last look.
            self._is_pumping = True
            self._worker.loop.add_callback(self._pump)


class Odometer:
    """Adds up a worker's progress, and tells of it once in ``seconds``."""

    def __init__(self, outbox: Outbox, worker: str, seconds: float) -> None:
        self._outbox, self._worker, self._seconds = outbox, worker, seconds
        self._untold: Counter[str] = Counter()
        self._due, self._disk = time.monotonic() + seconds, 0
        self._lock = threading.Lock()

    def advance(self, phase: str, amount: int, disk: Callable[[], int]) -> None:
        with self._lock:
            self._untold[phase] += amount
            if time.monotonic() >= self._due:
                self._tell(phase, disk())

    def settle(self, phase: str, disk: int) -> None:
        """A stage may go on for long without a word, while the dashboard shows its disk."""
        with self._lock:
            if disk != self._disk:
                self._tell(phase, disk)

    def _tell(self, phase: str, disk: int) -> None:
        self._outbox.put(Advanced(self._worker, phase, self._untold.pop(phase, 0), disk))
        self._due, self._disk = time.monotonic() + self._seconds, disk
