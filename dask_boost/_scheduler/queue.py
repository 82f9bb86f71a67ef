"""The queue of fits, which decides when each gets its workers and matrices, and which workers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from distributed import Status
from distributed.scheduler import WorkerState

from dask_boost._planning.devices import gpus_of
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.leases import Claim, ShardsName
from dask_boost._scheduler.lease import Lease
from dask_boost._views import counted

_MOST_GROUPS = 2000


class Wait(NamedTuple):
    """What a fit is waiting for, and the fits in its way, starting with those that run."""

    wanted: str
    behind: list[Lease]


class _Group(NamedTuple):
    """Some workers that have boosted together, in rank order, and so hold a set of shards."""

    shards: ShardsName
    workers: Sequence[str]


class LeaseQueue(dict[str, Lease]):
    """The leases by their fit's id, in order of arrival.

    A lease that waits holds nothing, so no two can block each other. Whatever is free of its needs
    is set aside for it, so later ones cannot starve it. They may take the rest.
    """

    def __init__(
        self,
        ranks_for: Callable[[Lease], list[WorkerResources]],
        workers: Mapping[str, WorkerState],
    ) -> None:
        super().__init__()
        self._ranks_for, self._workers = ranks_for, workers
        self._groups: list[_Group] = []
        """The latest last."""

    @property
    def granted(self) -> list[Lease]:
        return [lease for lease in self.values() if lease.held]

    @property
    def waiting(self) -> list[Lease]:
        """In order, but for the calls of client callbacks. Running fits wait for those."""
        waiting = [lease for lease in self.values() if not lease.held]
        return sorted(waiting, key=lambda lease: lease.request.caller is None)

    def grant(self) -> list[Lease]:
        """Grant each waiting lease whose needs are free, and return those."""
        names, waiting = [worker.name for worker in self._workers.values()], self.waiting
        for lease in waiting:
            lease.set_aside(None)
            caller = self.get(lease.request.caller or "")
            if caller and caller.held and caller.attempt.is_over.is_set():
                caller.grant(Claim.of_all([]))  # Its ranks are done, and it waits for this call.
        taken = Claim.of_all(lease.held for lease in self.values() if lease.held)
        for lease in waiting:
            if names and all(map(taken.covers, names)):
                break
            offer, is_enough = self._offer(lease, taken)
            if is_enough and not offer.conflict_with(taken):
                lease.grant(offer)
            else:
                lease.set_aside(offer)
            taken = Claim.of_all([taken, offer])
        return [lease for lease in waiting if lease.held]

    def wait_of(self, lease: Lease) -> Wait:
        """Return why a lease has not been granted."""
        claim, demand = lease.claim, lease.demand
        earlier = itertools.takewhile(lambda other: other is not lease, self.waiting)
        readers = [o for o in self.granted if o.held and o.held.matrices & claim.matrices]
        holders = [o for o in self.granted if o.held and o.held.conflict_with(claim)]
        ahead = [other for other in earlier if other.claim.conflict_with(claim)]
        if readers:
            return Wait("its matrix", readers + ahead)
        if not (holders or ahead):
            return Wait("its workers to import dask_boost", [])
        count = demand.enough or demand.most
        if demand.enough_share < 1:
            return Wait("workers", holders + ahead)
        return Wait(counted(count, "worker") if count else "all of its workers", holders + ahead)

    # Where the shards are

    def record_group(self, lease: Lease) -> None:
        """Note that a fit's ranks have its shards, and so no others of the same matrix."""
        shards, workers = lease.demand.shards, lease.latest_ranks
        assert shards is not None
        members = set(workers)
        intact = [
            group
            for group in self._groups[-_MOST_GROUPS:]
            if group.shards.matrix != shards.matrix or members.isdisjoint(group.workers)
        ]
        self._groups = [*intact, _Group(shards, workers)]

    def earlier_ranks(self, lease: Lease, free: Sequence[WorkerResources]) -> Sequence[str]:
        """Return the ranks that have most of the shards which a lease would need."""
        if lease.latest_ranks:
            return lease.latest_ranks
        addresses, count = {worker.address for worker in free}, lease.demand.most
        groups = [
            group.workers
            for group in reversed(self._groups)
            if group.shards == lease.demand.shards and not addresses.isdisjoint(group.workers)
        ]
        return max(
            groups,
            key=lambda workers: (len(workers) == count, len(addresses.intersection(workers))),
            default=(),
        )

    def _offer(self, lease: Lease, taken: Claim) -> tuple[Claim, bool]:
        """Return what a lease is to get or have set aside, and whether it has enough workers."""
        claim, demand = lease.claim, lease.demand
        if not lease.is_probed:
            return claim, False
        ranks = self._ranks_for(lease)
        if not ranks or (demand.most is None and demand.names is None):
            # This also covers the workers that are yet to join.
            whole = replace(claim, gpus=gpus_of(ranks))
            if not (ranks and replace(whole, matrices=frozenset()).conflict_with(taken)):
                return whole, True
        suitable = list(filter(demand.suits, ranks)) or ranks
        free = [w for w in suitable if not (taken.covers(w.name) or gpus_of([w]) & taken.gpus)]
        needed = demand.needed_of(len(suitable))
        if len(free) < needed:  # Until it has the workers, others can use its matrices.
            return Claim.of_workers(free, frozenset()), False
        chosen = self._by_preference(lease, free)[: demand.most]
        return Claim.of_workers(chosen, claim.matrices), True

    def _by_preference(self, lease: Lease, free: list[WorkerResources]) -> list[WorkerResources]:
        """Put first the workers that can begin, and that have the fit's shards or few others."""
        earlier = set(self.earlier_ranks(lease, free))
        groups = Counter(worker for group in self._groups for worker in group.workers)

        def order(worker: WorkerResources) -> tuple[int, ...]:
            state = self._workers[worker.address]
            is_occupied = len(state.processing) - len(state.long_running) >= state.nthreads
            return (
                state.status != Status.running,
                is_occupied,
                worker.address not in earlier,
                -worker.nthread,
                groups[worker.address],
            )

        return sorted(free, key=order)
