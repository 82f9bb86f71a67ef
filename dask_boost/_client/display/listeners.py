"""Passes a fit's events to its listeners, and holds the two that write lines of text."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence

from distributed.utils import is_kernel
from tqdm import tqdm

from dask_boost import _config
from dask_boost._client.display.bars import Bars
from dask_boost._client.display.dashboard import DashboardPublisher
from dask_boost._client.display.notebook import NotebookProgress
from dask_boost._client.display.status import Status
from dask_boost._protocol.events import Ended, Event, Notice, Round, Title, Waiting, Warned
from dask_boost._session.session import FitSession
from dask_boost.errors import warn

logger = logging.getLogger(__name__)
Listener = Callable[[Event, Status], None]
"""A function that is given each event, and the status with that event added."""


class RoundPrinter:
    """The listener that prints the scores for ``verbose_eval``, in XGBoost's format."""

    def __init__(self, period: int | bool | None, shows_deviation: bool = False) -> None:
        self._period, self._shows_deviation = int(period or 0), shows_deviation
        self._latest = -1
        self._unprinted: str | None = None

    def __call__(self, event: Event, status: Status | None = None) -> None:
        match event:
            # A round that is redone after a recovery is not printed again.
            case Round(number, scores) if self._period and scores and number > self._latest:
                items = [
                    f"{name}-{metric}:{self._text(value)}"
                    for name, metrics in scores.items()
                    for metric, value in metrics.items()
                ]
                self._latest, self._unprinted = number, "\t".join([f"[{number}]", *items])
                if number % self._period == 0:
                    self._print()
            case Ended(error=None):
                self._print()  # The last round, whatever the period.

    def _print(self) -> None:
        if self._unprinted:
            with tqdm.external_write_mode():
                print(self._unprinted, flush=True)
        self._unprinted = None

    def _text(self, value: float | tuple[float, float]) -> str:
        numbers = value[: 1 + self._shows_deviation] if isinstance(value, tuple) else (value,)
        return "+".join(f"{number:.5f}" for number in numbers)


class NoticeLogger:
    """The listener that logs notices, and gives each of the workers' warnings only once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, event: Event, status: Status) -> None:
        match event:
            case Notice(text) | Waiting(logged=str(text)):
                with tqdm.external_write_mode(sys.stderr):
                    logger.warning(text)
            case Warned(text) if text not in self._warned:
                self._warned.add(text)
                with tqdm.external_write_mode(sys.stderr):
                    warn(text)


class Listeners:
    """The listeners of one fit. One that raises is dropped, so none can break the fit."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners, self._status = list(listeners), Status()

    @classmethod
    def for_fit(cls, session: FitSession, printer: RoundPrinter, title: Title) -> Listeners:
        """Return the listeners that a fit has under the current settings."""
        progress: Listener = NotebookProgress() if is_kernel() else Bars()
        bars = [progress] if _config.flag("progress") else []
        publisher = DashboardPublisher(session.client, session.fit_id, title)
        return cls([*bars, printer, NoticeLogger(), publisher])

    def emit(self, event: Event) -> None:
        """Add an event to the status, and pass it to each listener."""
        self._status.add(event)
        for listener in list(self._listeners):
            try:
                listener(event, self._status)
            except Exception as error:
                self._listeners.remove(listener)
                name = type(listener).__name__
                logger.warning("The fit goes on without its %s: %s", name, repr(error))
