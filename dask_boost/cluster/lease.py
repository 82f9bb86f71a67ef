"""A fit's hold on the workers, through which the client runs things there and waits for them."""

from __future__ import annotations

import contextlib
import queue
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Client, Future

from dask_boost import config
from dask_boost.cluster import connection
from dask_boost.cluster.agent import Agent
from dask_boost.cluster.failures import is_consequence
from dask_boost.cluster.stage import Stage, run_stage
from dask_boost.errors import TrainingError
from dask_boost.planning.resources import Allotment

_CHECK_SECONDS = 0.5
"""How often the scheduler is asked about lost workers, whose tasks would wait for ever."""
_CAUSE_SECONDS = 5
"""How long a failure that merely follows from another waits for its cause to arrive."""
_PRIORITY = 1000


class Lease:
    """Fits take turns: entering waits until no other fit holds the workers."""

    def __init__(self, client: Client, nthread: int | None = None) -> None:
        self.client = client
        self.id = uuid.uuid4().hex
        self.workers: list[Allotment] = []
        self.topic = f"dask-boost-{client.id}"
        self.on_event: Callable[[dict[str, Any]], None] = lambda event: None
        self._nthread = nthread
        self._inbox: queue.SimpleQueue[Future | dict[str, Any]] = queue.SimpleQueue()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Lease:
        connection.register(self.client)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            while not self.workers:
                granted = self.call("acquire", self.client.id, self.id, self._nthread)
                if granted == []:
                    self._wait_for_a_worker()
                self.workers = granted or []
            self.client.subscribe_topic(self.topic, self._receive)
            cleanup.callback(self.client.unsubscribe_topic, self.topic)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def call(self, method: str, *args: Any) -> Any:
        """Call the scheduler plugin."""
        try:
            return connection.call(self.client, method, *args)
        except OSError as error:
            raise TrainingError(f"A connection within the cluster broke: {error}") from error

    def ask(self, *call: Any) -> dict[str, Any]:
        """Call a method on the agent of each leased worker."""
        return self.call("ask", {worker.address: call for worker in self.workers})

    def run(
        self, phase: str, function: Callable[[Agent, Any], Any], jobs: Mapping[str, Any]
    ) -> list[Any]:
        """Run ``function(agent, job)`` as a task on the worker that each job is for."""
        run_id = uuid.uuid4().hex
        threads = {worker.address: worker.nthread for worker in self.workers}
        with warnings.catch_warnings():
            # The cuts of wide data are large, and Dask's advice on that is no use to the caller.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = [
                self.client.submit(
                    run_stage,
                    Stage(self.id, phase, threads[address], function, job),
                    key=(f"boost-{phase}-{run_id}", i),
                    workers=[address],
                    retries=0,
                    priority=_PRIORITY,
                )
                for i, (address, job) in enumerate(jobs.items())
            ]
        return self._wait(futures)

    def compute(self, graph: Mapping[Key, Any], keys: list[Key]) -> list[Any]:
        return self._wait(self.client.get(graph, keys, sync=False))

    def _wait(self, futures: Sequence[Future]) -> list[Any]:
        try:
            self._watch(futures)
            return self.client.gather(futures)
        finally:
            # A traceback would keep the futures, and so their tasks, alive.
            for future in futures:
                future.release()

    def _watch(self, futures: Sequence[Future]) -> None:
        pending = {future.key for future in futures}
        for future in futures:
            future.add_done_callback(self._inbox.put)
        consequence: BaseException | None = None
        deadline, next_check = float("inf"), time.monotonic() + _CHECK_SECONDS
        while pending and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                item = self._inbox.get(timeout=_CHECK_SECONDS)
                if isinstance(item, dict):
                    self.on_event(item)
                elif item.key in pending:
                    pending.remove(item.key)
                    try:
                        if item.status != "finished":
                            item.result()
                    except Exception as error:
                        if not is_consequence(error):
                            raise
                        consequence = consequence or error
                        deadline = min(deadline, time.monotonic() + _CAUSE_SECONDS)
            if time.monotonic() >= next_check:
                self._check_workers()
                next_check = time.monotonic() + _CHECK_SECONDS
        if consequence:
            self._check_workers()
            raise TrainingError(
                f"The workers lost touch with each other: {consequence}"
            ) from consequence

    def _check_workers(self) -> None:
        if lost := self.call("lost", self.id):
            raise TrainingError(
                f"Worker {', '.join(lost)} left the cluster during the fit. Its log tells why; "
                "train again once the cluster is stable."
            )

    def _receive(self, event: tuple[float, dict[str, Any]]) -> None:
        if event[1]["lease"] == self.id:
            self._inbox.put(event[1])

    def _wait_for_a_worker(self) -> None:
        seconds = config.seconds("wait-for-workers")
        try:
            # Unlike `wait_for_workers`, a task also makes an adaptive cluster grow.
            self.client.submit(int, key=f"boost-wait-{uuid.uuid4().hex}").result(seconds)
        except TimeoutError:
            raise TrainingError(
                f"The cluster had no workers for {seconds:g} s. Start some, or raise "
                "boost.wait-for-workers."
            ) from None

    def _release(self) -> None:
        # If the scheduler is out of reach, it releases the lease when it misses the client.
        if self.client.status == "running":
            with contextlib.suppress(Exception):
                self.call("release", self.id)
