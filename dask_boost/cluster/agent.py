"""Our state on a worker: the data it holds for each matrix, and the fit it is leased to."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import logging
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Worker, get_worker
from distributed.protocol import to_serialize
from xgboost.collective import Config

from dask_boost import _internals
from dask_boost.cluster import allocators, messages, process_memory
from dask_boost.cluster.failures import Interrupted
from dask_boost.cluster.gpu_use import gpu_usage
from dask_boost.cluster.outbox import Odometer, Outbox
from dask_boost.cluster.probe import probe
from dask_boost.cluster.threads import ThreadBudget, limit_shared_pools
from dask_boost.cluster.tracker import Tracker
from dask_boost.config import Limits
from dask_boost.data.blocks import Block, BlockKey
from dask_boost.data.disk import Disk, is_in_memory, remove_abandoned
from dask_boost.data.store import BlockStore
from dask_boost.events import Event
from dask_boost.planning.devices import is_cuda
from dask_boost.planning.job import Usage
from dask_boost.planning.resources import Allotment, Probe, allot

logger = logging.getLogger(__name__)
_installing = threading.Lock()


@dataclass(frozen=True)
class Shard:
    """A worker's rows of a matrix, as XGBoost holds them."""

    token: str
    dmatrices: list[Any]
    """One, or for each fold one to train on and one to test."""
    memory_bytes: int
    """How much the process grew by when this was built."""
    disk_bytes: int
    device: str
    gpu_bytes: int


@dataclass
class Holding:
    blocks: BlockStore
    shard: Shard | None = None
    largest_partition: int = 0


@dataclass
class _Lease:
    id: str
    device: str
    sampler: process_memory.PeakSampler
    outbox: Outbox
    odometer: Odometer
    cleanup: contextlib.ExitStack
    ended: threading.Event = field(default_factory=threading.Event)


class Agent:
    """The plugin calls its methods on the event loop, and our tasks from their threads."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.allotment = allot([probe(worker)])[0]
        running = functools.partial(_internals.running_tasks, worker)
        self.threads = ThreadBudget(self.allotment.nthread, running)
        self.disk = Disk(str(worker.name), worker.local_directory)
        self.holdings: dict[str, Holding] = {}
        self._dropped: set[str] = set()
        self._lease: _Lease | None = None
        self._tracker: Tracker | None = None
        self._holdings_lock = threading.Lock()
        self._freeing = asyncio.Lock()
        self.stage_lock = threading.Lock()
        self.has_garbage = False
        """Dask leaves the arguments of a task that failed in a reference cycle."""

    @classmethod
    def of(cls, worker: Worker | None = None) -> Agent:
        worker = worker or get_worker()
        with _installing:
            if messages.HANDLER not in worker.extensions:
                agent = cls(worker)
                # A new dict, because the event loop may be iterating over the old one.
                worker.extensions = worker.extensions | {messages.HANDLER: agent}
                worker.handlers[messages.HANDLER] = agent._serve
                worker.handlers["dask_boost_blocks"] = agent._send_blocks
        return worker.extensions[messages.HANDLER]

    async def close(self) -> None:
        """Dask calls this when the worker closes, and then removes the worker's directory."""
        self._abandon_lease()
        await self.stop_tracker()
        await self.drop(list(self.holdings))

    @property
    def title(self) -> str:
        return f"worker {self.worker.name}"

    def probe(self) -> Probe:
        return probe(self.worker)

    def set_allotment(self, allotment: Allotment) -> None:
        self.allotment = allotment
        if not self._lease:
            self.threads.resize(allotment.nthread)

    def begin_lease(self, lease: str, nthread: int, device: str, pace: float) -> None:
        self._abandon_lease()
        cleanup = contextlib.ExitStack()
        cleanup.enter_context(limit_shared_pools(nthread))
        sampler = process_memory.PeakSampler("loading")
        cleanup.callback(sampler.stop)
        self.threads.resize(nthread)
        outbox = Outbox(self.worker, lease)
        odometer = Odometer(outbox, self.worker.address, pace)
        self._lease = _Lease(lease, device, sampler, outbox, odometer, cleanup)

    def tell(self, event: Event) -> None:
        if current := self._lease:
            current.outbox.put(event)

    def advance(self, phase: str, amount: int) -> None:
        if current := self._lease:
            current.odometer.advance(phase, amount, lambda: self.disk.used)

    async def end_lease(self, lease: str, patience: float) -> tuple[dict[str, int], list[str]]:
        """Returns the peak memory by phase, and the matrices that this worker has data of."""
        peaks = {}
        if (current := self._lease) and current.id == lease:
            self._abandon_lease()
            deadline = time.monotonic() + patience
            while self.stage_lock.locked() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            await current.outbox.flush()
            peaks = current.sampler.peaks
        return peaks, [
            m for m, held in list(self.holdings.items()) if held.shard or held.blocks.keys()
        ]

    def _abandon_lease(self) -> None:
        if current := self._lease:
            self._lease = None
            current.ended.set()
            current.outbox.close()
            current.cleanup.close()
            self.threads.resize(self.allotment.nthread)

    def check_lease(self, lease: str) -> _Lease:
        """Also stops Dask from rerunning a rank on a new worker that has the old one's address."""
        current = self._lease
        if current is None or current.id != lease:
            raise Interrupted(f"The fit no longer holds worker {self.worker.name}.")
        return current

    def restart_deadlocked(self) -> None:
        """The thread would keep its slot, its histograms and its shards for good."""
        logger.error("XGBoost has deadlocked after losing a peer. Closing this worker.")
        self.worker.loop.add_callback(
            self.worker.close, nanny=False, executor_wait=False, reason="xgboost-deadlock"
        )

    async def start_tracker(self, lease: str, ranks: int, config: Config) -> dict[str, Any]:
        self.check_lease(lease)
        await self.stop_tracker()
        self._tracker = await asyncio.to_thread(Tracker, ranks, self.worker.address, config)
        return self._tracker.worker_args

    async def stop_tracker(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            await asyncio.to_thread(tracker.stop)

    def holding(self, matrix: str) -> Holding:
        with self._holdings_lock:
            if matrix in self._dropped:
                raise Interrupted("The matrix was closed while it was in use.")
            return self.holdings.setdefault(matrix, Holding(BlockStore(self.disk)))

    def block_keys(self, matrices: Sequence[str]) -> list[set[BlockKey]]:
        return [held.blocks.keys() if held else set() for held in map(self.holdings.get, matrices)]

    def shard_tokens(self, matrices: Sequence[str]) -> list[str | None]:
        holdings = map(self.holdings.get, matrices)
        return [held.shard.token if held and held.shard else None for held in holdings]

    async def drop(self, matrices: Sequence[str]) -> None:
        """Forget these for good. A task still at work on one takes what it made along with it."""
        with self._holdings_lock:
            self._dropped.update(matrices)
            held = [self.holdings.pop(matrix, None) for matrix in matrices]
        async with self._freeing:
            await asyncio.to_thread(_free, held)

    async def drop_blocks(self, matrices: Sequence[str]) -> None:
        for held in filter(None, map(self.holdings.get, matrices)):
            await asyncio.to_thread(held.blocks.clear)

    async def keep_shards(self, matrices: Sequence[str], tokens: Sequence[str]) -> None:
        """Drop the shards of these matrices, except the ones named."""
        for held in filter(None, map(self.holdings.get, matrices)):
            if held.shard and held.shard.token not in tokens:
                await asyncio.to_thread(setattr, held, "shard", None)

    def usage(self, matrices: Sequence[str], limits: Limits, uses_rmm: bool) -> Usage:
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()
        allocators.trim()
        ours = list(filter(None, map(self.holdings.get, matrices)))
        shards = [held.shard for held in ours if held.shard]
        memory = sum(h.blocks.memory_bytes for h in ours) + sum(s.memory_bytes for s in shards)
        files = sum(h.blocks.disk_bytes for h in ours) + sum(s.disk_bytes for s in shards)
        spillable = _internals.spillable_bytes(self.worker)
        directory = self.disk.directory(limits)
        remove_abandoned(directory)
        in_memory = is_in_memory(directory)
        limit = Usage.disk_allowance if limits.disk_limit is None else limits.disk_limit
        other_files = self.disk.used - files
        device = self._lease.device if self._lease else "cpu"
        on_gpu = sum(shard.gpu_bytes for shard in shards if shard.device == device)
        return Usage(
            held=max(0, process_memory.resident() - memory - spillable) + in_memory * other_files,
            spillable=spillable,
            shards=sum(shard.memory_bytes for shard in shards),
            dask_data=spillable + _internals.spilled_bytes(self.worker),
            disk_free=shutil.disk_usage(directory).free,
            own_files=files,
            disk_allowance=max(0, limit - other_files),
            file_system=directory.stat().st_dev,
            disk_is_memory=in_memory,
            blocks_spilled=any(held.blocks.spilled for held in ours),
            gpu=gpu_usage(self.worker, device, on_gpu, uses_rmm) if is_cuda(device) else None,
        )

    async def spill_dask_data(self, nbytes: int) -> None:
        """Dask would do this too, but only once the process is already too large."""
        while nbytes > 0 and (spilled := _internals.spill_one(self.worker)) >= 0:
            nbytes -= spilled
            await asyncio.sleep(0)
        allocators.trim()

    def run_on_loop(self, coroutine: Any) -> Any:
        loop = self.worker.loop.asyncio_loop  # type: ignore[attr-defined]
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    def fetch(self, lease: str, peer: str, matrix: str, keys: dict[BlockKey, bool]) -> list[Block]:
        """Get blocks from another worker, which lets go of those marked True."""

        async def call() -> list[Block]:
            wanted = [(*key, move) for key, move in keys.items()]
            reply = asyncio.create_task(
                self.worker.rpc(peer).dask_boost_blocks(matrix=matrix, keys=wanted)
            )
            try:
                while not reply.done():  # A frozen peer never answers.
                    self.check_lease(lease)
                    await asyncio.wait([reply], timeout=0.1)
                return reply.result()
            except OSError as error:
                raise Interrupted(
                    f"Worker {self.worker.name} cannot reach {peer}: {error}."
                ) from None
            finally:
                reply.cancel()

        return self.run_on_loop(call())

    async def _serve(self, request: bytes) -> bytes:
        return await messages.serve(self, request)

    async def _send_blocks(self, matrix: str, keys: list[tuple[Any, ...]]) -> Any:
        store = self.holding(matrix).blocks
        blocks = await asyncio.to_thread(lambda: [store.get(BlockKey(*key[:-1])) for key in keys])
        for key in keys:
            if key[-1]:
                store.discard(BlockKey(*key[:-1]))
        return to_serialize(blocks)


def install(dask_worker: Worker) -> None:
    Agent.of(dask_worker)


def _free(holdings: list[Holding | None]) -> None:
    # A cancelled task may still refer to a holding, and must not keep all its blocks.
    for blocks in [holding.blocks for holding in holdings if holding]:
        blocks.clear()
    holdings.clear()
    allocators.trim()
