"""A worker's part in the current attempt of a fit, and the events that it sends."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from distributed import Worker

from dask_boost._blocks.block import Span
from dask_boost._collective.communicator import Communicator, CommunicatorSpec
from dask_boost._internals import dask_servers
from dask_boost._model.unseen import Unseen
from dask_boost._planning.memory import CONVERSION_BYTES
from dask_boost._protocol import rpc
from dask_boost._protocol.events import Advanced, Batch, DiskUsed, Encoded, Event, Snapshot
from dask_boost._protocol.leases import CallsFromWorkers, FitSettings, Interrupted
from dask_boost._worker import process
from dask_boost._worker.disk import Disk
from dask_boost._worker.memory import WorkerMemory
from dask_boost._worker.peers import BlockFinder
from dask_boost._worker.store import ShardKey, WorkerStore

logger = logging.getLogger(__name__)

_CLOSING_SECONDS, _STDERR = 5, 2
_BATCH_SECONDS = 0.2
"""The least time between two batches of events."""


@dataclass(frozen=True)
class AttemptSpec:
    """What a worker is told once, when an attempt begins, and its tasks therefore are not."""

    id: str
    nthread: int
    device: str
    settings: FitSettings
    progress_seconds: float
    """The time between two reports of the worker's progress."""


class WorkerAttempt:
    """A worker as the tasks of one attempt see it, from when that begins until it ends."""

    def __init__(
        self, spec: AttemptSpec, worker: Worker, store: WorkerStore, memory_limit: int
    ) -> None:
        self.id, self.nthread, self.device = spec.id, spec.nthread, spec.device
        self.settings, self.limits = spec.settings, spec.settings.limits
        self.worker, self.store = worker, store
        self.title = f"worker {worker.name}"
        self.memory = WorkerMemory(worker, store, memory_limit, self.limits, self.emit)
        self.blocks = BlockFinder(worker, store, self.settings.timeout, self.check)
        self.ended = threading.Event()
        self.is_asked_to_stop = False
        """Whether the ranks are to stop after their round, for another attempt to go on."""
        self.margins: dict[ShardKey, np.ndarray] = {}
        """What the model so far predicts from the raw rows of shards, until boosting takes it."""
        self._unseen: dict[str, dict[Span, Unseen]] = {}
        """What encoding has found, by matrix and rows, so that a second pass adds nothing."""
        self.events = EventSender(worker, spec, store.disk)
        self.sampler = process.PeakSampler("loading")
        self._process_changes = contextlib.ExitStack()
        if self.settings.tunes_process:
            self._process_changes.enter_context(process.limited_pools(spec.nthread))

    def check(self) -> None:
        """Raise ``Interrupted`` if the attempt has ended. Long work calls this now and then."""
        if self.ended.is_set():
            raise Interrupted(f"The fit no longer holds {self.title}.")

    def ask_to_stop(self) -> None:
        self.is_asked_to_stop = True

    def emit(self, event: Event | Snapshot) -> None:
        """Send an event to the client."""
        self.events.emit(event)

    def advance(self, phase: str, amount: int) -> None:
        """Add to the progress bar that the client started with ``FitAttempt.progress``."""
        self.events.advance(phase, amount)

    def note_unseen(self, matrix: str, rows: Span, unseen: Unseen) -> None:
        """Keep the tally that encoding some rows is about to fill."""
        self._unseen.setdefault(matrix, {})[rows] = unseen

    def report_unseen(self) -> None:
        """Tell the client of the rows that the attempt has encoded here so far."""
        for matrix, tallies in self._unseen.items():
            self.emit(Encoded(self.worker.address, matrix, Unseen.total(tallies.values())))

    def threads_for_blocks(self) -> int:
        """Return how many threads have room to convert a block each."""
        return max(1, min(self.nthread, self.memory.loading_room() // (2 * CONVERSION_BYTES)))

    def joined(
        self, spec: CommunicatorSpec, *, on_gpu: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the calling thread is a rank."""
        return Communicator(
            spec,
            self.id,
            self.settings,
            self.worker,
            self.ended,
            self._close_deadlocked_worker,
            on_gpu=on_gpu,
        ).joined()

    def reusing_buffers(
        self, largest: int = process.REUSED_BYTES
    ) -> contextlib.AbstractContextManager[None]:
        """Return ``process.reusing_buffers``, if this attempt may change the process."""
        if self.settings.tunes_process:
            return process.reusing_buffers(largest)
        return contextlib.nullcontext()

    def end(self) -> None:
        """Tell the attempt's tasks to stop, and restore the settings of the process."""
        self.ended.set()
        self.events.stop()
        self.sampler.stop()
        self._process_changes.close()
        self.margins.clear()

    def _close_deadlocked_worker(self) -> None:
        """Close the worker, whose stuck thread would keep its slot and its memory for good."""
        logger.error("XGBoost has deadlocked after losing a peer. Closing this worker.")
        if self.worker.nanny:  # Then the process is the worker's alone.
            # While NCCL waits, so may any call that frees GPU memory. This timer needs no GIL.
            faulthandler.dump_traceback_later(_CLOSING_SECONDS, exit=True, file=_STDERR)
        dask_servers.close_worker(self.worker, "xgboost-deadlock")


class EventSender:
    """Sends a worker's events to the scheduler plugin in order, without making the caller wait.

    ``Worker.log_event`` cannot serve: the scheduler would keep every snapshot's trees, and show
    the scores to any client.
    """

    def __init__(self, worker: Worker, spec: AttemptSpec, disk: Disk) -> None:
        self._worker, self._spec, self._disk = worker, spec, disk
        self._queue: list[Event | Snapshot] = []
        self._progress: Counter[str] = Counter()
        self._progress_lock = threading.Lock()
        self._progress_due = time.monotonic() + spec.progress_seconds
        self._reported_disk = self._sent = 0
        self._sending = asyncio.Lock()
        self._wake = asyncio.Event()
        self._is_stopped = False
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._run())

    def emit(self, event: Event | Snapshot) -> None:
        """Queue an event. Any thread may call this."""
        self._queue.append(event)
        if not self._wake.is_set():
            self._loop.call_soon_threadsafe(self._wake.set)

    def advance(self, phase: str, amount: int) -> None:
        """Add to the progress that is reported every ``progress_seconds``, from any thread."""
        with self._progress_lock:
            self._progress[phase] += amount

    def stop(self) -> None:
        """Stop sending in the background. ``flush`` still works."""
        self._is_stopped = True
        self._wake.set()

    async def flush(self) -> None:
        """Send all that is queued, and all progress so far."""
        self._queue_progress()
        await self._send()

    async def _run(self) -> None:
        while not self._is_stopped:
            if time.monotonic() >= self._progress_due:
                self._queue_progress()
            if self._queue:
                await self._send()
                await asyncio.sleep(_BATCH_SECONDS)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), self._progress_due - time.monotonic())
                self._wake.clear()

    def _queue_progress(self) -> None:
        address = self._worker.address
        with self._progress_lock:
            progress, self._progress = self._progress, Counter()
        self._queue += [Advanced(address, phase, amount) for phase, amount in progress.items()]
        used = self._disk.used
        if used != self._reported_disk:
            self._queue.append(DiskUsed(address, used))
        self._reported_disk = used
        self._progress_due = time.monotonic() + self._spec.progress_seconds

    async def _send(self) -> None:
        async with self._sending:
            # Events stay in the queue until they are known to have arrived.
            events = self._queue.copy()
            if not events:
                return
            batch = Batch(self._worker.address, self._sent, events)
            call = rpc.Call(CallsFromWorkers.add_events, self._spec.id, batch)
            timeout = self._spec.settings.timeout
            try:
                (await rpc.send_to_scheduler(self._worker, call, timeout)).result()
            except Exception:
                logger.warning("Events did not reach the scheduler. Trying again.", exc_info=True)
                return
            self._sent += len(events)
            del self._queue[: len(events)]
