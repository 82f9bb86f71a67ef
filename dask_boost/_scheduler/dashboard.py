"""The XGBoost page of the scheduler's dashboard. Each client sends the status of its own fits."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from distributed import Scheduler
from tornado.web import RequestHandler

from dask_boost import _views
from dask_boost._internals import dask_scheduling
from dask_boost._protocol.events import Ended, Outcome, PhaseProgress, Title
from dask_boost._views.charts import Curves

logger = logging.getLogger(__name__)

_PAGE_PATH, _FITS_PATH = "individual-xgboost", "xgboost-fits"
_ENDED_FITS = 3
"""How many fits stay on the page after they have ended."""


@dataclass(frozen=True)
class RankRow:
    """One row in the table of a fit's workers."""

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
class FitCard:
    """All that the page shows of one fit, so that a card that is lost or late does no harm."""

    fit_id: str
    number: int
    """Counts the cards of this fit, which may arrive out of order."""
    seconds: float
    progress: PhaseProgress | None
    ranks: list[RankRow]
    more_ranks: int
    """How many ranks the table has no room for."""
    curves: Curves
    notices: list[str]
    ending: Ended | None
    title: Title
    started_at: float
    """The client's time, in seconds since 1970."""
    outcome: Outcome | None
    refusal: str | None

    @property
    def state(self) -> str:
        """A word or two for where the call stands."""
        if not self.ending:
            return self.progress.phase.capitalize() if self.progress else "Planning"
        if self.refusal:
            return "Does not fit"
        if self.ending.error:
            return "Stopped"
        if self.outcome and self.outcome.stopped_early:
            return "Stopped early"
        return "Fits" if self.title.function == "plan" else "Finished"


class Dashboard:
    """Serves the page, with the latest card of each fit."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cards: dict[str, FitCard] = {}
        self._count = itertools.count(1)
        self._numbers: dict[str, int] = {}
        """The number under which each card is shown."""
        self.obstacle: str | None = None
        """Why the page is missing, if it is."""
        routes = [
            (path, _Page, {"render": functools.partial(self._render, template)})
            for path, template in [(_PAGE_PATH, "dashboard"), (_FITS_PATH, "fits")]
        ]
        try:
            dask_scheduling.add_to_dashboard(scheduler, "XGBoost", routes)
        except Exception as error:  # Dask has no public way to add a page, and may change its own.
            self.obstacle = (
                "The dashboard has no XGBoost page, because dask_boost cannot add one to this "
                f"scheduler: {error!r}. Nothing else is affected. With a newer Dask, a newer "
                "dask_boost may bring the page back."
            )
            logger.warning(self.obstacle)

    def show(self, card: FitCard) -> None:
        """Show a card in place of any earlier one of the same fit."""
        if card.number >= self._cards.get(card.fit_id, card).number:
            self._cards[card.fit_id] = card
        if card.fit_id not in self._numbers:
            self._numbers[card.fit_id] = next(self._count)
        ended = [fit_id for fit_id, shown in self._cards.items() if shown.ending]
        for fit_id in ended[:-_ENDED_FITS]:
            del self._cards[fit_id], self._numbers[fit_id]

    def end(self, fit_id: str, reason: str) -> None:
        """Show a fit as stopped, unless its last card has come. That card may still follow."""
        card = self._cards.get(fit_id)
        if card and not card.ending:
            self.show(replace(card, ending=Ended(reason)))

    def _render(self, template: str) -> str:
        cards = sorted(self._cards.values(), key=lambda card: card.ending is None)[::-1]
        return _views.render(
            template, cards=cards, numbers=self._numbers, memory=self._memory, source=_FITS_PATH
        )

    def _memory(self, worker: str) -> int | None:
        state = self._scheduler.workers.get(worker)
        return state.memory.process if state else None


class _Page(RequestHandler):
    """Answers each request with freshly rendered HTML."""

    def initialize(self, render: Callable[[], str]) -> None:
        self._render = render

    def get(self) -> None:
        self.write(self._render())
