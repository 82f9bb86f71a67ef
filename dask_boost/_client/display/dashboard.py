"""Sends the status of a fit to the dashboard."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import time
import uuid
import weakref

from distributed import Client

from dask_boost import _views
from dask_boost._client.display.status import Status
from dask_boost._protocol.events import Ended, Event
from dask_boost._scheduler.dashboard import (
    _HANDLER,
    DashboardPlugin,
    _Card,
    _Rank,
)
from dask_boost._views.charts import thinned

_SECONDS = 1
_registered: weakref.WeakSet[Client] = weakref.WeakSet()


class Publisher:
    """It never waits for the scheduler."""

    def __init__(self, client: Client) -> None:
        self._client, self._fit, self._numbers = client, uuid.uuid4().hex, itertools.count()
        self._start = time.monotonic()
        self._due = self._start + _SECONDS

    def __call__(self, event: Event | None, status: Status) -> None:
        if status.step and (isinstance(event, Ended) or time.monotonic() >= self._due):
            self._due = time.monotonic() + _SECONDS
            if self._client.status == "running" and self._client.loop:
                self._client.loop.add_callback(self._send, pickle.dumps(self._card(status)))

    def _card(self, status: Status) -> _Card:
        workers = status.plan.workers if status.plan else ()
        ranks = [
            _Rank(
                w.address,
                w.name,
                w.rows,
                w.nthread,
                w.device,
                w.gpu,
                w.storage,
                w.allowed,
                w.projected,
                status.disk.get(w.address, 0),
            )
            for w in workers[: _views.MOST_WORKERS]
        ]
        return _Card(
            self._fit,
            self._client.id,
            next(self._numbers),
            time.monotonic() - self._start,
            status.step,
            ranks,
            len(workers) - len(ranks),
            {
                metric: {name: thinned(curve) for name, curve in curves.items()}
                for metric, curves in status.curves.items()
            },
            [*filter(None, [status.spilling]), *status.notices[-5:]],
            status.ending,
        )

    async def _send(self, card: bytes) -> None:
        with contextlib.suppress(Exception):
            if self._client not in _registered:
                await self._client.register_plugin(DashboardPlugin())
                _registered.add(self._client)
            await getattr(self._client.scheduler, _HANDLER)(card=card)
