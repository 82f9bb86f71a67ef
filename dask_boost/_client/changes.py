"""The record of a fit's restarts and changes of workers, for its notices and its report."""

from __future__ import annotations

import time
from dataclasses import replace

from dask_boost._client.report import Recovery, Resize
from dask_boost._session.attempt import FitAttempt


class Changes:
    """What has happened between the attempts of one fit."""

    def __init__(self) -> None:
        self.latest_loss = ""
        """What last cost the fit a restart or a worker, which may explain a later error."""
        self.workers: dict[str, str] = {}
        """The names of the workers of the latest attempt that began, by address."""
        self.names_ever_used: set[str] = set()
        self._changes: list[tuple[Recovery | Resize, float]] = []
        """Each with the time at which the attempt before it ended."""
        self._expects_others = False
        self._ended_at = time.monotonic()
        self._first_round_times: list[float] = []

    @property
    def recoveries(self) -> tuple[Recovery, ...]:
        return tuple(change for change in self._timed() if isinstance(change, Recovery))

    @property
    def resizes(self) -> tuple[Resize, ...]:
        return tuple(change for change in self._timed() if isinstance(change, Resize))

    def add_beginning(self, attempt: FitAttempt, rounds: int) -> Resize | None:
        """Return how a new attempt's workers differ, unless they do not or it was expected."""
        before, now = self.workers, {worker.address: worker.name for worker in attempt.workers}
        is_expected, self._expects_others = self._expects_others, False
        self.workers = now
        self.names_ever_used.update(now.values())
        if is_expected or not before or before.keys() == now.keys():
            return None
        joined = tuple(name for address, name in now.items() if address not in before)
        left = tuple(name for address, name in before.items() if address not in now)
        resize = Resize(rounds, joined, left, len(now))
        self._changes.append((resize, self._ended_at))
        if left:
            self.latest_loss = resize.cause
        return resize

    def add_end(self, attempt: FitAttempt) -> None:
        self._ended_at = time.monotonic()
        if attempt.first_round:
            self._first_round_times.append(attempt.first_round.time)

    def add_restart(self, cause: str, phase: str, rounds: int) -> None:
        self._changes.append((Recovery(cause, phase, rounds, 0), self._ended_at))
        self.latest_loss, self._expects_others = cause, True

    def add_choice(self) -> None:
        """Note that the next attempt has other workers by choice, which is no change to report."""
        self._expects_others = True

    def add_retirement(self, cause: str) -> None:
        """Note why the next attempt is likely to have other workers."""
        self.latest_loss = cause

    def _timed(self) -> list[Recovery | Resize]:
        """Return the changes, each with the time until the next round, or else the fit's end."""
        timed = []
        for change, start in self._changes:
            later_rounds = (moment for moment in self._first_round_times if moment > start)
            timed.append(replace(change, seconds=next(later_rounds, self._ended_at) - start))
        return timed
