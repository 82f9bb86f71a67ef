"""Every phase of a fit, by every manner of losing a worker."""

import functools

import dask
import pytest
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix
from tests.recovery.faults import (
    IMPATIENT,
    NO_REPLACEMENT,
    PHASES,
    Trap,
    close,
    freeze,
    kill,
    retire,
)
from tests.support import assert_close, assert_same_model, chunked, windowed_data

X, Y = windowed_data()
ROUNDS = 12
MANNERS = {
    kill: ({}, "left the cluster", 2),
    close: ({}, None, 2),
    retire: (NO_REPLACEMENT, None, 1),
    freeze: (IMPATIENT, "was silent", 2),
}
"""The settings, what the report says of a restart, and how many workers finish the fit."""


def cases():
    for phase in PHASES:
        for manner in MANNERS:
            # Rank 0 has the snapshots and the result.
            for number in (0, 1) if phase in ("summarising", "joining", "boosting") else (0,):
                is_everyday = manner is kill and phase == "boosting"
                yield pytest.param(
                    phase,
                    manner,
                    number,
                    id=f"{phase}-{manner.__name__}-{number}",
                    marks=pytest.mark.cluster if is_everyday else (),
                )


@functools.cache
def undisturbed():
    local, history = xgboost.DMatrix(X, Y), {}
    booster = xgboost.train(
        {}, local, ROUNDS, evals=[(local, "train")], evals_result=history, verbose_eval=False
    )
    return booster, history


@pytest.mark.parametrize(("phase", "manner", "number"), list(cases()))
def test_the_fit_goes_on(mortal, tmp_path, phase, manner, number):
    settings, reason, workers = MANNERS[manner]
    dtrain = DaskQuantileDMatrix(mortal, chunked(X, 9500), chunked(Y, 9500), storage="disk")
    with dask.config.set(settings):
        trap = Trap(mortal, tmp_path, phase, number)
        out = trap.train(manner, {}, dtrain, ROUNDS, evals=[(dtrain, "train")], verbose_eval=False)

    expected, history = undisturbed()
    assert_same_model(out["booster"], expected, X)
    assert_close(out["history"]["train"]["rmse"], history["train"]["rmse"])
    if reason:
        (recovery,) = out["report"].recoveries
        assert trap.address in recovery.cause
        assert reason in recovery.cause
    elif phase == "leaving":  # The rounds are done, so the worker may see the fit out.
        assert not out["report"].recoveries
        return dtrain.close()
    else:
        assert not out["report"].recoveries
        assert [len(resize.left) for resize in out["report"].resizes] == [1]
    assert len(out["report"].plan.workers) == workers
    assert sum(worker.rows for worker in out["report"].plan.workers) == len(X)

    following = dask_boost.train(mortal, {}, dtrain, 5)
    assert_same_model(following["booster"], expected[:5], X)
    assert "binning" not in following["report"].seconds
    dtrain.close()
