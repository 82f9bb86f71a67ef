"""The worker plugin, which owns all that dask_boost keeps on a worker."""

from __future__ import annotations

import asyncio
import functools
import gc
import pickle
import threading
import time
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from distributed import Status, Worker, WorkerPlugin, get_worker

from dask_boost._blocks.block import Block, BlockKey
from dask_boost._config import Limits
from dask_boost._internals import dask_servers
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.gpu_memory import GPU_RESERVED
from dask_boost._planning.job import Usage
from dask_boost._planning.resources import Probe, WorkerResources, assign_resources
from dask_boost._protocol import rpc
from dask_boost._protocol.events import Event, Snapshot
from dask_boost._protocol.leases import EndedIds, FitSettings, Interrupted
from dask_boost._worker import process
from dask_boost._worker.attempt import AttemptSpec, WorkerAttempt
from dask_boost._worker.device import gpu_usage
from dask_boost._worker.memory import WorkerMemory, spill_dask_data
from dask_boost._worker.peers import BlockFinder, serve_blocks
from dask_boost._worker.probe import probe
from dask_boost._worker.store import WorkerStore
from dask_boost._worker.threads import ThreadBudget

_installing = threading.Lock()


def install(dask_worker: Worker) -> None:
    """Give a worker the plugin, unless it has it. The scheduler runs this on each new worker."""
    with _installing:
        if BoostWorkerPlugin.name not in dask_worker.plugins:
            plugin = BoostWorkerPlugin()
            plugin.setup(dask_worker)
            dask_servers.attach_plugin(dask_worker, plugin.name, plugin)


def get_plugin() -> BoostWorkerPlugin:
    """Return the plugin of the worker that runs this task.

    Dask may start one of our tasks on a new worker before the scheduler has installed it there.
    """
    worker = get_worker()
    install(worker)
    plugin = worker.plugins[BoostWorkerPlugin.name]
    assert isinstance(plugin, BoostWorkerPlugin)
    return plugin


class BoostWorkerPlugin(WorkerPlugin):
    """A worker's threads, its blocks and shards, and the attempt that it is part of.

    The coroutine methods are called through ``rpc``, on the event loop. The others are for our
    tasks, which call them from their threads. Whatever may be slow leaves the loop for a thread.
    """

    name = "dask-boost"

    def setup(self, worker: Worker) -> None:
        self.worker = worker
        self.title = f"worker {worker.name}"
        self.resources = assign_resources([probe(worker)])[0]
        """Until the scheduler sends its share, the worker assumes that the host is its own."""
        running = functools.partial(dask_servers.running_tasks, worker)
        self.threads = ThreadBudget(self.resources.nthread, running)
        self.store = WorkerStore(str(worker.name), worker.local_directory)
        self.task_lock = threading.Lock()
        """Held by the ``WorkerTask`` that is running, so that one runs at a time."""
        self._has_garbage = False
        """Whether a task has failed. Dask leaves its arguments in a reference cycle."""
        self._gpu_leftovers = 0
        """The GPU memory that stayed taken after boosting. The next fit reuses such caches."""
        self._attempt: WorkerAttempt | None = None
        self._ended_attempts = EndedIds()
        process.find_thread_pools()
        rpc.serve(worker, self)
        serve_blocks(worker, self.store)

    async def teardown(self, worker: Worker) -> None:
        self._abandon_attempt()
        await self.store.drop(list(self.store.held()))

    def debug_state(self) -> dict[str, Any]:
        """Return what the plugin holds, for tests and for debugging."""
        held = self.store.held()
        return {
            "attempt": self._attempt and self._attempt.id,
            "matrices": list(held),
            # Two shards with the same token are alike, but only the same object is not rebuilt.
            "shards": [id(shard.dmatrix) for shard in self.store.shards()],
            "kept": [matrix for matrix in held if held[matrix].blocks.is_kept],
        }

    # Called by the scheduler plugin

    async def probe(self) -> Probe:
        """Describe this worker's cores, memory, GPUs and version of XGBoost."""
        return await asyncio.to_thread(probe, self.worker)

    async def set_resources(self, resources: WorkerResources) -> None:
        """Take a new share of the host. A running attempt keeps its threads."""
        self.resources = resources
        if not self._attempt:
            self.threads.resize(resources.nthread)

    async def begin_attempt(self, spec: AttemptSpec) -> None:
        """Accept the tasks of this attempt from now on, and of no other."""
        if spec.id in self._ended_attempts:
            return
        # Dask answers calls for a while after `teardown`, and nothing would end the attempt then.
        if self.worker.status in (Status.closing, Status.closed):
            raise Interrupted(f"Worker {self.worker.address} is closing.")
        self._abandon_attempt()
        self.threads.resize(spec.nthread)
        self._attempt = WorkerAttempt(spec, self.worker, self.store, self.resources.memory_limit)

    async def end_attempt(
        self, attempt_id: str, seconds: float
    ) -> tuple[dict[str, int], list[str]]:
        """End an attempt, and wait up to so many seconds for its running task to stop.

        Returns the peak memory by phase, and the matrices that this worker has data of.
        """
        peaks = {}
        self._ended_attempts.add(attempt_id)
        attempt = self._attempt
        if attempt and attempt.id == attempt_id:
            self._abandon_attempt()
            deadline = time.monotonic() + seconds
            while self.task_lock.locked() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            await attempt.events.flush()
            peaks = attempt.sampler.peaks
        matrices = self.store.held().items()
        return peaks, [matrix for matrix, held in matrices if held.shards or held.block_keys()]

    async def stop_after_round(self, attempt_id: str) -> None:
        """Have all ranks of an attempt stop once they have finished their round."""
        if self._attempt and self._attempt.id == attempt_id:
            self._attempt.ask_to_stop()

    async def take_over_blocks(
        self, peer: str, matrix: str, keys: Sequence[BlockKey], settings: FitSettings
    ) -> None:
        """Copy blocks from a worker that is about to leave."""
        finder = BlockFinder(self.worker, self.store, settings.timeout)
        held = self.store[matrix]

        def fetched(is_lasting: bool) -> Iterator[tuple[BlockKey, Block]]:
            wanted = (key for key in keys if key.is_lasting == is_lasting)
            return ((key, finder.get(matrix, [key], peer)[0]) for key in wanted)

        def take_over() -> None:
            for key, block in fetched(is_lasting=True):
                self.memory(settings.limits).keep_for_good(held, key, block)
            held.blocks.take_over(fetched(is_lasting=False), settings.limits)

        await asyncio.to_thread(take_over)

    async def drop_matrix(self, matrix: str) -> None:
        """Free a matrix that has been closed."""
        await self.store.drop([matrix])

    async def drop_view(self, matrix: str, key: str | None, fields: Set[str]) -> None:
        """Free the shards of a view that has been closed, and the blocks of its own fields."""
        for held in self.store.held([matrix]).values():
            await asyncio.to_thread(held.keep_shards, lambda _, shard: shard.view != key)
            blocks = [block for block in held.block_keys() if block.field in fields]
            await asyncio.to_thread(held.blocks.discard, *blocks)
            await asyncio.to_thread(held.lasting.discard, *blocks)
            await asyncio.to_thread(process.trim)

    # Called by the client, through the scheduler plugin

    async def usage(self, attempt_id: str, matrices: Sequence[str]) -> Usage:
        """Measure the memory, disk and GPU memory that a fit on these matrices would find."""
        return await asyncio.to_thread(self._usage, self.current_attempt(attempt_id), matrices)

    async def check_code(self, pickled: bytes) -> None:
        """Raise if the user's code cannot be loaded here. In a task, that would end the worker."""
        # On the event loop, as Dask does it. Some modules can be imported only on the main thread.
        pickle.loads(pickled)

    async def spill_dask_data(self, nbytes: int) -> None:
        """Move about so many bytes of Dask's own results to disk."""
        await spill_dask_data(self.worker, nbytes)

    async def block_keys(self, matrices: Sequence[str]) -> dict[str, set[BlockKey]]:
        """Return the keys of the blocks that this worker has, by matrix."""
        await asyncio.to_thread(self.store.drop_damaged, matrices)
        return {matrix: held.block_keys() for matrix, held in self.store.held(matrices).items()}

    async def use_blocks(self, matrices: Sequence[str]) -> dict[str, set[BlockKey]]:
        """Do as ``block_keys``, and let none of those blocks go before the attempt is done."""
        for held in self.store.held(matrices).values():
            held.blocks.set_in_use(True)
        return await self.block_keys(matrices)

    async def share_blocks(self, matrix: str, other: str, keys: Set[BlockKey]) -> None:
        """Have another matrix hold those of some blocks that this worker has of a matrix."""
        for held in self.store.held([matrix]).values():
            held.blocks.share_with(self.store[other].blocks, keys)
            held.lasting.share_with(self.store[other].lasting, keys)

    async def shard_tokens(self, matrices: Sequence[str]) -> dict[str, str | None]:
        """Return the ``sides`` of each shard that this worker has of these matrices, by token."""
        await asyncio.to_thread(self.store.drop_damaged, matrices)
        held = self.store.held(matrices).values()
        return {token: shard.sides for matrix in held for token, shard in matrix.shards.items()}

    async def drop_kept_blocks(self, matrices: Sequence[str]) -> None:
        """Free the blocks that earlier fits on these matrices have kept."""
        for held in self.store.held(matrices).values():
            if held.blocks.is_kept:
                await asyncio.to_thread(held.blocks.clear)

    async def pin_blocks(self, matrices: Sequence[str]) -> None:
        """Let no other fit take or free these matrices' blocks here, until the attempt ends."""
        for held in self.store.held(matrices).values():
            held.pin(self._attempt.id if self._attempt else None)

    async def finish_with_blocks(
        self,
        attempt_id: str,
        matrices: Sequence[str],
        keepable: Sequence[str],
        full: Set[str],
        limits: Limits,
    ) -> None:
        """Free these matrices' blocks, or keep the ``keepable`` unless the worker is ``full``."""
        for matrix, held in self.store.held(matrices).items():
            if held.pinned_by in (None, attempt_id):
                keeps = matrix in keepable and self.worker.address not in full
                await asyncio.to_thread(held.blocks.finish, keeps, limits)
        await asyncio.to_thread(process.trim)

    async def drop_shards(self, matrices: Sequence[str], keep: Sequence[str] = ()) -> None:
        """Free the shards of these matrices, except those whose tokens are in ``keep``."""
        for held in self.store.held(matrices).values():
            if held.shards.keys() - keep:
                await asyncio.to_thread(held.keep_shards, lambda token, _: token in keep)

    # Called by our tasks

    def current_attempt(self, attempt_id: str) -> WorkerAttempt:
        """Return this worker's attempt, or raise ``Interrupted`` if its id differs.

        This stops stale tasks, including a rank that Dask reruns on a restarted worker.
        """
        attempt = self._attempt
        if attempt is None or attempt.id != attempt_id:
            raise Interrupted(f"The fit no longer holds {self.title}.")
        return attempt

    def note_failed_task(self) -> None:
        self._has_garbage = True

    def note_gpu_leftovers(self, nbytes: int) -> None:
        self._gpu_leftovers += nbytes

    # Loading and prediction may run on a worker that is in no attempt, and so use these.

    def memory(self, limits: Limits) -> WorkerMemory:
        """Return the guard of this worker's memory, under a client's limits."""
        return WorkerMemory(self.worker, self.store, self.resources.memory_limit, limits, self.emit)

    def emit(self, event: Event | Snapshot) -> None:
        """Send an event to the client of the current attempt, if there is one."""
        attempt = self._attempt
        if attempt:
            attempt.emit(event)

    def advance(self, phase: str, amount: int) -> None:
        """Add to a progress bar of the current attempt, if there is one."""
        attempt = self._attempt
        if attempt:
            attempt.advance(phase, amount)

    def _usage(self, attempt: WorkerAttempt, matrices: Sequence[str]) -> Usage:
        self.store.drop_damaged(matrices)
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()
        usage, device = attempt.memory.usage(matrices), attempt.device
        if not is_cuda(device):
            return usage
        shards = self.store.shards(matrices)
        reusable = sum(shard.gpu_bytes for shard in shards if shard.device == device)
        reusable += min(max(0, self._gpu_leftovers), GPU_RESERVED)
        uses_rmm = attempt.settings.xgboost_config["use_rmm"]
        return replace(usage, gpu=gpu_usage(self.worker, device, reusable, uses_rmm))

    def _abandon_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.end()
            for held in self.store.held().values():
                held.blocks.set_in_use(False)
                held.pin(None)
            self.threads.resize(self.resources.nthread)
