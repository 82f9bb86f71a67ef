import time

import pytest

import dask_boost
from tests.recovery.faults import Paced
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
