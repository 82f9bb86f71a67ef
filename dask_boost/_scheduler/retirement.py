"""Holds back a worker's retirement until its fit has stopped and others have its blocks."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from distributed import Scheduler
from distributed.scheduler import WorkerState

from dask_boost._blocks.block import BlockKey, even_slices
from dask_boost._internals import dask_scheduling
from dask_boost._protocol.leases import Claim, FitSettings
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.workers import WorkerRegistry
from dask_boost._worker.plugin import BoostWorkerPlugin

_MOST_RECIPIENTS = 8
"""The workers that fetch at once. The one that leaves holds a block in RAM for each."""
_CLOSING_SECONDS = 10
"""A retired worker that is still there after this long is staying, and fits may use it again."""


@dataclass(frozen=True)
class HandoverTerms:
    """The workers that may take a matrix's blocks, and the settings of the fit that read it."""

    claim: Claim
    settings: FitSettings


class Retirements:
    """Runs before each ``retire_workers``, which scaling down and ``--lifetime`` call too.

    ``release`` returns once no fit is training on a worker.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        registry: WorkerRegistry,
        release: Callable[[WorkerState], Awaitable[None]],
    ) -> None:
        self.terms: dict[str, HandoverTerms] = {}
        """By the id of each open matrix."""
        self._scheduler, self._registry, self._release = scheduler, registry, release
        self._under_way: dict[WorkerState, asyncio.Task[None]] = {}
        self._handing_over = asyncio.Lock()
        """One at a time, or a worker could be given blocks after it has passed on its own."""

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the scheduler's retirements are held back."""
        return dask_scheduling.wrapped_retirement(self._scheduler, self._retiring)

    async def wait(self, claim: Claim, *, until_gone: bool) -> bool:
        """Wait until the claimed workers have handed over. Returns whether it had to wait."""

        def is_pending(worker: WorkerState, task: asyncio.Task[None]) -> bool:
            lingers = until_gone and worker.address in self._registry.retiring
            return claim.covers(worker.name) and (lingers or not task.done())

        has_waited = False
        while any(itertools.starmap(is_pending, self._under_way.items())):
            has_waited = True
            await asyncio.sleep(0.02)
        return has_waited

    @contextlib.asynccontextmanager
    async def _retiring(self, workers: list[WorkerState]) -> AsyncIterator[None]:
        workers = [worker for worker in workers if worker.address in self._registry.probes]
        self._registry.retiring.update(worker.address for worker in workers)
        for worker in set(workers) - self._under_way.keys():
            self._under_way[worker] = self._registry.spawn(self._prepare(worker))
        try:
            if workers:  # An error in one of these must not keep Dask from retiring the worker.
                await asyncio.wait([self._under_way[worker] for worker in workers])
            yield
        finally:
            asyncio.get_running_loop().call_later(_CLOSING_SECONDS, self._forget, workers)

    def _forget(self, workers: list[WorkerState]) -> None:
        for worker in workers:
            self._under_way.pop(worker, None)
            if self._scheduler.workers.get(worker.address) is worker:
                self._registry.retiring.discard(worker.address)

    async def _prepare(self, worker: WorkerState) -> None:
        await self._release(worker)
        async with self._handing_over:
            for matrix, terms in list(self.terms.items()):
                await self._hand_over(worker.address, matrix, terms)

    async def _hand_over(self, leaving: str, matrix: str, terms: HandoverTerms) -> None:
        """Copy the blocks that only this worker has, to the workers that have the fewest."""
        registry, states = self._registry, self._scheduler.workers.values()
        to_pass_on = (await registry.block_holders(matrix, [leaving])).get(leaving)
        if not to_pass_on:
            return
        others = [
            w.address for w in states if terms.claim.covers(w.name) and registry.is_ready(w.address)
        ]
        held = await registry.block_holders(matrix, others)
        keys = sorted(to_pass_on.difference(*held.values()), key=_in_row_order)
        recipients = sorted(held, key=lambda w: len(held[w]))[:_MOST_RECIPIENTS]
        if keys and recipients:
            runs = even_slices(len(keys), -(-len(keys) // len(recipients)))
            take_over = BoostWorkerPlugin.take_over_blocks
            await registry.try_call(
                {
                    worker: Call(take_over, leaving, matrix, keys[start:stop], terms.settings)
                    for worker, (start, stop) in zip(recipients, runs, strict=False)
                }
            )


def _in_row_order(key: BlockKey) -> tuple[int, int]:
    return key.partition, key.piece
