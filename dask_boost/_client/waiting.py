"""Waits between two attempts for workers that are likely to come."""

from __future__ import annotations

import time
from collections.abc import Set

from dask_boost import _config
from dask_boost._client.changes import Changes
from dask_boost._internals import dask_servers
from dask_boost._session.session import FitSession
from dask_boost.errors import BudgetError


class Waiting:
    """The waits of one fit."""

    def __init__(self, session: FitSession, changes: Changes) -> None:
        self._session, self._changes = session, changes
        self._replacement_seconds = _config.seconds("wait-for-replacement")
        self._seconds_left = _config.seconds("wait-for-workers")

    def for_replacements(self) -> None:
        """Wait a little for there to be as many workers as before a loss."""
        self._session.wait_for_ranks(max(1, len(self._changes.workers)), self._replacement_seconds)

    def for_a_successor(self) -> None:
        """Wait for a Nanny to restart a retired worker, unless the cluster has scaled down."""
        session, seconds = self._session, self._replacement_seconds
        is_short = len(session.possible_ranks()) < len(self._changes.workers)
        if seconds and is_short and self._on_the_way(gone=set()) != 0:
            session.announce_wait(f"A worker was retired. Waiting up to {seconds:g} s for another.")
            self.for_replacements()

    def for_more_workers(self, refusal: Exception | None, had: Set[str]) -> bool:
        """Wait for the workers that a refused job needs, if the cluster has asked for them.

        Returns whether any has come beside those that it ``had``.
        """
        plan = refusal._plan if isinstance(refusal, BudgetError) else None
        if not (plan and plan._least_workers):
            return False
        session, needed = self._session, plan._least_workers

        def has_enough() -> bool:
            return len(session.possible_ranks()) >= needed

        def may_get_enough() -> bool:
            # This comes first, as a worker may arrive between the two calls.
            coming = self._on_the_way(gone=self._changes.names_ever_used) or 0
            return coming + len(session.possible_ranks()) >= needed

        if self._seconds_left > 0 and not has_enough() and may_get_enough():
            session.announce_wait(
                f"The job needs about {needed} workers, and has {len(had)}. The cluster has "
                f"asked for more. Waiting up to {self._seconds_left:.0f} s for them."
            )
            start = time.monotonic()
            session.wait_until(lambda: has_enough() or not may_get_enough(), self._seconds_left)
            self._seconds_left -= time.monotonic() - start
        # The count is an estimate, so any new worker is worth another plan.
        return any(worker.address not in had for worker in session.possible_ranks())

    def _on_the_way(self, *, gone: set[str]) -> int | None:
        """Return how many workers that the fit may use are yet to arrive, or None if unknown."""
        session = self._session
        requested = dask_servers.requested_workers(session.client, gone)
        if requested is None:
            return None
        names = {worker.name for worker in session.available_workers()}
        absent = sum(map(session.claim.covers, requested - names))
        # An SSHCluster does not pass the names on to its workers, so only their number tells.
        return absent if requested & names else max(0, absent - len(names))
