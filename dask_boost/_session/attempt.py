"""The client's end of one attempt, through which the steps run their tasks on its workers."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import queue
import time
import uuid
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from dask.typing import Key
from distributed import Client, Future, KilledWorker

from dask_boost import _config
from dask_boost._internals import dask_scheduling, dask_servers
from dask_boost._model.unseen import Unseen
from dask_boost._planning.choice import Choice
from dask_boost._planning.memory import MOST_GATHERED
from dask_boost._planning.plan import Plan
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol import rpc
from dask_boost._protocol.events import (
    Encoded,
    Event,
    PhaseFinished,
    PhaseStarted,
    Planned,
    Polled,
    Round,
    Snapshot,
)
from dask_boost._protocol.leases import (
    TASK_PREFIX,
    Demand,
    Interrupted,
    LossReason,
    LostWorker,
    PollResult,
    SpillLost,
    Unreachable,
    describe,
)
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session.connection import check_not_cancelled
from dask_boost._session.session import POLL_SECONDS, FitSession
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.task import WorkerTask, run_task
from dask_boost.errors import TrainingError

Spec = TypeVar("Spec")
T = TypeVar("T")

_PRIORITY = 1000
_GONE = (LossReason.LEFT, LossReason.RETIRED, LossReason.SILENT)
_DATA_IS_GONE = (
    "Some of the data is gone and cannot be computed again: it was scattered to a worker that has "
    "left, or its futures were cancelled. Read it from storage inside the graph, or scatter it "
    "with broadcast=True, and make a new matrix."
)


@dataclass(frozen=True)
class Terms:
    """What has been decided about an attempt before it begins."""

    demand: Demand = field(default_factory=Demand)
    choice: Choice | None = None
    """What an earlier attempt has chosen."""
    is_under_way: bool = False
    """Whether the fit has boosted, and so would rather go on with fewer workers than wait."""
    may_restart: bool = False
    """Whether another attempt could follow if this one loses a worker."""
    has_restarted: bool = False
    """Whether an earlier attempt of the fit was interrupted."""
    prefers_disk: bool = False
    """Whether ``storage="auto"`` is to mean disk, because a worker was killed for memory."""


class FinishedRound(NamedTuple):
    """When the client heard that so many rounds were done."""

    rounds: int
    time: float


class FitAttempt:
    """One run through the steps, on the workers that it is granted when it begins.

    While it waits for tasks it polls the scheduler, and raises ``Interrupted`` if a worker is lost.
    Afterwards it is the record of what happened.
    """

    def __init__(self, session: FitSession, terms: Terms) -> None:
        self.session, self.terms = session, terms
        self.id = uuid.uuid4().hex
        self.workers: list[WorkerResources] = []
        """In rank order."""
        self.possible_ranks: list[WorkerResources] = []
        """All that the fit could have trained on when this began, the largest first."""
        self.choice = terms.choice
        """How many workers the fit is to take, once a step has chosen."""
        self.lost: list[LostWorker] = []
        self.arrivals: frozenset[str] = frozenset()
        """The addresses of the workers that have become ready since it began."""
        self.phase = "loading"
        """The latest phase that has started."""
        self.seconds: dict[str, float] = {}
        """The wall time of each phase."""
        self.peaks: dict[str, dict[str, int]] = {}
        self.plan: Plan | None = None
        self.first_round: FinishedRound | None = None
        self.latest_round: FinishedRound | None = None
        self.unseen: dict[str, dict[str, Unseen]] = {}
        """What encoding has found, by the id of the matrix and the worker."""
        self._keeps_to_own_workers = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wait for workers, begin the attempt on them, and end it there on exit."""
        self.session.acquire(self.terms.demand)
        try:
            self._begin()
            while not self.workers:  # There are none, or those that it was granted have just left.
                if not self.possible_ranks:
                    self.session.wait_for_a_worker()
                self.session.acquire(self.terms.demand)
                self._begin()
            yield
        except Interrupted:
            self._end_attempt(interrupted=True)
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                self._end_attempt(interrupted=False)
            raise
        self._end_attempt(interrupted=False)

    @property
    def addresses(self) -> list[str]:
        return [worker.address for worker in self.workers]

    @property
    def has_gpus(self) -> bool:
        return any(worker.gpu for worker in self.workers)

    def adopt(self, choice: Choice) -> bool:
        """Record a choice, and return whether the attempt's workers will do for it.

        If so they get the rows that the chosen ones would, so it does not matter which were free.
        """
        self.choice, count = choice, len(self.workers)
        suits = Demand.for_choice(choice, None).suits
        if count == choice.count and all(map(suits, self.workers)):
            if count < choice.among:
                pairs = zip(self.workers, choice.like, strict=True)
                self.workers = [replace(worker, given_share=like.share) for worker, like in pairs]
            return True
        are_named = self.terms.demand.names is not None
        return are_named or (self.terms.is_under_way and choice.least <= count < choice.count)

    def ask_next_for(self, choice: Choice) -> None:
        """Have the attempt that follows this one ask for other workers."""
        self.choice = choice

    # Progress

    def poll(self) -> None:
        """Take the workers' events from the scheduler, and learn who has gone and come."""
        self._take(self.session.call(Call(BoostSchedulerPlugin.poll, self.session.fit_id)))

    def emit(self, event: Event | Snapshot) -> None:
        """Take an event from a worker or from a step, and pass it on to the fit."""
        if isinstance(event, Planned):
            self.plan = event.plan
        elif isinstance(event, Encoded):
            self.unseen.setdefault(event.matrix, {})[event.worker] = event.unseen
        elif isinstance(event, Round):
            self.latest_round = FinishedRound(event.number + 1, time.monotonic())
            self.first_round = self.first_round or self.latest_round
        self.session.emit(event)

    @contextlib.contextmanager
    def progress(self, phase: str, total: int, unit: str) -> Iterator[None]:
        """Start a progress bar, and finish it on exit. ``WorkerAttempt.advance`` moves it."""
        self.emit(PhaseStarted(phase, total, unit))
        yield
        self.emit(PhaseFinished())

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Count the time inside towards a phase of the report."""
        self.phase, start = phase, time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0) + time.monotonic() - start

    # Short calls

    def call_workers(self, call: Call[BoostWorkerPlugin, T]) -> dict[str, T]:
        """Make one call on every worker of the attempt, and return the results by address."""
        return self.session.call_each(dict.fromkeys(self.addresses, call))

    def call_claimed_workers(self, call: Call[BoostWorkerPlugin, T]) -> dict[str, T]:
        """Do as ``call_workers``, and include all others that the fit may use.

        Those may hold blocks, even while they boost for another fit.
        """
        replies = self.session.call(
            Call(BoostSchedulerPlugin.call_claimed_workers, self.session.fit_id, call)
        )
        return {worker: reply.result() for worker, reply in replies.items()}

    # Long work, as Dask tasks

    def run(
        self,
        phase: str,
        function: Callable[[WorkerAttempt, Spec], T],
        specs: Mapping[str, Spec],
        *,
        combine: Callable[[T, T], T] | None = None,
        task_name: str | None = None,
        after_poll: Callable[[], None] | None = None,
    ) -> list[T]:
        """Run ``function(worker_attempt, spec)`` on the worker of each spec. Returns the results.

        With ``combine``, neighbouring workers merge their results until few are left to return.
        Dask's dashboard shows the tasks under ``task_name``, or else under the phase.
        """
        self._check_for_losses(can_move=False)
        name = f"{TASK_PREFIX}{task_name or phase}-{uuid.uuid4().hex}"
        tasks = {w: WorkerTask(self.id, phase, function, spec) for w, spec in specs.items()}
        with dask_scheduling.in_our_span():
            futures = _submit_pinned(self.session.client, name, tasks, combine)
        return self._gather(futures, can_move=False, after_poll=after_poll)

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
                futures = self.session.client.get(graph, keys, workers=addresses, sync=False)
            else:
                futures = _submit_near_rows(self.session.client, graph, keys, places, workers)
        return self._gather(futures, can_move=True)

    def keep_off_other_workers(self) -> None:
        """Have ``compute`` use no worker that has joined since the attempt began."""
        self._keeps_to_own_workers = True

    def _begin(self) -> None:
        begin = Call(BoostSchedulerPlugin.begin_attempt, self.session.fit_id, self.id)
        self.workers, self.possible_ranks, self._keeps_to_own_workers = self.session.call(begin)

    def _gather(
        self,
        futures: Sequence[Future],
        *,
        can_move: bool,
        after_poll: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Return the results of tasks. ``can_move`` says that Dask may rerun them elsewhere."""

        async def gather() -> list[Any]:
            ask = functools.partial(self.session.client.gather, futures, asynchronous=True)
            return await rpc.retrying(self.session.client, ask, self.session.settings.timeout)

        try:
            self._wait_for_tasks(futures, can_move, after_poll)
            # A result can be lost with its worker too, so the polling goes on.
            loop = dask_servers.event_loop(self.session.client)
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

    def _wait_for_tasks(
        self, futures: Sequence[Future], can_move: bool, after_poll: Callable[[], None] | None
    ) -> None:
        """Wait until all have finished, or raise the error that is the real cause of a failure."""
        try:
            for future in self._as_completed(futures, can_move, after_poll):
                _raise_failures([future])
            return
        except Interrupted as error:
            interruption = error
        except _Cancelled:
            self.poll()
            if not can_move:
                raise
            raise TrainingError(f"{describe(self.lost)} {_DATA_IS_GONE}".lstrip()) from None
        # A rank that raises breaks its peers' connections, and their errors may come first. So
        # the attempt ends now, and not only on leaving `running`, for all tasks to have their say.
        self._end_attempt(interrupted=True)
        deadline = time.monotonic() + (0 if self.lost else self.session.settings.timeout)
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
        self,
        futures: Sequence[Future | concurrent.futures.Future[Any]],
        can_move: bool,
        after_poll: Callable[[], None] | None = None,
    ) -> Iterator[Any]:
        """Yield each future when it is done, and poll the scheduler in between."""
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        pending, next_poll = len(futures), time.monotonic() + POLL_SECONDS
        while pending:
            check_not_cancelled()
            with contextlib.suppress(queue.Empty):
                future = done.get(timeout=max(0, next_poll - time.monotonic()))
                pending -= 1
                yield future
            if pending and time.monotonic() >= next_poll:
                self.poll()
                self._check_for_losses(can_move)
                if after_poll:
                    after_poll()
                next_poll = time.monotonic() + POLL_SECONDS

    def _end_attempt(self, *, interrupted: bool) -> None:
        self._take(
            self.session.call(
                Call(BoostSchedulerPlugin.end_attempt, self.session.fit_id, interrupted)
            )
        )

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
            and self.terms.may_restart
            and len(self.lost) < len(self.workers)
            and all(worker.reason in _GONE for worker in self.lost)
        )
        if self.lost and not goes_on:
            raise Interrupted(describe(self.lost))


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
