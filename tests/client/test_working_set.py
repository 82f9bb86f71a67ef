"""Boosting on samples of the rows. The oracle is XGBoost on the rows and weights drawn."""

import json
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from packaging.version import Version
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error, roc_auc_score
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from dask_boost._model.model_json import learner_config
from dask_boost._steps import working_set as step
from tests.client.test_scores import last_scores, xgboost_scores
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    counted,
    oracle,
    spill_files,
)

X, Y = coarse_data(6000)
ROW = np.arange(len(Y))
WEIGHTS = np.where(ROW % 7, 1 + ROW % 3, 0).astype(np.float32)
FAST = {"eta": 0.75, "max_depth": 3}
PER_DRAW = 4
ROUNDS = 2 * PER_DRAW + 1
OBJECTIVES = {
    "reg:squarederror": (Y + 9, {"eval_metric": ["mae", "rmse", "mape"]}),
    "binary:logistic": (Y > 6, {"eval_metric": ["auc", "error@0.3", "aucpr", "logloss"]}),
    "binary:hinge": (Y > 0, {}),
    "multi:softprob": (
        np.digitize(Y, [-3, 6]),
        {"num_class": 3, "eval_metric": ["auc", "mlogloss"]},
    ),
    "multi:softmax": (np.digitize(Y, [-3, 6]), {"num_class": 3, "eval_metric": ["merror", "auc"]}),
    "count:poisson": (np.abs(Y).round(), {"eval_metric": ["rmsle", "poisson-nloglik"]}),
    "reg:gamma": (np.abs(Y) + 1, {"eval_metric": ["gamma-nloglik", "gamma-deviance"]}),
    "reg:tweedie": (np.abs(Y).round(), {"tweedie_variance_power": 1.3}),
    "reg:absoluteerror": (Y + 9, {}),
    "reg:quantileerror": (Y + 9, {"quantile_alpha": [0.2, 0.7]}),
    "reg:pseudohubererror": (
        np.column_stack([Y + 9, X[:, 2]]) / 9,
        {"multi_strategy": "multi_output_tree", "huber_slope": 2},
    ),
}


@pytest.fixture(autouse=True)
def several_chunks_and_draws(monkeypatch):
    monkeypatch.setattr(step, "rounds_per_draw", lambda *_: PER_DRAW)
    monkeypatch.setattr(step, "CHUNK_VALUES", 1600)


def matrix(client, features=X, labels=Y, rows=700, kind=DaskQuantileDMatrix, **options):
    options = {n: chunked(o, 1100) if isinstance(o, np.ndarray) else o for n, o in options.items()}
    return kind(client, chunked(features, rows), chunked(labels, 900), **options)


def train(client, dtrain, params=FAST, rounds=ROUNDS, working_set=0.3, **options):
    return dask_boost.train(
        client, params, dtrain, rounds, working_set=working_set, verbose_eval=False, **options
    )


def intercept(booster):
    return json.loads(
        json.loads(booster.save_config())["learner"]["learner_model_param"]["base_score"]
    )


def squared_error(margins, shard):
    weights = shard.get_weight() if shard.get_weight().size else np.ones_like(margins)
    return (margins - shard.get_label()) * weights, weights


def test_each_stretch_is_xgboosts_on_the_rows_that_were_drawn(client, tmp_path):
    """A round's gradients are written down as the sample's matrix has them, and trained on here."""

    def spy(dask_worker, on):
        def update(booster, shard, epoch, fobj=None):
            rows = shard.get_float_info("label_lower_bound")
            np.save(
                tmp_path / f"{epoch}-{xgboost.collective.get_rank()}", [rows, shard.get_weight()]
            )
            dask_worker.real_update(booster, shard, epoch, fobj)

        dask_worker.real_update = getattr(dask_worker, "real_update", xgboost.Booster.update)
        xgboost.Booster.update = update if on else dask_worker.real_update

    numbers = {"label_lower_bound": ROW, "label_upper_bound": ROW}
    client.run(spy, on=True)
    try:
        out = train(client, matrix(client, weight=WEIGHTS, **numbers), FAST | {"base_score": 1})
    finally:
        client.run(spy, on=False)
    everything, margins = xgboost.QuantileDMatrix(X), np.ones(len(Y), np.float32)
    draws, seen = out["report"].draws, set()
    assert [draw.round for draw in draws] == [0, PER_DRAW, 2 * PER_DRAW]
    for draw in draws:
        parts = [np.load(path) for path in sorted(tmp_path.glob(f"{draw.round}-*"))]
        assert abs(parts[0].shape[1] - parts[1].shape[1]) <= 1
        rows, weights = np.hstack(parts)
        rows = rows.astype(int)
        assert 1750 < len(rows) == len(set(rows)) == draw.rows <= 1800
        assert WEIGHTS[rows].all()
        assert weights.sum() == pytest.approx(WEIGHTS.sum(), rel=0.1)
        errors = np.abs(margins - Y)
        assert errors[rows].mean() > 1.2 * errors.mean()
        assert set(rows) - seen
        seen |= set(rows)
        sample = xgboost.QuantileDMatrix(
            X[rows], Y[rows], weight=weights, base_margin=margins[rows], ref=everything
        )
        stretch = xgboost.train(FAST, sample, min(PER_DRAW, ROUNDS - draw.round))
        margins = stretch.inplace_predict(X, base_margin=margins)
    assert_close(out["booster"].inplace_predict(X), margins)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_intercept_scores_and_loss_by_objective(client, objective):
    y, params = OBJECTIVES[objective]
    params = FAST | params | {"objective": objective, "eta": 0.5}
    data = matrix(client, X, y, weight=WEIGHTS)
    out = train(client, data, params, 7, 0.5, evals=[(data, "x")])
    booster, exact = out["booster"], oracle(X, y, params, 7, weight=WEIGHTS)
    assert intercept(booster) == pytest.approx(intercept(exact), rel=3e-3, abs=1e-4)
    real = xgboost_scores(booster, X, y, weight=WEIGHTS)
    assert last_scores(out, "x") == pytest.approx(real, abs=1e-4)
    assert list(out["history"]["x"]) == list(params.get("eval_metric", real))
    assert real == pytest.approx(xgboost_scores(exact, X, y, weight=WEIGHTS), rel=0.25, abs=0.02)


@pytest.mark.faults
def test_the_model_depends_on_the_seed_and_not_on_the_cluster(client, monkeypatch):
    """The labels are sorted, so that one worker has most of the rows that are drawn."""
    order = np.argsort(Y)
    features, labels = X[order], Y[order] > 6
    params = FAST | {"objective": "binary:logistic", "colsample_bynode": 0.7}
    expected = train(client, matrix(client, features, labels), params)["booster"]
    monkeypatch.setattr(step, "CHUNK_VALUES", 450)
    for options in [
        {"workers": [min(client.nthreads())]},
        {"storage": "disk"},
        {"kind": DaskDMatrix},
    ]:
        other = train(client, matrix(client, features, labels, 2500, **options), params)
        assert_same_model(other["booster"], expected, X)
    reseeded = train(client, matrix(client, features, labels), params | {"seed": 1})["booster"]
    assert not np.allclose(reseeded.inplace_predict(X), expected.inplace_predict(X), atol=0.01)


def test_a_quantile_as_intercept_is_close_for_labels_far_from_zero(client):
    params = {"objective": "reg:quantileerror", "quantile_alpha": 0.95}
    booster = train(client, matrix(client, X, Y + 1e5), params, 1)["booster"]
    assert intercept(booster) == pytest.approx([np.quantile(Y, 0.95) + 1e5], abs=0.05, rel=0)


def test_cover_is_that_of_all_rows(client):
    trees = train(client, matrix(client))["booster"].trees_to_dataframe()
    np.testing.assert_allclose(trees[trees.Node == 0].Cover, len(Y), rtol=0.1)


def test_a_function_as_objective_sees_the_users_fields(client):
    def objective(margins, shard):
        assert np.array_equal(shard.get_base_margin(), shard.get_label() / 2)
        assert shard.num_col() == X.shape[1]
        assert set(shard.get_weight()) <= set(WEIGHTS)
        return squared_error(margins, shard)

    data = matrix(client, weight=WEIGHTS, base_margin=Y / 2)
    built_in, function = (
        train(client, data, obj=own, evals=[(data, "x")]) for own in (None, objective)
    )
    local = xgboost.DMatrix(X, Y, weight=WEIGHTS, base_margin=Y / 2)
    assert_close(function["booster"].predict(local), built_in["booster"].predict(local))
    real = xgboost_scores(function["booster"], X, Y, weight=WEIGHTS, base_margin=Y / 2)
    assert last_scores(function, "x") == pytest.approx(real, abs=1e-4)


def test_a_function_with_several_outputs(client):
    def objective(margins, shard):
        return margins - shard.get_label().reshape(margins.shape), np.ones_like(margins)

    data, params = matrix(client, X, np.column_stack([Y, X[:, 2]])), FAST | {"base_score": 0}
    built_in, function = (
        train(client, data, params, obj=own)["booster"] for own in (None, objective)
    )
    assert_same_model(function, built_in, X)


def test_survival_times(client):
    bounds = {"label_lower_bound": np.exp(Y / 9), "label_upper_bound": np.exp(Y / 9 + 0.5)}
    data = DaskQuantileDMatrix(client, chunked(X), **{n: chunked(own) for n, own in bounds.items()})
    params = FAST | {"objective": "survival:aft", "aft_loss_distribution_scale": 0.4}
    out = train(client, data, params, evals=[(data, "x")])
    assert last_scores(out, "x") == pytest.approx(dask_boost.evaluate(client, out, data), abs=1e-4)
    assert out["history"]["x"]["aft-nloglik"][-1] < out["history"]["x"]["aft-nloglik"][0]


def test_categories_and_missing_values(client):
    frame = pd.DataFrame(
        {"a": np.where(ROW % 4, X[:, 0], np.nan), "c": np.array(list("uvwxyz"))[ROW // 1000]}
    )
    y = np.float32(frame.a.isna() * 5 + frame.c.isin(["v", "z"]) * 3)
    data = DaskQuantileDMatrix(client, dd.from_pandas(frame, 5), chunked(y))
    out = train(client, data, evals=[(data, "x")])
    predicted = out["booster"].inplace_predict(frame.astype({"c": "category"}))
    np.testing.assert_allclose(predicted, y, atol=0.01)
    assert last_scores(out, "x")["rmse"] == pytest.approx(
        np.sqrt(np.mean((predicted - y) ** 2)), abs=1e-5
    )


def test_sparse_rows_give_the_model_of_dense_ones(client):
    values = np.hstack([np.zeros((len(Y), 40), np.float32), np.where(X > -5, X, 0)])
    features = scipy.sparse.csr_matrix(values)
    lazy = chunked(values).map_blocks(scipy.sparse.csr_matrix, meta=features[:0])
    data = DaskQuantileDMatrix(client, lazy, chunked(Y), min_values_per_bin=1)
    out = train(client, data, evals=[(data, "x")])
    assert_same_model(
        out["booster"], train(client, matrix(client, values, missing=0))["booster"], features
    )
    assert last_scores(out, "x") == pytest.approx(xgboost_scores(out["booster"], features, Y))


def test_subsets_read_the_source_once_and_keep_no_scratch(client, tmp_path):
    reads, is_past = Tally(tmp_path), (ROW < 4000) & (ROW % 5 > 0)
    data = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y), storage="disk")
    past, others, one = data.subset(is_past), data.subset(~is_past), data.subset(ROW == 9)
    out = train(client, past, evals=[(others, "others"), (one, "one")])
    files = spill_files(client)
    assert_same_model(
        out["booster"], train(client, matrix(client, X[is_past], Y[is_past]))["booster"], X
    )
    for name, rows in {"others": ~is_past, "one": ROW == 9}.items():
        real = xgboost_scores(out["booster"], X[rows], Y[rows])
        assert last_scores(out, name) == pytest.approx(real, abs=1e-5)
    train(client, past, evals=[(others, "others"), (one, "one")])
    assert len(spill_files(client)) == len(files)
    exact = train(client, data, working_set=None)
    assert_same_model(exact["booster"], oracle(X, Y, FAST, ROUNDS), X)
    assert len(reads.items()) == 9


def test_continuing_a_model(client):
    old, data = oracle(X + 0.1, Y, FAST, 3), matrix(client)
    out = train(client, data, xgb_model=old, evals=[(data, "x")])
    assert_same_model(out["booster"][:3], old, X)
    assert last_scores(out, "x") == pytest.approx(xgboost_scores(out["booster"], X, Y))
    margins = old.inplace_predict(X)
    rest = train(client, matrix(client, base_margin=margins))["booster"]
    assert_close(out["booster"].inplace_predict(X), rest.inplace_predict(X, base_margin=margins))


def test_early_stopping_and_callbacks_see_the_whole_model(client, tmp_path):
    class Saving(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            assert model.num_boosted_rounds() == epoch + 1
            if epoch == PER_DRAW + 1:
                model.save_model(tmp_path / f"{xgboost.collective.get_rank()}.json")

    noisy = Y + np.random.default_rng(0).normal(0, 3, len(Y))
    data, valid = matrix(client, X[:4000], noisy[:4000]), matrix(client, X[4000:], noisy[4000:])
    schedule = LearningRateScheduler(lambda epoch: 0.3)
    callbacks = [Saving(), schedule, EarlyStopping(rounds=3, save_best=True)]
    out = train(client, data, rounds=200, evals=[(valid, "x")], callbacks=callbacks)
    booster, history = out["booster"], out["history"]["x"]["rmse"]
    assert PER_DRAW + 2 < booster.num_boosted_rounds() == np.argmin(history) + 1 == len(history) - 3
    assert min(history) == pytest.approx(xgboost_scores(booster, X[4000:], noisy[4000:])["rmse"])
    assert_same_model(xgboost.Booster(model_file=tmp_path / "1.json"), booster[: PER_DRAW + 2], X)


@pytest.mark.faults
@pytest.mark.parametrize("stop", [1, PER_DRAW, PER_DRAW + 1])
def test_a_resumed_checkpoint_gives_the_same_model(client, tmp_path, stop):
    data, params = matrix(client), FAST | {"colsample_bytree": 0.6}
    expected = train(client, data, params, evals=[(data, "x")])
    train(client, data, params, stop, evals=[(data, "x")], checkpoint=tmp_path)
    for _ in range(2):
        out = train(client, data, params, evals=[(data, "x")], checkpoint=tmp_path)
        assert_same_model(out["booster"], expected["booster"], X)
        assert_close(out["history"]["x"]["rmse"], expected["history"]["x"]["rmse"])
    with pytest.raises(DataError, match=r"working_set was 0\.3, and is now 0\.4"):
        train(client, data, params, working_set=0.4, evals=[(data, "x")], checkpoint=tmp_path)


def test_a_metric_as_function_is_exact(client):
    labels, functions = (Y > 0).astype(int), [mean_absolute_error, roc_auc_score]
    model = dask_boost.DaskXGBClassifier(n_estimators=2, eval_metric=functions, working_set=900)
    model.fit(X, labels, eval_set=[(X, labels)], sample_weight_eval_set=[WEIGHTS], verbose=False)
    history, found = model.evals_result()["validation_0"], model.predict_proba(X)[:, 1]
    for function in functions:
        expected = function(labels, found, sample_weight=WEIGHTS)
        assert history[function.__name__][-1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.skipif(
    Version(xgboost.__version__) < Version("3.5"),
    reason="Earlier versions have no multi_projection_ratio.",
)
def test_the_intercept_ignores_how_targets_are_projected(client):
    params = {"multi_strategy": "multi_output_tree", "multi_projection_ratio": 0.4}
    data = dask_boost.DaskQuantileDMatrix(client, chunked(X), chunked(X))
    booster = dask_boost.train(client, params, data, 1, working_set=0.5)["booster"]
    intercept = learner_config(booster)["learner_model_param"]["base_score"]
    assert_close(json.loads(intercept), X.mean(axis=0))


def test_a_function_that_wants_the_features_is_told(client):
    data = matrix(client)
    with pytest.raises(NotImplementedError, match="is not given the features"):
        train(
            client, data, evals=[(data, "x")], custom_metric=lambda _, d: ("a", d.get_data().sum())
        )


def test_estimators(client):
    labels = np.array(["low", "middle", "high"])[np.digitize(Y, [-3, 3])]
    model = clone(dask_boost.DaskXGBClassifier(n_estimators=5, working_set=0.25)).fit(X, labels)
    assert pickle.loads(pickle.dumps(model)).score(X, labels) > 0.8
    exact = clone(model).set_params(working_set=None).fit(X, labels)
    assert not np.allclose(model.predict_proba(X), exact.predict_proba(X), atol=0.01)
    assert (
        dask_boost.DaskXGBRFRegressor(n_estimators=3, working_set=2000).fit(X, Y).score(X, Y) > 0.7
    )


def test_plan_and_report_say_what_is_drawn(client):
    data = matrix(client)
    plan, report = (
        dask_boost.plan(client, FAST, data, working_set=1500),
        train(client, data)["report"],
    )
    assert (plan.working_set, [worker.rows for worker in plan.workers]) == (1500, [3000, 3000])
    for text in (str(plan), plan._repr_html_()):
        assert "up to 1,500 of the 6,000 rows (25%)" in text
    for text in (str(report), report._repr_html_()):
        assert "drawn 3 times" in text
    saved = json.loads(report.to_json())
    assert (saved["working_set"], saved["draws"][1]["round"]) == (1800, PER_DRAW)


@pytest.mark.parametrize("working_set", ["auto", 1.0, 6000, 1e7])
def test_a_working_set_of_all_rows_is_the_ordinary_fit(client, working_set):
    out = train(client, matrix(client), rounds=2, working_set=working_set)
    assert (out["report"].plan.working_set, out["report"].draws) == (None, ())
    assert_same_model(out["booster"], oracle(X, Y, FAST, 2), X)


@pytest.mark.faults
def test_too_many_rows_are_refused_with_this_remedy(client):
    rows = da.zeros((100_000_000, 1), "f4", chunks=1_000_000)
    data = DaskQuantileDMatrix(client, rows, rows[:, 0])
    assert 'working_set="auto"' in dask_boost.plan(client, {}, data).refusal
    assert "working_set" not in dask_boost.plan(client, {"rate_drop": 0.1}, data).refusal
    with dask.config.set({"boost.disk.limit": "10MB"}):
        assert "of disk" in dask_boost.plan(client, {}, data, working_set="auto").refusal


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("params", "options", "reason"),
    [
        ({"objective": "rank:ndcg"}, {"qid": ROW // 9}, "whole queries"),
        ({"objective": "survival:cox"}, {}, "risk sets"),
        ({"booster": "dart"}, {}, "dart"),
        ({"booster": "gblinear"}, {}, "gblinear"),
        ({"tree_method": "approx"}, {}, "only tree_method='hist'"),
        ({"eval_metric": "ams@0.1"}, {}, "ams@0.1.* needs all rows"),
    ],
)
def test_what_cannot_work_is_refused_before_reading(client, params, options, reason):
    data = matrix(client, kind=DaskDMatrix, **options)
    with pytest.raises(ValueError, match=f"working_set cannot be used here.*{reason}"):
        train(client, data, params, evals=[(data, "x")])
    assert "not read" in repr(data)


@pytest.mark.parametrize("size", [0, 1, True, -0.1, 1.5, 99, 250.5, np.nan, np.inf, "5%", [0.1]])
def test_bad_sizes(client, size):
    with pytest.raises(ValueError, match="Give a share of the rows"):
        train(client, matrix(client), working_set=size)
