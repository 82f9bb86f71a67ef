"""Every score is true of the model that is returned, on all the rows named."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import xgboost
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score
from xgboost.callback import EarlyStopping, TrainingCallback

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from tests.support import assert_close, assert_same_model, chunked, coarse_data, oracle

X, Y = coarse_data()
ROW = np.arange(len(Y))
WEIGHTS = np.where(ROW < 1500, 0.01, 1 + ROW % 3).astype(np.float32)
OBJECTIVES = {
    "reg:squarederror": (Y, {"eval_metric": ["mae", "rmse"]}),
    "binary:logistic": (Y > 0, {"eval_metric": ["auc", "logloss"]}),
    "multi:softprob": (np.digitize(Y, [-3, 3]), {"num_class": 3}),
    "count:poisson": (np.abs(Y).round(), {}),
    "reg:quantileerror": (Y, {"quantile_alpha": [0.2, 0.7]}),
    "reg:pseudohubererror": (
        np.column_stack([Y, X[:, 2]]) / 9,
        {"multi_strategy": "multi_output_tree"},
    ),
}


def train(client, params, matrix, rounds=3, **options):
    return dask_boost.train(client, params, matrix, rounds, verbose_eval=False, **options)


def xgboost_scores(booster, *args, **options):
    """XGBoost's scores from the raw rows, in one process."""
    items = booster.copy().eval(xgboost.DMatrix(*args, enable_categorical=True, **options), "x")
    return {k[2:]: float(v) for k, v in (item.rsplit(":", 1) for item in items.split("\t")[1:])}


def last_scores(out, name):
    return {metric: values[-1] for metric, values in out["history"][name].items()}


@pytest.mark.parametrize("start", ["afresh", "offsets", "continued", "both, on disk", "raw"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_last_score_is_that_of_the_predictions(client, objective, start):
    (y, params), fields = OBJECTIVES[objective], {}
    params = params | {"objective": objective, "max_depth": 3}
    # The old model splits between this data's values, and the new rows lack half of its range.
    old = None if start in ("afresh", "offsets") else oracle(X + 0.1, y, params, 2)
    is_new = X[:, 0] > 0
    if start != "continued":
        fields["weight"] = WEIGHTS
    if start in ("offsets", "both, on disk", "raw"):
        shape = oracle(X, y, params, 1).inplace_predict(X).shape
        fields["base_margin"] = np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float32)
    new = {name: values[is_new] for name, values in fields.items()}
    kind = DaskDMatrix if start == "raw" else DaskQuantileDMatrix
    storage = "disk" if "disk" in start else "auto"
    dtrain, dvalid = (
        kind(
            client,
            chunked(X[rows]),
            chunked(y[rows]),
            storage=storage,
            **{n: chunked(v[rows]) for n, v in fields.items()},
        )
        for rows in (is_new, slice(None))
    )
    out = train(client, params, dtrain, evals=[(dtrain, "train"), (dvalid, "all")], xgb_model=old)
    booster = out["booster"]
    local = xgboost.DMatrix(X[is_new], y[is_new], **new)
    expected = xgboost.train(params, local, 3, xgb_model=old)
    assert_close(booster.predict(local), expected.predict(local))
    real = xgboost_scores(booster, X, y, **fields)
    assert last_scores(out, "all") == pytest.approx(real, abs=1e-4)
    assert dask_boost.evaluate(client, out, dvalid) == pytest.approx(real, abs=1e-4)
    on_new_rows = xgboost_scores(booster, X[is_new], y[is_new], **new)
    assert last_scores(out, "train") == pytest.approx(on_new_rows, abs=1e-4)


@pytest.mark.parametrize("start", ["afresh", "offsets", "continued"])
def test_survival_scores_use_the_models_scale(client, start):
    params, times = {"objective": "survival:aft", "aft_loss_distribution_scale": 0.4}, np.exp(Y / 9)
    fields = {"label_lower_bound": times, "label_upper_bound": times}
    old = (
        xgboost.train(params, xgboost.DMatrix(X + 0.1, **fields), 2)
        if start == "continued"
        else None
    )
    fields |= {"base_margin": X[:, 0] / 20} if start == "offsets" else {}
    data = DaskQuantileDMatrix(client, chunked(X), **{n: chunked(own) for n, own in fields.items()})
    out = train(client, params, data, evals=[(data, "x")], xgb_model=old)
    predicted = out["booster"].predict(xgboost.DMatrix(X, **fields))
    real = {"aft-nloglik": -scipy.stats.lognorm.logpdf(times, 0.4, scale=predicted).mean()}
    assert last_scores(out, "x") == pytest.approx(real, abs=1e-4)
    assert dask_boost.evaluate(client, out, data) == pytest.approx(real, abs=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"eval_metric": "mphe", "huber_slope": 3},
        {"eval_metric": "quantile", "quantile_alpha": 0.8},
        {"eval_metric": ["ndcg@2", "ndcg"], "ndcg_exp_gain": False},
    ],
)
def test_evaluate_keeps_the_parameters_of_the_models_metrics(client, params):
    data = DaskDMatrix(client, chunked(X), chunked(abs(Y).round()), qid=chunked(ROW // 9))
    out = train(client, params, data, evals=[(data, "x")])
    assert dask_boost.evaluate(client, out, data) == pytest.approx(last_scores(out, "x"))


def test_evaluate_repeats_an_estimators_functions_and_its_missing(client):
    model = dask_boost.DaskXGBRegressor(n_estimators=2, eval_metric=mean_absolute_error, missing=1)
    history = model.fit(X, Y, eval_set=[(X, Y)], verbose=False).evals_result()["validation_0"]
    scores = dask_boost.evaluate(
        client, model, DaskDMatrix(client, chunked(X), chunked(Y), missing=1)
    )
    assert scores == pytest.approx({name: values[-1] for name, values in history.items()})
    plain = DaskDMatrix(client, chunked(X), chunked(Y))
    assert dask_boost.evaluate(client, model, plain) == pytest.approx(scores)
    model.get_booster().set_attr(dask_boost=None)  # As in a model of plain XGBoost.
    with pytest.raises(DataError, match="The estimator has missing=1"):
        dask_boost.evaluate(client, model, plain)


def test_evaluate_gives_a_function_margins_if_asked(client):
    model = oracle(X, Y > 0, {"objective": "binary:logistic"})
    data, least = (
        DaskDMatrix(client, chunked(X), chunked(Y > 0)),
        lambda found, _: ("least", found.min()),
    )
    scores = dask_boost.evaluate(client, model, data, custom_metric=least, output_margin=True)
    assert scores["least"] == pytest.approx(model.inplace_predict(X, predict_type="margin").min())


def test_values_and_categories_that_training_never_saw(client):
    """The splits part present from missing, and some categories from all others."""
    frame = pd.DataFrame(
        {"a": np.where(ROW % 2, 1, np.nan), "c": pd.Categorical.from_codes(ROW % 3, list("uvwx"))}
    )
    y = (ROW % 2 * 10 + (ROW % 3 == 2) * 5).astype(np.float32)
    later = frame.assign(a=frame.a * 50, c=frame.c.where(ROW % 5 > 0, "x"))
    dtrain, dvalid = (
        DaskQuantileDMatrix(client, dd.from_pandas(own, 3), chunked(y)) for own in (frame, later)
    )
    out = train(client, {}, dtrain, evals=[(dvalid, "later")])
    assert last_scores(out, "later") == pytest.approx(xgboost_scores(out["booster"], later, y))


@pytest.mark.in_process
@pytest.mark.parametrize("gaps_of_ref", [0, 0.2])
@pytest.mark.parametrize("far", [99, -99])
def test_training_rows_far_outside_the_range_of_a_ref(client, gaps_of_ref, far):
    chance = np.random.default_rng(0).random(X.shape)
    narrow = np.where(chance < gaps_of_ref, np.nan, X)
    wide = np.where(chance < 0.2, np.nan, np.where(chance > 0.9, far, X))
    y = 20.0 * np.isnan(wide[:, 0])
    ref = DaskQuantileDMatrix(client, chunked(narrow), chunked(y))
    data = DaskQuantileDMatrix(client, chunked(wide), chunked(y), ref=ref)
    out = train(client, {"eta": 1}, data, evals=[(data, "train"), (data.subset(ROW < 999), "part")])
    np.testing.assert_allclose(out["booster"].inplace_predict(wide), y, atol=0.01)
    for name, rows in [("train", slice(None)), ("part", slice(999))]:
        expected = xgboost_scores(out["booster"], wide[rows], y[rows])
        assert last_scores(out, name) == pytest.approx(expected, abs=1e-5)
    assert dask_boost.cv(client, {"eta": 1}, data, 3, nfold=2)["test-rmse-mean"].iloc[-1] < 0.01
    ref.close()
    with pytest.raises(DataError, match="ref of dtrain is closed"):
        train(client, {}, data)


@pytest.mark.in_process
def test_training_rows_with_a_category_that_the_rows_of_a_ref_lack(client):
    def frame(count):
        return pd.DataFrame({"c": pd.Categorical.from_codes(ROW % count, list("uvwx"))})

    y = 10.0 * (ROW % 4 == 3)
    ref = DaskQuantileDMatrix(client, dd.from_pandas(frame(3), 3), chunked(y))
    data = DaskQuantileDMatrix(client, dd.from_pandas(frame(4), 3), chunked(y), ref=ref)
    out = train(client, {"eta": 1}, data, evals=[(data, "train")])
    assert last_scores(out, "train") == pytest.approx(
        xgboost_scores(out["booster"], frame(4), y), abs=1e-5
    )


def test_continuing_sparse_rows_with_callbacks_and_a_checkpoint(client, tmp_path):
    class Saving(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            assert model.num_boosted_rounds() == 5 + epoch
            model.save_model(tmp_path / f"{xgboost.collective.get_rank()}.json")

    def wide(values):
        return scipy.sparse.hstack([scipy.sparse.csr_matrix((3000, 50)), values], "csr")

    old, features = oracle(wide(X + 0.1), Y, {}, 4), wide(X)
    lazy = chunked(features.toarray()).map_blocks(scipy.sparse.csr_matrix, meta=features[:0])
    dtrain = DaskQuantileDMatrix(client, lazy, chunked(Y), min_values_per_bin=1)
    for rounds in (2, 5):
        callbacks = [Saving(), EarlyStopping(rounds=9, save_best=True)]
        options = {"callbacks": callbacks, "checkpoint": tmp_path / "c", "evals": [(dtrain, "x")]}
        out = train(client, {}, dtrain, rounds, xgb_model=old, **options)
    expected = xgboost.train({}, xgboost.DMatrix(features, Y), 5, xgb_model=old)
    assert_same_model(out["booster"], expected, features)
    assert_same_model(xgboost.Booster(model_file=tmp_path / "0.json"), expected, features)
    assert last_scores(out, "x") == pytest.approx(xgboost_scores(expected, features, Y), abs=1e-4)


def test_offsets_outlast_callbacks_functions_resuming_and_the_fit(client, tmp_path):
    class Resetting(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 1:
                model.reset()

    def objective(margins, shard):
        assert np.array_equal(shard.get_base_margin(), shard.get_label() / 2)
        return margins - shard.get_label(), np.ones_like(margins)

    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), base_margin=chunked(Y / 2))
    expected = oracle(X, Y, {"base_score": 0}, 4, base_margin=Y / 2)
    train(client, {"base_score": 0}, dtrain, 2, checkpoint=tmp_path)
    for options in [{"callbacks": [Resetting()]}, {"obj": objective}, {"checkpoint": tmp_path}]:
        assert_same_model(
            train(client, {"base_score": 0}, dtrain, 4, **options)["booster"], expected, X
        )


def test_rounds_after_early_stopping_count(client):
    old = dask_boost.DaskXGBRegressor(n_estimators=30, early_stopping_rounds=2)
    old.fit(X[:2000], Y[:2000], eval_set=[(X[2000:], -Y[2000:])], verbose=False)
    new = dask_boost.DaskXGBRegressor(n_estimators=3).fit(X, Y, xgb_model=old)
    assert_close(new.predict(X), new.get_booster().inplace_predict(X))
    assert old.best_iteration == 0


def test_an_estimator_refreshes_leaves(client):
    old, params = oracle(X, Y), {"process_type": "update", "updater": "refresh"}
    with pytest.warns(UserWarning, match="one worker"):
        new = dask_boost.DaskXGBRegressor(n_estimators=5, **params).fit(X, -Y, xgb_model=old)
    expected = xgboost.train(params, xgboost.DMatrix(X, -Y), 5, xgb_model=old)
    assert_same_model(new.get_booster(), expected, X)


@pytest.mark.parametrize("first_weight", [0, 0.01])
def test_a_function_is_exact_over_all_workers(client, first_weight):
    weights, labels = np.where(ROW < 1500, first_weight, 1), (Y + ROW / 300 > 5).astype(int)
    model = dask_boost.DaskXGBClassifier(
        n_estimators=2, eval_metric=[mean_absolute_error, roc_auc_score]
    )
    model.fit(X, labels, eval_set=[(X, labels)], sample_weight_eval_set=[weights], verbose=False)
    for name, values in model.evals_result()["validation_0"].items():
        if name != "logloss":
            real = globals()[name](labels, model.predict_proba(X)[:, 1], sample_weight=weights)
            assert values[-1] == pytest.approx(real, abs=1e-6)


def test_a_function_of_many_sorted_rows_is_exact_in_every_call(client):
    def r2(predicted, rows):
        return "r2", r2_score(rows.get_label().reshape(predicted.shape), predicted)

    x = np.linspace(0, 1, 70_000, dtype=np.float32)[:, None]
    y = x + np.random.default_rng(0).normal(0, 0.1, (len(x), 16)).astype(np.float32)
    data = DaskQuantileDMatrix(client, chunked(x, 20_000), chunked(y, 20_000), max_bin=16)
    params, options = {"max_depth": 2, "eta": 1}, {"custom_metric": r2}
    for working_set in (None, 20_000):
        out = train(
            client, params, data, 1, evals=[(data, "x")], working_set=working_set, **options
        )
        expected = pytest.approx(r2_score(y, out["booster"].inplace_predict(x)), abs=1e-4)
        assert last_scores(out, "x")["r2"] == expected
    assert dask_boost.evaluate(client, out, data, **options)["r2"] == expected
    table = dask_boost.cv(client, params, data, 1, nfold=2, **options)
    assert table["test-r2-mean"][0] == pytest.approx(expected.expected, abs=0.01)


@pytest.mark.parametrize("has_margins", [True, False])
def test_a_function_sees_the_users_base_margin(client, has_margins):
    def total(predicted, rows):
        return "total", np.abs(rows.get_base_margin()).sum(dtype=float)

    data = DaskDMatrix(
        client, chunked(X), chunked(Y), base_margin=chunked(Y) if has_margins else None
    )
    options = {"evals": [(data, "x")], "custom_metric": total}
    out = train(client, {}, data, 2, xgb_model=oracle(X, Y), **options)
    expected = pytest.approx(has_margins * np.abs(Y).sum(dtype=float))
    assert last_scores(out, "x")["total"] == expected
    assert dask_boost.evaluate(client, out, data, custom_metric=total)["total"] == expected


def test_a_function_that_reads_the_features_gets_them_only_on_one_worker(client):
    def first_column(predicted, shard):
        return "first", shard.get_data()[:, 0].mean()

    def score(function, **options):
        data = DaskDMatrix(client, chunked(X + 20), chunked(Y), **options)
        out = train(client, {}, data, 1, evals=[(data, "x")], custom_metric=function)
        return last_scores(out, "x")["first"]

    with pytest.raises(dask_boost.DataError, match="reads the features"):
        score(first_column)
    assert score(first_column, workers=min(client.nthreads())) == pytest.approx(X[:, 0].mean() + 20)
    assert 1 <= score(lambda *_: ("first", np.random.default_rng().uniform(1, 2))) <= 2


@pytest.mark.filterwarnings("ignore:.*dart")
def test_dart_continues_on_raw_values_or_is_refused(client):
    params = {"booster": "dart", "rate_drop": 0.3}
    old = oracle(X + np.random.default_rng(0).normal(0, 0.1, X.shape), Y, params)
    with pytest.raises(dask_boost.DataError, match="Use a DaskDMatrix"):
        train(client, params, DaskQuantileDMatrix(client, chunked(X), chunked(Y)), xgb_model=old)
    model = dask_boost.DaskXGBRegressor(n_estimators=3)
    model.fit(X, Y, xgb_model=old, eval_set=[(X, Y)], verbose=False)
    true_score = np.sqrt(np.mean((model.predict(X) - Y) ** 2))
    assert model.evals_result()["validation_0"]["rmse"][-1] == pytest.approx(true_score, rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("params", "fields"),
    [
        ({"booster": "gblinear"}, {"label": Y}),
        ({"booster": "dart", "rate_drop": 0.5}, {"label": Y, "base_margin": Y / 2}),
        ({"objective": "multi:softmax", "num_class": 3}, {"label": ROW % 3}),
        ({"objective": "survival:cox"}, {"label": Y + 0.001}),
        (
            {"objective": "survival:aft"},
            {"label_lower_bound": abs(Y), "label_upper_bound": 1 + abs(Y)},
        ),
        (
            {"objective": "rank:map", "eval_metric": ["auc", "ndcg@3"]},
            {"label": Y > 0, "qid": ROW // 9},
        ),
    ],
)
def test_evaluate_takes_any_model(client, params, fields):
    model = xgboost.train(params, xgboost.DMatrix(X, **fields), 3)
    data = DaskQuantileDMatrix(client, chunked(X), **{n: chunked(own) for n, own in fields.items()})
    expected = xgboost_scores(model, X, **fields)
    assert dask_boost.evaluate(client, model, data) == pytest.approx(expected, rel=1e-5)
    assert_close(
        dask_boost.predict(client, model, data).compute(),
        model.predict(xgboost.DMatrix(X, **fields)),
    )


def test_evaluate_takes_an_estimator_with_its_classes_and_rounds(client):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(y=np.where(Y > 0, "yes", "no"))
    model = dask_boost.DaskXGBClassifier(n_estimators=4).fit(frame[list("abcdef")], frame.y)
    model.get_booster().best_iteration, df = 1, dd.from_pandas(frame, 3)
    data = DaskDMatrix(client, df[list("fedcba")], df.y)
    error = dask_boost.evaluate(client, model, data, metrics="error")
    assert error == pytest.approx({"error": 1 - model.score(df, df.y)})
    assert (
        dask_boost.evaluate(client, model, data, metrics="error", iteration_range=(0, 4)) != error
    )


def test_evaluate_refuses_bad_calls(client):
    model, data = oracle(X, Y), DaskDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(ValueError, match=r"metrics cannot be used.*nonsense"):
        dask_boost.evaluate(client, model, data, metrics=["nonsense"])
    for rounds in [(0, 6), (2, 2), (5, 0)]:
        with pytest.raises(ValueError, match="within the model's 5 rounds"):
            dask_boost.evaluate(client, model, data, iteration_range=rounds)
    with pytest.raises(DataError, match="no label"):
        dask_boost.evaluate(client, model, DaskDMatrix(client, chunked(X)))
    with pytest.raises(DataError, match="has 2 columns"):
        dask_boost.evaluate(client, model, DaskDMatrix(client, chunked(X[:, :2]), chunked(Y)))
    assert "not read" in repr(data)


def test_score_equals_scikit_learns_and_brings_no_rows(client, monkeypatch):
    def gather(futures, *args, **options):
        result = real_gather(futures, *args, **options)
        sizes.append(len(repr(result)))
        return result

    targets = np.column_stack([Y + 1e4, np.ones_like(Y)])
    regressor = dask_boost.DaskXGBRegressor(n_estimators=2).fit(X, targets)
    expected = regressor.score(X, targets, WEIGHTS)
    real_gather, sizes = client.gather, []
    monkeypatch.setattr(client, "gather", gather)
    with np.printoptions(threshold=10**9):
        found = regressor.score(chunked(X), chunked(targets, 450), WEIGHTS)
    assert found == pytest.approx(expected, abs=1e-5)
    assert 0 < max(sizes) < len(Y)
    with pytest.raises(DataError, match="y has 2,999"):
        regressor.score(chunked(X), chunked(targets[1:]))
