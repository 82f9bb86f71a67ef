"""The orders in which calls, events and departures can reach the scheduler plugin."""

import asyncio
import threading

import pytest
from distributed import Client, Status, Worker

from dask_boost import TrainingError
from dask_boost._internals import dask_scheduling
from dask_boost._protocol.events import Advanced, Round
from dask_boost._protocol.leases import FitSettings, Interrupted, LossReason
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.matrices import Matrices
from dask_boost._scheduler.plugin import BoostSchedulerPlugin as Plugin
from dask_boost._worker.attempt import AttemptSpec
from dask_boost._worker.plugin import BoostWorkerPlugin
from tests.one_loop import call, gen_cluster, lease_request, leases, plugin_of, probe_workers, until


async def queue(client, scheduler, *args, **options):
    """Start to acquire a lease, and return once the plugin has it in line."""
    await probe_workers(client)
    request = lease_request(client, *args, **options)
    acquiring = asyncio.create_task(call(client, Plugin.acquire, request))
    await until(lambda: request.fit_id in leases(scheduler))
    return acquiring


async def begin(client, fit_id="fit", attempt_id="first", **options):
    """Return the addresses of a new attempt's workers, in rank order."""
    while await call(client, Plugin.acquire, lease_request(client, fit_id, **options)):
        pass
    grant = await call(client, Plugin.begin_attempt, fit_id, attempt_id)
    return [worker.address for worker in grant.workers]


async def lost(client):
    return {w.address: w.reason for w in (await call(client, Plugin.poll, "fit")).lost}


@gen_cluster(workers=3)
async def test_no_fit_overtakes_one_that_it_conflicts_with(c, s, *workers):
    claims = {"a": "0", "b": "01", "c": "1", "d": "2"}
    waiting = [await queue(c, s, fit_id, names) for fit_id, names in claims.items()]
    assert leases(s) == {"a": True, "b": False, "c": False, "d": True}
    await call(c, Plugin.release, "a")
    assert leases(s) == {"b": True, "c": False, "d": True}
    await call(c, Plugin.release, "b")
    assert leases(s) == {"c": True, "d": True}
    await asyncio.gather(*waiting)


@gen_cluster()
async def test_a_fit_that_leaves_the_queue_unblocks_those_behind_it(c, s, a, b):
    claims = {"a": "0", "all": None, "b": "1"}
    waiting = [await queue(c, s, fit_id, names) for fit_id, names in claims.items()]
    await asyncio.gather(call(c, Plugin.release, "all"), call(c, Plugin.release, "all"))
    assert leases(s) == {"a": True, "b": True}
    _, refused, granted = await asyncio.gather(*waiting, return_exceptions=True)
    assert (type(refused), granted) == (TrainingError, None)


@gen_cluster()
async def test_a_client_that_leaves_frees_its_lease_and_only_its_own_matrices(c, s, a, b):
    async with Client(s.address, asynchronous=True) as other:
        await begin(other)
        for matrix in ("own", "shared"):
            await call(other, Matrices.own_matrix, other.id, "original", matrix)
            plugin_of(a).store[matrix]
        assert await call(c, Matrices.share_matrix, c.id, "copy", "shared")
        waiting = await queue(c, s, "next")
    await until(lambda: leases(s) == {"next": True})
    await until(lambda: plugin_of(a).debug_state()["matrices"] == ["shared"])
    assert plugin_of(a).debug_state()["attempt"] is None
    assert not await call(c, Matrices.share_matrix, c.id, "copy", "own")
    with pytest.raises(Interrupted, match="closed"):  # A task that was late cannot bring it back.
        plugin_of(a).store["own"]
    await waiting


@gen_cluster()
async def test_a_stale_attempt_is_refused_and_its_events_are_dropped(c, s, a, b):
    await begin(c)
    stale = plugin_of(a).current_attempt("first")
    await call(c, Plugin.begin_attempt, "fit", "second")
    assert stale.ended.is_set()
    with pytest.raises(Interrupted, match="no longer holds"):
        plugin_of(a).current_attempt("first")
    stale.events.emit(Round(0, {}))
    await stale.events.flush()
    plugin_of(a).emit(Round(1, {}))
    assert (await call(c, Plugin.end_attempt, "fit", False)).events == [Round(1, {})]


@gen_cluster()
async def test_events_arrive_once_in_order_and_all_before_the_attempt_has_ended(c, s, a, b):
    await begin(c)
    events = []
    for number in range(60):
        await asyncio.to_thread(plugin_of(a).emit, Round(number, {}))
        plugin_of(b).advance("binning", 1)
        events += (await call(c, Plugin.poll, "fit")).events
    assert events
    events += (await call(c, Plugin.end_attempt, "fit", False)).events
    assert [event.number for event in events if isinstance(event, Round)] == list(range(60))
    assert sum(event.amount for event in events if isinstance(event, Advanced)) == 60


@gen_cluster(workers=3)
async def test_once_the_ranks_are_chosen_only_they_can_be_lost(c, s, rank, idle, other):
    await begin(c)
    await call(c, Plugin.set_ranks, "fit", [rank.address, other.address])
    await idle.close()
    assert await lost(c) == {}
    await rank.close()
    await until(lambda: rank.address not in s.workers)
    assert await lost(c) == {rank.address: LossReason.LEFT}


@pytest.mark.parametrize("nanny_is_first", [True, False])
@gen_cluster()
async def test_a_kill_for_memory_is_known_whichever_message_is_first(c, s, a, b, nanny_is_first):
    await begin(c)
    if not nanny_is_first:
        await a.close()
        await until(lambda: a.address not in s.workers)
    s.log_event(dask_scheduling.MEMORY_KILL_TOPIC, {"worker": a.address})
    await a.close()
    await until(lambda: a.address not in s.workers)
    assert await lost(c) == {a.address: LossReason.OUT_OF_MEMORY}


@gen_cluster()
async def test_a_call_ends_when_its_worker_leaves_without_answering(c, s, a, b):
    await begin(c)
    reached, answer = asyncio.Event(), asyncio.Event()

    async def frozen(version, request):
        reached.set()
        await answer.wait()

    a.handlers["dask_boost"] = frozen
    calls = {a.address: Call(BoostWorkerPlugin.block_keys, [])}
    calling = asyncio.create_task(call(c, Plugin.call_each, calls))
    await reached.wait()
    await s.remove_worker(a.address, close=False, stimulus_id="test")
    with pytest.raises(Interrupted, match=a.address):
        await calling
    answer.set()


@gen_cluster()
async def test_a_replacement_takes_the_rank_of_the_worker_that_left(c, s, a, b):
    assert await begin(c) == [a.address, b.address]
    await a.close()
    await call(c, Plugin.end_attempt, "fit", True)
    async with Worker(
        s.address, name=2, nthreads=1, memory_limit=b.memory_manager.memory_limit
    ) as new:
        assert await begin(c, attempt_id="second") == [new.address, b.address]


@gen_cluster()
async def test_ranks_that_meet_get_all_values_or_hear_that_the_attempt_has_ended(c, s, a, b):
    def meet(stage, rank):
        return asyncio.create_task(call(c, Plugin.meet, "first", stage, rank, f"of {rank}"))

    await call(c, Plugin.set_ranks, "fit", await begin(c))
    alone = meet("joined", 0)
    answers = await asyncio.gather(meet("ready", 1), meet("ready", 1), meet("ready", 0))
    assert answers == [["of 0", "of 1"]] * 3
    await call(c, Plugin.end_attempt, "fit", False)
    for waiting in (alone, meet("done", 0)):
        with pytest.raises(Interrupted, match="has ended"):
            await waiting


@gen_cluster(config={"distributed.worker.memory.pause": False})
async def test_a_paused_worker_is_lost_only_if_a_task_of_the_fit_waits_for_it(c, s, a, b):
    await begin(c, timeout=1.5)
    a.status = b.status = Status.paused
    await until(lambda: not s.running)
    ours = c.submit(int, key="boost-binning", workers=[a.address])
    b.status = Status.running
    while not await lost(c):
        await asyncio.sleep(0.02)
    assert await lost(c) == {a.address: LossReason.PAUSED}
    assert await begin(c, attempt_id="second") == [b.address]
    a.status = Status.running
    await ours
    assert len(await begin(c, attempt_id="third")) == 2


@pytest.mark.parametrize("manner", ["unregistered", "closed"])
@gen_cluster()
async def test_the_scheduler_gets_its_own_methods_back(c, s, a, b, manner):
    def are_own():
        names = ["retire_workers", "adaptive_target"]
        methods = [*(getattr(s, name) for name in names), *(s.handlers[name] for name in names)]
        return [getattr(method, "__self__", None) is s for method in [*methods, s.remove_plugin]]

    assert not any(are_own())
    await (
        plugin_of(s).close() if manner == "closed" else c.unregister_scheduler_plugin("dask-boost")
    )
    assert all(are_own())


@gen_cluster(workers=3)
async def test_scaling_down_takes_an_unused_worker_before_a_rank(c, s, a, unused, b):
    await begin(c)
    await call(c, Plugin.set_ranks, "fit", [a.address, b.address])
    assert s.adaptive_target() == 2
    assert s.workers_to_close(n=1) == [unused.address]
    assert len(s.workers_to_close(n=2)) == 2


@gen_cluster(workers=1)
async def test_a_closing_worker_begins_no_attempt(c, s, a):
    await probe_workers(c)
    plugin, spec = plugin_of(a), AttemptSpec("late", 1, "cpu", FitSettings.from_config(), 1)
    await a.close()
    with pytest.raises(Interrupted, match="is closing"):
        await plugin.begin_attempt(spec)
    assert "dask-boost-memory" not in [thread.name for thread in threading.enumerate()]
