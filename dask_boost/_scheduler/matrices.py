"""The scheduler's record of the matrices that the workers hold, and of who keeps each one open."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dask.typing import Key
from distributed import Scheduler

from dask_boost._blocks.block import BlockKey
from dask_boost._input.lineage import Lineage
from dask_boost._internals import dask_scheduling
from dask_boost._protocol.leases import EndedIds
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.retirement import HandoverTerms, Retirements
from dask_boost._scheduler.workers import WorkerRegistry
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import TrainingError


class Matrices:
    """Has the workers keep a matrix until each of its owners has dropped it or lost its client.

    An owner is a ``DaskDMatrix``, a pickled copy of one, or an attempt that boosts on its shards.
    Clients and workers call the coroutine methods through ``rpc``.
    """

    def __init__(
        self, scheduler: Scheduler, registry: WorkerRegistry, retirements: Retirements
    ) -> None:
        self._scheduler, self._registry, self._retirements = scheduler, registry, retirements
        self._owners: dict[str, dict[str, str]] = {}
        """For each matrix, the id of each owner and the id of that owner's client."""
        self._held: dict[str, Collection[str]] = {}
        """For each worker, the matrices that it has data of."""
        self._ended = EndedIds()
        """Owners that have dropped their matrix, and outdated numberings of rows."""

    @property
    def ids(self) -> list[str]:
        return list(self._owners)

    @property
    def holders(self) -> set[str]:
        """The workers that have data of an open matrix."""
        return {worker for worker, held in self._held.items() if self._owners.keys() & held}

    def note_held(self, worker: str, matrices: Collection[str]) -> None:
        self._held[worker] = matrices

    def remove_worker(self, worker: str) -> None:
        self._held.pop(worker, None)

    def remove_owners(self, owner_or_client: str) -> None:
        """Do as ``drop_matrix`` in the background, for all that an owner or a client has."""
        for matrix, owners in self._owners.items():
            for owner, client in owners.items():
                if owner_or_client in (owner, client):
                    self._registry.spawn(self.drop_matrix(owner, matrix))

    async def own_matrix(
        self, client_id: str, owner: str, matrix: str, terms: HandoverTerms | None = None
    ) -> None:
        """Add an owner to a matrix, which may be new."""
        if owner in self._ended or client_id not in self._scheduler.clients:
            raise TrainingError("The matrix was closed, or its client has left the cluster.")
        self._owners.setdefault(matrix, {})[owner] = client_id
        if terms:
            self._retirements.terms[matrix] = terms

    async def share_matrix(self, client_id: str, owner: str, matrix: str) -> bool:
        """Add an owner to a matrix. Returns False if the matrix has already been freed."""
        if matrix in self._owners:
            await self.own_matrix(client_id, owner, matrix)
        return matrix in self._owners

    async def drop_matrix(self, owner: str, matrix: str) -> None:
        """Remove an owner of a matrix, and free it on the workers if that was the last."""
        self._ended.add(owner)
        owners = self._owners.get(matrix, {})
        owners.pop(owner, None)
        if not owners:
            self._owners.pop(matrix, None)
            self._retirements.terms.pop(matrix, None)
            call = Call(BoostWorkerPlugin.drop_matrix, matrix)
            await self._registry.clean_up(list(self._scheduler.workers), call)

    async def drop_view(self, matrix: str, key: str | None, fields: frozenset[str]) -> None:
        """Free a view's own shards and blocks on the workers."""
        call = Call(BoostWorkerPlugin.drop_view, matrix, key, fields)
        await self._registry.clean_up(list(self._scheduler.workers), call)

    async def block_holders(self, matrix: str) -> dict[str, set[BlockKey]]:
        """Return the blocks of a matrix that each worker has. One that is silent is left out."""
        return await self._registry.block_holders(matrix, list(self._registry.probes))

    async def holders_of(self, matrix: str, key: BlockKey) -> list[str]:
        """Return the workers that have one block."""
        held = await self.block_holders(matrix) if matrix in self._owners else {}
        return [worker for worker, keys in held.items() if key in keys]

    async def end_numbering(self, numbering: str) -> None:
        """Record that a matrix's rows are no longer in the order in which it had numbered them."""
        self._ended.add(numbering)

    async def has_ended(self, numbering: str) -> bool:
        return numbering in self._ended

    async def reorderings(self, keys: Sequence[Key]) -> frozenset[str]:
        """Return the shuffles and the tables that some persisted partitions came through."""
        lineage = Lineage.trace(dask_scheduling.graph_behind(self._scheduler, keys), keys)
        return lineage.reorderings | lineage.tables
