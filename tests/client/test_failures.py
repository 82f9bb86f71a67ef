"""A failure reaches the caller with its own cause, and the next fit works."""

import _thread
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass

import dask
import numpy as np
import pytest
from distributed import Event
from distributed.comm import CommClosedError
from xgboost import collective
from xgboost.callback import TrainingCallback
from xgboost.core import XGBoostError

import dask_boost
from dask_boost import DaskQuantileDMatrix
from tests.support import (
    Tally,
    assert_same_model,
    chunked,
    coarse_data,
    oracle,
    wait_until_clean,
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
    assert_same_model(dask_boost.train(client, {}, dtrain, 5)["booster"], oracle(X, Y), X)
    dtrain.close()
    wait_until_clean(client)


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


@dataclass
class Unhashable(Exception):
    note: str


def test_sys_exit_in_a_callback_ends_the_fit_and_no_worker(client):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(RuntimeError, match=r"sys.exit\('diverged'\)"):
        dask_boost.train(client, {}, dtrain, callbacks=[OnRank(1, lambda: sys.exit("diverged"))])


def test_a_rank_that_waits_on_a_file_is_not_taken_for_deadlocked(client, tmp_path):
    class Saves(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if collective.get_rank() == 1:
                users_bug()
            model.save_model(pipe)

    os.mkfifo(pipe := tmp_path / "model.ubj")
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(KeyError):  # After two seconds of waiting for rank 0.
        dask_boost.train(client, {}, dtrain, callbacks=[Saves()])
    assert pipe.read_bytes()
    assert_recovers(client, dtrain)


def raise_on_rank_one(error):
    def function(predicted, dtrain):
        if collective.get_rank() == 1:
            raise error
        return predicted - dtrain.get_label(), np.ones_like(predicted)

    return function


@pytest.mark.parametrize(
    "error", [Unhashable("mine"), ConnectionResetError("mine"), CommClosedError("mine")], ids=repr
)
def test_an_error_in_an_objective_is_not_retried(client, tmp_path, error):
    tally, objective = Tally(tmp_path), raise_on_rank_one(error)

    def counted(predicted, dtrain):
        tally.add(collective.get_rank())
        return objective(predicted, dtrain)

    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(type(error), match="mine") as caught:
        dask_boost.train(client, {}, dtrain, obj=counted)
    assert tally.items().count("1") == 1
    assert caught.value.__context__ is None


def test_an_error_in_a_metric(client):
    def metric(predicted, dtrain):
        return "m", users_bug() if collective.get_rank() else 0

    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(KeyError, match="the real cause") as caught:
        dask_boost.train(client, {}, dtrain, evals=[(dtrain, "train")], custom_metric=metric)
    assert "users_bug" in "".join(traceback.format_tb(caught.tb))
    assert_recovers(client, dtrain)


@pytest.mark.faults
def test_a_slow_rank_is_not_taken_for_a_lost_one(client):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    slow = OnRank(1, lambda: time.sleep(3))
    with dask.config.set({"boost.worker-timeout": "2s"}):
        out = dask_boost.train(client, {}, dtrain, 5, callbacks=[slow], max_restarts=0)
    assert_same_model(out["booster"], oracle(X, Y), X)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"max_restarts": -1}, "max_restarts is -1"),
        ({}, {"max_restarts": None}, "max_restarts is None"),
        ({}, {"coll_cfg": {"timeout": 1}}, "xgboost.collective.Config"),
        ({"boost.worker-timeout": "soon"}, {}, "boost.worker-timeout is 'soon'"),
        ({"boost.worker-timeout": "10ms"}, {}, "at least 2 s"),
        ({"boost.wait-for-replacement": None}, {}, "boost.wait-for-replacement is None"),
    ],
)
def test_bad_settings_are_refused(client, settings, arguments, message):
    dtrain = DaskQuantileDMatrix(client, chunked(X).map_blocks(users_bug, meta=X[:0]), chunked(Y))
    with dask.config.set(settings), pytest.raises((ValueError, TypeError), match=message):
        dask_boost.train(client, {}, dtrain, **arguments)


@pytest.mark.parametrize(
    "setting",
    [{"boost.disk.limit": "lots"}, {"boost.disk.limit": -1}, {"boost.memory.fraction": 75}],
)
def test_bad_settings(client, setting):
    with dask.config.set(setting), pytest.raises(ValueError, match=min(setting)):
        dask_boost.train(client, {}, DaskQuantileDMatrix(client, chunked(X), chunked(Y)))
