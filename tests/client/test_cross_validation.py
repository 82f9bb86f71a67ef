import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from xgboost.callback import LearningRateScheduler

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from dask_boost._steps.folds import RandomFolds
from tests.containers import held_in, sparse_data
from tests.support import Tally, chunked, coarse_data, counted

X, Y = coarse_data()
LABELS = np.sort((Y > 6).astype(np.float32))
QID = np.arange(len(Y)) // 7
GRADES = np.digitize(Y, [0, 5]).astype(np.float32)


def assert_same_table(ours, theirs):
    # Cuts come from all rows, which moves a split for the odd test row of an unseen value.
    pd.testing.assert_frame_equal(ours, theirs, rtol=0, atol=1e-4)


def splits(of_rows):
    return [
        (np.flatnonzero(of_rows != k), np.flatnonzero(of_rows == k)) for k in np.unique(of_rows)
    ]


def shuffled(count, nfold=3, seed=0, stratum=0):
    return RandomFolds(nfold, seed, True, False).assign(count, stratum)


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
def test_equals_xgboosts_and_reads_once(client, tmp_path, kind, storage):
    reads, params = Tally(tmp_path), {"max_depth": 2}
    weights = np.random.default_rng(0).integers(1, 4, len(Y)).astype(np.float32)
    dtrain = kind(client, counted(X, reads), chunked(Y), weight=chunked(weights), storage=storage)
    options = {"nfold": 4, "metrics": ["mae", "rmse"], "seed": 7}
    table = dask_boost.cv(client, params, dtrain, 4, **options)
    local, folds = xgboost.DMatrix(X, Y, weight=weights), splits(shuffled(len(Y), 4, 7))
    assert_same_table(table, xgboost.cv(params, local, 4, folds=folds, **options))
    dask_boost.cv(client, {"max_depth": 3}, dtrain, 1, **options)
    assert len(reads.items()) == 5


def test_early_stopping_callbacks_and_functions_on_unshuffled_folds(client, capsys):
    """Each rank has no rows to train on in one fold, and none to test in the other."""

    def objective(scores, shard):
        return scores - shard.get_label(), np.ones_like(scores)

    def metric(scores, shard):
        return "gain", -np.abs(scores - shard.get_label()).mean()

    def run(cv, *arguments):
        table = cv(
            *arguments,
            200,
            nfold=2,
            shuffle=False,
            obj=objective,
            custom_metric=metric,
            maximize=True,
            early_stopping_rounds=2,
            callbacks=[LearningRateScheduler([0.9] * 200)],
            verbose_eval=1,
        )
        return table, capsys.readouterr().out.splitlines()

    y, params = Y + np.random.default_rng(0).normal(0, 4, len(Y)), {"max_depth": 2}
    ours, lines = run(
        dask_boost.cv, client, params, DaskQuantileDMatrix(client, *map(chunked, (X, y)))
    )
    theirs, expected = run(xgboost.cv, params, xgboost.DMatrix(X, y))
    assert len(ours) < 100
    assert_same_table(ours, theirs)
    assert len(lines) == len(expected)
    assert lines[0].split("\t")[:2] == expected[0].split("\t")[:2]


def test_stratified_folds_do_not_depend_on_the_cluster(client):
    def positives(scores, shard):
        return "positives", shard.get_label().mean()

    params = {"objective": "binary:logistic", "eval_metric": "auc", "max_depth": 2}
    features = X[np.argsort(Y)]
    tables = [
        dask_boost.cv(
            client,
            params,
            DaskQuantileDMatrix(client, chunked(features, rows), chunked(LABELS), workers=workers),
            3,
            stratified=True,
            custom_metric=positives,
        )
        for rows, workers in [(700, None), (450, [min(client.nthreads())])]
    ]
    folds = np.concatenate([shuffled(int((k == LABELS).sum()), stratum=k) for k in (0, 1)])
    local = xgboost.DMatrix(features, LABELS)
    expected = xgboost.cv(params, local, 3, folds=splits(folds), custom_metric=positives)
    for table in tables:
        assert_same_table(table, expected)
        assert table["test-positives-std"].max() < 1e-3


def test_folds_of_whole_queries(client):
    params = {"objective": "rank:ndcg", "max_depth": 2}
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(GRADES), qid=chunked(QID))
    table = dask_boost.cv(client, params, dtrain, 3, as_pandas=False)
    scores = []
    for pair in splits(shuffled(len(set(QID)))[QID]):
        train, test = (xgboost.DMatrix(X[rows], GRADES[rows], qid=QID[rows]) for rows in pair)
        xgboost.train(params, train, 3, evals=[(test, "t")], evals_result=(history := {}))
        scores.append(history["t"]["ndcg@32"])
    np.testing.assert_allclose(table["test-ndcg@32-mean"], np.mean(scores, axis=0), atol=1e-4)


def test_sparse_rows_and_then_a_fit_on_them(client):
    (features, y), params = sparse_data(), {"max_depth": 2}
    dtrain = DaskQuantileDMatrix(client, held_in("csr_matrix", features), chunked(y))
    local = xgboost.DMatrix(scipy.sparse.csr_matrix(features), y)
    expected = xgboost.cv(params, local, 3, folds=splits(shuffled(len(y))))
    assert_same_table(dask_boost.cv(client, params, dtrain, 3), expected)
    booster = dask_boost.train(client, params, dtrain, 3)["booster"]
    expected = xgboost.train(params, local, 3).predict(local)
    np.testing.assert_allclose(booster.predict(local), expected, atol=1e-4)


@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
def test_categories_on_a_rank_with_nothing_to_train_on(client, kind):
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(np.where(X[:, -1] > 0, "u", "v"))})
    lazy = dd.from_pandas(frame.assign(y=Y), 3)
    dtrain, options = kind(client, lazy[["a", "b"]], lazy.y), {"nfold": 2, "shuffle": False}
    local = xgboost.DMatrix(frame, Y, enable_categorical=True)
    expected = xgboost.cv({"max_depth": 2}, local, 2, **options)
    assert_same_table(dask_boost.cv(client, {"max_depth": 2}, dtrain, 2, **options), expected)


@pytest.mark.filterwarnings("ignore:This fit runs on one worker")
def test_absolute_error_on_unshuffled_folds(client):
    params, options = {"objective": "reg:absoluteerror", "max_depth": 2}, {"nfold": 2, "shuffle": 0}
    table = dask_boost.cv(client, params, DaskDMatrix(client, chunked(X), chunked(Y)), 2, **options)
    assert_same_table(table, xgboost.cv(params, xgboost.DMatrix(X, Y), 2, **options))


def test_bad_calls(client):
    def cv(rows=None, qid=None, **options):
        dtrain = DaskQuantileDMatrix(client, chunked(X[:rows]), chunked(Y[:rows]), qid=qid)
        dask_boost.cv(client, {}, dtrain, **options)

    for options in [{"nfold": 1}, {"nfold": 3000}, {"seed": -1}]:
        with pytest.raises(ValueError, match=f"{min(options)} is"):
            cv(**options)
    with pytest.raises(DataError, match="at most 2 rows"):
        cv(rows=2)
    with pytest.raises(DataError, match="For a regression, leave stratified unset"):
        cv(stratified=True)
    with pytest.raises(DataError, match="whole queries"):
        cv(qid=chunked(QID), stratified=True)
