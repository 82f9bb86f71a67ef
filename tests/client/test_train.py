import json

import numpy as np
import pytest
import xgboost
from distributed import get_task_stream
from xgboost import collective
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError, DeviceError
from tests.support import (
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    fit,
    oracle,
    windowed_data,
)

X, Y = coarse_data()
XV, YV = coarse_data(500, seed=1)
RNG = np.random.default_rng(0)
TARGETS = np.column_stack([Y, X[:, 2], -Y])
CLASSES = np.digitize(Y, [-3, 3])
HOLES = np.where(RNG.random(X.shape) < 0.2, -999, X)

# Features, label, parameters, and other arguments of the matrix.
TASKS = {
    "regression": (X, Y, {}, {}),
    "binary": (X, Y > 0, {"objective": "binary:logistic"}, {}),
    "multiclass": (
        X,
        CLASSES,
        {"objective": "multi:softprob", "num_class": 3},
        {"base_margin": RNG.normal(size=(3000, 3))},
    ),
    "weights": (X, Y, {}, {"weight": RNG.random(3000) * 3}),
    "base margin": (X, Y, {}, {"base_margin": RNG.normal(size=3000)}),
    "missing": (HOLES, Y, {}, {"missing": -999}),
    "multi-output": (X, TARGETS, {}, {}),
    "vector leaf": (X, TARGETS, {"multi_strategy": "multi_output_tree"}, {}),
    "lossguide": (X, Y, {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0}, {}),
    "named": (
        X,
        Y,
        {"monotone_constraints": {"f": 1}},
        {"feature_names": list("abcdef"), "feature_types": ["q"] * 6},
    ),
}


def matrix(client, X=X, y=Y, kind=DaskQuantileDMatrix, **options):
    options = {k: chunked(v, 450) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return kind(client, chunked(X), chunked(y), **options)


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
@pytest.mark.parametrize("task", TASKS)
def test_equals_a_single_process(client, task, kind, storage):
    features, y, params, options = TASKS[task]
    dtrain = matrix(client, features, y, kind, storage=storage, **options)
    out = dask_boost.train(client, params, dtrain, 4, evals=[(dtrain, "train")])
    local, history = xgboost.DMatrix(features, y, **options), {}
    expected = xgboost.train(params, local, 4, evals=[(local, "train")], evals_result=history)
    assert {worker.storage for worker in out["report"].plan.workers} == {storage}
    assert_close(out["booster"].predict(local), expected.predict(local))
    assert_close(dask_boost.predict(client, out, dtrain).compute(), expected.predict(local))
    ((metric, values),) = history["train"].items()
    assert_close(out["history"]["train"][metric], values)


def test_equals_a_single_process_when_both_ranks_summarise(client):
    features, y = windowed_data()
    with get_task_stream(client) as tasks:
        booster = fit(client, chunked(features, 50_000), chunked(y, 50_000))
    assert len({task["worker"] for task in tasks.data if "summarising" in str(task["key"])}) == 2
    assert_same_model(booster, oracle(features, y), features)


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize(
    "params",
    [{"tree_method": "approx"}, {"booster": "gblinear", "updater": "coord_descent"}],
    ids=str,
)
def test_methods_that_need_raw_values(client, params, storage):
    with pytest.raises(DataError, match="Use a DaskDMatrix"):
        dask_boost.train(client, params, matrix(client))
    out = dask_boost.train(client, params, matrix(client, kind=DaskDMatrix, storage=storage), 5)
    expected = oracle(X, Y, params).predict(xgboost.DMatrix(X))
    assert_close(dask_boost.predict(client, out, chunked(X)).compute(), expected)


def test_feature_weights_steer_column_sampling(client):
    weights = [0, 0, 1, 1, 1, 0]
    booster = fit(
        client, chunked(X), chunked(Y), {"colsample_bynode": 0.4}, feature_weights=weights
    )
    assert set(booster.get_score()) == {"f2", "f3", "f4"}


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_hardly_any_rows(client, rows):
    booster = fit(client, chunked(X[:rows]), chunked(Y[:rows]))
    assert_same_model(booster, oracle(X[:rows], Y[:rows]), X[:rows])


@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
def test_early_stopping(client, kind):
    params = [("eta", 0.9), ("eval_metric", "rmse"), ("eval_metric", "mae")]
    evals = [(matrix(client, XV, YV, kind), "valid")]
    out = dask_boost.train(client, params, matrix(client), 99, evals=evals, early_stopping_rounds=3)
    history = {}
    expected = xgboost.train(
        {"eta": 0.9, "eval_metric": ["rmse", "mae"]},
        xgboost.DMatrix(X, Y),
        99,
        evals=[(xgboost.DMatrix(XV, YV), "valid")],
        early_stopping_rounds=3,
        evals_result=history,
    )
    assert out["booster"].best_iteration == expected.best_iteration < 90
    assert list(out["history"]["valid"]) == ["rmse", "mae"]
    assert_close(out["history"]["valid"]["mae"], history["valid"]["mae"])


def test_callbacks(client):
    def callbacks():
        return [
            LearningRateScheduler(lambda epoch: 1 / (1 + epoch / 9)),
            EarlyStopping(rounds=2, save_best=True),
        ]

    evals = [(matrix(client, XV, YV), "valid")]
    out = dask_boost.train(client, {}, matrix(client), 99, evals=evals, callbacks=callbacks())
    local = [(xgboost.DMatrix(XV, YV), "valid")]
    assert_same_model(
        out["booster"],
        xgboost.train({}, xgboost.DMatrix(X, Y), 99, evals=local, callbacks=callbacks()),
        X,
    )


def test_a_callback_that_stops_one_rank_stops_all(client):
    class Stop(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return collective.get_rank() == 1 and epoch == 2

    out = dask_boost.train(client, {}, matrix(client), 9, callbacks=[Stop()])
    assert out["booster"].num_boosted_rounds() == 3


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("labels", [Y, TARGETS], ids=["one target", "three"])
@pytest.mark.parametrize("eval_rows", [1, 3, 500])
def test_custom_objective_and_metric(client, eval_rows, labels, storage):
    def objective(predicted, dtrain):
        return predicted - dtrain.get_label().reshape(predicted.shape), np.ones_like(predicted)

    def metric(predicted, dmatrix):
        assert len(predicted)
        return "my-mae", np.abs(predicted.ravel() - dmatrix.get_label().ravel()).mean()

    given = {"obj": objective, "custom_metric": metric}
    params, history = {"base_score": 0}, {}
    rows = X[:eval_rows], labels[:eval_rows]
    evals = [(matrix(client, *rows, storage=storage), "valid")]
    out = dask_boost.train(client, params, matrix(client, X, labels), 3, evals=evals, **given)
    local = [(xgboost.DMatrix(*rows), "valid")]
    expected = xgboost.train(
        params, xgboost.DMatrix(X, labels), 3, evals=local, evals_result=history, **given
    )
    assert_same_model(out["booster"], expected, X)
    for name in ("rmse", "my-mae"):
        assert_close(out["history"]["valid"][name], history["valid"][name])


@pytest.mark.parametrize("saved", [False, True])
def test_continuing_equals_training_at_once(client, tmp_path, saved):
    dtrain = matrix(client)
    first = model = dask_boost.train(client, {}, dtrain, 2)["booster"]
    if saved:
        first.save_model(model := tmp_path / "model.ubj")
    out = dask_boost.train(client, {}, dtrain, 3, xgb_model=model)
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert first.num_boosted_rounds() == 2


def test_max_bin_comes_from_the_matrix_or_the_parameters(client):
    def thresholds(dtrain, params):
        trees = dask_boost.train(client, params, dtrain, 9)["booster"].trees_to_dataframe()
        return trees[trees.Feature == "f5"].Split.nunique()

    dtrain = matrix(client)
    assert thresholds(dtrain, {}) > 10
    assert thresholds(dtrain, {"max_bin": 4}) == thresholds(matrix(client, max_bin=4), {}) == 3
    with pytest.raises(DataError, match=r"max_bin=4 .* max_bin=8"):
        thresholds(matrix(client, max_bin=4), {"max_bin": 8})


def test_ref_lends_its_cuts_to_a_training_matrix(client):
    coarser = np.floor(X / 5) * 5
    out = dask_boost.train(client, {}, matrix(client, ref=matrix(client, coarser)), 5)
    local = xgboost.QuantileDMatrix(X, Y, ref=xgboost.QuantileDMatrix(coarser))
    assert_same_model(out["booster"], xgboost.train({}, local, 5), X)


def test_matrices_can_swap_roles(client):
    one, other = matrix(client), matrix(client, XV, YV)
    dask_boost.train(client, {}, one, 1, evals=[(other, "valid")])
    out = dask_boost.train(client, {}, other, 5, evals=[(one, "valid")])
    assert_same_model(out["booster"], oracle(XV, YV), XV)


@pytest.mark.faults
@pytest.mark.parametrize("shape", ["skewed", "sorted", "heavy-tailed", "weighted"])
def test_holdout_loss_on_continuous_columns(client, shape):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(170_000, 4))
    y = np.sin(3 * normal[:, 0]) + normal[:, 1] * normal[:, 2] + rng.normal(size=len(normal)) / 2
    features = {"skewed": np.exp(4 * normal), "heavy-tailed": np.sinh(normal**3 / 2)}.get(
        shape, normal
    )
    weights = np.exp(normal[:, 0]) if shape == "weighted" else np.ones(len(y))
    rows = np.argsort(normal[:140_000, 0]) if shape == "sorted" else np.arange(140_000)
    options = {"weight": weights[rows]} if shape == "weighted" else {}
    given = {name: chunked(values, 30_000) for name, values in options.items()}
    ours = fit(
        client, chunked(features[rows], 30_000), chunked(y[rows], 30_000), rounds=60, **given
    )

    def loss(booster):
        errors = booster.inplace_predict(features[140_000:]) - y[140_000:]
        return np.sqrt(np.average(errors**2, weights=weights[140_000:]))

    # Any change of cuts moves the loss by up to a percent, in either direction.
    assert loss(ours) < 1.015 * loss(oracle(features[rows], y[rows], rounds=60, **options))


def test_verbose_eval_prints_on_the_client(client, capsys):
    dtrain = matrix(client)
    out = dask_boost.train(client, {}, dtrain, 6, evals=[(dtrain, "my set")], verbose_eval=4)
    rmse = out["history"]["my set"]["rmse"]
    assert capsys.readouterr().out.splitlines() == [
        f"[{i}]\tmy set-rmse:{rmse[i]:.5f}" for i in (0, 4, 5)
    ]
    dask_boost.train(client, {}, dtrain, 2, evals=[(dtrain, "train")], verbose_eval=False)
    assert capsys.readouterr().out == ""


def test_the_model_does_not_keep_the_workers_thread_count(client):
    config = json.loads(fit(client, chunked(X), chunked(Y)).save_config())
    assert config["learner"]["generic_param"]["nthread"] == "0"


def test_bad_calls(client):
    dtrain = matrix(client)
    with pytest.raises(DeviceError, match="no worker has it"):
        dask_boost.train(client, {"device": "cuda"}, dtrain)
    with pytest.raises(TypeError, match="dtrain must be"):
        dask_boost.train(client, {}, xgboost.DMatrix(X, Y))
    with pytest.raises(DataError, match="no label"):
        dask_boost.train(client, {}, DaskQuantileDMatrix(client, chunked(X)))
    with pytest.raises(DataError, match="5 columns, but the model has 6"):
        dask_boost.train(client, {}, dtrain, evals=[(matrix(client, X[:, 1:]), "valid")])
    with pytest.raises(ValueError, match="Pass evals"):
        dask_boost.train(client, {}, dtrain, early_stopping_rounds=2)
    dtrain.close()
    with pytest.raises(DataError, match="closed"):
        dask_boost.train(client, {}, dtrain)


def test_training_on_a_lazy_prediction(client):
    first = oracle(X, Y)
    margin = dask_boost.predict(client, first, chunked(X), output_margin=True)
    booster = fit(client, chunked(X), chunked(Y), base_margin=margin)
    assert_same_model(booster, oracle(X, Y, base_margin=first.inplace_predict(X)), X)


@pytest.mark.in_process
@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("types", [None, ["q"] * 5 + ["c"]])
def test_a_long_array_gives_a_model_without_made_up_names_or_types(client, storage, types):
    X, y = coarse_data(20_000)
    X[:, 5] = np.digitize(y, [-3, 0, 3])
    model = fit(client, chunked(X, 20_000), chunked(y), storage=storage, feature_types=types)
    assert (model.feature_names, model.feature_types) == (None, types)
    assert_same_model(model, oracle(X, y, feature_types=types), X)
