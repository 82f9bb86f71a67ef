"""Holds a worker at some point of a fit, and does something to it there."""

import asyncio
import os
import signal
import time
from typing import get_args

from distributed import Status
from xgboost import collective
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import _fault_points
from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.leases import Claim
from dask_boost._session import connection
from dask_boost._session.attempt import FitAttempt, Terms
from dask_boost._session.session import FitSession
from tests.support import in_background, wait_until

QUERY_POINTS = ("partitioning-queries", "sorting-queries")
_OCCASIONAL = (*QUERY_POINTS, "drawing", "saving")
PHASES = [point for point in get_args(_fault_points.FaultPoint) if point not in _OCCASIONAL]
"""The points that every fit on two workers passes."""
HELD_ROUND = 6
NO_REPLACEMENT = {"boost.wait-for-replacement": "0s"}
IMPATIENT = {"boost.worker-timeout": "2s"}


def refill(client, count):
    """A retired worker takes its Nanny along, and the cluster does not make up for it."""
    cluster = client.cluster

    def is_full():
        for name, nanny in list(cluster.workers.items()):
            if nanny.status in (Status.closing_gracefully, Status.closing, Status.closed):
                cluster.worker_spec.pop(name, None)  # The cluster may be dropping it too.
                cluster.workers.pop(name, None)
        cluster.scale(count)
        return len(client.nthreads()) == count

    wait_until(is_full)


def in_rank_order(client):
    """The workers' addresses as the next fit will have them, from an attempt that does nothing."""
    connection.register_plugin(client)
    session = FitSession(client, Claim(None, frozenset()), DeviceRequest(None), None, id)
    attempt = FitAttempt(session, Terms())
    with attempt.running():
        pass
    session.release()
    return attempt.addresses


class Trap:
    """Holds the worker that will be rank ``number`` when it first gets to a fault point."""

    def __init__(self, client, directory, phase, number=0, address=None):
        self.client, self.address = client, address or in_rank_order(client)[number]
        self._reached, self._released = directory / "reached", directory / "released"
        self.pid = self.run(_set_trap, phase, number, self._reached, self._released)

    def run(self, function, *args):
        return self.client.run(function, *args, workers=[self.address])[self.address]

    def train(self, manner, *args, **options):
        """Train, and call ``manner(self)`` once the worker is held."""
        fitting = in_background(dask_boost.train, self.client, *args, **options)
        try:
            wait_until(lambda: self._reached.exists() or fitting.done(), seconds=60)
            assert self._reached.exists(), f"never held: {fitting.exception()!r}"
            manner(self)
        finally:
            self.release()
        return fitting.result()

    def wait_until_held(self):
        wait_until(self._reached.exists, seconds=60)

    def release(self):
        self._released.touch()

    def wait_until_retiring(self):
        """A rank is asked to stop. At other times the worker goes without waiting for its task."""

        def is_asked(dask_worker):
            attempt = dask_worker.plugins["dask-boost"]._attempt
            return attempt is not None and attempt.is_asked_to_stop

        def is_retiring():
            answers = self.client.run(is_asked, on_error="ignore")
            return answers.get(self.address, True)

        wait_until(is_retiring)

    def wait_until_gone(self):
        wait_until(lambda: self.address not in self.client.nthreads())


def _set_trap(point, number, reached, released, dask_worker):
    loop = asyncio.get_running_loop()

    def hold(epoch):
        # Several threads may load at once, and only the first of them is held.
        if epoch in (None, HELD_ROUND) and _fault_points.hooks.pop(point, None):
            assert point not in ("boosting", "leaving") or collective.get_rank() == number
            if point == "boosting":  # Rounds are so quick that the first snapshot may be unsent.
                sending = dask_worker.plugins["dask-boost"]._attempt.events.flush()
                asyncio.run_coroutine_threadsafe(sending, loop).result()
            reached.touch()
            wait_until(released.exists, seconds=60)

    _fault_points.hooks[point] = hold
    return os.getpid()


def kill(trap):
    os.kill(trap.pid, signal.SIGKILL)


def kill_all(trap):
    for pid in trap.client.run(os.getpid).values():
        os.kill(pid, signal.SIGKILL)


def kill_for_good(trap):
    """Its Nanny starts no other."""
    cluster = trap.client.cluster
    (nanny,) = (own for own in cluster.workers.values() if own.worker_address == trap.address)
    nanny.status = Status.closing_gracefully
    kill(trap)
    trap.wait_until_gone()


def freeze(trap):
    os.kill(trap.pid, signal.SIGSTOP)


def retire(trap):
    in_background(trap.client.retire_workers, [trap.address])
    trap.wait_until_retiring()


def close(trap):
    """As ``--lifetime`` with ``--lifetime-restart`` does."""
    trap.run(lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close_gracefully, True))
    trap.wait_until_retiring()


def set_paused(paused, dask_worker):
    # The memory monitor would undo it.
    dask_worker.memory_manager.memory_pause_fraction = False if paused else 0.8
    dask_worker.status = Status.paused if paused else Status.running


class At(TrainingCallback):
    """Calls ``action`` on one worker after some rounds. A file makes that once for each."""

    def __init__(self, directory, epochs, number, action):
        self.directory, self.epochs, self.number, self.action = directory, epochs, number, action

    def after_iteration(self, model, epoch, evals_log):
        mark = self.directory / f"at-{epoch}"
        if epoch in self.epochs and collective.get_rank() == self.number and not mark.exists():
            mark.touch()
            self.action()
        return False


class Paced(TrainingCallback):
    """Makes rounds slow enough that a short fit has several snapshots."""

    def __init__(self, seconds):
        self.seconds = seconds

    def before_iteration(self, model, epoch, evals_log):
        time.sleep(self.seconds)
        return False


def die():
    os.kill(os.getpid(), signal.SIGKILL)
