import asyncio
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import xgboost
from distributed import Client, Event, get_worker
from xgboost import collective
from xgboost.callback import TrainingCallback
from xgboost.tracker import RabitTracker

import dask_boost
from dask_boost import DaskQuantileDMatrix
from dask_boost._protocol.leases import Claim
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    counted,
    in_background,
    on_scheduler,
    oracle,
    wait_until,
)

X, Y = coarse_data()
DEPTHS = (2, 3, 4, 5)


class Meet(TrainingCallback):
    """Says that it has reached the first round, and waits there for another event."""

    def __init__(self, arrived, awaited):
        self.arrived, self.awaited = arrived, awaited

    def after_iteration(self, model, epoch, evals_log):
        Event(self.arrived).set()
        assert Event(self.awaited).wait(60)


def assert_each_depth(boosters):
    for depth, booster in zip(DEPTHS, boosters, strict=True):
        assert_same_model(booster, oracle(X, Y, {"max_depth": depth}), X)


def test_claims():
    def claim(workers, matrices):
        return Claim(workers and frozenset(workers), frozenset(matrices))

    assert not claim("ab", "x").conflict_with(claim("cd", "y"))
    assert claim("ab", "x").conflict_with(claim("bc", "y"))
    assert claim("ab", "xz").conflict_with(claim("cd", "yz"))
    assert claim("ab", "x").conflict_with(claim(None, "y"))


def test_fits_from_threads_and_clients_never_share_a_worker(client, tmp_path):
    tally = Tally(tmp_path)

    class Log(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            tally.add(f"{self.depth}")

    def run(depth, own):
        log = Log()
        log.depth = depth
        with DaskQuantileDMatrix(own, chunked(X), chunked(Y)) as dtrain:
            return dask_boost.train(own, {"max_depth": depth}, dtrain, 5, callbacks=[log])

    with Client(client.cluster, set_as_default=False) as other, ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(run, DEPTHS, (client, other, client, other)))
    assert_each_depth(out["booster"] for out in outs)
    rounds = np.loadtxt(tally.path)
    assert (len(rounds), np.count_nonzero(np.diff(rounds))) == (40, 3)


def test_fits_as_tasks_on_workers_of_one_thread(client):
    def task(depth):
        dtrain = DaskQuantileDMatrix(None, chunked(X), chunked(Y))
        out = dask_boost.train(None, {"max_depth": depth}, dtrain, 5)
        return out["booster"], dask_boost.predict(None, out, chunked(X)).compute()

    boosters, predictions = zip(*client.gather(client.map(task, DEPTHS)), strict=True)
    assert_each_depth(boosters)
    assert_close(predictions[0], boosters[0].inplace_predict(X))


def test_tasks_share_the_bins_of_a_matrix_that_is_sent_to_them(client, tmp_path):
    def task(depth, dtrain):
        return dask_boost.train(None, {"max_depth": depth}, dtrain, 5)

    reads = Tally(tmp_path)
    with DaskQuantileDMatrix(client, counted(X, reads), client.persist(chunked(Y))) as dtrain:
        dask_boost.train(client, {}, dtrain, 1)
        outs = client.gather(client.map(task, DEPTHS, dtrain=dtrain))
        outs.append(dask_boost.train(client, {}, dtrain, 1))
        copy = cloudpickle.loads(cloudpickle.dumps(dtrain))
    assert_each_depth(out["booster"] for out in outs[:-1])
    assert [list(out["report"].seconds) for out in outs] == [["boosting"]] * 5
    assert len(reads.items()) == 5
    # Its original is closed, so it reads for itself.
    assert_same_model(dask_boost.train(client, {}, copy, 5)["booster"], oracle(X, Y), X)
    assert len(reads.items()) == 10


def test_disjoint_workers_run_side_by_side_and_others_queue(client, tmp_path):
    def run(name, workers, callback):
        reads = Tally(tmp_path / name)

        def read(block):
            reads.add(get_worker().name)
            return block

        data = chunked(X).map_blocks(read, meta=X[:0])
        with DaskQuantileDMatrix(client, data, chunked(Y), workers=workers) as dtrain:
            out = dask_boost.train(client, {}, dtrain, 5, callbacks=callback and [callback])
        assert_same_model(out["booster"], oracle(X, Y), X)
        return {worker.name for worker in out["report"].plan.workers}, set(reads.items())

    address = next(a for a, w in client.scheduler_info()["workers"].items() if w["name"] == 1)
    first = in_background(run, "a", 0, Meet("side-a", "side-go"))
    second = in_background(run, "b", [address], Meet("side-b", "side-go"))
    assert Event("side-a", client).wait(60)
    assert Event("side-b", client).wait(60)
    third = in_background(run, "c", None, None)
    wait_until(lambda: list(on_scheduler(client)["leases"].values()) == [True, True, False])
    Event("side-go", client).set()
    assert first.result() == ({"0"}, {"0"})
    assert second.result() == ({"1"}, {"1"})
    assert third.result()[0] == {"0", "1"}


def test_workers_that_are_not_there(client):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), workers=[0, "typo"])
    with pytest.raises(ValueError, match=r"'typo'.*Choose from \['0', '1'\]"):
        dask_boost.train(client, {}, dtrain)
    with pytest.raises(ValueError, match="workers is empty"):
        DaskQuantileDMatrix(client, chunked(X), chunked(Y), workers=[])


def test_an_asynchronous_client(client):
    async def program():
        async with Client(client.scheduler.address, asynchronous=True) as own:
            weights = da.ones(6)
            dtrain = await DaskQuantileDMatrix(own, chunked(X), chunked(Y), feature_weights=weights)
            assert (await dask_boost.plan(own, {}, dtrain)).fits
            outs = await asyncio.gather(
                *(dask_boost.train(own, {"max_depth": depth}, dtrain, 5) for depth in DEPTHS)
            )
            model = await own.scatter(outs[0]["booster"])
            lazy = [
                await dask_boost.predict(own, model, dtrain),
                await dask_boost.inplace_predict(own, outs[0], chunked(X)),
            ]
            return [out["booster"] for out in outs], await own.gather(own.compute(lazy))

    boosters, predictions = asyncio.run(program())
    assert_each_depth(boosters)
    assert_close(predictions, [boosters[0].inplace_predict(X)] * 2)


def test_cancelling_the_coroutine_ends_the_fit(client):
    async def program():
        async with Client(client.scheduler.address, asynchronous=True) as own:
            dtrain = DaskQuantileDMatrix(own, chunked(X), chunked(Y))
            started = [Meet("endless", "endless")]
            endless = asyncio.create_task(
                dask_boost.train(own, {}, dtrain, 10**6, callbacks=started)
            )
            assert await Event("endless", own).wait(60)
            endless.cancel()
            with pytest.raises(asyncio.CancelledError):
                await endless
            return await dask_boost.train(own, {}, dtrain, 5)

    assert_same_model(asyncio.run(program())["booster"], oracle(X, Y), X)


def test_communicator_context(client):
    def member(arguments):
        with dask_boost.CommunicatorContext(**arguments):
            name = get_worker().name
            total = collective.allreduce(np.array([name + 1]), collective.Op.SUM)
            return name, xgboost.collective.get_rank(), int(total[0])

    tracker = RabitTracker(2, "127.0.0.1", sortby="task")
    tracker.start()
    members = [
        client.submit(member, tracker.worker_args(), workers=[worker], pure=False)
        for worker in client.nthreads()
    ]
    assert sorted(client.gather(members)) == [(0, 0, 3), (1, 1, 3)]
    tracker.wait_for()
    tracker.free()
