"""The lines that a fit writes on the client, between its bars."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence

from distributed import Client
from tqdm import tqdm

from dask_boost import _config
from dask_boost._client.display.bars import Bars
from dask_boost._client.display.dashboard import Publisher
from dask_boost._client.display.status import Status
from dask_boost._protocol.events import Ended, Event, Notice, Round, Warned
from dask_boost.errors import warn

logger = logging.getLogger(__name__)
Listener = Callable[[Event | None, Status], None]
"""It is given None a few times a second, whether or not anything has happened."""


class RoundPrinter:
    """``verbose_eval``, in XGBoost's format."""

    def __init__(self, period: int | bool | None, shows_deviation: bool = False) -> None:
        self._period, self._shows_deviation = int(period or 0), shows_deviation
        self._latest = -1
        self._unprinted: str | None = None

    def __call__(self, event: Event | None, status: Status) -> None:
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


class Announcer:
    """Logs notices, and gives each of XGBoost's warnings once, however many ranks had it."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, event: Event | None, status: Status) -> None:
        match event:
            case Notice(text):
                with tqdm.external_write_mode(sys.stderr):
                    logger.warning(text)
            case Warned(text) if text not in self._warned:
                self._warned.add(text)
                with tqdm.external_write_mode(sys.stderr):
                    warn(f"XGBoost: {text}")


class Listeners:
    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners, self._status = list(listeners), Status()

    @classmethod
    def of(cls, client: Client, printer: RoundPrinter) -> Listeners:
        bars = [Bars()] if _config.flag("progress") else []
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
