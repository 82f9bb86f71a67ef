"""Passes a fit's events to its listeners, none of which can break it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from distributed import Client

from dask_boost import config
from dask_boost.diagnostics.bars import Bars
from dask_boost.diagnostics.dashboard import Publisher
from dask_boost.diagnostics.printing import Announcer, RoundPrinter
from dask_boost.diagnostics.status import Status
from dask_boost.events import Event

logger = logging.getLogger(__name__)

Listener = Callable[[Event | None, Status], None]
"""It is given None a few times a second, whether or not anything has happened."""


class Audience:
    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners, self._status = list(listeners), Status()

    @classmethod
    def of(cls, client: Client, printer: RoundPrinter) -> Audience:
        bars = [Bars()] if config.flag("progress") else []
        return cls([*bars, printer, Announcer(), Publisher(client)])

    def tell(self, event: Event | None) -> None:
        if event:
            self._status.add(event)
        for listener in list(self._listeners):
            try:
                listener(event, self._status)
            except Exception as error:
                self._listeners.remove(listener)
                name = type(listener).__name__
                logger.warning("The fit goes on without its %s: %s", name, repr(error))
