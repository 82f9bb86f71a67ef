"""Notices, on the scheduler, the workers that hold a fit up without leaving."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable

from distributed import Scheduler, Status
from distributed.scheduler import WorkerState

from dask_boost import _internals
from dask_boost.cluster.claims import Claim
from dask_boost.cluster.failures import Fate
from dask_boost.cluster.roster import Roster

logger = logging.getLogger(__name__)

TASK_PREFIX = "boost-"
"""The keys of a fit's own tasks start with this."""
_TICK_SECONDS = 0.25
_IMPORTING = 5
"""A new worker gets so many timeouts: it is silent while it imports us, from a slow disk maybe."""


class Watchdog:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        claim: Claim,
        timeout: float,
        report: Callable[[WorkerState, Fate], None],
    ) -> None:
        self._scheduler, self._roster, self._claim = scheduler, roster, claim
        self._timeout, self._report = timeout, report

    async def run(self) -> None:
        heartbeats: dict[str, float] = {}
        silent: Counter[str] = Counter()
        paused: Counter[str] = Counter()
        # Ticks, not the clock: a scheduler that was itself held up must not blame every worker.
        most = self._timeout / _TICK_SECONDS
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for address, worker in list(self._scheduler.workers.items()):
                # Any fit waits for a new worker to be probed.
                if address in self._roster.probes and not self._claim.covers(worker.name):
                    continue
                silent[address] = (
                    silent[address] + 1 if heartbeats.get(address) == worker.last_seen else 0
                )
                paused[address] = paused[address] + 1 if worker.status != Status.running else 0
                heartbeats[address] = worker.last_seen
                if silent[address] >= most * (1 if address in self._roster.probes else _IMPORTING):
                    self._report(worker, Fate.SILENT)
                    await self._remove(worker)
                elif paused[address] >= most:
                    paused[address] = 0
                    if self._claim.covers(worker.name) and _holds_up_a_fit(self._scheduler, worker):
                        self._report(worker, Fate.PAUSED)

    async def _remove(self, worker: WorkerState) -> None:
        """As Dask does after ``worker-ttl``. Until then it would send tasks there, and wait."""
        logger.warning("Removing %s, which was silent for boost.worker-timeout.", worker.address)
        await self._scheduler.remove_worker(
            worker.address, close=not worker.nanny, stimulus_id=f"dask-boost-timeout-{time.time()}"
        )
        if worker.nanny:
            self._roster.later(self._restart(worker.nanny))

    async def _restart(self, nanny: str) -> None:
        with contextlib.suppress(Exception):  # Its host may be gone, or the kill slow.
            await _internals.restart_worker(self._scheduler, nanny)


def _holds_up_a_fit(scheduler: Scheduler, worker: WorkerState) -> bool:
    """A pause stops no running task, so a rank that has started trains on."""
    pending = [task for task in worker.processing if task not in worker.executing]
    if scheduler.running:
        pending += [
            t for t in scheduler.unrunnable if worker.address in (t.worker_restrictions or ())
        ]
    else:
        pending += [*scheduler.unrunnable, *scheduler.queued]
    seen = set(pending)
    while pending:
        task = pending.pop()
        if task.group_key.startswith(TASK_PREFIX):
            return True
        waiters = (task.waiters or set()) - seen
        seen |= waiters
        pending += waiters
    return False
