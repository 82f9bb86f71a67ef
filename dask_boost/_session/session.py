"""A fit's lease on the workers, through which the client calls them and runs tasks on them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import os
import queue
import socket
import time
import uuid
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import psutil
import xgboost
from dask.typing import Key
from distributed import Client, Future, KilledWorker

from dask_boost import _config
from dask_boost._internals import dask_scheduling, dask_servers
from dask_boost._planning.devices import DeviceRequest
from dask_boost._planning.memory import MOST_GATHERED
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol import rpc
from dask_boost._protocol.events import (
    Event,
    Notice,
    PhaseFinished,
    PhaseStarted,
    Polled,
    Snapshot,
)
from dask_boost._protocol.leases import (
    TASK_PREFIX,
    Claim,
    Interrupted,
    LeaseRequest,
    LossReason,
    LostWorker,
    PollResult,
    SpillLost,
    Unreachable,
    WorkersChange,
    describe,
)
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._session.connection import check_not_cancelled
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.task import WorkerTask, run_task
from dask_boost.errors import TrainingError

Spec = TypeVar("Spec")
T = TypeVar("T")

in_client_callback = contextvars.ContextVar("in_client_callback", default=False)
"""Whether a fit is waiting for this thread, and so will not give up its workers."""
_POLL_SECONDS = 0.25
"""How often the scheduler is asked for events, and for lost workers, whose tasks would hang."""
_FIRST_NOTICE_SECONDS, _LATER_NOTICE_SECONDS = 3, 60
_PRIORITY = 1000
_GONE = (LossReason.LEFT, LossReason.RETIRED, LossReason.SILENT)
_DATA_IS_GONE = (
    "Some of the data is gone and cannot be computed again: it was scattered to a worker that has "
    "left, or its futures were cancelled. Read it from storage inside the graph, or scatter it "
    "with broadcast=True, and make a new matrix."
)


class FitSession:
    """The client's end of a lease, which it holds from ``acquire`` to ``release``.

    While it waits for tasks, it polls the scheduler. It passes the events to ``emit``, and raises
    ``Interrupted`` if a worker is lost.
    """

    def __init__(
        self,
        client: Client,
        claim: Claim,
        device: DeviceRequest,
        nthread: int | None,
        emit: Callable[[Event | Snapshot], None],
    ) -> None:
        self.client = client
        self.emit = emit
        self.fit_id = uuid.uuid4().hex
        self.timeout = _config.seconds("worker-timeout", least=2)
        self.ports = _config.worker_ports()
        self.is_cut_off = False
        """Whether a call has failed to reach the scheduler for all of ``timeout``."""
        self._call_numbers = itertools.count(1)
        tunes_process = _config.flag("tune-process")
        self._request = LeaseRequest(
            client.id,
            self.fit_id,
            _user(),
            xgboost.__version__,
            claim,
            device,
            nthread,
            self.timeout,
            tunes_process,
        )
        # These describe the latest attempt.
        self.attempt_id = ""
        self.workers: list[WorkerResources] = []
        self.lost: list[LostWorker] = []
        self.arrivals: frozenset[str] = frozenset()
        self.peaks: dict[str, dict[str, int]] = {}
        self._may_restart = self._keeps_to_own_workers = False
        self._is_released = False
        self.meanwhile: Callable[[], object] = lambda: None
        """Is called after each poll while tasks run."""
        self.next_workers: frozenset[str] | None = None
        """The names of the only workers that the next attempt is to use, if that is limited."""

    @property
    def claim(self) -> Claim:
        return self._request.claim

    def acquire(self) -> None:
        """Wait until no other fit holds what is claimed. A long wait is explained now and then."""
        next_notice = time.monotonic() + _FIRST_NOTICE_SECONDS
        while reason := self.call(Call(BoostSchedulerPlugin.acquire, self._request)):
            check_not_cancelled()
            if time.monotonic() >= next_notice:
                if in_client_callback.get():
                    raise TrainingError(
                        "A client callback has called for workers that its own fit holds. Add the "
                        "matrix to evals, or make this call in after_training."
                    )
                self.emit(Notice(reason))
                next_notice = time.monotonic() + _LATER_NOTICE_SECONDS

    def release(self) -> None:
        """Give up the lease, or the place in the queue. It is safe to call this more than once."""
        if self._is_released:
            return
        release = Call(BoostSchedulerPlugin.release, self.fit_id)
        try:
            self.call(release)
        except Exception:
            # The scheduler would not miss the client, whose stream is another connection.
            connection.call_soon(self.client, release, until_delivered=True)
        self._is_released = True

    @contextlib.contextmanager
    def attempt(self, *, may_restart: bool) -> Iterator[None]:
        """Begin an attempt on the workers that there are, and end it on exit.

        ``may_restart`` says whether another attempt could follow if this one loses a worker.
        """
        self.attempt_id, self.lost, self._may_restart = uuid.uuid4().hex, [], may_restart
        self.arrivals, only, self.next_workers = frozenset(), self.next_workers, None
        begin = BoostSchedulerPlugin.begin_attempt
        try:
            while not (begun := self.call(Call(begin, self.fit_id, self.attempt_id, only)))[0]:
                only = None
                self._wait_for_a_worker()
            self.workers, self._keeps_to_own_workers = begun
            yield
        except Interrupted as error:
            self._end_attempt(interrupted=not isinstance(error, WorkersChange))
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                self._end_attempt(interrupted=False)
            raise
        self._end_attempt(interrupted=False)

    @contextlib.contextmanager
    def progress(self, phase: str, total: int, unit: str) -> Iterator[None]:
        """Start a progress bar, and finish it on exit. ``BoostWorkerPlugin.advance`` moves it."""
        self.emit(PhaseStarted(phase, total, unit))
        yield
        self.emit(PhaseFinished())

    @property
    def has_gpus(self) -> bool:
        """Whether the latest attempt trains on GPUs."""
        return any(worker.gpu for worker in self.workers)

    def wait_for_replacements(self, seconds: float) -> None:
        """Wait up to so long for there to be as many workers as the latest attempt had."""
        wanted = max(1, len(self.workers))
        self.wait_until(lambda: len(self.possible_ranks()) >= wanted, seconds)

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait up to so long for a condition, between attempts."""
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            check_not_cancelled()
            time.sleep(_POLL_SECONDS)

    def possible_ranks(self) -> list[WorkerResources]:
        """Return the workers that an attempt would have if it began now."""
        return self.call(Call(BoostSchedulerPlugin.possible_ranks, self.fit_id))

    # Short calls

    def call(self, call: Call[BoostSchedulerPlugin, T]) -> T:
        """Make a call on the scheduler plugin."""
        cause = None
        if self.client.status == "running" and not self.is_cut_off:
            once = Call(BoostSchedulerPlugin.call_once, self.fit_id, next(self._call_numbers), call)
            try:
                return connection.call(self.client, once)
            except OSError as error:
                # Each further call would wait for Dask's connection timeout.
                self.is_cut_off, cause = True, error
        raise TrainingError("The client has lost its connection to the scheduler.") from cause

    def call_each(self, calls: Mapping[str, Call[BoostWorkerPlugin, T]]) -> dict[str, T]:
        """Make a call of its own on each of some workers, and return the results by address."""
        replies = self.call(Call(BoostSchedulerPlugin.call_each, calls)) if calls else {}
        return {worker: reply.result() for worker, reply in replies.items()}

    def call_workers(self, call: Call[BoostWorkerPlugin, T]) -> dict[str, T]:
        """Make one call on every worker of the attempt."""
        return self.call_each({worker.address: call for worker in self.workers})

    def call_claimed_workers(self, call: Call[BoostWorkerPlugin, T]) -> dict[str, T]:
        """Do as ``call_workers``, and include workers that have joined since the attempt began.

        Dask may have loaded partitions on those.
        """
        replies = self.call(Call(BoostSchedulerPlugin.call_claimed_workers, self.fit_id, call))
        return {worker: reply.result() for worker, reply in replies.items()}

    # Long work, as Dask tasks

    def run(
        self,
        phase: str,
        function: Callable[[BoostWorkerPlugin, Spec], T],
        specs: Mapping[str, Spec],
        *,
        combine: Callable[[T, T], T] | None = None,
        task_name: str | None = None,
    ) -> list[T]:
        """Run ``function(plugin, spec)`` on the worker of each spec, and return the results.

        With ``combine``, neighbouring workers merge their results until few are left to return.
        Dask's dashboard shows the tasks under ``task_name``, or else under the phase.
        """
        self._check_for_losses(can_move=False)
        futures = self.submit(phase, function, specs, combine=combine, task_name=task_name)
        return self._gather(futures, can_move=False)

    def submit(
        self,
        phase: str,
        function: Callable[[BoostWorkerPlugin, Spec], T],
        specs: Mapping[str, Spec],
        *,
        combine: Callable[[T, T], T] | None = None,
        task_name: str | None = None,
    ) -> list[Future]:
        """Start the tasks of ``run``. The caller has to release their futures."""
        name = f"{TASK_PREFIX}{task_name or phase}-{uuid.uuid4().hex}"
        tasks = {w: WorkerTask(self.attempt_id, phase, function, spec) for w, spec in specs.items()}
        with dask_scheduling.in_our_span():
            return _submit_pinned(self.client, name, tasks, combine)

    def compute(
        self,
        graph: Mapping[Key, Any],
        keys: list[Key],
        places: Mapping[Key, float],
        workers: Sequence[WorkerResources],
    ) -> list[Any]:
        """Compute keys of a graph on some workers. Dask may move tasks off one that leaves.

        ``places`` gives, for tasks with no dependencies, how far into the rows (0 to 1) each is.
        """
        with dask_scheduling.in_our_span():
            # Other workers may lack what it takes to read a GPU's data, or a GPU to read it onto.
            if self._keeps_to_own_workers or self.has_gpus or len(workers) < len(self.workers):
                addresses = [worker.address for worker in workers]
                futures = self.client.get(graph, keys, workers=addresses, sync=False)
            else:
                futures = _submit_near_rows(self.client, graph, keys, places, workers)
        return self._gather(futures, can_move=True)

    def keep_off_other_workers(self) -> None:
        """Have ``compute`` use no worker that has joined since the attempt began."""
        self._keeps_to_own_workers = True

    def _gather(self, futures: Sequence[Future], *, can_move: bool) -> list[Any]:
        async def gather() -> list[Any]:
            ask = functools.partial(self.client.gather, futures, asynchronous=True)
            return await rpc.retrying(self.client, ask, self.timeout)

        try:
            self._wait_for_tasks(futures, can_move)
            # A result can be lost with its worker too, so the polling goes on.
            loop = dask_servers.event_loop(self.client)
            gathering = asyncio.run_coroutine_threadsafe(gather(), loop)
            try:
                for _ in self._as_completed([gathering], can_move):
                    _raise_failures(futures)
                return gathering.result()
            finally:
                gathering.cancel()
        finally:
            # A traceback would keep the futures, and so their tasks, alive.
            for future in futures:
                future.release()

    def _wait_for_tasks(self, futures: Sequence[Future], can_move: bool) -> None:
        """Wait until all have finished, or raise the error that is the real cause of a failure."""
        try:
            for future in self._as_completed(futures, can_move):
                _raise_failures([future])
            return
        except Interrupted as error:
            interruption = error
        except _Cancelled:
            self._poll()
            if not can_move:
                raise
            raise TrainingError(f"{describe(self.lost)} {_DATA_IS_GONE}".lstrip()) from None
        # A rank that raises breaks its peers' connections, and their errors may come first.
        self._end_attempt(interrupted=True)
        deadline = time.monotonic() + (0 if self.lost else self.timeout)
        while not all(future.done() for future in futures) and time.monotonic() < deadline:
            time.sleep(0.02)
        for future in futures:
            try:
                _raise_failures([future])
            except (SpillLost, Unreachable) as error:
                if not getattr(interruption, "is_lasting", False):
                    interruption = error
            except (Interrupted, _Cancelled):
                pass
        raise interruption

    def _as_completed(
        self, futures: Sequence[Future | concurrent.futures.Future[Any]], can_move: bool
    ) -> Iterator[Any]:
        """Yield each future when it is done, and poll the scheduler in between."""
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        pending, next_poll = len(futures), time.monotonic() + _POLL_SECONDS
        while pending:
            check_not_cancelled()
            with contextlib.suppress(queue.Empty):
                future = done.get(timeout=max(0, next_poll - time.monotonic()))
                pending -= 1
                yield future
            if pending and time.monotonic() >= next_poll:
                self._poll()
                self._check_for_losses(can_move)
                self.meanwhile()
                next_poll = time.monotonic() + _POLL_SECONDS

    def _poll(self) -> None:
        self._take(self.call(Call(BoostSchedulerPlugin.poll, self.fit_id)))

    def _end_attempt(self, *, interrupted: bool) -> None:
        self._take(self.call(Call(BoostSchedulerPlugin.end_attempt, self.fit_id, interrupted)))

    def _take(self, result: PollResult) -> None:
        self.lost, self.peaks, self.arrivals = result.lost, result.peaks, result.arrivals
        for event in result.events:
            self.emit(event)
        self.emit(Polled())

    def _check_for_losses(self, can_move: bool) -> None:
        """Raise ``Interrupted`` if a worker is lost.

        Tasks that Dask can move are left to finish first, as the next attempt uses what they load.
        """
        goes_on = (
            can_move
            and self._may_restart
            and len(self.lost) < len(self.workers)
            and all(worker.reason in _GONE for worker in self.lost)
        )
        if self.lost and not goes_on:
            raise Interrupted(describe(self.lost))

    def _wait_for_a_worker(self) -> None:
        if claimed := self.claim.workers:
            self.wait_for_replacements(_config.seconds("wait-for-replacement"))
            if not self.call(Call(BoostSchedulerPlugin.available_workers, self.fit_id)):
                raise TrainingError(
                    f"None of the matrix's workers, {sorted(claimed)}, is in the cluster any "
                    "more. Make a new matrix on others."
                )
            return
        seconds = _config.seconds("wait-for-workers")
        self.emit(Notice(f"The cluster has no workers. Waiting up to {seconds:g} s for one."))
        # Unlike `wait_for_workers`, a task also makes an adaptive cluster grow.
        task = self.client.submit(int, key=f"{TASK_PREFIX}wait-{uuid.uuid4().hex}")
        deadline = time.monotonic() + seconds
        try:
            while not task.done():
                check_not_cancelled()
                if time.monotonic() > deadline:
                    raise TrainingError(
                        f"The cluster had no workers for {seconds:g} s. Start some, or raise "
                        "boost.wait-for-workers."
                    )
                time.sleep(0.05)
        finally:
            task.release()


def _user() -> str:
    """Describe this process for someone whose fit is waiting for its."""
    return f"{psutil.Process().username()} on {socket.gethostname()} (process {os.getpid()})"


class _Cancelled(TrainingError):
    """Dask has cancelled a task of the fit."""


def _raise_failures(futures: Sequence[Future]) -> None:
    for future in futures:
        if future.status == "cancelled":
            raise _Cancelled("Dask cancelled the fit's tasks. Was the cluster restarted?")
        if future.status == "error":
            try:
                future.result()
            except KilledWorker as error:
                raise Interrupted(f"Workers keep dying while they run {error.task}.") from None


def _submit_pinned(
    client: Client,
    name: str,
    tasks: Mapping[str, WorkerTask[Any, T]],
    combine: Callable[[T, T], T] | None,
) -> list[Future]:
    """Submit each task to its worker, and with ``combine`` a tree of tasks that merge results."""
    numbers, addresses = itertools.count(), list(tasks)

    def submit(address: str, *call: Any) -> Future:
        key = (name, next(numbers))
        return client.submit(*call, key=key, workers=[address], retries=0, priority=_PRIORITY)

    # The cuts of wide data are large, and Dask's advice on that is no use to the caller.
    with _config.temporarily({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        futures = [submit(address, run_task, task) for address, task in tasks.items()]
    while combine and len(futures) > MOST_GATHERED:
        futures = [
            submit(addresses[i], functools.reduce, combine, futures[i : i + 2])
            for i in range(0, len(futures), 2)
        ]
        addresses = addresses[::2]
    return futures


def _submit_near_rows(
    client: Client,
    graph: Mapping[Key, Any],
    keys: list[Key],
    places: Mapping[Key, float],
    workers: Sequence[WorkerResources],
) -> list[Future]:
    """Submit a graph, with each task of ``places`` on the worker likely to train on its rows.

    Dask moves such a task if that worker is busy or gone.
    """
    edges = list(itertools.accumulate(worker.share for worker in workers))
    by_worker: defaultdict[str, dict[Key, Any]] = defaultdict(dict)
    for key, place in places.items():
        by_worker[workers[bisect(edges, place * edges[-1])].address][key] = graph[key]
    placed: list[Future] = []
    try:
        for address, tasks in by_worker.items():
            placed += client.get(
                tasks, list(tasks), workers=[address], allow_other_workers=True, sync=False
            )
        rest = {key: task for key, task in graph.items() if key not in places}
        return client.get(rest, keys, sync=False)
    finally:
        for future in placed:
            future.release()
