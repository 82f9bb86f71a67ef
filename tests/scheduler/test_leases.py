"""No lease is left behind, and a fit neither harms nor depends on a worker that it does not use."""

import asyncio
import itertools
import random

import pytest
import xgboost
from distributed import Client, Worker

from dask_boost import DaskBoostError, TrainingError
from dask_boost._model.rounds import Rounds
from dask_boost._protocol.events import Batch, Ended, Snapshot, Title, TrainingState
from dask_boost._protocol.leases import FitSettings, LossReason
from dask_boost._scheduler.dashboard import FitCard
from dask_boost._scheduler.matrices import Matrices
from dask_boost._scheduler.plugin import BoostSchedulerPlugin as Plugin
from dask_boost._worker.attempt import AttemptSpec
from dask_boost._worker.plugin import BoostWorkerPlugin, install
from tests.one_loop import call, gen_cluster, lease_request, leases, plugin_of, probe_workers, until
from tests.scheduler.test_plugin import begin, lost, queue


def stop_heartbeats(worker):
    worker.periodic_callbacks["heartbeat"].stop()
    worker.periodic_callbacks["keep-alive"].stop()


def hold_calls(worker):
    """Have a worker answer no call of ours until the event that is returned is set."""
    install(worker)
    handle, answer = worker.handlers["dask_boost"], asyncio.Event()

    async def held(version, request):
        await answer.wait()
        return await handle(version, request)

    worker.handlers["dask_boost"] = held
    return answer


@pytest.mark.parametrize("seed", range(12))
@gen_cluster(workers=3, timeout=90)
async def test_any_sequence_drains(c, s, a, b, d, seed):
    rng, workers, numbers = random.Random(seed), [a, b, d], itertools.count()
    clients = [await Client(s.address, asynchronous=True, set_as_default=False) for _ in range(2)]
    fits, calls = {}, []

    async def fit(client, request):
        while await call(client, Plugin.acquire, request):
            pass
        await call(client, Plugin.begin_attempt, request.fit_id, request.fit_id)

    async def release(fit_id):
        if (client := fits.pop(fit_id)).status == "running":
            await call(client, Plugin.release, fit_id)

    for _ in range(40):
        step = rng.choices(["acquire", "release", "loss", "disconnect"], [10, 7, 1, 1])[0]
        if step == "acquire":
            names = "".join(rng.sample("012", rng.randint(0, 2))) or None
            fit_id, client = f"fit {next(numbers)}", rng.choice(clients)
            fits[fit_id] = client
            calls.append(asyncio.create_task(fit(client, lease_request(client, fit_id, names))))
        elif step == "release" and fits:
            calls.append(asyncio.create_task(release(rng.choice(sorted(fits)))))
        elif step == "loss":
            await workers[i := rng.randrange(3)].close()
            workers[i] = await Worker(
                s.address, name=i, nthreads=1, dashboard_address="127.0.0.1:0"
            )
        elif step == "disconnect":
            await clients[i := rng.randrange(2)].close()
            clients[i] = await Client(s.address, asynchronous=True, set_as_default=False)
        for _ in range(rng.choice([1, 3, 30])):  # Calls are left at every stage.
            await asyncio.sleep(0)
        granted = [lease.held for lease in plugin_of(s)._leases.granted]
        assert not any(x.conflict_with(y) for x, y in itertools.combinations(granted, 2))

    await asyncio.gather(*map(release, list(fits)))
    await until(lambda: not leases(s))
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert not isinstance(outcome, LookupError | AssertionError)
    assert not leases(s)
    assert len(await begin(c)) == 3
    await call(c, Plugin.release, "fit")
    assert [plugin_of(worker).debug_state()["attempt"] for worker in workers] == [None] * 3
    await asyncio.gather(*(server.close() for server in [*clients, *workers]))


@gen_cluster()
async def test_a_release_while_the_workers_are_probed_or_before_the_acquire(c, s, a, b):
    answer = hold_calls(a)
    acquiring = asyncio.create_task(call(c, Plugin.acquire, lease_request(c, "slow", "0")))
    await until(lambda: leases(s))
    await call(c, Plugin.release, "slow")
    await call(c, Plugin.release, "late")
    answer.set()
    for refused in (acquiring, call(c, Plugin.acquire, lease_request(c, "late"))):
        with pytest.raises(TrainingError, match="has ended"):
            await refused
    assert leases(s) == {}


@gen_cluster()
async def test_calls_that_arrive_after_their_client_has_left(c, s, a, b):
    async with Client(s.address, asynchronous=True) as other:
        request = lease_request(other, "fit")
    await until(lambda: other.id not in s.clients)
    for late in [(Plugin.acquire, request), (Matrices.own_matrix, other.id, "owner", "matrix")]:
        with pytest.raises(TrainingError, match="has left"):
            await call(c, *late)
    assert plugin_of(s).debug_state() == {"leases": {}, "matrices": []}


@gen_cluster()
async def test_a_worker_ignores_a_beginning_that_its_end_has_overtaken(c, s, a, b):
    await begin(c)
    spec = AttemptSpec("first", 1, "cpu", FitSettings.from_config(), 1)
    await call(c, Plugin.release, "fit")
    await BoostWorkerPlugin.begin_attempt(plugin_of(a), spec)
    assert plugin_of(a).debug_state()["attempt"] is None


@gen_cluster()
async def test_a_fit_is_told_what_it_waits_for_and_for_whom(c, s, a, b):
    claims = {"a": ("0", "x"), "b": ("1", "x"), "c": ("01", "y")}
    _, second, third = [await queue(c, s, fit_id, *claim) for fit_id, claim in claims.items()]
    second, third = await second, await third
    assert "waiting for its matrix, behind one that the user of a began" in second.for_log
    assert third.for_log.endswith("ago, and 1 more.")
    assert third.for_dashboard == "The fit is waiting for all of its workers, behind #1, #2."


@gen_cluster()
async def test_snapshots_merge_while_the_client_stalls(c, s, a, b):
    def snapshot(since, rounds):
        trees = Rounds((b"%d" % rounds,), (rounds - since,))
        return Snapshot(since, trees, TrainingState(rounds, {}, "", b"", {}))

    await begin(c)
    for start, batch in enumerate([[(0, 1), (1, 4)], [(1, 4), (4, 6)]]):  # One is sent twice.
        events = [snapshot(*rounds) for rounds in batch]
        await call(c, Plugin.add_events, "first", Batch(a.address, start, events))
    (merged,) = (await call(c, Plugin.poll, "fit")).events
    assert (merged.since, list(merged.trees.pieces), merged.state.rounds) == (
        0,
        [b"1", b"4", b"6"],
        6,
    )


@gen_cluster()
async def test_a_slow_worker_is_waited_for_where_heartbeats_are_rare(c, s, a, b, monkeypatch):
    monkeypatch.setattr("dask_boost._scheduler.workers._QUIET_SECONDS", 0.05)
    monkeypatch.setattr("distributed.scheduler.heartbeat_interval", lambda workers: 5)
    await begin(c)
    stop_heartbeats(a)
    asyncio.get_running_loop().call_later(0.5, hold_calls(a).set)
    assert (await call(c, Matrices.block_holders, "matrix")).keys() == {a.address, b.address}


@gen_cluster(workers=3)
async def test_of_the_silent_workers_only_a_rank_is_removed(c, s, rank, other, idle):
    await begin(c, timeout=1.5)
    await call(c, Plugin.set_ranks, "fit", [rank.address, other.address])
    stop_heartbeats(idle)
    await asyncio.sleep(0.6)  # So that the idle worker's time is up first.
    stop_heartbeats(rank)
    await until(lambda: rank.address not in s.workers)
    assert await lost(c) == {rank.address: LossReason.SILENT}
    assert idle.address in s.workers


@gen_cluster()
async def test_a_silent_worker_with_no_work_of_the_fit_is_left_out_until_it_answers(c, s, a, b):
    await begin(c, timeout=1.5)
    stop_heartbeats(a)
    while not await lost(c):
        await asyncio.sleep(0.02)
    assert await lost(c) == {a.address: LossReason.UNRESPONSIVE}
    await call(c, Plugin.end_attempt, "fit", True)
    workers, _, keeps_to_them = await call(c, Plugin.begin_attempt, "fit", "second")
    assert ([worker.address for worker in workers], keeps_to_them) == ([b.address], True)
    await a.heartbeat()
    assert len(await begin(c, attempt_id="third")) == 2


@gen_cluster(workers=3)
async def test_workers_outside_the_claim_need_not_be_fit_for_use(c, s, ours, broken, older):
    async def fail(**message):
        return {"status": "error", "exception_text": "No module", "traceback_text": "a frame"}

    broken.handlers["run"] = fail
    assert await begin(c, workers="0") == [ours.address]
    registry = plugin_of(s)._registry
    object.__setattr__(registry.probes[older.address], "xgboost_version", "3.0.0")
    assert await begin(c, attempt_id="second", workers="0") == [ours.address]
    with pytest.raises(DaskBoostError, match="cannot load dask_boost: No module") as caught:
        await probe_workers(c)
    assert "a frame" in caught.value.__notes__[0]


@gen_cluster()
async def test_the_clients_xgboost_may_differ_only_in_its_last_number(c, s, a, b):
    major, minor, *_ = xgboost.__version__.split(".")
    assert len(await probe_workers(c, f"{major}.{minor}.99")) == 2
    with pytest.raises(
        DaskBoostError, match=rf"client has XGBoost {major}\.99\.0, and the workers"
    ):
        await probe_workers(c, f"{major}.99.0")


@pytest.mark.parametrize("order", list(itertools.permutations(["card", "release", "last card"])))
@gen_cluster(workers=0)
async def test_a_released_fit_is_never_shown_as_running(c, s, order):
    def card(number, ending):
        return FitCard(
            "fit", number, 1.0, None, [], 0, {}, [], ending, Title("train"), 0.0, None, None
        )

    calls = {
        "card": (Plugin.show_fit, card(0, None)),
        "release": (Plugin.release, "fit"),
        "last card": (Plugin.show_fit, card(1, Ended(None))),
    }
    for done, step in enumerate(order, 1):
        await call(c, *calls[step])
        shown = plugin_of(s)._dashboard._cards.values()
        assert "release" not in order[:done] or all(own.ending for own in shown)
    assert [own.ending for own in shown] == [Ended(None)]
