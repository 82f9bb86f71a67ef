"""The scheduler plugin, which leases workers to fits, notices lost workers, and cleans up.

A fit calls it in this order::

    (acquire -> begin_attempt -> set_ranks -> narrow -> poll ... -> end_attempt) ... -> release
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from distributed import Scheduler, SchedulerPlugin, Status
from distributed.scheduler import WorkerState

from dask_boost._internals import dask_scheduling
from dask_boost._planning.devices import (
    DeviceRequest,
    assign_devices,
    check_ranks,
)
from dask_boost._planning.resources import WorkerResources, keep_rank_order
from dask_boost._protocol import rpc
from dask_boost._protocol.events import Batch
from dask_boost._protocol.leases import (
    Claim,
    Demand,
    EndedIds,
    Grant,
    Interrupted,
    LeaseRequest,
    LossReason,
    PollResult,
    Queued,
)
from dask_boost._protocol.rpc import Call, Reply
from dask_boost._scheduler.dashboard import Dashboard, FitCard
from dask_boost._scheduler.lease import Attempt, Lease
from dask_boost._scheduler.matrices import Matrices
from dask_boost._scheduler.queue import LeaseQueue
from dask_boost._scheduler.retirement import Retirements
from dask_boost._scheduler.workers import Watchdog, WorkerRegistry
from dask_boost._worker.attempt import AttemptSpec
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import TrainingError

T = TypeVar("T")

_ACQUIRE_SECONDS = 0.5
"""How long one call to ``acquire`` waits. Between calls the client can be interrupted."""
_STOPPING_SECONDS = 2
"""How long the ranks get to stop in good order when no other attempt is to follow."""
_NANNY_SECONDS = 0.2
"""How long after a worker's death its Nanny's event, which tells the reason, may arrive."""
_LEAST_PROGRESS_SECONDS, _PROGRESS_REPORTS_A_SECOND = 0.25, 50
"""The more workers there are, the less often each reports its progress."""
_FROZEN_SECONDS = 5
"""A worker that a fit does not use is not asked for its blocks once it has been silent so long."""
_NEARLY_FULL = 0.9
"""A worker that dies at this share of its limit is taken to have been killed for memory."""
_RELEASED = "It has given up its workers."
"""What the dashboard says of a fit whose last card is lost, as it may be after Ctrl-C."""


class BoostSchedulerPlugin(SchedulerPlugin):
    """Queues fits for the workers, and relays their calls and events.

    Clients call its public coroutine methods through ``rpc``, and those of its ``Matrices``.
    """

    name = "dask-boost"
    idempotent = True

    # Called by Dask

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._registry = WorkerRegistry(scheduler)
        self._retirements = Retirements(scheduler, self._registry, self._release_worker)
        self._is_in_use = False
        """False until a client needs workers, so a preload does not make them import XGBoost."""
        self._matrices = Matrices(scheduler, self._registry, self._retirements)
        self._leases = LeaseQueue(self._known_ranks, scheduler.workers)
        self._dashboard = Dashboard(scheduler, self._leases)
        self._ended = EndedIds()
        """The fits that have been released."""
        self._previous_ranks: dict[tuple[frozenset[str] | None, str], list[str]] = {}
        """The latest rank order of all claimed workers, by those workers and the device."""
        rpc.serve(scheduler, self, self._matrices)
        self._changes = changes = contextlib.ExitStack()
        """Undoes what the plugin has changed in the scheduler."""
        changes.callback(self._registry.close)
        changes.enter_context(self._retirements.installed())
        changes.enter_context(
            dask_scheduling.least_adaptive_target(scheduler, lambda: len(self._needed))
        )
        changes.enter_context(dask_scheduling.on_removal(scheduler, self.name, changes.close))

    async def close(self) -> None:
        self._changes.close()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if self._is_in_use:
            self._registry.add(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._matrices.remove_worker(worker)
        for lease in self._leases.granted:
            state = lease.attempt.workers.get(worker)
            if state and worker not in lease.attempt.lost:
                # The kernel or a batch system kills for memory without telling anyone.
                is_full = 0 < _NEARLY_FULL * state.memory_limit <= state.memory.process
                lease.lose(state, LossReason.OUT_OF_MEMORY if is_full else self._why_gone(worker))
        self._registry.remove(worker)

    def log_event(self, topic: str, msg: Any) -> None:
        for lease in self._leases.granted if topic == dask_scheduling.MEMORY_KILL_TOPIC else ():
            state = lease.attempt.workers.get(msg["worker"])
            if state:
                lease.lose(state, LossReason.OUT_OF_MEMORY)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for fit_id, lease in self._leases.items():
            if lease.request.client_id == client:
                self._dashboard.end(fit_id, "Its client has left.")
                self._registry.spawn(self.release(fit_id))
        self._matrices.remove_owners(client)

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        """Let any worker be retired. Of equally idle ones, Dask takes the last of this list."""
        needed = self._needed
        return sorted(workers, key=lambda worker: worker.address not in needed)

    def debug_state(self) -> dict[str, Any]:
        """Return what the plugin holds, for tests and for debugging."""
        leases = {fit_id: bool(lease.held) for fit_id, lease in self._leases.items()}
        return {"leases": leases, "matrices": self._matrices.ids}

    # Workers

    async def worker_names(self, workers: Sequence[str]) -> frozenset[str]:
        """Return the names of the workers that have these names or addresses."""
        states = self._scheduler.workers.values()
        names = {alias: str(w.name) for w in states for alias in (w.address, str(w.name))}
        unknown = [worker for worker in workers if worker not in names]
        if unknown:
            raise ValueError(
                f"workers has {unknown[0]!r}, and the cluster has no worker of that name or "
                f"address. Choose from {sorted(set(names.values()))[:20]}, or wait for it to join."
            )
        return frozenset(names[worker] for worker in workers)

    async def is_heard_from(self, worker: str, seconds: float) -> bool:
        """Return whether a worker is in the cluster, and has not been silent for so long."""
        return self._registry.is_heard_from(worker, seconds)

    async def workers(self, claim: Claim, xgboost: str, timeout: float) -> list[WorkerResources]:
        """Return each claimed worker's share of its host. Raises if versions do not go together."""
        self._is_in_use = True
        return await self._registry.workers(claim, xgboost, timeout)

    async def available_workers(self, fit_id: str) -> list[WorkerResources]:
        """Return the workers that a fit may use, whether or not they are free."""
        request = self._lease(fit_id).request
        await self.workers(request.claim, request.xgboost_version, request.settings.timeout)
        return self._known_workers(self._lease(fit_id))  # It may have been released meanwhile.

    async def possible_ranks(self, fit_id: str) -> list[WorkerResources]:
        """Return those of a fit's available workers that have its device."""
        await self.available_workers(fit_id)
        return self._known_ranks(self._lease(fit_id))

    async def call_each(
        self, calls: Mapping[str, Call[BoostWorkerPlugin, T]]
    ) -> dict[str, Reply[T]]:
        """Relay a call to each of some workers, which the client may have no way to reach."""
        return await self._registry.call(calls)

    async def call_claimed_workers(
        self, fit_id: str, call: Call[BoostWorkerPlugin, T]
    ) -> dict[str, Reply[T]]:
        """Relay a call to the workers of a fit's attempt, and to all others that it may use.

        The fit does not depend on those others, so one that fails to answer is left out.
        """
        lease = self._lease(fit_id)
        claimed = await self._registry.probe_claimed(lease.claim, lease.timeout)
        others = (
            w
            for w in set(claimed) - self._registry.retiring
            if w in self._registry.probes and w not in lease.attempt.workers
            if self._registry.is_heard_from(w, _FROZEN_SECONDS)
        )
        replies = await self._registry.try_call(dict.fromkeys(others, call))
        return await self._registry.call(dict.fromkeys(lease.attempt.workers, call)) | replies

    # Leases and attempts

    async def call_once(self, fit_id: str, number: int, call: SchedulerCall[T]) -> T:
        """Make a fit's call of this number, or if it has been made, give its result again.

        A client whose connection fails can thus repeat any call, even a poll, and lose nothing.
        """
        lease = self._leases.get(fit_id)
        if lease is None:
            return await call.on(self, self._matrices)
        if number < lease.calls:
            raise TrainingError("The call was overtaken by a later one.")
        if number > lease.calls or lease.reply is None:
            lease.calls, lease.reply = number, self._registry.spawn(call.on(self, self._matrices))
        return await asyncio.shield(lease.reply)

    async def acquire(self, request: LeaseRequest, demand: Demand | None = None) -> Queued | None:
        """Queue a fit for the workers of its next attempt, and return None once it has them.

        After a short wait it returns what the fit is waiting for. Call it again without a
        ``demand`` to wait on.
        """
        self._check_not_ended(request)
        # The lease is recorded before anything is awaited, so that a release always finds it.
        lease = self._leases.get(request.fit_id)
        if lease is None:
            lease = self._leases[request.fit_id] = Lease(request, demand or Demand())
            self._registry.spawn(self._probe_for(lease))
        elif demand:
            lease.ask_for(demand)
        if demand or self._leases.waiting[:1] == [lease]:  # Workers may have come or gone.
            self._grant()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(lease.granted.wait(), _ACQUIRE_SECONDS)
        self._check_not_ended(request)
        return None if lease.held else self._dashboard.describe(lease)

    async def begin_attempt(self, fit_id: str, attempt_id: str) -> Grant:
        """Start an attempt on the workers that a fit has acquired."""
        lease = self._lease(fit_id)
        attempt = lease.attempt = Attempt(attempt_id)
        available = await self.available_workers(fit_id)
        # Or else the attempt would read again the rows that they are handing over.
        while await self._retirements.wait(lease.claim, until_gone=not available):
            available = await self.available_workers(fit_id)
        if attempt.ended:
            raise Interrupted("The attempt has ended before it began.")
        possible = self._checked_ranks(lease, available)
        workers = self._in_rank_order(lease, possible)
        attempt.workers = {w.address: self._scheduler.workers[w.address] for w in workers}
        attempt.claim = Claim.of_workers(workers, frozenset())
        is_short = len(workers) < min(lease.demand.most or len(possible), len(possible))
        attempt.available = frozenset(w.address for w in (workers if is_short else available))
        for reply in (await self._registry.call(self._begin_calls(lease, workers))).values():
            reply.result()
        is_whole = lease.held is not None and lease.held.workers is None
        has_others = not is_whole or len(available) < len(self._scheduler.workers)
        return Grant(workers, possible, has_others)

    async def narrow(self, fit_id: str, matrices: Sequence[str], *, keeps_claim: bool) -> None:
        """Let other fits have all but the workers of an attempt, whose shards are built.

        The workers keep the ``matrices`` until it ends, even if another fit has to read them anew.
        """
        lease = self._lease(fit_id)
        attempt = lease.attempt
        if attempt.ended or lease.held is None:
            return
        for matrix in matrices:
            await self._matrices.share_matrix(lease.request.client_id, attempt.id, matrix)
        lease.latest_ranks = list(attempt.workers)
        self._leases.record_group(lease)
        lease.grant(replace(lease.held, matrices=frozenset()) if keeps_claim else attempt.claim)
        self._grant()

    async def leave_out(self, fit_id: str, workers: frozenset[str]) -> None:
        """Keep a fit's further attempts off some workers."""
        self._lease(fit_id).unreachable |= workers

    async def set_ranks(self, fit_id: str, ranks: list[str]) -> None:
        """Record the workers that boost in a fit's attempt."""
        self._lease(fit_id).attempt.ranks = ranks

    async def meet(self, attempt_id: str, stage: str, rank: int, value: Any) -> list[Any]:
        """Return the values of all ranks of an attempt, once each has given its own."""
        for lease in self._leases.granted:
            if lease.attempt.id == attempt_id:
                return await lease.attempt.meet(stage, rank, value)
        raise Interrupted("The attempt has ended.")

    async def add_events(self, attempt_id: str, batch: Batch) -> None:
        """Keep a worker's events for the client's next poll, unless their attempt is stale."""
        for lease in self._leases.granted:
            if lease.attempt.id == attempt_id:
                lease.attempt.add(batch)

    async def poll(self, fit_id: str) -> PollResult:
        """Return the new events of a fit's latest attempt, and the workers that went and came."""
        lease = self._lease(fit_id)
        attempt, states = lease.attempt, self._scheduler.workers
        events, attempt.events = attempt.events, []
        others = filter(
            self._registry.is_ready, states.keys() - attempt.available - lease.unreachable
        )
        rivals = [other for other in self._leases.granted if other is not lease]
        arrivals = frozenset(
            worker
            for worker in others
            if lease.claim.covers(states[worker].name)
            and not any(rival.holds(states[worker].name) for rival in rivals)
        )
        return PollResult(events, list(attempt.lost.values()), attempt.peaks, arrivals)

    async def end_attempt(self, fit_id: str, interrupted: bool) -> PollResult:
        """End a fit's latest attempt on its workers, and poll once more.

        After an interruption, this waits until the workers are idle and it is known who is lost.
        """
        lease = self._lease(fit_id)
        attempt = lease.attempt
        if attempt.ended:
            return await self.poll(fit_id)
        attempt.end()
        seconds = lease.timeout if interrupted else _STOPPING_SECONDS
        call = Call(BoostWorkerPlugin.end_attempt, attempt.id, seconds)
        answers = await self._registry.clean_up(attempt.workers, call)
        for worker, answer in answers.items():
            attempt.peaks[worker], matrices = answer.result()
            self._matrices.note_held(worker, matrices)
        self._matrices.remove_owners(attempt.id)
        attempt.is_over.set()
        if interrupted:
            used = set(attempt.ranks or attempt.workers)
            await self._registry.wait_for_heartbeats(used - answers.keys())
            await asyncio.sleep(_NANNY_SECONDS)
            for address, state in attempt.workers.items():
                if not (self._registry.is_up(address) or address in attempt.lost):
                    lease.lose(state, self._why_gone(address))
        return await self.poll(fit_id)

    async def drop_shards(self, fit_id: str, matrices: Sequence[str]) -> None:
        """Free the shards of some matrices on the workers of a fit's latest attempt."""
        call = Call(BoostWorkerPlugin.drop_shards, matrices)
        await self._registry.try_call(dict.fromkeys(self._lease(fit_id).attempt.workers, call))

    async def release(self, fit_id: str) -> None:
        """End a fit's lease, or its place in the queue, and let the next fits run."""
        self._ended.add(fit_id)
        self._dashboard.end(fit_id, _RELEASED)
        lease = self._leases.get(fit_id)
        if lease is None:
            return
        try:
            with contextlib.suppress(TrainingError):  # It may be released twice at once.
                await self.end_attempt(fit_id, interrupted=False)
        finally:
            if lease.watchdog:
                lease.watchdog.cancel()
            self._leases.pop(fit_id, None)
            dask_scheduling.prune_our_span(self._scheduler)
            self._grant()

    # The dashboard

    async def show_fit(self, card: FitCard) -> str | None:
        """Show a fit's status on the dashboard. Returns why the page is missing, if it is."""
        self._dashboard.show(card)
        if card.fit_id in self._ended:  # The release has overtaken the card.
            self._dashboard.end(card.fit_id, _RELEASED)
        return self._dashboard.obstacle

    @property
    def _needed(self) -> set[str]:
        """The workers that train or hold an open matrix, which an adaptive cluster is to keep."""
        needed = self._matrices.holders
        workers = self._scheduler.workers
        for lease in self._leases.granted:
            # Until the ranks are chosen, Dask may load partitions on any worker.
            ranks = None if lease.attempt.ended else lease.attempt.ranks
            needed.update(ranks or (w for w in workers if lease.holds(workers[w].name)))
        return needed & workers.keys()

    def _lease(self, fit_id: str) -> Lease:
        if fit_id not in self._leases:
            raise TrainingError("The scheduler no longer knows this fit. Was it restarted?")
        return self._leases[fit_id]

    def _begin_calls(
        self, lease: Lease, workers: Sequence[WorkerResources]
    ) -> dict[str, Call[BoostWorkerPlugin, None]]:
        """Return the call that begins a fit's attempt on each of some workers."""
        seconds = max(_LEAST_PROGRESS_SECONDS, len(workers) / _PROGRESS_REPORTS_A_SECOND)
        attempt_id, settings = lease.attempt.id, lease.request.settings
        return {
            worker.address: Call(
                BoostWorkerPlugin.begin_attempt,
                AttemptSpec(attempt_id, worker.nthread, worker.device, settings, seconds),
            )
            for worker in workers
        }

    def _why_gone(self, worker: str) -> LossReason:
        return LossReason.RETIRED if worker in self._registry.retiring else LossReason.LEFT

    async def _release_worker(self, worker: WorkerState) -> None:
        """End the attempt that uses a retiring worker. If it boosts, it may finish its round."""
        for lease in self._leases.granted:
            attempt, address = lease.attempt, worker.address
            if attempt.ended or address not in (attempt.ranks or attempt.workers):
                continue
            if attempt.ranks:
                stop = Call(BoostWorkerPlugin.stop_after_round, attempt.id)
                await self._registry.try_call({address: stop})
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(attempt.is_over.wait(), lease.timeout)
            if not attempt.ended:
                lease.lose(worker, LossReason.RETIRED)

    async def _probe_for(self, lease: Lease) -> None:
        """Learn of the workers that a new lease may use, and then let it be granted."""
        # Any error comes up again when the attempt begins, where the client hears of it.
        with contextlib.suppress(Exception):
            await self.available_workers(lease.request.fit_id)
        lease.is_probed = True
        self._grant()

    def _check_not_ended(self, request: LeaseRequest) -> None:
        """Refuse a call that was overtaken by the end of its fit, or of its client."""
        if request.fit_id in self._ended or request.client_id not in self._scheduler.clients:
            raise TrainingError("The fit has ended, or its client has left the cluster.")

    def _grant(self) -> None:
        for lease in self._leases.grant():
            watchdog = Watchdog(self._scheduler, self._registry, lease, lease.timeout)
            lease.watchdog = lease.watchdog or self._registry.spawn(watchdog.run())

    def _known_workers(self, lease: Lease) -> list[WorkerResources]:
        """Do as ``available_workers``, without waiting for any to be probed."""
        most_threads, states = lease.request.nthread, self._scheduler.workers
        return [
            replace(worker, nthread=min(worker.nthread, most_threads)) if most_threads else worker
            for worker in self._registry.known(lease.claim)
            if worker.address not in lease.unreachable
            if worker.address not in lease.stalled
            or states[worker.address].status == Status.running
        ]

    def _known_ranks(self, lease: Lease) -> list[WorkerResources]:
        workers = self._known_workers(lease)
        return assign_devices(lease.request.device.for_training(workers), workers)

    def _checked_ranks(
        self, lease: Lease, available: list[WorkerResources]
    ) -> list[WorkerResources]:
        """Return the available workers that have a fit's device, or raise if it cannot train."""
        device = lease.request.device.for_training(available)
        if available:
            # The first attempt settles the device, so a fit that loses its GPUs does not use CPUs.
            lease.request = replace(lease.request, device=DeviceRequest(device))
        ranks = assign_devices(device, available)
        check_ranks(device, available, ranks)
        if not ranks and lease.stalled.intersection(self._scheduler.workers):
            raise TrainingError(
                "Every worker is paused, which Dask does when one is short of memory. Free what "
                "they hold, or restart them."
            )
        return ranks

    def _in_rank_order(
        self, lease: Lease, possible: list[WorkerResources]
    ) -> list[WorkerResources]:
        """Return the workers that a lease holds, in the order in which they keep most rows."""
        workers = [worker for worker in possible if lease.holds(worker.name)]
        if len(workers) < len(possible):
            return keep_rank_order(workers, self._leases.earlier_ranks(lease, workers))
        key = lease.claim.workers, lease.request.device.for_training(possible)
        previous = self._previous_ranks.setdefault(key, [])
        workers = keep_rank_order(workers, previous)
        previous[:] = [worker.address for worker in workers] or previous
        return workers


SchedulerCall = Call[BoostSchedulerPlugin, T] | Call[Matrices, T]


async def dask_setup(dask_scheduler: Scheduler) -> None:
    """Start the plugin, so that its page is there before any fit.

    ``--preload dask_boost`` calls this, and so can ``client.run_on_scheduler``.
    """
    if BoostSchedulerPlugin.name not in dask_scheduler.plugins:
        plugin = BoostSchedulerPlugin()
        await plugin.start(dask_scheduler)
        dask_scheduler.add_plugin(plugin, idempotent=True)
