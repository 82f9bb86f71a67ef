"""The scheduler plugin: it leases the workers to fits, notices losses, and cleans up."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Status
from distributed.scheduler import WorkerState
from xgboost.collective import Config

from dask_boost import _internals
from dask_boost._collective.tracker import Tracker
from dask_boost._planning.devices import DeviceRequest, assign, check_ranks, gpus_within_reach
from dask_boost._planning.resources import WorkerResources, keep_rank_order
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import Claim, Interrupted, LossReason, LostWorker
from dask_boost._scheduler.workers import Watchdog, WorkerRegistry
from dask_boost._version import __version__
from dask_boost.errors import TrainingError

_ACQUIRE_SECONDS = 0.5
_WIND_DOWN_SECONDS = 2
"""How long the ranks get to leave in good order when no attempt is to follow."""
_NEWS_SECONDS = 0.2
"""A Nanny's word on why its worker died may come a little after the death."""
_LEAST_PACE, _REPORTS_A_SECOND = 0.25, 50
"""The more workers there are, the less often each tells the scheduler of its progress."""
_NEARLY_FULL = 0.9
"""A worker that dies this near its limit is taken to be the kernel's or the batch system's kill."""


@dataclass(frozen=True)
class News:
    events: list[Any]
    """What the ranks have reported since the client last asked."""
    losses: list[LostWorker]
    peaks: dict[str, dict[str, int]]
    """Each worker's memory by phase, once the attempt has ended."""


@dataclass
class _Attempt:
    id: str = ""
    workers: dict[str, WorkerState] = field(default_factory=dict)
    ranks: list[str] | None = None
    """Once boosting starts, the other workers no longer matter."""
    losses: dict[str, LostWorker] = field(default_factory=dict)
    events: list[Any] = field(default_factory=list)
    peaks: dict[str, dict[str, int]] = field(default_factory=dict)
    tracker: Tracker | None = None
    ended: bool = False


@dataclass
class _Lease:
    client: str
    claim: Claim
    device_request: DeviceRequest
    """The first attempt settles it, so that a fit that loses its GPUs does not move to CPUs."""
    timeout: float
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    watchdog: asyncio.Task[None] | None = None
    attempt: _Attempt = field(default_factory=_Attempt)
    stalled: set[str] = field(default_factory=set)
    """Workers that are left out for as long as they stay paused."""

    def lose(self, worker: WorkerState, reason: LossReason) -> None:
        attempt, address = self.attempt, worker.address
        if reason is LossReason.PAUSED:
            self.stalled.add(address)
        if reason is LossReason.PAUSED or address in (attempt.ranks or attempt.workers):
            attempt.losses[address] = LostWorker(address, str(worker.name), reason)


class BoostSchedulerPlugin(SchedulerPlugin):
    """Everything here runs on the scheduler's event loop, so nothing may block."""

    name = "dask-boost"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._roster = WorkerRegistry(scheduler)
        self._leases: dict[str, _Lease] = {}  # In order of arrival.
        self._matrices: dict[str, dict[str, str]] = {}  # Each one's holders, and their clients.
        self._held: dict[str, list[str]] = {}  # Matrices, by the worker that has data of them.
        self._seats: dict[tuple[frozenset[str] | None, str], list[str]] = {}
        scheduler.handlers[rpc.HANDLER] = self._serve

    async def close(self) -> None:
        self._roster.close()
        for lease in self._leases.values():
            if lease.attempt.tracker:
                await asyncio.to_thread(lease.attempt.tracker.stop)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        # The worker answers only after this hook has returned.
        self._roster.later(self._roster.learn())

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._roster.remove(worker)
        self._held.pop(worker, None)
        for lease in self._granted:
            if (state := lease.attempt.workers.get(worker)) and worker not in lease.attempt.losses:
                is_full = 0 < _NEARLY_FULL * state.memory_limit <= state.memory.process
                lease.lose(state, LossReason.OUT_OF_MEMORY if is_full else LossReason.LEFT)

    def log_event(self, topic: str, msg: Any) -> None:
        for lease in self._granted if topic == _internals.MEMORY_KILL_TOPIC else ():
            if state := lease.attempt.workers.get(msg["worker"]):
                lease.lose(state, LossReason.OUT_OF_MEMORY)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for turn, lease in self._leases.items():
            if lease.client == client:
                self._roster.later(self.release(turn))
        for matrix, holders in self._matrices.items():
            for holder in [holder for holder, own in holders.items() if own == client]:
                self._roster.later(self.drop(holder, matrix))

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        needed = {worker for worker, held in self._held.items() if self._matrices.keys() & held}
        for lease in self._granted:
            # Until the ranks are chosen, Dask may load partitions on any worker.
            ranks = None if lease.attempt.ended else lease.attempt.ranks
            needed.update(ranks or (w.address for w in workers if lease.claim.covers(w.name)))
        return [worker for worker in workers if worker.address not in needed]

    def names(self, workers: Sequence[str]) -> frozenset[str]:
        """Of the workers that have these names or addresses."""
        states = self._scheduler.workers.values()
        names = {alias: str(w.name) for w in states for alias in (w.address, str(w.name))}
        if unknown := [worker for worker in workers if worker not in names]:
            raise ValueError(
                f"workers has {unknown[0]!r}, and the cluster has no worker of that name or "
                f"address. Choose from {sorted(set(names.values()))[:20]}, or wait for it to join."
            )
        return frozenset(names[worker] for worker in workers)

    async def workers(self, turn: str | None = None) -> list[WorkerResources]:
        """All, or those that a fit's next attempt could choose from."""
        workers = await self._roster.workers()
        if turn is None:
            return workers
        lease, states = self._lease(turn), self._scheduler.workers
        return [
            worker
            for worker in workers
            if lease.claim.covers(worker.name)
            if worker.address not in lease.stalled
            or states[worker.address].status == Status.running
        ]

    async def ranks(self, turn: str) -> list[WorkerResources]:
        """Those of its workers that have its device."""
        workers = await self.workers(turn)
        return assign(self._lease(turn).device_request.for_training(workers), workers)

    async def acquire(
        self, client: str, turn: str, claim: Claim, device_request: DeviceRequest, timeout: float
    ) -> bool:
        """Queue for the workers. Returns False after a short wait; call again to keep waiting."""
        if claim.workers and turn not in self._leases:
            workers = [worker for worker in await self.workers() if claim.covers(worker.name)]
            claim = replace(
                claim, gpus=gpus_within_reach(device_request.for_training(workers), workers)
            )
        lease = self._leases.setdefault(turn, _Lease(client, claim, device_request, timeout))
        self._grant()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(lease.granted.wait(), _ACQUIRE_SECONDS)
        return lease.granted.is_set()

    async def begin(self, turn: str, attempt_id: str, nthread: int | None) -> list[WorkerResources]:
        """Start an attempt on the workers there are. Returns them in rank order."""
        lease = self._lease(turn)
        attempt = lease.attempt = _Attempt(attempt_id)
        available = await self.workers(turn)
        device = lease.device_request.for_training(available)
        lease.device_request = DeviceRequest(device) if available else lease.device_request
        seats = self._seats.setdefault((lease.claim.workers, device), [])
        workers = keep_rank_order(assign(device, available), seats)
        check_ranks(device, available, workers)
        if not workers and lease.stalled.intersection(self._scheduler.workers):
            raise TrainingError(
                "Every worker is paused, which Dask does when one is short of memory. Free what "
                "they hold, or restart them."
            )
        workers = [replace(w, nthread=min(w.nthread, nthread or w.nthread)) for w in workers]
        seats[:] = [worker.address for worker in workers] or seats
        attempt.workers = {w.address: self._scheduler.workers[w.address] for w in workers}
        pace = max(_LEAST_PACE, len(workers) / _REPORTS_A_SECOND)
        calls = {w.address: ("begin_lease", attempt_id, w.nthread, w.device, pace) for w in workers}
        rpc.results(await self.ask(calls))
        return workers

    async def start_boosting(
        self, turn: str, ranks: list[str], config: Config
    ) -> dict[str, Any] | None:
        """Returns the tracker's address as XGBoost takes it, or None for a lone rank."""
        attempt = self._lease(turn).attempt
        attempt.ranks = ranks
        if len(ranks) == 1:
            return None
        if not (config.tracker_host_ip or config.tracker_port):
            # Workers can reach each other, but perhaps the scheduler only through a proxy.
            call = ("start_tracker", attempt.id, len(ranks), config)
            return rpc.results(await self.ask({ranks[0]: call}))[ranks[0]]
        # These settings name the scheduler's host, where xgboost.dask has its tracker.
        if ranks[0] not in self._scheduler.workers:
            raise Interrupted(f"Worker {ranks[0]} left the cluster.")
        address = _internals.address_reached_by(self._scheduler, ranks[0])
        tracker = await asyncio.to_thread(Tracker, len(ranks), address, config)
        attempt.tracker = tracker
        if attempt.ended:  # By Ctrl-C, while the tracker waited for its port.
            await asyncio.to_thread(tracker.stop)
        return tracker.worker_args

    def report(self, attempt_id: str, events: list[Any]) -> None:
        """Called by the ranks."""
        for lease in self._granted:
            if lease.attempt.id == attempt_id:
                lease.attempt.events += events

    def news(self, turn: str) -> News:
        attempt = self._lease(turn).attempt
        events, attempt.events = attempt.events, []
        return News(events, list(attempt.losses.values()), attempt.peaks)

    async def end(self, turn: str, interrupted: bool) -> News:
        """After an interruption, wait until the workers are idle and it is known who is lost."""
        lease = self._lease(turn)
        attempt = lease.attempt
        if attempt.ended:
            return self.news(turn)
        attempt.ended = True
        call = ("end_lease", attempt.id, lease.timeout if interrupted else _WIND_DOWN_SECONDS)
        answers = await self._roster.tell(dict.fromkeys(attempt.workers, call))
        for worker, (peaks, held) in answers.items():
            attempt.peaks[worker], self._held[worker] = peaks, held
        # Only now, because XGBoost complains if a rank cannot take its leave of the tracker.
        if attempt.tracker:
            await asyncio.to_thread(attempt.tracker.stop)
        elif attempt.ranks and attempt.ranks[0] in answers:
            await self._roster.tell({attempt.ranks[0]: ("stop_tracker",)})
        if interrupted:
            await self._roster.wait_for_signs(attempt.workers.keys() - answers.keys())
            await asyncio.sleep(_NEWS_SECONDS)
            for address, state in attempt.workers.items():
                if not (self._roster.is_up(address) or address in attempt.losses):
                    lease.lose(state, LossReason.LEFT)
        return self.news(turn)

    async def release(self, turn: str) -> None:
        if (lease := self._leases.get(turn)) is None:
            return
        with contextlib.suppress(TrainingError):  # It may be released twice at once.
            await self.end(turn, interrupted=False)
        if lease.watchdog:
            lease.watchdog.cancel()
        self._leases.pop(turn, None)
        self._grant()

    def own(self, client: str, holder: str, matrix: str) -> None:
        """The workers keep a matrix until all its holders have dropped it, or lost their client."""
        self._matrices.setdefault(matrix, {})[holder] = client

    def share(self, client: str, holder: str, matrix: str) -> bool:
        """Own it too, unless it has gone."""
        if matrix in self._matrices:
            self.own(client, holder, matrix)
        return matrix in self._matrices

    async def drop(self, holder: str, matrix: str) -> None:
        holders = self._matrices.get(matrix, {})
        holders.pop(holder, None)
        if not holders:
            self._matrices.pop(matrix, None)
            await self._roster.tell(dict.fromkeys(self._scheduler.workers, ("drop", [matrix])))

    async def ask(self, calls: Mapping[str, tuple[Any, ...]]) -> dict[str, bytes]:
        return await self._roster.ask(calls)

    async def ask_all(self, turn: str, *call: Any) -> dict[str, bytes]:
        """Includes workers that joined during a fit, as Dask may have loaded partitions there."""
        await self._roster.learn()
        claim, probes = self._lease(turn).claim, self._roster.probes.values()
        return await self.ask({probe.address: call for probe in probes if claim.covers(probe.name)})

    async def _serve(self, version: str, request: bytes) -> dict[str, Any]:
        # Every release keeps this envelope, so that any two can tell that they differ.
        reply = await rpc.serve(self, request) if version == __version__ else None
        return {"version": __version__, "reply": reply}

    @property
    def _granted(self) -> list[_Lease]:
        return [lease for lease in self._leases.values() if lease.granted.is_set()]

    def _lease(self, turn: str) -> _Lease:
        if turn not in self._leases:
            raise TrainingError("The scheduler no longer knows this fit. Was it restarted?")
        return self._leases[turn]

    def _grant(self) -> None:
        """No fit overtakes one that it conflicts with, so none waits for ever."""
        earlier: list[Claim] = []
        for lease in self._leases.values():
            if not (lease.granted.is_set() or any(map(lease.claim.conflicts_with, earlier))):
                lease.granted.set()
                watchdog = Watchdog(
                    self._scheduler, self._roster, lease.claim, lease.timeout, lease.lose
                )
                lease.watchdog = self._roster.later(watchdog.run())
            earlier.append(lease.claim)
