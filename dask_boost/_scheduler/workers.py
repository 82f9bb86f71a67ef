"""The scheduler's knowledge of the workers, and its calls to their agents."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from distributed import Scheduler, Status
from distributed.scheduler import WorkerState

from dask_boost import _internals
from dask_boost._planning.resources import Probe, WorkerResources, assign_resources, in_rank_order
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import TASK_PREFIX, Claim, Interrupted, LossReason
from dask_boost._version import __version__
from dask_boost._worker import plugin
from dask_boost.errors import DaskBoostError

_UP = (Status.init, Status.running, Status.paused)
_QUIET_SECONDS = 3
"""Cleaning up does not wait for a worker that has sent no heartbeat for this long."""
logger = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_IMPORTING = 5
"""A new worker gets so many timeouts: it is silent while it imports us, from a slow disk maybe."""


class WorkerRegistry:
    def __init__(self, scheduler: Scheduler) -> None:
        self.probes: dict[str, Probe] = {}
        self._scheduler = scheduler
        self._allotments: dict[str, WorkerResources] = {}
        self._changed_hosts: set[str] = set()
        self._learning = asyncio.Lock()
        self._departures: dict[str, asyncio.Future[None]] = {}
        self._background: set[asyncio.Task[Any]] = set()

    def close(self) -> None:
        for task in self._background:
            task.cancel()

    def later(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def remove(self, worker: str) -> None:
        if probe := self.probes.pop(worker, None):
            self._changed_hosts.add(probe.host)
        self._allotments.pop(worker, None)
        if departure := self._departures.pop(worker, None):
            departure.set_result(None)
        self.later(self.learn())

    def is_up(self, worker: str) -> bool:
        return worker in self._scheduler.workers and self._scheduler.workers[worker].status in _UP

    async def workers(self) -> list[WorkerResources]:
        """The workers that can take work, the largest first."""
        for address, error in (await self.learn()).items():
            raise DaskBoostError(
                f"Worker {address} cannot load dask_boost: {error}. {rpc.SAME_VERSION}"
            )
        for probe in self.probes.values():
            if probe.versions[0] != __version__:
                raise DaskBoostError(
                    f"Worker {probe.address} has dask_boost {probe.versions[0]}, and the client "
                    f"has {__version__}. {rpc.SAME_VERSION}"
                )
        xgboosts = {probe.versions[1]: probe.address for probe in self.probes.values()}
        if len(xgboosts) > 1:
            found = ", ".join(f"{version} on {worker}" for version, worker in xgboosts.items())
            raise DaskBoostError(
                f"The workers' XGBoost versions differ: {found}. {rpc.SAME_VERSION}"
            )
        return in_rank_order(w for w in self._allotments.values() if self.is_up(w.address))

    async def learn(self) -> dict[str, Exception]:
        """Probe new workers and share out their hosts again. Returns the probes that failed."""
        async with self._learning:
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
            shares = assign_resources(
                [probe for probe in self.probes.values() if probe.host in hosts]
            )
            changed = [w for w in shares if w != self._allotments.get(w.address)]
            self._allotments |= {w.address: w for w in changed}
            await self.tell({w.address: ("set_allotment", w) for w in changed})
            return failures

    async def ask(self, calls: Mapping[str, tuple[Any, ...]]) -> dict[str, bytes]:
        """Call a method, with arguments, on each of some workers' agents.

        The replies stay packed: they may list every block, and would hold up the scheduler.
        """
        replies = await asyncio.gather(*(self._send(w, *call) for w, call in calls.items()))
        return dict(zip(calls, replies, strict=True))

    async def tell(self, calls: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        """For cleaning up. Returns the answers of the workers that are alive to give one."""
        answers = {}

        async def call(worker: str) -> None:
            results = await asyncio.gather(
                self._call(worker, *calls[worker]), return_exceptions=True
            )
            if not isinstance(results[0], BaseException):
                answers[worker] = results[0]

        waiting = {worker: self.later(call(worker)) for worker in calls}
        while waiting:
            heartbeats = self._heartbeats(waiting)
            await asyncio.wait(waiting.values(), timeout=_QUIET_SECONDS)
            alive = self._heartbeats(waiting).items() - heartbeats.items()
            waiting = {w: waiting[w] for w, _ in alive if not waiting[w].done()}
        return dict(answers)

    async def wait_for_signs(self, workers: Iterable[str]) -> None:
        """Until each has either sent a heartbeat or been removed."""
        unknown = self._heartbeats(workers)
        while unknown := dict(unknown.items() & self._heartbeats(unknown).items()):
            await asyncio.sleep(0.05)

    def _heartbeats(self, workers: Iterable[str]) -> dict[str, float]:
        states = self._scheduler.workers
        return {worker: states[worker].last_seen for worker in workers if worker in states}

    async def _probe(self, worker: str) -> Probe:
        await self._reach(
            worker, lambda: _internals.run_on_worker(self._scheduler, worker, plugin.install)
        )
        return await self._call(worker, "probe")

    async def _call(self, worker: str, method: str, *args: Any) -> Any:
        return rpc.result(await self._send(worker, method, *args))

    async def _send(self, worker: str, method: str, *args: Any) -> bytes:
        def send() -> Coroutine[Any, Any, bytes]:
            handler = getattr(self._scheduler.rpc(worker), rpc.HANDLER)
            return handler(request=rpc.request(method, *args))

        return await self._reach(worker, send)

    async def _reach(self, worker: str, send: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Dask would go on trying to connect to a worker that has gone."""
        if worker in self._scheduler.workers:
            departure = self._departures.setdefault(worker, asyncio.Future())
            reply = self.later(send())
            await asyncio.wait([reply, departure], return_when=asyncio.FIRST_COMPLETED)
            if not reply.cancel():
                try:
                    return reply.result()
                except OSError as error:
                    raise Interrupted(f"The scheduler cannot reach {worker}: {error}.") from None
        raise Interrupted(f"Worker {worker} left the cluster.")


class Watchdog:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: WorkerRegistry,
        claim: Claim,
        timeout: float,
        report: Callable[[WorkerState, LossReason], None],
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
                    self._report(worker, LossReason.SILENT)
                    await self._remove(worker)
                elif paused[address] >= most:
                    paused[address] = 0
                    if self._claim.covers(worker.name) and _holds_up_a_fit(self._scheduler, worker):
                        self._report(worker, LossReason.PAUSED)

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
