"""The XGBoost page of the scheduler's dashboard. Each client sends the status of its own fits."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dask.utils import format_time
from distributed import Scheduler
from tornado.web import RequestHandler

from dask_boost import _views
from dask_boost._internals import dask_scheduling
from dask_boost._protocol.events import Ended, Outcome, PhaseProgress, Title
from dask_boost._protocol.leases import Claim, Queued
from dask_boost._scheduler.lease import Lease
from dask_boost._scheduler.queue import LeaseQueue
from dask_boost._views.charts import Curves

logger = logging.getLogger(__name__)

_PAGE_PATH, _FITS_PATH = "individual-xgboost", "xgboost-fits"
_MOST_NAMED = 4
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
    kept_blocks: int
    disk_used: int
    """What there is now, of those two together."""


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
    waiting: str | None = None
    subject: str | None = None
    """What is being boosted, such as "fold 2 of 5", unless it is simply the matrix."""
    notes: Sequence[str] = ()

    @property
    def state(self) -> str:
        """A word or two for where the call stands."""
        if not self.ending:
            return self._activity
        if self.refusal:
            return "Does not fit"
        if self.ending.error:
            return "Stopped"
        if self.outcome and self.outcome.stopped_early:
            return "Stopped early"
        return "Fits" if self.title.function == "plan" else "Finished"

    @property
    def _activity(self) -> str:
        if self.waiting:
            return "Waiting"
        if self.progress is None:
            return "Planning"
        is_boosting = self.progress.phase == "boosting" and self.subject
        return f"Boosting {self.subject}" if is_boosting else self.progress.phase.capitalize()


class Dashboard:
    """Serves the page, with the latest card of each fit."""

    def __init__(self, scheduler: Scheduler, leases: LeaseQueue) -> None:
        self._scheduler, self._leases = scheduler, leases
        self._cards: dict[str, FitCard] = {}
        """Those that have ended are in the order in which they did."""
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
        shown = self._cards.get(card.fit_id, card)
        if card.number >= shown.number:
            if card.ending and not shown.ending:
                del self._cards[card.fit_id]
            self._cards[card.fit_id] = card
        self._number_of(card.fit_id)
        ended = [fit_id for fit_id, shown in self._cards.items() if shown.ending]
        for fit_id in ended[:-_ENDED_FITS]:
            del self._cards[fit_id], self._numbers[fit_id]

    def end(self, fit_id: str, reason: str) -> None:
        """Show a fit as stopped, unless its last card has come. That card may still follow."""
        card = self._cards.get(fit_id)
        if card and not card.ending:
            self.show(replace(card, ending=Ended(reason), waiting=None))
        elif not card:
            self._numbers.pop(fit_id, None)

    def describe(self, lease: Lease) -> Queued:
        """Put into words what a fit is waiting for."""
        wanted, behind = self._leases.wait_of(lease)
        text = f"The fit is waiting for {wanted}"
        if not behind:
            return Queued(None, f"{text}.")
        first, *others = behind
        age = format_time(time.monotonic() - first.since)
        who = "this process" if first.request.user == lease.request.user else first.request.user
        more = f", and {len(others):,} more" if others else ""
        return Queued(
            f"{text}, behind one that {who} began {age} ago{more}.",
            f"{text}, behind {self._listed(behind)}.",
            not others and first.request.fit_id == lease.request.caller,
        )

    def _number_of(self, fit_id: str) -> int:
        if fit_id not in self._numbers:
            self._numbers[fit_id] = next(self._count)
        return self._numbers[fit_id]

    def _listed(self, leases: Sequence[Lease]) -> str:
        named = ", ".join(f"#{self._number_of(x.request.fit_id)}" for x in leases[:_MOST_NAMED])
        return f"{named} and {len(leases) - _MOST_NAMED:,} more" if leases[_MOST_NAMED:] else named

    def _idle_workers(self) -> str | None:
        """Say why any workers do nothing for the fits that there are."""
        states, granted = self._scheduler.workers.values(), self._leases.granted
        held = Claim.of_all(lease.held for lease in granted if lease.held)
        idle = [worker.name for worker in states if not held.covers(worker.name)]
        if not (granted and idle):
            return None
        text = f"Idle: {len(idle):,} of {_views.counted(len(states), 'worker')}."
        reserving = [
            lease
            for lease in self._leases.waiting
            if lease.reserved and any(map(lease.reserved.covers, idle))
        ]
        if reserving:
            return f"{text} Workers are kept free for {self._listed(reserving)}, next in the queue."
        if self._leases.waiting:
            return f"{text} The fits that wait need other workers, or a matrix that is in use."
        return f"{text} No fit needs more, so another could run beside these."

    def _render(self, template: str) -> str:
        latest_first = list(self._cards.values())[::-1]
        return _views.render(
            template,
            cards=sorted(latest_first, key=lambda card: (bool(card.ending), bool(card.waiting))),
            numbers=self._numbers,
            idle=self._idle_workers(),
            memory=self._memory,
            source=_FITS_PATH,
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
