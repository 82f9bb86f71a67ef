"""A live page on the scheduler's dashboard. Each client sends it the status of its own fits."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace

from distributed import Scheduler, SchedulerPlugin
from tornado.web import RequestHandler

from dask_boost import _internals, _views
from dask_boost._protocol.events import Ended, Step
from dask_boost._views.charts import Curves

_PATH, _FITS_PATH = "individual-xgboost", "xgboost-fits"
_HANDLER = "dask_boost_dashboard"
_ENDED_FITS = 3
"""So many stay on the page."""


@dataclass(frozen=True)
class _Rank:
    address: str
    name: str
    rows: int
    nthread: int
    device: str
    gpu: str | None
    storage: str
    allowed: int
    projected: int
    disk: int


@dataclass(frozen=True)
class _Card:
    """All that is shown of a fit, so that one that is lost or late does no harm."""

    fit: str
    client: str
    number: int
    seconds: float
    step: Step | None
    ranks: list[_Rank]
    more_ranks: int
    curves: Curves
    notices: list[str]
    ending: Ended | None


class DashboardPlugin(SchedulerPlugin):
    name = "dask-boost-dashboard"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cards: dict[str, _Card] = {}
        scheduler.handlers[_HANDLER] = self._show
        routes = [
            (path, _Page, {"render": functools.partial(self._render, template)})
            for path, template in [(_PATH, "dashboard"), (_FITS_PATH, "fits")]
        ]
        _internals.add_to_dashboard(scheduler, "XGBoost", routes)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for fit, card in self._cards.items():
            if card.client == client and not card.ending:
                self._cards[fit] = replace(card, ending=Ended("Its client has left."))

    def _show(self, card: bytes) -> None:
        new: _Card = pickle.loads(card)
        if new.number >= self._cards.get(new.fit, new).number:
            self._cards[new.fit] = new
        ended = [fit for fit, own in self._cards.items() if own.ending]
        for fit in ended[:-_ENDED_FITS]:
            del self._cards[fit]

    def _render(self, template: str) -> str:
        cards = sorted(self._cards.values(), key=lambda card: card.ending is None)[::-1]
        return _views.render(template, cards=cards, memory=self._memory, source=_FITS_PATH)

    def _memory(self, worker: str) -> int | None:
        state = self._scheduler.workers.get(worker)
        return state.memory.process if state else None


class _Page(RequestHandler):
    def initialize(self, render: Callable[[], str]) -> None:
        self._render = render

    def get(self) -> None:
        self.write(self._render())


async def dask_setup(scheduler: Scheduler) -> None:
    """Dask calls this for ``--preload dask_boost``, so that the page is there before any fit."""
    plugin = DashboardPlugin()
    await plugin.start(scheduler)
    scheduler.add_plugin(plugin, idempotent=True)
