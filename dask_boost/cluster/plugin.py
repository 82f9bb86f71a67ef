"""The scheduler plugin: it knows the workers, leases them to fits, and cleans up after clients."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Status
from xgboost.collective import Config

from dask_boost import _internals
from dask_boost._version import __version__
from dask_boost.cluster import agent, messages
from dask_boost.cluster.tracker import Tracker
from dask_boost.errors import DaskBoostError, TrainingError
from dask_boost.planning.resources import Allotment, Probe, allot

SAME_VERSION = "Install the same dask_boost and XGBoost on the client, scheduler and workers."
_ACQUIRE_SECONDS = 0.5


@dataclass
class _Lease:
    client: str
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    workers: set[str] = field(default_factory=set)
    lost: list[str] = field(default_factory=list)
    tracker: Tracker | None = None


class BoostPlugin(SchedulerPlugin):
    """Everything here runs on the scheduler's event loop, so nothing may block."""

    name = "dask-boost"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._probes: dict[str, Probe] = {}
        self._allotments: dict[str, Allotment] = {}
        self._learning = asyncio.Lock()
        self._leases: dict[str, _Lease] = {}  # In order of arrival; the first is the one granted.
        self._matrices: defaultdict[str, set[str]] = defaultdict(set)
        self._background: set[asyncio.Task[Any]] = set()
        scheduler.handlers[messages.HANDLER] = self._serve

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        for lease in self._leases.values():
            if lease.tracker:
                await asyncio.to_thread(lease.tracker.stop)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        # The worker answers only after this hook has returned.
        self._later(self._learn())

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        probe = self._probes.pop(worker, None)
        self._allotments.pop(worker, None)
        for lease in self._leases.values():
            if worker in lease.workers:
                lease.lost.append(f"{probe.name} ({worker})" if probe else worker)
        self._later(self._learn())

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for lease_id, lease in self._leases.items():
            if lease.client == client:
                self._later(self.release(lease_id))
        if client in self._matrices:
            self._later(self.drop(client, list(self._matrices[client])))

    async def workers(self) -> list[Allotment]:
        """The workers that can take work, in rank order."""
        for address, error in (await self._learn()).items():
            raise DaskBoostError(
                f"Worker {address} cannot load dask_boost: {error}. {SAME_VERSION}"
            )
        for probe in self._probes.values():
            if probe.versions[0] != __version__:
                raise DaskBoostError(
                    f"Worker {probe.address} has dask_boost {probe.versions[0]}, and the client "
                    f"has {__version__}. {SAME_VERSION}"
                )
        xgboosts = {probe.versions[1]: probe.address for probe in self._probes.values()}
        if len(xgboosts) > 1:
            found = ", ".join(f"{version} on {worker}" for version, worker in xgboosts.items())
            raise DaskBoostError(f"The workers' XGBoost versions differ: {found}. {SAME_VERSION}")
        return [worker for worker in self._allotments.values() if self._is_up(worker.address)]

    async def acquire(
        self, client: str, lease_id: str, nthread: int | None
    ) -> list[Allotment] | None:
        """Queue for the workers. Returns None after a short wait; call again to keep waiting."""
        lease = self._leases.setdefault(lease_id, _Lease(client))
        self._grant()
        try:
            await asyncio.wait_for(lease.granted.wait(), _ACQUIRE_SECONDS)
        except TimeoutError:
            return None
        workers = [
            replace(worker, nthread=min(worker.nthread, nthread or worker.nthread))
            for worker in await self.workers()
        ]
        lease.workers = {worker.address for worker in workers}
        await self.ask({w.address: ("begin_lease", lease_id, w.nthread) for w in workers})
        return workers

    def lost(self, lease_id: str) -> list[str]:
        if lease_id not in self._leases:
            raise TrainingError("The scheduler no longer knows this fit. Was it restarted?")
        return self._leases[lease_id].lost

    async def release(self, lease_id: str) -> None:
        if (lease := self._leases.get(lease_id)) is None:
            return
        await self._tell(lease.workers, "end_lease", lease_id)
        tracker, lease.tracker = lease.tracker, None
        if tracker:
            await asyncio.to_thread(tracker.stop)
        self._leases.pop(lease_id, None)
        self._grant()

    async def start_tracker(
        self, lease_id: str, ranks: list[str], config: Config
    ) -> dict[str, Any]:
        address = _internals.address_reached_by(self._scheduler, ranks[0])
        tracker = await asyncio.to_thread(Tracker, len(ranks), address, config)
        self._leases[lease_id].tracker = tracker
        return tracker.worker_args

    def own(self, client: str, matrices: list[str]) -> None:
        """Have these dropped if the client goes."""
        self._matrices[client].update(matrices)

    async def drop(self, client: str, matrices: list[str]) -> None:
        self._matrices[client].difference_update(matrices)
        if not self._matrices[client]:
            del self._matrices[client]
        await self._learn()
        await self._tell(self._probes, "drop", matrices)

    async def ask(self, calls: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        """Call a method, with arguments, on each of some workers' agents."""
        results = await asyncio.gather(*(self._call(w, *call) for w, call in calls.items()))
        return dict(zip(calls, results, strict=True))

    async def ask_all(self, *call: Any) -> dict[str, Any]:
        """Includes workers that joined during a fit, as Dask may have loaded partitions there."""
        await self._learn()
        return await self.ask(dict.fromkeys(self._probes, call))

    async def _serve(self, version: str, request: bytes) -> dict[str, Any]:
        # Every release keeps this envelope, so that any two can tell that they differ.
        reply = await messages.serve(self, request) if version == __version__ else None
        return {"version": __version__, "reply": reply}

    async def _call(self, worker: str, method: str, *args: Any) -> Any:
        handler = getattr(self._scheduler.rpc(worker), messages.HANDLER)
        return messages.result(await handler(request=messages.request(method, *args)))

    async def _tell(self, workers: Iterable[str], *call: Any) -> None:
        """For cleaning up, where a worker that has gone needs none."""
        calls = [self._call(w, *call) for w in workers if w in self._scheduler.workers]
        await asyncio.gather(*calls, return_exceptions=True)

    async def _learn(self) -> dict[str, Exception]:
        """Probe new workers and share out their hosts again. Returns the probes that failed."""
        async with self._learning:
            new = [w for w in self._scheduler.workers if w not in self._probes and self._is_up(w)]
            results = await asyncio.gather(*map(self._probe, new), return_exceptions=True)
            failures = {}
            for worker, result in zip(new, results, strict=True):
                if isinstance(result, Probe) and worker in self._scheduler.workers:
                    self._probes[worker] = result
                elif isinstance(result, Exception) and not isinstance(result, OSError):
                    failures[worker] = result
            before = self._allotments
            self._allotments = {w.address: w for w in allot(list(self._probes.values()))}
            changed = [w for w in self._allotments.values() if w != before.get(w.address)]
            await asyncio.gather(*(self._tell([w.address], "set_allotment", w) for w in changed))
            return failures

    async def _probe(self, worker: str) -> Probe:
        await _internals.run_on_worker(self._scheduler, worker, agent.install)
        return await self._call(worker, "probe")

    def _is_up(self, worker: str) -> bool:
        return self._scheduler.workers[worker].status in (
            Status.init,
            Status.running,
            Status.paused,
        )

    def _grant(self) -> None:
        with contextlib.suppress(StopIteration):
            next(iter(self._leases.values())).granted.set()

    def _later(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
