"""What the scheduler knows about the workers: their resources, and whether they still answer."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from distributed import Scheduler, Status, Worker
from distributed.scheduler import WorkerState
from packaging.version import Version

from dask_boost._blocks.block import BlockKey
from dask_boost._internals import dask_scheduling
from dask_boost._libraries import SLOW_TO_IMPORT
from dask_boost._planning.resources import Probe, WorkerResources, assign_resources, in_rank_order
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import TASK_PREFIX, Claim, Interrupted, LossReason
from dask_boost._protocol.rpc import SAME_VERSION, Call, Reply
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import DaskBoostError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_UP = (Status.init, Status.running, Status.paused)
_QUIET_SECONDS = 3
"""Cleaning up stops waiting for a worker that has sent no heartbeat for this long."""
_LEAST_MISSED_HEARTBEATS = 3
"""No worker counts as silent sooner. In a large cluster, heartbeats are seconds apart."""
_TICK_SECONDS = 0.25


class WorkerRegistry:
    """Probes each worker once, divides each host among its workers, and calls their plugins."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.probes: dict[str, Probe] = {}
        """What each worker has said about itself, by address."""
        self.retiring: set[str] = set()
        """The workers that are about to be retired. They still answer calls."""
        self._scheduler = scheduler
        self._resources: dict[str, WorkerResources] = {}
        self._changed_hosts: set[str] = set()
        self._probing: dict[str, asyncio.Task[None]] = {}
        self._failed_probes: dict[str, Exception] = {}
        self._dividing = asyncio.Lock()
        self._departures: dict[str, asyncio.Future[Any]] = {}
        self._silent: dict[str, float] = {}
        """The workers that have been given up on, and the time of their last heartbeat."""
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

    def add(self, worker: str) -> None:
        """Start to probe a worker, unless that has been done or is under way."""
        if worker not in self.probes and worker not in self._probing and self.is_up(worker):
            self._failed_probes.pop(worker, None)
            self._probing[worker] = self.spawn(self._probe(worker))

    def remove(self, worker: str) -> None:
        """Forget a worker that has left, and end the calls that are waiting for it."""
        self.give_up_on(worker)
        self.retiring.discard(worker)
        for by_worker in (self._resources, self._failed_probes, self._silent):
            by_worker.pop(worker, None)
        probe = self.probes.pop(worker, None)
        if probe:
            self._changed_hosts.add(probe.host)
            self.spawn(self._divide_hosts())

    def give_up_on(self, worker: str) -> None:
        """End the calls that are waiting for a worker, and make none until its next heartbeat."""
        self._silent |= self._heartbeats([worker])
        departure = self._departures.pop(worker, None)
        if departure:
            departure.set_result(None)

    def is_up(self, worker: str) -> bool:
        """Whether a worker is in the cluster, and is neither on its way out nor given up on."""
        is_staying = self._answers(worker) and worker not in self.retiring
        return is_staying and self._scheduler.workers[worker].status in _UP

    def is_ready(self, worker: str) -> bool:
        """Whether a worker is up, has been probed, and is not paused."""
        is_known = worker in self._resources and self.is_up(worker)
        return is_known and self._scheduler.workers[worker].status == Status.running

    def is_heard_from(self, worker: str, seconds: float) -> bool:
        """Whether a worker is in the cluster, and has not been silent for so long."""
        if not self._answers(worker):
            return False
        silence = time.time() - self._scheduler.workers[worker].last_seen
        return silence < _at_least_heartbeats(self._scheduler, seconds)

    async def workers(self, claim: Claim, xgboost: str, timeout: float) -> list[WorkerResources]:
        """Return the claimed workers that can take work, the largest first.

        Raises if one of them lacks dask_boost, or has an XGBoost that does not go with the
        client's, whose version is ``xgboost``. What other workers have does not matter.
        """
        claimed = await self.probe_claimed(claim, timeout)
        for worker in self._failed_probes.keys() & claimed:
            raise self._failed_probes[worker]
        workers = self.known(claim)
        _check_xgboost(
            {self.probes[w.address].xgboost_version: w.address for w in workers}, xgboost
        )
        return workers

    def known(self, claim: Claim) -> list[WorkerResources]:
        """Do as ``workers``, with only those that have been probed, and without any check."""
        probed = self._resources.values()
        return in_rank_order(w for w in probed if claim.covers(w.name) and self.is_up(w.address))

    async def probe_claimed(self, claim: Claim, timeout: float) -> list[str]:
        """Return the claimed workers, once each is probed or has been silent for ``timeout``."""
        states = self._scheduler.workers
        claimed = [address for address, state in states.items() if claim.covers(state.name)]
        hosts = {states[address].host for address in claimed}
        # A worker's share of its host depends on its neighbours, but is not worth a long wait.
        neighbours = [address for address, state in states.items() if state.host in hosts]
        for worker in {*claimed, *(w for w in neighbours if w not in self._failed_probes)}:
            self.add(worker)
        for workers, seconds in [(claimed, timeout), (neighbours, _QUIET_SECONDS)]:
            probing = {w: self._probing[w] for w in workers if w in self._probing}
            for worker in await self._wait_while_alive(probing, seconds):
                if workers is claimed:
                    self.give_up_on(worker)
        await self._divide_hosts()
        return claimed

    async def call(self, calls: Mapping[str, Call[BoostWorkerPlugin, T]]) -> dict[str, Reply[T]]:
        """Make a call on each of some workers. Raises ``Interrupted`` if one is out of reach."""
        replies = await asyncio.gather(*(self._send(w, call) for w, call in calls.items()))
        return dict(zip(calls, replies, strict=True))

    async def try_call(
        self, calls: Mapping[str, Call[BoostWorkerPlugin, T]]
    ) -> dict[str, Reply[T]]:
        """Make calls that may go unanswered, and return the replies of those that succeed.

        It waits for a slow worker for as long as that sends heartbeats.
        """
        replies: dict[str, Reply[T]] = {}

        async def call(worker: str) -> None:
            with contextlib.suppress(Exception):
                reply = await self._send(worker, calls[worker])
                reply.result()
                replies[worker] = reply

        await self._wait_while_alive({w: self.spawn(call(w)) for w in calls}, _QUIET_SECONDS)
        return dict(replies)

    async def clean_up(
        self, workers: Collection[str], call: Call[BoostWorkerPlugin, T]
    ) -> dict[str, Reply[T]]:
        """Do as ``try_call``, and repeat the call in the background to those that are silent."""

        async def repeat(worker: str) -> None:
            while worker in self.probes:
                with contextlib.suppress(Interrupted):
                    await self._send(worker, call)
                    return
                await asyncio.sleep(_TICK_SECONDS)

        replies = await self.try_call(dict.fromkeys(workers, call))
        for worker in set(workers) - replies.keys():
            self.spawn(repeat(worker))
        return replies

    async def block_holders(self, matrix: str, workers: Iterable[str]) -> dict[str, set[BlockKey]]:
        """Return the blocks of a matrix that each worker has. One that is silent is left out."""
        call = Call(BoostWorkerPlugin.block_keys, [matrix])
        replies = await self.try_call(dict.fromkeys(workers, call))
        return {worker: reply.result().get(matrix, set()) for worker, reply in replies.items()}

    async def wait_for_heartbeats(self, workers: Iterable[str]) -> None:
        """Wait until each worker has sent a heartbeat, or has been removed or given up on."""
        before = self._heartbeats(workers)
        while before.items() & self._heartbeats(filter(self._answers, before)).items():
            await asyncio.sleep(0.05)

    async def _wait_while_alive(
        self, tasks: Mapping[str, asyncio.Task[None]], quiet_seconds: float
    ) -> list[str]:
        """Wait for each worker's task. Returns the workers that sent no heartbeat for too long."""
        waiting, silent = dict(tasks), []
        while waiting:
            before = self._heartbeats(waiting)
            await asyncio.wait(
                waiting.values(), timeout=_at_least_heartbeats(self._scheduler, quiet_seconds)
            )
            now = self._heartbeats(w for w in waiting if not waiting[w].done())
            silent += [worker for worker in now if now[worker] == before.get(worker)]
            waiting = {worker: waiting[worker] for worker in now if worker not in silent}
        return silent

    def _answers(self, worker: str) -> bool:
        state = self._scheduler.workers.get(worker)
        return state is not None and self._silent.get(worker) != state.last_seen

    def _heartbeats(self, workers: Iterable[str]) -> dict[str, float]:
        states = self._scheduler.workers
        return {worker: states[worker].last_seen for worker in workers if worker in states}

    async def _probe(self, worker: str) -> None:
        try:
            await self._install_plugin(worker)
            probe = (await self._send(worker, Call(BoostWorkerPlugin.probe))).result()
            if worker in self._scheduler.workers:
                self.probes[worker] = probe
                self._changed_hosts.add(probe.host)
                self.spawn(self._divide_hosts())
        except Interrupted:
            pass
        except Exception as error:
            self._failed_probes[worker] = error
        finally:
            del self._probing[worker]

    async def _install_plugin(self, worker: str) -> None:
        install = plugin_installer()
        try:
            await self._unless_it_leaves(
                worker, lambda: dask_scheduling.run_on_worker(self._scheduler, worker, install)
            )
        except Interrupted:
            raise
        except Exception as error:
            failure = DaskBoostError(
                f"Worker {worker} cannot load dask_boost: {error}. {SAME_VERSION}"
            )
            failure.__notes__ = getattr(error, "__notes__", [])
            raise failure from None

    async def _divide_hosts(self) -> None:
        """Share out again each host that has gained or lost a worker, and tell its workers."""
        async with self._dividing:
            hosts, self._changed_hosts = self._changed_hosts, set()
            shares = assign_resources([p for p in self.probes.values() if p.host in hosts])
            changed = {w.address: w for w in shares if w != self._resources.get(w.address)}
            self._resources |= changed
            await self.try_call(
                {a: Call(BoostWorkerPlugin.set_resources, w) for a, w in changed.items()}
            )

    async def _send(self, worker: str, call: Call[BoostWorkerPlugin, T]) -> Reply[T]:
        return await self._unless_it_leaves(worker, lambda: rpc.send(self._scheduler, worker, call))

    async def _unless_it_leaves(self, worker: str, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Wait for a worker's reply or its departure. Dask alone would go on trying to connect."""
        if self._answers(worker):
            departure = self._departures.setdefault(worker, asyncio.Future())
            reply = self.spawn(send())
            await asyncio.wait([reply, departure], return_when=asyncio.FIRST_COMPLETED)
            if not reply.cancel():
                try:
                    return reply.result()
                except OSError as error:
                    raise Interrupted(f"The scheduler cannot reach {worker}: {error}.") from None
        what = "does not answer" if worker in self._scheduler.workers else "left the cluster"
        raise Interrupted(f"Worker {worker} {what}.")


def plugin_installer() -> Callable[[Worker], Coroutine[Any, Any, None]]:
    """Return a function that gives a worker the plugin.

    It is nested, and so pickled by value. One that was pickled by name would have the worker
    import our libraries, which takes seconds, on its event loop.
    """
    libraries, module = SLOW_TO_IMPORT, BoostWorkerPlugin.__module__

    async def install(dask_worker: Worker) -> None:
        for library in libraries:
            # If a task's own imports collide with this one, the import below repeats it.
            with contextlib.suppress(ImportError, RuntimeError):
                await asyncio.to_thread(importlib.import_module, library)
        # Not in a thread: meanwhile, the event loop could unpickle a task of ours from a package
        # that is half imported, and an error there closes the worker.
        importlib.import_module("dask_boost")
        await asyncio.to_thread(importlib.import_module(module).install, dask_worker)

    return install


def _at_least_heartbeats(scheduler: Scheduler, seconds: float) -> float:
    return max(seconds, _LEAST_MISSED_HEARTBEATS * dask_scheduling.heartbeat_seconds(scheduler))


def _check_xgboost(workers: Mapping[str, str], client: str) -> None:
    """Raise unless the versions go together. ``workers`` names a worker that has each version."""
    found = ", ".join(f"{version} on {worker}" for version, worker in workers.items())
    if len(workers) > 1:
        raise DaskBoostError(f"The workers' XGBoost versions differ: {found}. {SAME_VERSION}")
    # Models travel both ways, and their format can change with the second number.
    if any(Version(theirs).release[:2] != Version(client).release[:2] for theirs in workers):
        raise DaskBoostError(
            f"The client has XGBoost {client}, and the workers have {found}, so they may misread "
            f"each other's models. {SAME_VERSION}"
        )


class WatchedFit(Protocol):
    """What a ``Watchdog`` needs of a fit's lease."""

    @property
    def ranks(self) -> list[str] | None:
        """The workers that boost, or None while the fit may still use any that it claims."""

    def holds(self, name: object) -> bool: ...

    def lose(self, worker: WorkerState, reason: LossReason) -> None: ...


class Watchdog:
    """Finds the workers that hold a fit up without leaving: those that are silent or paused."""

    def __init__(
        self, scheduler: Scheduler, registry: WorkerRegistry, fit: WatchedFit, timeout: float
    ) -> None:
        self._scheduler, self._registry, self._fit = scheduler, registry, fit
        self._timeout = timeout

    async def run(self) -> None:
        """Watch the fit's workers, until this coroutine is cancelled."""
        heartbeats: dict[str, float] = {}
        silent: Counter[str] = Counter()
        paused: Counter[str] = Counter()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            # Ticks, not the clock: a scheduler that was itself held up must not blame every worker.
            most = _at_least_heartbeats(self._scheduler, self._timeout) / _TICK_SECONDS
            for address, worker in list(self._scheduler.workers.items()):
                if not self._fit.holds(worker.name):
                    continue
                is_silent = heartbeats.get(address) == worker.last_seen
                silent[address] = silent[address] + 1 if is_silent else 0
                paused[address] = paused[address] + 1 if worker.status != Status.running else 0
                heartbeats[address] = worker.last_seen
                if silent[address] >= most:
                    await self._on_silence(worker)
                elif paused[address] >= most:
                    paused[address] = 0
                    self._on_pause(worker)

    async def _on_silence(self, worker: WorkerState) -> None:
        """Remove a worker that the fit is using. Any other may only be busy with others' work."""
        ranks = self._fit.ranks
        if worker.address in ranks if ranks else dask_scheduling.depends_on(worker, TASK_PREFIX):
            self._fit.lose(worker, LossReason.SILENT)
            await self._remove(worker)
        elif self._registry.is_up(worker.address):
            self._fit.lose(worker, LossReason.UNRESPONSIVE)
            self._registry.give_up_on(worker.address)

    def _on_pause(self, worker: WorkerState) -> None:
        """Leave out a worker that keeps a task from starting. A running rank is not affected."""
        may_be_used = self._fit.ranks is None or worker.address in self._fit.ranks
        if may_be_used and dask_scheduling.waits_to_start(self._scheduler, worker, TASK_PREFIX):
            self._fit.lose(worker, LossReason.PAUSED)

    async def _remove(self, worker: WorkerState) -> None:
        """Remove a silent worker. Until ``worker-ttl``, Dask would send tasks there and wait."""
        logger.warning("Removing %s, which was silent for boost.worker-timeout.", worker.address)
        await dask_scheduling.remove_worker(self._scheduler, worker)
        if worker.nanny:
            self._registry.spawn(self._restart(worker.nanny))

    async def _restart(self, nanny: str) -> None:
        with contextlib.suppress(Exception):  # Its host may be gone, or the kill slow.
            await dask_scheduling.restart_worker(self._scheduler, nanny)
