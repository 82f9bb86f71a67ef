import json
import threading
import time

import dask.array as da
import dask.system
import numpy as np
import psutil
import pyarrow
import pytest
import threadpoolctl
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import DaskQuantileDMatrix
from dask_boost._steps import working_set
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.threads import ThreadBudget, parallel_map
from dask_boost._worker.working_set.stream import Chunk
from tests.support import Tally, chunked, coarse_data

X, Y = coarse_data()
two_cores = pytest.mark.skipif(dask.system.cpu_count() < 2, reason="needs two cores")


def pools():
    sizes = {pool["user_api"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return sizes | {
        "arrow": pyarrow.cpu_count(),
        "allocator": pyarrow.default_memory_pool().backend_name,
    }


class RecordThreads(TrainingCallback):
    def after_training(self, model):
        nthread = int(json.loads(model.save_config())["learner"]["generic_param"]["nthread"])
        model.set_attr(threads=json.dumps(pools() | {"nthread": nthread}))
        return model


def threads_of_a_fit(client, params):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    out = dask_boost.train(client, params, dtrain, 1, callbacks=[RecordThreads()])
    return json.loads(out["booster"].attr("threads"))


@pytest.fixture(scope="module")
def two_threads(new_cluster):
    with new_cluster(n_workers=1, threads_per_worker=2) as client:
        yield client


@two_cores
@pytest.mark.parametrize(
    ("params", "expected"),
    [({}, 2), ({"nthread": 0}, 2), ({"nthread": -1}, 2), ({"nthread": 1}, 1), ({"n_jobs": 1}, 1)],
)
def test_nthread_despite_the_nannys_environment(two_threads, params, expected):
    threads = threads_of_a_fit(two_threads, params)
    assert threads["nthread"] == threads["openmp"] == expected
    assert two_threads.submit(pools, pure=False).result()["openmp"] == 1


@two_cores
def test_too_large_an_nthread_is_capped_with_a_warning(two_threads):
    with pytest.warns(UserWarning, match="nthread=64 is capped") as caught:
        assert threads_of_a_fit(two_threads, {"nthread": 64})["openmp"] == 2
    assert caught.pop(UserWarning).filename == __file__


@two_cores
def test_one_large_partition_is_predicted_by_both_threads(two_threads):
    def busy():
        return {thread.id: thread.user_time for thread in psutil.Process().threads()}

    dtrain = DaskQuantileDMatrix(two_threads, chunked(X), chunked(Y))
    out = dask_boost.train(two_threads, {}, dtrain, 100)
    rows = da.random.default_rng(0).normal(size=(1_000_000, 6), chunks=-1)
    (before,) = two_threads.run(busy).values()
    two_threads.compute(dask_boost.predict(two_threads, out, rows).sum(), sync=True)
    (after,) = two_threads.run(busy).values()
    second, first = sorted(after[thread] - before.get(thread, 0) for thread in after)[-2:]
    assert second > first / 3


def test_workers_that_claim_more_than_the_host_has(new_cluster, tmp_path):
    tally = Tally(tmp_path)

    def set_up():
        dask.system.cpu_count = lambda: 1
        pyarrow.set_cpu_count(8)
        threadpoolctl.threadpool_limits(2, "blas")

    def read(block):
        start = time.monotonic()
        time.sleep(0.02)
        tally.add(json.dumps([start, time.monotonic(), pools()]))
        return block

    with new_cluster(n_workers=1, threads_per_worker=8) as client:
        client.run(set_up)
        before = client.run(pools)
        dtrain = DaskQuantileDMatrix(
            client, chunked(X, 200).map_blocks(read, meta=X[:0]), chunked(Y, 200)
        )
        out = dask_boost.train(client, {}, dtrain, 1)
        assert client.run(pools) == before
    assert out["report"].plan.workers[0].nthread == 1
    starts, ends, seen = zip(*sorted(map(json.loads, tally.items())), strict=True)
    assert (np.array(starts[1:]) >= ends[:-1]).all()
    assert {(sizes["arrow"], sizes["blas"]) for sizes in seen} == {(1, 1)}


@pytest.mark.parametrize("tunes", [True, False])
def test_a_switch_leaves_the_workers_process_alone(client, tunes):
    before = client.run(pools)
    with dask.config.set({"boost.tune-process": tunes}):
        during = threads_of_a_fit(client, {})
    assert client.run(pools) == before
    default = next(iter(before.values()))["allocator"]
    assert during["allocator"] == ("system" if tunes else default) != ("system", default)[tunes]


def test_the_budget_lends_only_idle_threads():
    running = 1
    budget = ThreadBudget(4, lambda: running)
    with budget.acquire_one(int, int):
        with budget.borrow_idle(3) as first, budget.borrow_idle(9) as second:
            assert (first, second) == (3, 2)
        running = 3
        with budget.borrow_idle(9) as threads:
            assert threads == 2


def test_parallel_map_keeps_order_and_runs_side_by_side():
    both = threading.Barrier(2, timeout=20)
    assert list(parallel_map(lambda i: (both.wait(), i)[1], range(6), 2)) == list(range(6))


@two_cores
def test_work_outside_the_communicator_has_the_fits_threads(two_threads):
    class Record(TrainingCallback):
        def after_training(self, model):
            model.set_attr(threads=str(outside_communicator(pools)["openmp"]))
            return model

    with DaskQuantileDMatrix(two_threads, chunked(X), chunked(Y)) as dtrain:
        out = dask_boost.train(two_threads, {}, dtrain, 1, callbacks=[Record()])
    assert out["booster"].attr("threads") == "2"


@two_cores
def test_a_working_sets_pass_computes_on_all_threads_and_no_more(
    two_threads, monkeypatch, tmp_path
):
    def record(dask_worker, on):
        def add_to_margins(chunk, boosters):
            marks.add(f"{time.monotonic():020.6f} 1")
            time.sleep(0.02)
            dask_worker.real(chunk, boosters)
            marks.add(f"{time.monotonic():020.6f} -1")

        dask_worker.real = getattr(dask_worker, "real", Chunk.add_to_margins)
        Chunk.add_to_margins = add_to_margins if on else dask_worker.real

    marks = Tally(tmp_path)
    monkeypatch.setattr(working_set, "CHUNK_VALUES", 500)
    two_threads.run(record, on=True)
    try:
        with DaskQuantileDMatrix(two_threads, chunked(X), chunked(Y)) as dtrain:
            dask_boost.train(two_threads, {}, dtrain, 1, working_set=300)
    finally:
        two_threads.run(record, on=False)
    assert np.cumsum([int(line.split()[1]) for line in marks.items()]).max() == 2
