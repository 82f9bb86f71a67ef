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
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Worker, get_worker
from distributed.protocol import to_serialize
from xgboost.collective import Config

from dask_boost import _internals
from dask_boost._blocks.block import Block, BlockKey
from dask_boost._collective.tracker import Tracker
from dask_boost._config import Limits
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.job import Usage
from dask_boost._planning.resources import Probe, WorkerResources, assign_resources
from dask_boost._protocol import rpc
from dask_boost._protocol.events import Advanced, Event
from dask_boost._protocol.leases import Interrupted
from dask_boost._version import __version__
from dask_boost._worker import process
from dask_boost._worker.device import gpu_usage
from dask_boost._worker.disk import Disk, is_in_memory, remove_abandoned
from dask_boost._worker.probe import probe
from dask_boost._worker.process import limit_shared_pools
from dask_boost._worker.store import BlockStore, WorkerMatrix
from dask_boost._worker.threads import ThreadBudget

logger = logging.getLogger(__name__)
_installing = threading.Lock()
_BATCH_SECONDS = 0.2


@dataclass
class _Lease:
    id: str
    device: str
    sampler: process.PeakSampler
    outbox: Outbox
    odometer: Odometer
    cleanup: contextlib.ExitStack
    ended: threading.Event = field(default_factory=threading.Event)


class BoostWorkerPlugin:
    """The plugin calls its methods on the event loop, and our tasks from their threads."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.resources = assign_resources([probe(worker)])[0]
        running = functools.partial(_internals.running_tasks, worker)
        self.threads = ThreadBudget(self.resources.nthread, running)
        self.disk = Disk(str(worker.name), worker.local_directory)
        self.holdings: dict[str, WorkerMatrix] = {}
        self._dropped: set[str] = set()
        self._lease: _Lease | None = None
        self._tracker: Tracker | None = None
        self._holdings_lock = threading.Lock()
        self._freeing = asyncio.Lock()
        self.stage_lock = threading.Lock()
        self.has_garbage = False
        """Dask leaves the arguments of a task that failed in a reference cycle."""

    @classmethod
    def of(cls, worker: Worker | None = None) -> BoostWorkerPlugin:
        worker = worker or get_worker()
        with _installing:
            if rpc.HANDLER not in worker.extensions:
                agent = cls(worker)
                # A new dict, because the event loop may be iterating over the old one.
                worker.extensions = worker.extensions | {rpc.HANDLER: agent}
                worker.handlers[rpc.HANDLER] = agent._serve
                worker.handlers["dask_boost_blocks"] = agent._send_blocks
        return worker.extensions[rpc.HANDLER]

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

    def set_allotment(self, resources: WorkerResources) -> None:
        self.resources = resources
        if not self._lease:
            self.threads.resize(resources.nthread)

    def begin_lease(self, lease: str, nthread: int, device: str, pace: float) -> None:
        self._abandon_lease()
        cleanup = contextlib.ExitStack()
        cleanup.enter_context(limit_shared_pools(nthread))
        sampler = process.PeakSampler("loading")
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
            self.threads.resize(self.resources.nthread)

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

    def holding(self, matrix: str) -> WorkerMatrix:
        with self._holdings_lock:
            if matrix in self._dropped:
                raise Interrupted("The matrix was closed while it was in use.")
            return self.holdings.setdefault(matrix, WorkerMatrix(BlockStore(self.disk)))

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
        process.trim()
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
            held=max(0, process.resident() - memory - spillable) + in_memory * other_files,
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
        process.trim()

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
        return await rpc.serve(self, request)

    async def _send_blocks(self, matrix: str, keys: list[tuple[Any, ...]]) -> Any:
        store = self.holding(matrix).blocks
        blocks = await asyncio.to_thread(lambda: [store.get(BlockKey(*key[:-1])) for key in keys])
        for key in keys:
            if key[-1]:
                store.discard(BlockKey(*key[:-1]))
        return to_serialize(blocks)


def install(dask_worker: Worker) -> None:
    BoostWorkerPlugin.of(dask_worker)


def _free(holdings: list[WorkerMatrix | None]) -> None:
    # A cancelled task may still refer to a holding, and must not keep all its blocks.
    for blocks in [holding.blocks for holding in holdings if holding]:
        blocks.clear()
    holdings.clear()
    process.trim()


class Outbox:
    """Dask's own events would do, but the scheduler keeps them, and these hold trees."""

    def __init__(self, worker: Worker, lease: str) -> None:
        self._worker, self._lease = worker, lease
        self._events: deque[Any] = deque()
        self._sending = asyncio.Lock()
        self._is_pumping = False
        self._closed = False

    def put(self, event: Any) -> None:
        """From any thread."""
        self._events.append(event)
        if not self._is_pumping:
            self._is_pumping = True
            self._worker.loop.add_callback(self._pump)

    async def flush(self) -> None:
        async with self._sending:
            batch = [self._events.popleft() for _ in range(len(self._events))]
            if not batch:
                return
            handler = getattr(self._worker.scheduler, rpc.HANDLER)
            request = rpc.request("report", self._lease, batch)
            try:
                await handler(version=__version__, request=request)
            except OSError:
                self._events.extendleft(reversed(batch))

    def close(self) -> None:
        self._closed = True

    async def _pump(self) -> None:
        while self._events and not self._closed:
            await self.flush()
            await asyncio.sleep(_BATCH_SECONDS)
        self._is_pumping = False
        if self._events and not self._closed:  # It came after the loop's last look.
            self._is_pumping = True
            self._worker.loop.add_callback(self._pump)


class Odometer:
    """Adds up a worker's progress, and tells of it once in ``seconds``."""

    def __init__(self, outbox: Outbox, worker: str, seconds: float) -> None:
        self._outbox, self._worker, self._seconds = outbox, worker, seconds
        self._untold: Counter[str] = Counter()
        self._due, self._disk = time.monotonic() + seconds, 0
        self._lock = threading.Lock()

    def advance(self, phase: str, amount: int, disk: Callable[[], int]) -> None:
        with self._lock:
            self._untold[phase] += amount
            if time.monotonic() >= self._due:
                self._tell(phase, disk())

    def settle(self, phase: str, disk: int) -> None:
        """A stage may go on for long without a word, while the dashboard shows its disk."""
        with self._lock:
            if disk != self._disk:
                self._tell(phase, disk)

    def _tell(self, phase: str, disk: int) -> None:
        self._outbox.put(Advanced(self._worker, phase, self._untold.pop(phase, 0), disk))
        self._due, self._disk = time.monotonic() + self._seconds, disk
