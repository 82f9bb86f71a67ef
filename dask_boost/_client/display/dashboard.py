"""Sends the status of a fit to the dashboard's XGBoost page."""

from __future__ import annotations

import copy
import itertools
import logging
import time
import weakref

from distributed import Client

from dask_boost import _views
from dask_boost._client.display.status import Status
from dask_boost._planning.plan import working_set_text
from dask_boost._protocol.events import Ended, Event, Title
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.dashboard import FitCard, RankRow
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._views.charts import thinned

logger = logging.getLogger(__name__)

_SECONDS = 1
_MOST_NOTICES = 5
_warned_of_missing_page: weakref.WeakSet[Client] = weakref.WeakSet()


class DashboardPublisher:
    """The listener that sends a card once a second and at the end, and never waits for a reply."""

    def __init__(self, client: Client, fit_id: str, title: Title) -> None:
        self._client, self._fit_id, self._numbers = client, fit_id, itertools.count()
        self._title, self._started_at, self._start = title, time.time(), time.monotonic()
        self._due = self._start + _SECONDS
        self._is_shown = self._is_waiting = False

    def __call__(self, event: Event, status: Status) -> None:
        has_news = status.progress or status.plan or status.refusal or status.waiting
        # A wait may be the last thing to happen for a while, and so may its end.
        is_urgent = isinstance(event, Ended) or bool(status.waiting) != self._is_waiting
        self._is_waiting = bool(status.waiting)
        self._is_shown |= bool(has_news)
        if self._is_shown and (is_urgent or time.monotonic() >= self._due):
            self._due = time.monotonic() + _SECONDS
            call = Call(BoostSchedulerPlugin.show_fit, self._card(status))
            connection.call_soon(self._client, call, self._warn_if_page_is_missing)

    def _card(self, status: Status) -> FitCard:
        workers = status.plan.workers if status.plan else ()
        ranks = [
            RankRow(
                w.address,
                w.name,
                w.rows,
                w.nthread,
                w.device,
                w.gpu,
                w.storage,
                w.allowed,
                w.projected,
                w.disk,
                w.kept_blocks,
                status.disk.get(w.address, 0),
            )
            for w in workers[: _views.MOST_WORKERS]
        ]
        best = status.outcome.best.round if status.outcome and status.outcome.best else None
        return FitCard(
            self._fit_id,
            next(self._numbers),
            time.monotonic() - self._start,
            copy.copy(status.progress),  # The card is pickled later, on the event loop.
            ranks,
            len(workers) - len(ranks),
            {
                metric: {name: thinned(curve, best) for name, curve in curves.items()}
                for metric, curves in status.curves.items()
            },
            [*filter(None, [status.spilling]), *status.notices[-_MOST_NOTICES:]],
            status.ending,
            self._title,
            self._started_at,
            status.outcome,
            status.refusal,
            status.waiting,
            status.subject.label if status.subject else None,
            _notes(status),
        )

    def _warn_if_page_is_missing(self, obstacle: str | None) -> None:
        if obstacle and self._client not in _warned_of_missing_page:
            _warned_of_missing_page.add(self._client)
            logger.warning(obstacle)


def _notes(status: Status) -> list[str]:
    """Return sentences on the workers, rows and scores of a fit."""
    plan, subject = status.plan, status.subject
    notes = [plan.reason, working_set_text(plan)] if plan else []
    return list(filter(None, [*notes, subject.note if subject else None]))
