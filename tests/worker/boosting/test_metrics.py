import json

import numpy as np
import pytest
import xgboost
from sklearn.metrics import roc_auc_score

import dask_boost
from dask_boost import DaskQuantileDMatrix
from tests.support import assert_close, chunked, coarse_data

X, Y = coarse_data(6000)
X, Y = X[np.argsort(X[:, -1])], Y[np.argsort(X[:, -1])]
NOISY = Y + np.random.default_rng(0).normal(0, 5, len(Y))
WEIGHTS = np.random.default_rng(1).lognormal(size=len(Y)).astype(np.float32)
CLASSES = np.digitize(NOISY, [-4, 8])
BINARY = {"objective": "binary:logistic"}
CASES = {
    "binary": (BINARY, NOISY > 0, None),
    "weighted": (BINARY, NOISY > 0, WEIGHTS),
    "a rank without positives": (BINARY, (NOISY > 0) & (X[:, -1] > 1), None),
    "margins": ({"objective": "binary:logitraw"}, NOISY > 0, None),
    "multiclass": ({"objective": "multi:softprob", "num_class": 3}, CLASSES, WEIGHTS),
    "softmax": ({"objective": "multi:softmax", "num_class": 3}, CLASSES, None),
    "multi-label": (BINARY, np.column_stack([NOISY > 0, NOISY > 7]), None),
}


def matrix(client, rows, y, weights=None):
    weight = None if weights is None else chunked(weights[rows])
    return DaskQuantileDMatrix(client, chunked(X[rows]), chunked(y[rows]), weight=weight)


@pytest.mark.parametrize("case", CASES)
def test_areas_are_those_of_all_rows(client, case):
    params, y, weights = CASES[case]
    if y.ndim == 2 and xgboost.__version__ < "3.4":
        pytest.skip("XGBoost has no area for several labels to compare with")
    other = "mlogloss" if "num_class" in params else "rmse"
    params = params | {"eval_metric": ["aucpr", other, "auc"]}
    dtrain, local = matrix(client, slice(None), y, weights), xgboost.DMatrix(X, y, weight=weights)
    out = dask_boost.train(client, params, dtrain, 3, evals=[(dtrain, "x")], verbose_eval=False)
    history = {}
    xgboost.train(params, local, 3, evals=[(local, "x")], evals_result=history)
    assert list(out["history"]["x"]) == params["eval_metric"]
    for metric, values in history["x"].items():
        np.testing.assert_allclose(out["history"]["x"][metric], values, atol=2e-5)


def test_early_stopping_on_auc_and_going_on_from_that_model(client):
    y, params = NOISY > 0, BINARY | {"eval_metric": "auc", "max_depth": 4}
    rows = slice(0, None, 2), slice(1, None, 2)
    dtrain, dvalid = (matrix(client, own, y) for own in rows)
    train, valid = (xgboost.DMatrix(X[own], y[own]) for own in rows)
    options = {"num_boost_round": 99, "early_stopping_rounds": 3, "verbose_eval": False}
    out = dask_boost.train(client, params, dtrain, evals=[(dvalid, "v")], **options)
    expected, booster = (
        xgboost.train(params, train, evals=[(valid, "v")], **options),
        out["booster"],
    )
    assert booster.best_iteration == expected.best_iteration < 90
    assert list(out["history"]["v"]) == ["auc"]
    assert json.loads(booster.save_config())["learner"]["metrics"] == [{"name": "auc"}]

    out = dask_boost.train(client, {}, dtrain, 1, evals=[(dvalid, "v")], xgb_model=booster)
    truth = roc_auc_score(y[rows[1]], out["booster"].predict(valid))
    assert_close(out["history"]["v"]["auc"], [truth])


def test_an_eval_set_that_leaves_a_rank_empty(client):
    y = NOISY > 0
    dtrain, one_row = matrix(client, slice(None), y), matrix(client, slice(1), y)
    params = BINARY | {"eval_metric": "auc"}
    out = dask_boost.train(client, params, dtrain, 1, evals=[(one_row, "v")], verbose_eval=False)
    assert np.isnan(out["history"]["v"]["auc"]).all()
