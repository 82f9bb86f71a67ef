"""Carries a rank's events to the scheduler, in order, without holding the rank up."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from distributed import Worker

from dask_boost._version import __version__
from dask_boost.cluster import messages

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
