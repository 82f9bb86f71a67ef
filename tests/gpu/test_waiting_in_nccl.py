"""A rank that waits as it would in NCCL: busily, inside XGBoost, and on no socket of XGBoost's."""

import ctypes
import os

import dask
import psutil
import pytest
import xgboost
from xgboost import collective

import dask_boost
from dask_boost import DaskQuantileDMatrix
from dask_boost._worker.attempt import WorkerAttempt
from tests.recovery.faults import die
from tests.support import assert_same_model, chunked, coarse_data, oracle, wait_until

X, Y = coarse_data()


def as_on_a_gpu(stuck_in, mark, dask_worker):
    """Patches a worker's process, in a cluster that ends with the test."""
    scope = {"__name__": "xgboost.core"}
    exec("def spin():\n    while True:\n        pass", scope)
    joined, update, finalize = WorkerAttempt.joined, xgboost.Booster.update, collective.finalize

    def get_stuck():
        if collective.get_rank() == 0 and not mark.exists():
            # It holds the GIL, as a call that frees GPU memory may.
            dask_worker.plugins["dask-boost"].teardown = lambda _: ctypes.PyDLL(None).sleep(600)
            mark.write_text(str(os.getpid()))
            scope["spin"]()

    def stuck_update(booster, dtrain, iteration, **options):
        if iteration == 2 and not mark.with_name("died").exists():
            get_stuck()
            wait_until(mark.exists)
            mark.with_name("died").touch()
            die()
        update(booster, dtrain, iteration, **options)

    WorkerAttempt.joined = lambda *args, on_gpu: joined(*args, on_gpu=True)
    if stuck_in == "a round":
        xgboost.Booster.update = stuck_update
    else:
        collective.finalize = lambda: get_stuck() or finalize()


@pytest.mark.faults
@pytest.mark.parametrize("stuck_in", ["a round", "leaving"])
def test_its_process_ends_and_the_fit_goes_on(new_cluster, tmp_path, stuck_in):
    mark = tmp_path / "stuck"
    with new_cluster(2) as client, dask.config.set({"boost.worker-timeout": "4s"}):
        dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
        dask_boost.plan(client, {}, dtrain)
        client.run(as_on_a_gpu, stuck_in, mark)
        out = dask_boost.train(client, {}, dtrain, 5)
        wait_until(lambda: not psutil.pid_exists(int(mark.read_text())))
    assert_same_model(out["booster"], oracle(X, Y), X)
