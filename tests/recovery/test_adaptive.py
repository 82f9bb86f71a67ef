import time

import dask
import pytest

import dask_boost
from tests.recovery.faults import NO_REPLACEMENT, Paced, Trap, retire
from tests.support import assert_same_model, chunked, coarse_data, oracle, wait_until


@pytest.mark.faults
def test_an_adaptive_cluster_shrinks_only_once_the_matrix_is_closed(new_cluster):
    X, y = coarse_data()
    with new_cluster(n_workers=3) as client:
        workers = set(client.nthreads())
        with dask_boost.DaskQuantileDMatrix(client, chunked(X), chunked(y)) as dtrain:
            dask_boost.train(client, {}, dtrain, 1)
            client.cluster.adapt(minimum=0, maximum=3, interval="50ms", wait_count=1)
            out = dask_boost.train(client, {}, dtrain, 20, callbacks=[Paced(0.1)], max_restarts=0)
            time.sleep(1)  # Twenty chances to retire one.
            assert set(client.nthreads()) == workers
        wait_until(lambda: not client.nthreads())
    assert_same_model(out["booster"], oracle(X, y, rounds=20), X)


@pytest.mark.faults
def test_a_job_that_needs_all_workers_waits_for_the_one_that_adapt_replaces(
    new_cluster, tmp_path, caplog
):
    X, y = coarse_data(200_000)
    with (
        dask.config.set(NO_REPLACEMENT | {"distributed.deploy.lost-worker-timeout": "2s"}),
        new_cluster(n_workers=1) as client,
    ):
        dtrain = dask_boost.DaskQuantileDMatrix(
            client, chunked(X, 10**4), chunked(y, 10**4), storage="disk"
        )
        limit = 0.8 * dask_boost.plan(client, {}, dtrain).workers[0].disk
        client.cluster.adapt(minimum=2, maximum=2, interval="500ms")
        with dask.config.set({"boost.disk.limit": limit}):
            out = Trap(client, tmp_path, "boosting").train(retire, {}, dtrain, 9)
    assert caplog.text.count("The job needs about 2 workers, and has 1") == 2
    assert [resize.workers for resize in out["report"].resizes] == [2, 1, 2]
    assert_same_model(out["booster"], oracle(X, y, rounds=9), X)
