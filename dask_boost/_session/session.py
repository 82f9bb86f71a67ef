"""A fit's lease on the workers, through which the client calls the scheduler and them."""

from __future__ import annotations

import contextvars
import itertools
import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import psutil
import xgboost
from distributed import Client

from dask_boost import _config
from dask_boost._planning.devices import DeviceRequest
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.events import (
    Event,
    Polled,
    Snapshot,
    Waiting,
)
from dask_boost._protocol.leases import (
    TASK_PREFIX,
    Claim,
    Demand,
    FitSettings,
    LeaseRequest,
)
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin, SchedulerCall
from dask_boost._session import connection
from dask_boost._session.connection import check_not_cancelled
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import TrainingError

T = TypeVar("T")

calling_fit = contextvars.ContextVar[str | None]("calling_fit", default=None)
"""The id of the fit whose client callbacks this thread runs, if any."""
POLL_SECONDS = 0.25
"""How often the scheduler is asked for events, and for lost workers, whose tasks would hang."""
_FIRST_NOTICE_SECONDS, _LATER_NOTICE_SECONDS = 3, 60


class FitSession:
    """The client's end of a lease, which it holds from ``acquire`` to ``release``.

    All of the fit's events are passed to ``emit``.
    """

    def __init__(
        self,
        client: Client,
        claim: Claim,
        device: DeviceRequest,
        nthread: int | None,
        emit: Callable[[Event | Snapshot], None],
    ) -> None:
        self.client, self.claim, self.emit = client, claim, emit
        self.fit_id = uuid.uuid4().hex
        self.settings = FitSettings.from_config()
        self.is_cut_off = False
        """Whether a call has failed to reach the scheduler for all of ``boost.worker-timeout``."""
        self.holds_matrices = False
        """Whether no other fit can be reading, moving or binning the rows of its matrices."""
        self._call_numbers = itertools.count(1)
        self._request = LeaseRequest(
            client.id,
            self.fit_id,
            _user(),
            xgboost.__version__,
            claim,
            device,
            nthread,
            self.settings,
            calling_fit.get(),
        )
        self._is_released = False

    def acquire(self, demand: Demand) -> None:
        """Give up any workers, and wait for these and the matrices. A long wait is logged."""
        self.holds_matrices = False
        first_notice = next_notice = time.monotonic() + _FIRST_NOTICE_SECONDS
        queued = self.call(Call(BoostSchedulerPlugin.acquire, self._request, demand))
        while queued:
            check_not_cancelled()
            is_due = queued.for_log and time.monotonic() >= next_notice
            if queued.is_only_behind_caller and time.monotonic() >= first_notice:
                raise TrainingError(
                    "A client callback has called for workers that its own fit holds. Add the "
                    "matrix to evals, or make this call in after_training."
                )
            self.emit(Waiting(queued.for_dashboard, queued.for_log if is_due else None))
            if is_due:
                next_notice = time.monotonic() + _LATER_NOTICE_SECONDS
            queued = self.call(Call(BoostSchedulerPlugin.acquire, self._request))
        self.holds_matrices = True
        self.emit(Waiting(None))

    def narrow(self, matrices: Sequence[str]) -> None:
        """Keep only the attempt's workers, and on them these matrices. Other fits may then begin.

        From here on those may change the matrices, which this one must leave alone.
        """
        self.holds_matrices, keeps_claim = False, self.settings.uses_all_workers
        narrow = BoostSchedulerPlugin.narrow
        self.call(Call(narrow, self.fit_id, matrices, keeps_claim=keeps_claim))

    def announce_wait(self, text: str) -> None:
        """Log what the fit waits for, and show that until its next attempt has its workers."""
        self.emit(Waiting(text, logged=text))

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

    # Short calls

    def call(self, call: SchedulerCall[T]) -> T:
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

    # The workers that there are

    def possible_ranks(self) -> list[WorkerResources]:
        """Return the workers that the fit could train on, whether or not they are free."""
        return self.call(Call(BoostSchedulerPlugin.possible_ranks, self.fit_id))

    def available_workers(self) -> list[WorkerResources]:
        """Do as ``possible_ranks``, and include those that lack the fit's device."""
        return self.call(Call(BoostSchedulerPlugin.available_workers, self.fit_id))

    def wait_for_ranks(self, count: int, seconds: float) -> None:
        """Wait up to so long for there to be so many ``possible_ranks``."""
        self.wait_until(lambda: len(self.possible_ranks()) >= count, seconds)

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait up to so long for a condition, between attempts."""
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            check_not_cancelled()
            time.sleep(POLL_SECONDS)
            self.emit(Polled())

    def wait_for_a_worker(self) -> None:
        """Wait until the fit has any worker to use, or raise."""
        if self.claim.workers:
            self.wait_for_ranks(1, _config.seconds("wait-for-replacement"))
            if not self.available_workers():
                raise TrainingError(
                    f"None of the matrix's workers, {sorted(self.claim.workers)}, is in the "
                    "cluster any more. Make a new matrix on others."
                )
            return
        seconds = _config.seconds("wait-for-workers")
        self.announce_wait(f"The cluster has no workers. Waiting up to {seconds:g} s for one.")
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
                self.emit(Polled())
        finally:
            task.release()


def _user() -> str:
    """Describe this process for someone whose fit is waiting for its."""
    return f"{psutil.Process().username()} on {socket.gethostname()} (process {os.getpid()})"
