"""Rows are sorted by their label, so that whatever a rank works out alone comes out wrong."""

import json

import numpy as np
import pytest
import xgboost
from packaging.version import Version

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix
from tests.support import assert_close, chunked, coarse_data

X, Y = coarse_data()
X, Y = X[np.argsort(Y)], np.sort(Y)
TIMES = np.exp(Y / 5)
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(Y)).astype(np.float32)
TARGETS = np.column_stack([Y, X[:, 2], -Y])
QUANTILES = {"objective": "reg:quantileerror", "quantile_alpha": np.array([0.1, 0.5, 0.97])}
AVERAGES_LEAVES = Version(xgboost.__version__) < Version("3.4")

# Parameters, and the matrix's arguments.
TASKS = {
    "aft": (
        {
            "objective": "survival:aft",
            "eval_metric": ["aft-nloglik", "interval-regression-accuracy"],
        },
        {"label_lower_bound": TIMES, "label_upper_bound": np.where(Y > 3, np.inf, TIMES * 1.5)},
    ),
    "dart": ({"booster": "dart", "rate_drop": 0.5, "seed_per_iteration": True}, {"label": Y}),
    "constraints": (
        {"monotone_constraints": "(1,0,0,0,0,-1)", "interaction_constraints": "[[0,5],[1,2]]"},
        {"label": Y},
    ),
    "tweedie": ({"objective": "reg:tweedie"}, {"label": TIMES, "weight": WEIGHTS}),
}
ORDER_STATISTICS = {
    "quantiles": (QUANTILES, {"label": Y}),
    "weighted quantile": (QUANTILES | {"quantile_alpha": 0.8}, {"label": Y, "weight": WEIGHTS}),
    "absolute error": ({"objective": "reg:absoluteerror"}, {"label": TIMES}),
    "absolute errors": ({"objective": "reg:absoluteerror"}, {"label": TARGETS, "weight": WEIGHTS}),
}
ONE_RANK = {
    "risk sets": ({"objective": "survival:cox"}, {"label": TIMES * np.where(X[:, 3] > 5, -1, 1)}),
    "ams@0.15": ({"objective": "binary:logistic", "eval_metric": "ams@0.15"}, {"label": Y > 0}),
    "ndcg without qid": ({"eval_metric": "ndcg"}, {"label": np.digitize(Y, [0, 5])}),
}


def both(client, params, fields, kind=DaskQuantileDMatrix, storage="memory"):
    """Our result, XGBoost's model and history, and its matrix."""
    lazy = {name: chunked(values) for name, values in fields.items()}
    with kind(client, chunked(X), **lazy, storage=storage) as dtrain:
        out = dask_boost.train(client, params, dtrain, 5, evals=[(dtrain, "x")], verbose_eval=0)
    local, history = xgboost.DMatrix(X, **fields), {}
    booster = xgboost.train(
        params, local, 5, evals=[(local, "x")], evals_result=history, verbose_eval=False
    )
    assert {worker.storage for worker in out["report"].plan.workers} == {storage}
    return out, booster, history["x"], local


def assert_alike(out, booster, history, local):
    assert_close(out["booster"].predict(local), booster.predict(local))
    assert list(out["history"]["x"]) == list(history)
    assert_close(list(out["history"]["x"].values()), list(history.values()))


def intercept(booster):
    return json.loads(
        json.loads(booster.save_config())["learner"]["learner_model_param"]["base_score"]
    )


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("task", TASKS)
def test_equals_a_single_process(client, task, storage):
    out, *expected = both(client, *TASKS[task], storage=storage)
    assert len(out["report"].plan.workers) == 2
    assert_alike(out, *expected)


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("task", ORDER_STATISTICS)
def test_quantiles_and_medians_start_from_those_of_all_rows(client, task, storage):
    out, booster, history, local = both(client, *ORDER_STATISTICS[task], storage=storage)
    assert_close(intercept(out["booster"]), intercept(booster))
    if AVERAGES_LEAVES:
        # Each leaf is then a mean of the ranks' quantiles, and these ranks are as unlike as can be.
        ((ours,), (theirs,)) = out["history"]["x"].values(), history.values()
        assert ours[-1] < 1.25 * theirs[-1]
        assert_close(ours[-1], float(out["booster"].eval(local).split(":")[1]))
    else:
        assert_alike(out, booster, history, local)


@pytest.mark.filterwarnings("ignore:This fit runs on one worker")
def test_quantiles_in_vector_leaves(client):
    assert_alike(*both(client, QUANTILES | {"multi_strategy": "multi_output_tree"}, {"label": Y}))


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("reason", ONE_RANK)
def test_what_several_ranks_would_get_wrong_runs_on_one(client, reason, storage):
    with pytest.warns(UserWarning, match=f"runs on one worker.*{reason}"):
        out, *expected = both(client, *ONE_RANK[reason], storage=storage)
    assert len(out["report"].plan.workers) == 1
    assert_alike(out, *expected)


def test_the_objective_of_a_continued_model_counts_too(client):
    params, fields = ONE_RANK["risk sets"]
    local = xgboost.DMatrix(X, **fields)
    first = xgboost.train(params, local, 2)
    dtrain = DaskDMatrix(client, chunked(X), chunked(fields["label"]))
    with pytest.warns(UserWarning, match="risk sets"):
        out = dask_boost.train(client, {}, dtrain, 2, xgb_model=first)
    assert_close(out["booster"].predict(local), xgboost.train(params, local, 4).predict(local))
