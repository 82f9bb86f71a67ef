"""A worker's part in the current attempt of a fit, and the events that it sends."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Worker

from dask_boost._protocol import rpc
from dask_boost._protocol.events import Advanced, Batch, DiskUsed, Event, Snapshot
from dask_boost._worker import process
from dask_boost._worker.disk import Disk
from dask_boost._worker.store import ShardKey

logger = logging.getLogger(__name__)

_BATCH_SECONDS = 0.2
"""The least time between two batches of events."""


@dataclass(frozen=True)
class AttemptSpec:
    """What the scheduler tells a worker when an attempt begins."""

    id: str
    nthread: int
    device: str
    tunes_process: bool
    progress_seconds: float
    """The time between two reports of the worker's progress."""
    timeout: float
    """``boost.worker-timeout``, in seconds."""
    receiver: Callable[[Any, str, Batch], Awaitable[None]]
    """``BoostSchedulerPlugin.add_events``, which is passed in as workers do not import it."""


class WorkerAttempt:
    """The state that a worker keeps from the beginning of an attempt until its end."""

    def __init__(self, worker: Worker, spec: AttemptSpec, disk: Disk) -> None:
        self.spec = spec
        self.ended = threading.Event()
        self.is_asked_to_stop = False
        """Whether the ranks are to stop after their round, for another attempt to go on."""
        self.margins: dict[ShardKey, np.ndarray] = {}
        """What the model so far predicts from the raw rows of shards, until boosting takes it."""
        self.events = EventSender(worker, spec, disk)
        self.sampler = process.PeakSampler("loading")
        self._settings = contextlib.ExitStack()
        if spec.tunes_process:
            self._settings.enter_context(process.limited_pools(spec.nthread))

    def reusing_buffers(self) -> contextlib.AbstractContextManager[None]:
        """Return ``process.reusing_buffers()``, if this attempt may change the process."""
        return process.reusing_buffers() if self.spec.tunes_process else contextlib.nullcontext()

    def end(self) -> None:
        """Tell the attempt's tasks to stop, and restore the settings of the process."""
        self.ended.set()
        self.events.stop()
        self.sampler.stop()
        self._settings.close()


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
        if (used := self._disk.used) != self._reported_disk:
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
            call = rpc.Call(self._spec.receiver, self._spec.id, batch)
            try:
                (await rpc.send_to_scheduler(self._worker, call, self._spec.timeout)).result()
            except Exception:
                logger.warning("Events did not reach the scheduler. Trying again.", exc_info=True)
                return
            self._sent += len(events)
            del self._queue[: len(events)]
