"""The scheduler plugin: it leases the workers to fits, notices losses, and cleans up."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Status
from distributed.scheduler import WorkerState
from xgboost.collective import Config

from dask_boost import _internals
from dask_boost._version import __version__
from dask_boost.cluster import messages
from dask_boost.cluster.failures import Fate, Interrupted, Loss
from dask_boost.cluster.roster import Roster
from dask_boost.cluster.tracker import Tracker
from dask_boost.cluster.watchdog import Watchdog
from dask_boost.errors import TrainingError
from dask_boost.planning.resources import Allotment, seated

_ACQUIRE_SECONDS = 0.5
_WIND_DOWN_SECONDS = 2
"""How long the ranks get to leave in good order when no attempt is to follow."""
_NEWS_SECONDS = 0.2
"""A Nanny's word on why its worker died may come a little after the death."""
_NEARLY_FULL = 0.9
"""A worker that dies this near its limit is taken to be the kernel's or the batch system's kill."""


@dataclass(frozen=True)
class News:
    events: list[Any]
    """What the ranks have reported since the client last asked."""
    losses: list[Loss]
    peaks: dict[str, dict[str, int]]
    """Each worker's memory by phase, once the attempt has ended."""


@dataclass
class _Attempt:
    id: str = ""
    workers: dict[str, WorkerState] = field(default_factory=dict)
    ranks: list[str] | None = None
    """Once boosting starts, the other workers no longer matter."""
    losses: dict[str, Loss] = field(default_factory=dict)
    events: list[Any] = field(default_factory=list)
    peaks: dict[str, dict[str, int]] = field(default_factory=dict)
    tracker: Tracker | None = None
    ended: bool = False


@dataclass
class _Lease:
    client: str
    timeout: float
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    watchdog: asyncio.Task[None] | None = None
    attempt: _Attempt = field(default_factory=_Attempt)
    stalled: set[str] = field(default_factory=set)
    """Workers that are left out for as long as they stay paused."""


class BoostPlugin(SchedulerPlugin):
    """Everything here runs on the scheduler's event loop, so nothing may block."""

    name = "dask-boost"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._roster = Roster(scheduler)
        self._leases: dict[str, _Lease] = {}  # In order of arrival; the first is the one granted.
        self._matrices: defaultdict[str, set[str]] = defaultdict(set)  # By client.
        self._held: dict[str, list[str]] = {}  # Matrices, by the worker that has data of them.
        self._seats: list[str] = []
        scheduler.handlers[messages.HANDLER] = self._serve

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
        if (lease := self._granted) and (state := lease.attempt.workers.get(worker)):
            is_full = 0 < _NEARLY_FULL * state.memory_limit <= state.memory.process
            if worker not in lease.attempt.losses:
                self._lose(state, Fate.OUT_OF_MEMORY if is_full else Fate.LEFT)

    def log_event(self, topic: str, msg: Any) -> None:
        lease = self._granted if topic == _internals.MEMORY_KILL_TOPIC else None
        if lease and (state := lease.attempt.workers.get(msg["worker"])):
            self._lose(state, Fate.OUT_OF_MEMORY)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for turn, lease in self._leases.items():
            if lease.client == client:
                self._roster.later(self.release(turn))
        if client in self._matrices:
            self._roster.later(self.drop(client, list(self._matrices[client])))

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        live = set().union(*self._matrices.values())
        needed = {worker for worker, held in self._held.items() if live.intersection(held)}
        if lease := self._granted:
            # Until the ranks are chosen, Dask may load partitions on any worker.
            attempt = lease.attempt
            needed.update(
                attempt.ranks if attempt.ranks and not attempt.ended else scheduler.workers
            )
        return [worker for worker in workers if worker.address not in needed]

    async def workers(self) -> list[Allotment]:
        """Those that an attempt would get."""
        lease, states = self._granted, self._scheduler.workers
        workers = await self._roster.workers()
        stalled = lease.stalled if lease else ()
        return [
            worker
            for worker in workers
            if worker.address not in stalled or states[worker.address].status == Status.running
        ]

    async def acquire(self, client: str, turn: str, timeout: float) -> bool:
        """Queue for the workers. Returns False after a short wait; call again to keep waiting."""
        lease = self._leases.setdefault(turn, _Lease(client, timeout))
        self._grant()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(lease.granted.wait(), _ACQUIRE_SECONDS)
        return lease.granted.is_set()

    async def begin(self, turn: str, attempt_id: str, nthread: int | None) -> list[Allotment]:
        """Start an attempt on the workers there are. Returns them in rank order."""
        lease = self._lease(turn)
        attempt = lease.attempt = _Attempt(attempt_id)
        workers = seated(await self.workers(), self._seats)
        if not workers and lease.stalled.intersection(self._scheduler.workers):
            raise TrainingError(
                "Every worker is paused, which Dask does when one is short of memory. Free what "
                "they hold, or restart them."
            )
        workers = [replace(w, nthread=min(w.nthread, nthread or w.nthread)) for w in workers]
        self._seats = [worker.address for worker in workers] or self._seats
        attempt.workers = {w.address: self._scheduler.workers[w.address] for w in workers}
        await self.ask({w.address: ("begin_lease", attempt_id, w.nthread) for w in workers})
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
            return (await self.ask({ranks[0]: call}))[ranks[0]]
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
        if (lease := self._granted) and lease.attempt.id == attempt_id:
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
                    self._lose(state, Fate.LEFT)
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

    def own(self, client: str, matrices: list[str]) -> None:
        """Have these dropped if the client goes."""
        self._matrices[client].update(matrices)

    async def drop(self, client: str, matrices: list[str]) -> None:
        self._matrices[client].difference_update(matrices)
        if not self._matrices[client]:
            del self._matrices[client]
        await self._roster.tell(dict.fromkeys(self._scheduler.workers, ("drop", matrices)))

    async def ask(self, calls: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        return await self._roster.ask(calls)

    async def ask_all(self, *call: Any) -> dict[str, Any]:
        """Includes workers that joined during a fit, as Dask may have loaded partitions there."""
        await self._roster.learn()
        return await self.ask(dict.fromkeys(self._roster.probes, call))

    async def _serve(self, version: str, request: bytes) -> dict[str, Any]:
        # Every release keeps this envelope, so that any two can tell that they differ.
        reply = await messages.serve(self, request) if version == __version__ else None
        return {"version": __version__, "reply": reply}

    @property
    def _granted(self) -> _Lease | None:
        return next(iter(self._leases.values()), None)

    def _lease(self, turn: str) -> _Lease:
        if turn not in self._leases:
            raise TrainingError("The scheduler no longer knows this fit. Was it restarted?")
        return self._leases[turn]

    def _grant(self) -> None:
        if (lease := self._granted) and not lease.granted.is_set():
            lease.granted.set()
            watchdog = Watchdog(self._scheduler, self._roster, lease.timeout, self._lose)
            lease.watchdog = self._roster.later(watchdog.run())

    def _lose(self, worker: WorkerState, fate: Fate) -> None:
        if (lease := self._granted) is None:
            return
        attempt, address = lease.attempt, worker.address
        if fate is Fate.PAUSED:
            lease.stalled.add(address)
        if fate is Fate.PAUSED or address in (attempt.ranks or attempt.workers):
            attempt.losses[address] = Loss(address, str(worker.name), fate)
