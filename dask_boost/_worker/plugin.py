"""The worker plugin, which owns all that dask_boost keeps on a worker."""

from __future__ import annotations

import asyncio
import faulthandler
import functools
import gc
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from distributed import Worker, WorkerPlugin, get_worker
from distributed.protocol import to_serialize

from dask_boost._blocks.block import Block, BlockKey
from dask_boost._collective.communicator import Communicator, CommunicatorSpec
from dask_boost._config import Limits
from dask_boost._internals import dask_servers
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.gpu_memory import GPU_RESERVED
from dask_boost._planning.growth import Link
from dask_boost._planning.job import Usage
from dask_boost._planning.resources import Probe, WorkerResources, assign_resources
from dask_boost._protocol import rpc
from dask_boost._protocol.events import Event, Snapshot
from dask_boost._protocol.leases import EndedIds, Interrupted, SpillLost, Unreachable
from dask_boost._worker import process
from dask_boost._worker.attempt import AttemptSpec, WorkerAttempt
from dask_boost._worker.device import gpu_usage
from dask_boost._worker.disk import Disk
from dask_boost._worker.memory import WorkerMemory, spill_dask_data
from dask_boost._worker.probe import probe
from dask_boost._worker.store import WorkerStore
from dask_boost._worker.threads import ThreadBudget

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCKS_HANDLER, _BYTES_HANDLER = "dask_boost_blocks", "dask_boost_bytes"
_LINK_BYTES = 2**22
_CLOSING_SECONDS, _STDERR = 5, 2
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
    install(worker := get_worker())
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
        self.store = WorkerStore(Disk(str(worker.name), worker.local_directory))
        self.task_lock = threading.Lock()
        """Held by the ``WorkerTask`` that is running, so that one runs at a time."""
        self.has_garbage = False
        """Whether a task has failed. Dask leaves its arguments in a reference cycle."""
        self.gpu_leftovers = 0
        """The GPU memory that stayed taken after boosting. The next fit reuses such caches."""
        self._attempt: WorkerAttempt | None = None
        self._ended_attempts = EndedIds()
        process.find_thread_pools()
        rpc.serve(worker, self)
        dask_servers.add_handler(worker, _BLOCKS_HANDLER, self._send_blocks)
        dask_servers.add_handler(worker, _BYTES_HANDLER, _send_bytes)

    async def teardown(self, worker: Worker) -> None:
        self._abandon_attempt()
        await self.store.drop(list(self.store.held()))

    def debug_state(self) -> dict[str, Any]:
        """Return what the plugin holds, for tests and for debugging."""
        held = self.store.held()
        return {
            "attempt": self._attempt and self._attempt.spec.id,
            "matrices": list(held),
            # Two shards with the same token are alike, but only the same object is not rebuilt.
            "shards": [id(shard.dmatrix) for shard in self.store.shards()],
            "kept": [matrix for matrix, own in held.items() if own.blocks.is_kept],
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
        self._abandon_attempt()
        self.threads.resize(spec.nthread)
        self._attempt = WorkerAttempt(self.worker, spec, self.store.disk)

    async def end_attempt(
        self, attempt_id: str, seconds: float
    ) -> tuple[dict[str, int], list[str]]:
        """End an attempt, and wait up to so many seconds for its running task to stop.

        Returns the peak memory by phase, and the matrices that this worker has data of.
        """
        peaks = {}
        self._ended_attempts.add(attempt_id)
        if (attempt := self._attempt) and attempt.spec.id == attempt_id:
            self._abandon_attempt()
            deadline = time.monotonic() + seconds
            while self.task_lock.locked() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            await attempt.events.flush()
            peaks = attempt.sampler.peaks
        return peaks, [
            m for m, held in self.store.held().items() if held.shards or held.blocks.keys()
        ]

    async def stop_after_round(self, attempt_id: str) -> None:
        """Have all ranks of an attempt stop once they have finished their round."""
        if (attempt := self._attempt) and attempt.spec.id == attempt_id:
            attempt.is_asked_to_stop = True

    async def take_over_blocks(
        self, peer: str, matrix: str, keys: Sequence[BlockKey], limits: Limits, timeout: float
    ) -> None:
        """Copy blocks from a worker that is about to leave. Each may take ``timeout`` seconds."""

        def fetched(key: BlockKey) -> tuple[BlockKey, Block]:
            deadline = time.monotonic() + timeout

            def keep_waiting() -> None:
                if time.monotonic() > deadline:
                    raise Interrupted(f"Worker {peer} does not answer.")

            return key, self.fetch_blocks(keep_waiting, peer, matrix, [key])[0]

        await asyncio.to_thread(self.store[matrix].blocks.take_over, map(fetched, keys), limits)

    async def drop_matrix(self, matrix: str) -> None:
        """Free a matrix that has been closed."""
        await self.store.drop([matrix])

    async def drop_subset(self, matrix: str, selection: str) -> None:
        """Free the shards of a subset that has been closed."""
        for held in self.store.held([matrix]).values():
            await asyncio.to_thread(held.keep_shards, lambda _, own: own.selection != selection)
            await asyncio.to_thread(process.trim)

    # Called by the client, through the scheduler plugin

    async def usage(self, matrices: Sequence[str], limits: Limits, uses_rmm: bool) -> Usage:
        """Measure the memory, disk and GPU memory that a fit on these matrices would find."""
        return await asyncio.to_thread(self.measure_usage, matrices, limits, uses_rmm)

    async def spill_dask_data(self, nbytes: int) -> None:
        """Move about so many bytes of Dask's own results to disk."""
        await spill_dask_data(self.worker, nbytes)

    async def block_keys(self, matrices: Sequence[str]) -> dict[str, set[BlockKey]]:
        """Return the keys of the blocks that this worker has, by matrix."""
        await asyncio.to_thread(self.store.drop_damaged, matrices)
        return {matrix: held.blocks.keys() for matrix, held in self.store.held(matrices).items()}

    async def use_blocks(self, matrices: Sequence[str]) -> dict[str, set[BlockKey]]:
        """Do as ``block_keys``, and let none of those blocks go before the attempt is done."""
        for held in self.store.held(matrices).values():
            held.blocks.is_in_use = True
        return await self.block_keys(matrices)

    async def shard_tokens(self, matrices: Sequence[str]) -> set[str]:
        """Return the tokens of the shards that this worker has of these matrices."""
        await asyncio.to_thread(self.store.drop_damaged, matrices)
        return {token for held in self.store.held(matrices).values() for token in held.shards}

    async def drop_kept_blocks(self, matrices: Sequence[str]) -> None:
        """Free the blocks that earlier fits on these matrices have kept."""
        for held in self.store.held(matrices).values():
            if held.blocks.is_kept:
                await asyncio.to_thread(held.blocks.clear)

    async def finish_with_blocks(
        self, matrices: Sequence[str], keepable: Sequence[str], full: Set[str], limits: Limits
    ) -> None:
        """Free these matrices' blocks, or keep the ``keepable`` unless the worker is ``full``."""
        for matrix, held in self.store.held(matrices).items():
            keeps = matrix in keepable and self.worker.address not in full
            await asyncio.to_thread(held.blocks.finish, keeps, limits)
        await asyncio.to_thread(process.trim)

    async def drop_shards(self, matrices: Sequence[str], keep: Sequence[str] = ()) -> None:
        """Free the shards of these matrices, except those whose tokens are in ``keep``."""
        for held in self.store.held(matrices).values():
            if held.shards.keys() - keep:
                await asyncio.to_thread(held.keep_shards, lambda token, _: token in keep)

    # Called by other workers

    async def discard_blocks(self, matrix: str, keys: Sequence[BlockKey]) -> None:
        """Free blocks that the caller has fetched and that nobody else needs."""
        for held in self.store.held([matrix]).values():
            await asyncio.to_thread(held.blocks.discard, *keys)

    # Called by our tasks

    def check_attempt(self, attempt_id: str) -> WorkerAttempt:
        """Return this worker's current attempt, or raise ``Interrupted`` if its id differs.

        This stops stale tasks, including a rank that Dask reruns on a restarted worker.
        """
        attempt = self._attempt
        if attempt is None or attempt.spec.id != attempt_id:
            raise Interrupted(f"The fit no longer holds worker {self.worker.name}.")
        return attempt

    def memory(self, limits: Limits) -> WorkerMemory:
        """Return the guard of this worker's memory, under a client's limits."""
        return WorkerMemory(self.worker, self.store, self.resources.memory_limit, limits, self.emit)

    def emit(self, event: Event | Snapshot) -> None:
        """Send an event to the client of the current attempt, if there is one."""
        if attempt := self._attempt:
            attempt.events.emit(event)

    def advance(self, phase: str, amount: int) -> None:
        """Add to the progress bar that the client started with ``FitSession.progress``."""
        if attempt := self._attempt:
            attempt.events.advance(phase, amount)

    def joined(self, spec: CommunicatorSpec, *, on_gpu: bool) -> AbstractContextManager[None]:
        """Return a context in which the calling thread is a rank."""
        ended, on_deadlock = self.check_attempt(spec.attempt_id).ended, self.close_deadlocked_worker
        return Communicator(spec, self.worker, ended, on_deadlock, on_gpu=on_gpu).joined()

    def close_deadlocked_worker(self) -> None:
        """Close the worker, whose stuck thread would keep its slot and its memory for good."""
        logger.error("XGBoost has deadlocked after losing a peer. Closing this worker.")
        if self.worker.nanny:  # Then the process is the worker's alone.
            # While NCCL waits, so may any call that frees GPU memory. This timer needs no GIL.
            faulthandler.dump_traceback_later(_CLOSING_SECONDS, exit=True, file=_STDERR)
        dask_servers.close_worker(self.worker, "xgboost-deadlock")

    def fetch_blocks(
        self, keep_waiting: Callable[[], object], peer: str, matrix: str, keys: Sequence[BlockKey]
    ) -> list[Block]:
        """Get copies of blocks from another worker. ``keep_waiting`` raises to give up.

        This does not use ``rpc``, because Dask's own serialisation sends arrays without a copy.
        """
        message = {"matrix": matrix, "keys": list(map(tuple, keys))}
        fetching = dask_servers.call_handler(self.worker, peer, _BLOCKS_HANDLER, **message)
        reply = self._wait_for_peer(keep_waiting, peer, fetching)
        if "error" in reply:
            raise SpillLost(reply["error"])
        return reply["blocks"]

    def during(self, attempt_id: str) -> Callable[[], object]:
        """Return a function that raises once an attempt has ended."""
        return functools.partial(self.check_attempt, attempt_id)

    def discard_on_peer(
        self, attempt_id: str, peer: str, matrix: str, keys: Sequence[BlockKey]
    ) -> None:
        """Have another worker free blocks, once they are safely here."""
        call = rpc.Call(BoostWorkerPlugin.discard_blocks, matrix, keys)
        self._wait_for_peer(
            self.during(attempt_id), peer, rpc.send(self.worker, peer, call)
        ).result()

    def measure_link(self, attempt_id: str, peer: str) -> Link:
        """Time some empty messages and some large ones from another worker."""

        def seconds(nbytes: int) -> float:
            start = time.perf_counter()
            sending = dask_servers.call_handler(self.worker, peer, _BYTES_HANDLER, nbytes=nbytes)
            self._wait_for_peer(self.during(attempt_id), peer, sending)
            return time.perf_counter() - start

        empty, large = min(map(seconds, [0] * 10)), min(map(seconds, [_LINK_BYTES] * 3))
        return Link(empty / 2, _LINK_BYTES / large)

    def measure_usage(self, matrices: Sequence[str], limits: Limits, uses_rmm: bool) -> Usage:
        """Do as ``usage``, on the caller's thread."""
        self.store.drop_damaged(matrices)
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()
        usage = self.memory(limits).usage(matrices)
        if not is_cuda(device := self._attempt.spec.device if self._attempt else "cpu"):
            return usage
        shards = self.store.shards(matrices)
        own_bytes = sum(shard.gpu_bytes for shard in shards if shard.device == device)
        own_bytes += min(max(0, self.gpu_leftovers), GPU_RESERVED)
        return replace(usage, gpu=gpu_usage(self.worker, device, own_bytes, uses_rmm))

    def _wait_for_peer(
        self, keep_waiting: Callable[[], object], peer: str, call: Coroutine[Any, Any, T]
    ) -> T:
        """Run a call on the event loop. A frozen peer never answers, hence ``keep_waiting``."""
        try:
            return rpc.wait_for(call, self.worker, keep_waiting)
        except OSError as error:
            message = f"Worker {self.worker.name} cannot reach {peer}: {error}."
            raise Unreachable(message, [self.worker.address, peer], is_lasting=False) from None

    async def _send_blocks(self, matrix: str, keys: list[tuple[Any, ...]]) -> dict[str, Any]:
        """Answer another worker's ``fetch_blocks``."""
        try:
            get = functools.partial(self.store.block, matrix)
            blocks = await asyncio.to_thread(lambda: [get(BlockKey(*key)) for key in keys])
        except SpillLost as error:
            return {"error": str(error)}
        # Between workers of one process, Dask unwraps this only if it is inside a dict or a list.
        return {"blocks": to_serialize(blocks)}

    def _abandon_attempt(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.end()
            for held in self.store.held().values():
                held.blocks.is_in_use = False
            self.threads.resize(self.resources.nthread)


def _send_bytes(nbytes: int) -> dict[str, Any]:
    """Answer another worker's ``measure_link``."""
    return {"bytes": to_serialize(np.ones(min(nbytes, _LINK_BYTES), np.uint8))}
