"""What the scheduler knows about the workers: their resources, and whether they still answer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from distributed import Scheduler, Status
from distributed.scheduler import WorkerState

from dask_boost import _internals
from dask_boost._planning.resources import Probe, WorkerResources, assign_resources, in_rank_order
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import TASK_PREFIX, Claim, Interrupted, LossReason
from dask_boost._protocol.rpc import SAME_VERSION, Call, Reply
from dask_boost._worker.plugin import BoostWorkerPlugin, install
from dask_boost.errors import DaskBoostError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_UP = (Status.init, Status.running, Status.paused)
_QUIET_SECONDS = 3
"""Cleaning up stops waiting for a worker that has sent no heartbeat for this long."""
_TICK_SECONDS = 0.25
_TIMEOUTS_TO_IMPORT = 5
"""A new worker may be silent for so many timeouts, as it may import us from a slow disk."""


class WorkerRegistry:
    """Probes each worker once, divides each host among its workers, and calls their plugins."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.probes: dict[str, Probe] = {}
        """What each worker has said about itself, by address."""
        self._scheduler = scheduler
        self._resources: dict[str, WorkerResources] = {}
        self._changed_hosts: set[str] = set()
        self._probing = asyncio.Lock()
        self._departures: dict[str, asyncio.Future[Any]] = {}
        self._background: set[asyncio.Task[Any]] = set()

    def close(self) -> None:
        for task in self._background:
            task.cancel()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a coroutine in the background, until it is done or the scheduler closes."""
        task = asyncio.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def remove(self, worker: str) -> None:
        """Forget a worker that has left, and end the calls that are waiting for it."""
        if probe := self.probes.pop(worker, None):
            self._changed_hosts.add(probe.host)
        self._resources.pop(worker, None)
        if departure := self._departures.pop(worker, None):
            departure.set_result(None)

    def is_up(self, worker: str) -> bool:
        """Whether a worker is in the cluster, and not closing."""
        return worker in self._scheduler.workers and self._scheduler.workers[worker].status in _UP

    async def workers(self) -> list[WorkerResources]:
        """Return the workers that can take work, the largest first. Raises if versions differ."""
        for error in (await self.probe_new_workers()).values():
            raise error
        xgboosts = {probe.xgboost_version: probe.address for probe in self.probes.values()}
        if len(xgboosts) > 1:
            found = ", ".join(f"{version} on {worker}" for version, worker in xgboosts.items())
            raise DaskBoostError(f"The workers' XGBoost versions differ: {found}. {SAME_VERSION}")
        return in_rank_order(w for w in self._resources.values() if self.is_up(w.address))

    async def probe_new_workers(self) -> dict[str, Exception]:
        """Probe new workers, and divide again each host that has gained or lost one.

        Returns the errors of the workers that cannot run dask_boost.
        """
        async with self._probing:
            new = [w for w in self._scheduler.workers if w not in self.probes and self.is_up(w)]
            results = await asyncio.gather(*map(self._probe, new), return_exceptions=True)
            failures = {}
            for worker, result in zip(new, results, strict=True):
                if isinstance(result, Probe) and worker in self._scheduler.workers:
                    self.probes[worker] = result
                    self._changed_hosts.add(result.host)
                elif isinstance(result, Exception) and not isinstance(result, Interrupted):
                    failures[worker] = result
            hosts, self._changed_hosts = self._changed_hosts, set()
            shares = assign_resources([p for p in self.probes.values() if p.host in hosts])
            changed = [w for w in shares if w != self._resources.get(w.address)]
            self._resources |= {w.address: w for w in changed}
            await self.try_call(
                {w.address: Call(BoostWorkerPlugin.set_resources, w) for w in changed}
            )
            return failures

    async def call(self, calls: Mapping[str, Call[BoostWorkerPlugin, T]]) -> dict[str, Reply[T]]:
        """Make a call on each of some workers. Raises ``Interrupted`` if one is out of reach."""
        replies = await asyncio.gather(*(self._send(w, call) for w, call in calls.items()))
        return dict(zip(calls, replies, strict=True))

    async def try_call(self, calls: Mapping[str, Call[BoostWorkerPlugin, T]]) -> dict[str, T]:
        """Make calls that clean up, and return the results of those that succeed.

        It waits for a slow worker for as long as that sends heartbeats.
        """
        results: dict[str, T] = {}

        async def call(worker: str) -> None:
            with contextlib.suppress(Exception):
                results[worker] = (await self._send(worker, calls[worker])).result()

        waiting = {worker: self.spawn(call(worker)) for worker in calls}
        while waiting:
            heartbeats = self._heartbeats(waiting)
            await asyncio.wait(waiting.values(), timeout=_QUIET_SECONDS)
            alive = self._heartbeats(waiting).items() - heartbeats.items()
            waiting = {w: waiting[w] for w, _ in alive if not waiting[w].done()}
        return dict(results)

    async def wait_for_heartbeats(self, workers: Iterable[str]) -> None:
        """Wait until each of these workers has either sent a heartbeat or been removed."""
        unknown = self._heartbeats(workers)
        while unknown := dict(unknown.items() & self._heartbeats(unknown).items()):
            await asyncio.sleep(0.05)

    def _heartbeats(self, workers: Iterable[str]) -> dict[str, float]:
        states = self._scheduler.workers
        return {worker: states[worker].last_seen for worker in workers if worker in states}

    async def _probe(self, worker: str) -> Probe:
        try:
            await self._unless_it_leaves(
                worker, lambda: _internals.run_on_worker(self._scheduler, worker, install)
            )
        except Interrupted:
            raise
        except Exception as error:
            raise DaskBoostError(
                f"Worker {worker} cannot load dask_boost: {error}. {SAME_VERSION}"
            ) from None
        return (await self._send(worker, Call(BoostWorkerPlugin.probe))).result()

    async def _send(self, worker: str, call: Call[BoostWorkerPlugin, T]) -> Reply[T]:
        return await self._unless_it_leaves(worker, lambda: rpc.send(self._scheduler, worker, call))

    async def _unless_it_leaves(self, worker: str, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Wait for a worker's reply or its departure. Dask alone would go on trying to connect."""
        if worker in self._scheduler.workers:
            departure = self._departures.setdefault(worker, asyncio.Future())
            reply = self.spawn(send())
            await asyncio.wait([reply, departure], return_when=asyncio.FIRST_COMPLETED)
            if not reply.cancel():
                try:
                    return reply.result()
                except OSError as error:
                    raise Interrupted(f"The scheduler cannot reach {worker}: {error}.") from None
        raise Interrupted(f"Worker {worker} left the cluster.")


class Watchdog:
    """Finds the workers that hold a fit up without leaving: those that are silent or paused."""

    def __init__(
        self,
        scheduler: Scheduler,
        registry: WorkerRegistry,
        claim: Claim,
        timeout: float,
        on_lost: Callable[[WorkerState, LossReason], None],
    ) -> None:
        self._scheduler, self._registry, self._claim = scheduler, registry, claim
        self._timeout, self._on_lost = timeout, on_lost

    async def run(self) -> None:
        """Watch the claimed workers, until this coroutine is cancelled."""
        heartbeats: dict[str, float] = {}
        silent: Counter[str] = Counter()
        paused: Counter[str] = Counter()
        # Ticks, not the clock: a scheduler that was itself held up must not blame every worker.
        most = self._timeout / _TICK_SECONDS
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for address, worker in list(self._scheduler.workers.items()):
                is_probed = address in self._registry.probes
                is_claimed = self._claim.covers(worker.name)
                if is_probed and not is_claimed:  # Any fit waits for a new worker to be probed.
                    continue
                is_silent = heartbeats.get(address) == worker.last_seen
                silent[address] = silent[address] + 1 if is_silent else 0
                paused[address] = paused[address] + 1 if worker.status != Status.running else 0
                heartbeats[address] = worker.last_seen
                if silent[address] >= most * (1 if is_probed else _TIMEOUTS_TO_IMPORT):
                    self._on_lost(worker, LossReason.SILENT)
                    await self._remove(worker)
                elif paused[address] >= most:
                    paused[address] = 0
                    # A pause stops no running task, so a rank that has started trains on.
                    if is_claimed and _internals.delays_task(self._scheduler, worker, TASK_PREFIX):
                        self._on_lost(worker, LossReason.PAUSED)

    async def _remove(self, worker: WorkerState) -> None:
        """Remove a silent worker. Until ``worker-ttl``, Dask would send tasks there and wait."""
        logger.warning("Removing %s, which was silent for boost.worker-timeout.", worker.address)
        await _internals.remove_worker(self._scheduler, worker)
        if worker.nanny:
            self._registry.spawn(self._restart(worker.nanny))

    async def _restart(self, nanny: str) -> None:
        with contextlib.suppress(Exception):  # Its host may be gone, or the kill slow.
            await _internals.restart_worker(self._scheduler, nanny)
