"""A failure reaches the caller with its own cause, and the next fit works."""

import _thread
import os
import signal
import threading
import traceback

import pytest
from distributed import Event
from xgboost import collective
from xgboost.callback import TrainingCallback
from xgboost.core import XGBoostError

import dask_boost
from dask_boost import DaskQuantileDMatrix, TrainingError
from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    leftovers,
    oracle,
    start_cluster,
    wait_until,
)

X, Y = coarse_data()


class OnRank(TrainingCallback):
    def __init__(self, rank, action):
        self.rank, self.action = rank, action

    def after_iteration(self, model, epoch, evals_log):
        if collective.get_rank() == self.rank and epoch == 2:
            self.action()
        return False


def assert_recovers(client, dtrain):
    wait_until(lambda: not any(leftovers(client).values()), lambda: leftovers(client))
    assert_same_model(dask_boost.train(client, {}, dtrain, 5)["booster"], oracle(X, Y), X)


def users_bug(*args):
    raise KeyError("the real cause")


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_rank_is_not_masked_by_its_peers(client, rank):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
    with pytest.raises(KeyError, match="the real cause") as caught:
        dask_boost.train(client, {}, dtrain, 9, callbacks=[OnRank(rank, users_bug)])
    assert "users_bug" in "".join(traceback.format_tb(caught.tb))
    assert_recovers(client, dtrain)


def test_an_error_in_a_partition(client):
    broken = chunked(X).map_blocks(users_bug, meta=X[:0])
    with pytest.raises(KeyError, match="the real cause"):
        dask_boost.train(client, {}, DaskQuantileDMatrix(client, broken, chunked(Y)))


def test_an_error_that_xgboost_finds_on_one_rank(client):
    labels = (Y > 0).astype(int)
    labels[-1] = 7
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(labels))
    with pytest.raises(XGBoostError, match="label must be in"):
        dask_boost.train(client, {"objective": "binary:logistic"}, dtrain)


def test_ctrl_c(client):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    started = Event("boosting", client)
    threading.Thread(target=lambda: started.wait(60) and _thread.interrupt_main()).start()
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
    with pytest.raises(KeyboardInterrupt):
        dask_boost.train(
            client,
            {"max_depth": 1},
            dtrain,
            10**7,
            callbacks=[OnRank(0, lambda: Event("boosting").set())],
        )
    assert_recovers(client, dtrain)


def test_a_killed_worker_is_an_error_and_not_a_hang():
    with start_cluster(n_workers=2) as client:
        dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
        dask_boost.train(client, {}, dtrain, 1)
        with pytest.raises(TrainingError, match=r"Worker 1 .* left the cluster"):
            dask_boost.train(client, {}, dtrain, 9, callbacks=[OnRank(1, lambda: os._exit(1))])
        client.wait_for_workers(2)
        assert_same_model(dask_boost.train(client, {}, dtrain, 5)["booster"], oracle(X, Y), X)
