"""Arguments and settings that XGBoost accepts: each works, or says that it differs."""

import importlib.util

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn.metrics import mean_absolute_error

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier, DaskXGBRegressor
from tests.support import assert_close, assert_same_model, chunked, coarse_data, fit, oracle

pytestmark = pytest.mark.in_process

X, Y = coarse_data(600)
FRAME = pd.DataFrame(X, columns=list("abcdef"))


@pytest.mark.parametrize(
    "params",
    [
        {"n_estimators": np.int64(3), "max_depth": np.int32(2), "learning_rate": np.float32(0.5)},
        {"n_jobs": -1, "verbosity": 0, "validate_parameters": True, "importance_type": "cover"},
        {"base_score": [0.5], "missing": -1.0, "grow_policy": "lossguide", "max_leaves": 5},
        {"monotone_constraints": {"a": 1}, "interaction_constraints": [["a", "b"], ["f"]]},
        {"monotone_constraints": (1, -1), "interaction_constraints": "[[0, 1], [5]]"},
        {"eval_metric": ["mae", mean_absolute_error], "early_stopping_rounds": np.int64(1)},
        {"objective": lambda y, p: (p - y, np.ones_like(y)), "base_score": 0},
        {"objective": "reg:quantileerror", "quantile_alpha": np.array([0.5]), "eta": 1e-6},
        {"feature_types": ["q"] * 6, "feature_weights": np.ones(6), "enable_categorical": False},
        {"random_state": np.random.RandomState(0), "tree_method": "approx", "max_bin": 512},
    ],
    ids=lambda params: next(iter(params)),
)
def test_the_kinds_of_value_that_an_estimator_takes(client, params):
    ours, theirs = (
        kind(**{"n_estimators": 3} | params).fit(FRAME, Y, eval_set=[(FRAME, Y)], verbose=False)
        for kind in (DaskXGBRegressor, xgboost.XGBRegressor)
    )
    assert_close(ours.predict(FRAME), theirs.predict(FRAME))
    assert_close(ours.feature_importances_, theirs.feature_importances_)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_parameters_of_xgboosts_own_classifier(client, classes):
    theirs, labels = xgboost.XGBClassifier(n_estimators=3), np.digitize(Y, [0, 3][: classes - 1])
    ours = DaskXGBClassifier(**theirs.get_params()).fit(X, labels)
    assert_close(ours.predict_proba(X), theirs.fit(X, labels).predict_proba(X))


@pytest.mark.skipif(not importlib.util.find_spec("xgboost.objective"), reason="only in 3.2 to 3.4")
@pytest.mark.parametrize("base", ["Objective", "TreeObjective"])
def test_an_objective_of_xgboosts_classes(client, base):
    class Own(getattr(xgboost.objective, base)):
        def __call__(self, iteration, y_pred, dtrain):
            errors = y_pred - dtrain.get_label().reshape(y_pred.shape)
            return errors / (1 + iteration), np.ones_like(errors)

        def split_grad(self, iteration, grad, hess):
            return grad[:, :1].copy(), hess[:, :1].copy()

    labels, params = np.column_stack([Y, X[:, 2]]), {"multi_strategy": "multi_output_tree"}
    params["base_score"] = 0
    expected = xgboost.train(params, xgboost.DMatrix(X, labels), 3, obj=Own())
    model = DaskXGBRegressor(n_estimators=3, objective=Own(), **params).fit(X, labels)
    assert_same_model(model.get_booster(), expected, X)
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(labels))
    assert_same_model(
        dask_boost.train(client, params, dtrain, 3, obj=Own())["booster"], expected, X
    )
    sampled = dask_boost.train(client, params, dtrain, 3, obj=Own(), working_set=0.5)
    assert np.corrcoef(sampled["booster"].inplace_predict(X)[:, 0], Y)[0, 1] > 0.7


def test_the_setting_for_the_trackers_address_says_that_it_is_ignored(client):
    with (
        dask.config.set({"xgboost.scheduler_address": "127.0.0.1"}),
        pytest.warns(UserWarning, match="scheduler_address is ignored.*need no tracker"),
    ):
        fit(client, chunked(X), chunked(Y))


def test_a_narrow_table_gives_one_model_as_dense_and_as_sparse(client):
    dense = np.random.default_rng(0).integers(1, 200, (1000, 20)).astype(np.float32)
    y = dense[:, 0] % 7 + dense[:, 1] / 50
    booster = fit(client, chunked(scipy.sparse.csr_matrix(dense)), chunked(y))
    assert_same_model(booster, oracle(dense, y), dense)
