"""A fit's hold on the workers, through which the client runs things there and waits for them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import queue
import time
import uuid
import warnings
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Client, Future, KilledWorker

from dask_boost import _config
from dask_boost._client import connection
from dask_boost._client.connection import check_not_cancelled
from dask_boost._planning.devices import DeviceRequest
from dask_boost._planning.memory import MOST_GATHERED
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol import rpc
from dask_boost._protocol.events import Completed, Notice, Started
from dask_boost._protocol.leases import (
    TASK_PREFIX,
    Claim,
    Interrupted,
    LossReason,
    LostWorker,
    told,
)
from dask_boost._scheduler.plugin import News
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.task import Stage, run_stage
from dask_boost.errors import TrainingError

_NEWS_SECONDS = 0.25
"""How often the scheduler is asked for events, and for lost workers, whose tasks would hang."""
_DATA_IS_GONE = (
    "Some of the data is gone and cannot be computed again: it was scattered to a worker that has "
    "left, or its futures were cancelled. Read it from storage inside the graph, or scatter it "
    "with broadcast=True, and make a new matrix."
)
_PRIORITY = 1000


class FitSession:
    """Entering waits until no other fit holds any of what is claimed."""

    def __init__(
        self,
        client: Client,
        claim: Claim,
        device_request: DeviceRequest,
        nthread: int | None,
        tell: Callable[[Any], None],
    ) -> None:
        """``tell`` is given each event, and None whenever the scheduler has been asked for more."""
        self.tell = tell
        self.client = client
        self.turn = uuid.uuid4().hex
        self.timeout = _config.seconds("worker-timeout", least=2)
        self.is_cut_off = False
        # These describe the latest attempt.
        self.id = ""
        self.workers: list[WorkerResources] = []
        self.losses: list[LostWorker] = []
        self.peaks: dict[str, dict[str, int]] = {}
        self._claim, self._device_request = claim, device_request
        self._nthread = nthread
        self._will_restart = False

    def __enter__(self) -> FitSession:
        with contextlib.ExitStack() as cleanup:
            cleanup.push(self)
            while not self.call(
                "acquire",
                self.client.id,
                self.turn,
                self._claim,
                self._device_request,
                self.timeout,
            ):
                check_not_cancelled()
            cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        # If the scheduler is out of reach, it releases the lease when it misses the client.
        with contextlib.suppress(Exception):
            self.call("release", self.turn)

    @contextlib.contextmanager
    def attempt(self, *, will_restart: bool) -> Iterator[None]:
        """Workers refuse the work of any attempt but the latest."""
        self.id, self.losses, self._will_restart = uuid.uuid4().hex, [], will_restart
        try:
            while not (workers := self.call("begin", self.turn, self.id, self._nthread)):
                self._wait_for_a_worker()
            self.workers = workers
            yield
        except Interrupted:
            self._end(interrupted=True)
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                self._end(interrupted=False)
            raise
        self._end(interrupted=False)

    @contextlib.contextmanager
    def step(self, phase: str, total: int, unit: str) -> Iterator[None]:
        """Work that the workers count off, with ``BoostWorkerPlugin.advance``."""
        self.tell(Started(phase, total, unit))
        yield
        self.tell(Completed())

    @property
    def has_gpus(self) -> bool:
        return any(worker.gpu for worker in self.workers)

    def wait_for_replacements(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        wanted = max(1, len(self.workers))
        while len(self.call("ranks", self.turn)) < wanted and time.monotonic() < deadline:
            check_not_cancelled()
            time.sleep(_NEWS_SECONDS)

    def call(self, method: str, *args: Any) -> Any:
        """Call the scheduler plugin."""
        cause = None
        if self.client.status == "running" and not self.is_cut_off:
            try:
                return connection.call(self.client, method, *args)
            except OSError as error:
                # Each further call would wait for Dask's connection timeout.
                self.is_cut_off, cause = True, error
        raise TrainingError("The client has lost its connection to the scheduler.") from cause

    def ask(self, *call: Any) -> dict[str, Any]:
        """Call a method on the agent of each leased worker."""
        return self.ask_each({worker.address: call for worker in self.workers})

    def ask_each(self, calls: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        return rpc.results(self.call("ask", calls)) if calls else {}

    def ask_all(self, *call: Any) -> dict[str, Any]:
        """Also on the claimed workers that have joined since the attempt began."""
        return rpc.results(self.call("ask_all", self.turn, *call))

    def run(
        self,
        phase: str,
        function: Callable[[BoostWorkerPlugin, Any], Any],
        jobs: Mapping[str, Any],
        combine: Callable[[Any, Any], Any] | None = None,
    ) -> list[Any]:
        """Run ``function(agent, job)`` as a task on the worker that each job is for."""
        self._check_losses(can_move=False)
        threads = {worker.address: worker.nthread for worker in self.workers}
        stages = {a: Stage(self.id, phase, threads[a], function, job) for a, job in jobs.items()}
        return self._results(submit_stages(self.client, phase, stages, combine), can_move=False)

    def compute(
        self, graph: Mapping[Key, Any], keys: list[Key], places: Mapping[Key, float]
    ) -> list[Any]:
        """Dask moves these tasks off a worker that leaves, so their work need not be lost."""
        # Other workers may lack what it takes to read a GPU's data, or a GPU to read it onto.
        if self._claim.workers or self.has_gpus:
            workers = [worker.address for worker in self.workers]
            futures = self.client.get(graph, keys, workers=workers, sync=False)
        else:
            futures = near_their_rows(self.client, graph, keys, places, self.workers)
        return self._results(futures, can_move=True)

    def _results(self, futures: Sequence[Future], *, can_move: bool) -> list[Any]:
        async def gather() -> list[Any]:
            return await self.client.gather(futures, asynchronous=True)

        loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        try:
            self._wait_for_tasks(futures, can_move)
            # A result can be lost with its worker too.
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
        try:
            for future in self._as_completed(futures, can_move):
                _raise_failures([future])
            return
        except Interrupted as error:
            interruption = error
        except _Cancelled:
            self._take(self.call("news", self.turn))
            if not can_move:
                raise
            raise TrainingError(f"{told(self.losses)} {_DATA_IS_GONE}".lstrip()) from None
        # A rank that raises breaks its peers' connections, and their errors may come first.
        self._end(interrupted=True)
        deadline = time.monotonic() + (0 if self.losses else self.timeout)
        while not all(future.done() for future in futures) and time.monotonic() < deadline:
            time.sleep(0.02)
        for future in futures:
            with contextlib.suppress(Interrupted, _Cancelled):
                _raise_failures([future])
        raise interruption

    def _as_completed(
        self, futures: Sequence[Future | concurrent.futures.Future[Any]], can_move: bool
    ) -> Iterator[Any]:
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        pending, next_news = len(futures), time.monotonic() + _NEWS_SECONDS
        while pending:
            check_not_cancelled()
            with contextlib.suppress(queue.Empty):
                future = done.get(timeout=max(0, next_news - time.monotonic()))
                pending -= 1
                yield future
            if pending and time.monotonic() >= next_news:
                self._take(self.call("news", self.turn))
                self._check_losses(can_move)
                next_news = time.monotonic() + _NEWS_SECONDS

    def _take(self, news: News) -> None:
        self.losses, self.peaks = news.losses, news.peaks
        for event in [*news.events, None]:
            self.tell(event)

    def _check_losses(self, can_move: bool) -> None:
        goes_on = (
            can_move
            and self._will_restart
            and len(self.losses) < len(self.workers)
            and all(loss.reason in (LossReason.LEFT, LossReason.SILENT) for loss in self.losses)
        )
        if self.losses and not goes_on:
            raise Interrupted(told(self.losses))

    def _end(self, *, interrupted: bool) -> None:
        self._take(self.call("end", self.turn, interrupted))

    def _wait_for_a_worker(self) -> None:
        if self._claim.workers:
            self.wait_for_replacements(_config.seconds("wait-for-replacement"))
            if not self.call("workers", self.turn):
                raise TrainingError(
                    f"None of the matrix's workers, {sorted(self._claim.workers)}, is in the "
                    "cluster any more. Make a new matrix on others."
                )
            return
        seconds = _config.seconds("wait-for-workers")
        self.tell(Notice(f"The cluster has no workers. Waiting up to {seconds:g} s for one."))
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


class _Cancelled(TrainingError):
    pass


def _raise_failures(futures: Sequence[Future]) -> None:
    for future in futures:
        if future.status == "cancelled":
            raise _Cancelled("Dask cancelled the fit's tasks. Was the cluster restarted?")
        if future.status == "error":
            try:
                future.result()
            except KilledWorker as error:
                raise Interrupted(f"Workers keep dying while they run {error.task}.") from None


def submit_stages(
    client: Client, phase: str, by_worker: Mapping[str, Stage], combine: Callable[..., Any] | None
) -> list[Future]:
    """With ``combine``, neighbours join their results in a tree, so that the client gets few."""
    # Dask's dashboard would take "boosting" for a hash, and leave it out of the name.
    name = f"{TASK_PREFIX}{phase.replace('boosting', 'training')}-{uuid.uuid4().hex}"
    numbers, addresses = itertools.count(), list(by_worker)

    def submit(address: str, *call: Any) -> Future:
        key = (name, next(numbers))
        return client.submit(*call, key=key, workers=[address], retries=0, priority=_PRIORITY)

    with warnings.catch_warnings():
        # The cuts of wide data are large, and Dask's advice on that is no use to the caller.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = [submit(address, run_stage, stage) for address, stage in by_worker.items()]
    while combine and len(futures) > MOST_GATHERED:
        futures = [
            submit(addresses[i], functools.reduce, combine, futures[i : i + 2])
            for i in range(0, len(futures), 2)
        ]
        addresses = addresses[::2]
    return futures


def near_their_rows(
    client: Client,
    graph: Mapping[Key, Any],
    keys: list[Key],
    places: Mapping[Key, float],
    workers: Sequence[WorkerResources],
) -> list[Future]:
    """``places`` says, of tasks that need no others, how far into a matrix their rows are.

    Each goes to the worker that is likely to train on those rows, unless it is busy or gone.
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
