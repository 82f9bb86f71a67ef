"""How a ``FitAttempt`` waits for tasks, and what it raises. It blocks, so it runs in a thread."""

import asyncio
import time

import pytest

from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.leases import Claim, Interrupted
from dask_boost._session.attempt import FitAttempt, Terms
from dask_boost._session.session import FitSession
from tests.one_loop import gen_cluster, leases, plugin_of, until


def run_on_workers(client, function, emit=id):
    session = FitSession(client, Claim(None, frozenset()), DeviceRequest(None), None, emit)
    try:
        attempt = FitAttempt(session, Terms())
        with attempt.running():
            return attempt.run("boosting", function, dict.fromkeys(attempt.addresses))
    finally:
        session.release()


def wait_for_the_end(attempt, spec):
    assert attempt.ended.wait(20)
    raise Interrupted("The attempt has ended.")


@gen_cluster()
async def test_the_real_cause_is_raised_although_a_peers_interruption_comes_first(c, s, a, b):
    def task(attempt, spec):
        if attempt.worker.name == 0:
            time.sleep(0.05)  # So that the other task has started.
            raise Interrupted("Worker 0 lost a peer.")
        assert attempt.ended.wait(20)
        raise KeyError("the real cause")

    with pytest.raises(KeyError, match="the real cause"):
        await asyncio.to_thread(run_on_workers, c, task)
    assert leases(s) == {}


@gen_cluster()
async def test_a_lost_worker_ends_the_wait_and_stops_the_other_tasks(c, s, a, b):
    running = asyncio.create_task(asyncio.to_thread(run_on_workers, c, wait_for_the_end))
    await until(lambda: a.state.executing and b.state.executing)
    await a.close()
    with pytest.raises(Interrupted):
        await running
    assert leases(s) == {}
    assert not plugin_of(b).task_lock.locked()


@gen_cluster()
async def test_an_error_on_the_client_releases_the_workers(c, s, a, b):
    def emit(event):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await asyncio.to_thread(run_on_workers, c, wait_for_the_end, emit)
    assert leases(s) == {}
    assert [plugin_of(worker).debug_state()["attempt"] for worker in (a, b)] == [None, None]
