import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn.model_selection import GroupKFold, KFold
from xgboost.callback import LearningRateScheduler

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from dask_boost._client import turns
from dask_boost._steps.folds import RandomFolds, _buckets, _group_codes
from tests.containers import held_in, sparse_data
from tests.support import Tally, assert_close, assert_same_model, chunked, coarse_data, counted

X, Y = coarse_data()
LABELS = np.sort((Y > 6).astype(np.float32))
SHALLOW, BINARY = {"max_depth": 2}, {"objective": "binary:logistic"}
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
    """Each rank fetches the blocks of one side of each fold from the other."""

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
def test_categories_in_unshuffled_folds(client, kind):
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(np.where(X[:, -1] > 0, "u", "v"))})
    lazy = dd.from_pandas(frame.assign(y=Y), 3)
    dtrain, options = kind(client, lazy[["a", "b"]], lazy.y), {"nfold": 2, "shuffle": False}
    local = xgboost.DMatrix(frame, Y, enable_categorical=True)
    expected = xgboost.cv({"max_depth": 2}, local, 2, **options)
    assert_same_table(dask_boost.cv(client, {"max_depth": 2}, dtrain, 2, **options), expected)


def test_absolute_error_on_unshuffled_folds(client):
    params, options = {"objective": "reg:absoluteerror", "max_depth": 2}, {"nfold": 2, "shuffle": 0}
    table = dask_boost.cv(client, params, DaskDMatrix(client, chunked(X), chunked(Y)), 2, **options)
    expected = xgboost.cv(params, xgboost.DMatrix(X, Y), 2, **options)
    pd.testing.assert_frame_equal(table, expected, atol=1e-4)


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


def local_table(pairs, rounds=3, params=SHALLOW, y=Y, **options):
    return xgboost.cv(params, xgboost.DMatrix(X, y), rounds, folds=pairs, **options)


def test_each_way_to_give_folds(client):
    month, rows = np.arange(len(Y)) // 500, np.arange(len(Y))
    df = dd.from_pandas(pd.DataFrame({"month": month, "name": np.array(list("fedcba"))[month]}), 4)
    forward = [(rows[month < m], rows[month == m]) for m in (4, 5)]
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    for folds, pairs in [
        (df.name, splits(month)),
        (np.maximum(month - 4, -1), splits(month)[4:]),
        ([(df.month < m, df.month == m) for m in (4, 5)], forward),
        (iter(forward), forward),
        (KFold(3, shuffle=True, random_state=1), KFold(3, shuffle=True, random_state=1)),
    ]:
        assert_same_table(
            dask_boost.cv(client, SHALLOW, dtrain, 3, folds=folds), local_table(pairs)
        )


@pytest.mark.parametrize("stratified", [False, True])
def test_no_group_is_on_both_sides_and_details_agree_with_the_table(client, stratified):
    customer = np.random.default_rng(0).zipf(1.3, len(Y)) % 300 + np.arange(len(Y)) % 9 * 300
    frame = pd.DataFrame(X).add_prefix("x").assign(y=Y > 6, customer=customer.astype(str))
    df, params = dd.from_pandas(frame := frame.set_axis(frame.index * 3), 4), SHALLOW | BINARY
    dtrain = DaskQuantileDMatrix(client, df[list(frame)[:-2]], df.y)
    options = {"groups": df.customer, "stratified": stratified, "return_details": True}
    found = dask_boost.cv(client, params, dtrain, 3, **options)
    predicted = found["predictions"].compute()
    assert predicted.index.equals(frame.index)
    by_model = [booster.inplace_predict(frame.iloc[:, :-2]) for booster in found["boosters"]]
    folds = np.argmin(np.abs(by_model - predicted.to_numpy()), axis=0)
    assert (frame.assign(fold=folds).groupby("customer").fold.nunique() == 1).all()
    assert np.ptp(np.bincount(folds[frame.y] if stratified else folds)) <= 10
    assert_same_table(found["table"], local_table(splits(folds), 3, params, Y > 6))
    assert found["report"].history["test"]["logloss"] == list(found["table"]["test-logloss-mean"])
    assert df.assign(p=found["predictions"]).p.compute().equals(predicted.rename("p"))


def test_predictions_go_beside_a_frame_whose_index_repeats(client, tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "y": Y})
    dd.from_pandas(frame, 3).to_parquet(tmp_path, write_index=False)
    df = dd.read_parquet(tmp_path)
    dtrain = DaskQuantileDMatrix(client, df[["x"]], df.y)
    predicted = dask_boost.cv(client, SHALLOW, dtrain, 1, return_details=True)["predictions"]
    assert_close(df.assign(p=predicted.values).compute().p, predicted.compute())


@pytest.mark.parametrize("groups", [500, 2**14 + 1, 40_000])
def test_buckets_keep_groups_together_whatever_the_partitions(groups):
    ids = pd.Series(np.random.default_rng(0).permutation(60_000) % groups)
    whole, in_parts = (
        _buckets([_group_codes(0, ids[start : start + size]) for start in range(0, len(ids), size)])
        for size in (len(ids), 7000)
    )
    assert np.array_equal(whole, in_parts)
    assert (pd.Series(whole).groupby(ids).nunique() == 1).all()
    assert len(set(whole)) == groups or groups > 2**14


def test_predictions_for_queries_that_are_apart_and_rows_that_are_never_tested(client):
    qid, params = np.arange(len(Y)) % 300, SHALLOW | {"objective": "rank:ndcg"}
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(GRADES), qid=chunked(qid))
    found = dask_boost.cv(client, params, dtrain, 2, folds=qid % 3 - 1, return_details=True)
    by_model = [np.full(len(Y), np.nan), *(own.inplace_predict(X) for own in found["boosters"])]
    assert_close(found["predictions"].compute(), np.choose(qid % 3, by_model))
    found = dask_boost.cv(client, params, dtrain, 2, return_details=True)
    distances = [
        own.inplace_predict(X) - found["predictions"].compute() for own in found["boosters"]
    ]
    assert (np.abs(distances).reshape(3, 10, 300).max(axis=1).min(axis=0) < 1e-6).all()


@pytest.mark.faults
def test_folds_in_turn_and_from_a_checkpoint_equal_those_side_by_side(
    client, tmp_path, monkeypatch, capsys
):
    def cv(rounds=200, **options):
        options |= {"early_stopping_rounds": 2, "return_details": True, "verbose_eval": True}
        params = {"max_depth": 3, "eta": 0.4, "colsample_bynode": 0.8}
        return dask_boost.cv(
            client, params, dtrain, rounds, nfold=2, **options
        ), capsys.readouterr().out

    noisy = Y + np.random.default_rng(0).normal(0, 4, len(Y))
    dtrain = DaskQuantileDMatrix(
        client, chunked(X), chunked(noisy), base_margin=chunked(X[:, 1] / 9)
    )
    expected, printed = cv()
    assert 8 < len(expected["table"]) < 100
    cv(3, checkpoint=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(turns, "may_fit", lambda context: False)
        patch.setattr(turns, "_FIRST_STRETCH", 8)
        in_turn, printed_in_turn = cv()
        cv(6, checkpoint=tmp_path)
    resumed, printed_since = cv(checkpoint=tmp_path)
    assert printed_in_turn == printed
    assert printed_since.startswith("[6]")
    for found in (in_turn, resumed):
        assert_same_table(found["table"], expected["table"])
        for ours, theirs in zip(found["boosters"], expected["boosters"], strict=True):
            assert_same_model(ours, theirs, X)
            assert ours.best_iteration + 1 == ours.num_boosted_rounds() == len(found["table"])
    with pytest.raises(DataError, match="the division into folds differs"):
        cv(checkpoint=tmp_path, seed=1)


def test_bad_folds(client):
    dtrain, rows = DaskQuantileDMatrix(client, chunked(X), chunked(Y)), np.arange(len(Y))
    for message, options in {
        "groups has 2 values": {"groups": rows % 2},
        "groups has 10 rows": {"groups": rows[:10]},
        "groups .* has a missing value": {"groups": np.where(rows, rows, np.nan)},
        "each decide the folds": {"groups": rows, "folds": rows % 2},
        "Use at most 100": {"folds": rows},
        "training side of fold 0 selects no rows": {"folds": rows * 0},
        "no fold to test on": {"folds": []},
        "not a pair": {"folds": [[rows]]},
        "row numbers from 1 to 3,000": {"folds": [(rows + 1, rows[:1])]},
        "a row number twice": {"folds": [(rows % 2, rows[9:])]},
        "number of folds as nfold": {"folds": 3},
        "give groups and nfold": {"folds": GroupKFold()},
    }.items():
        with pytest.raises(ValueError, match=message):
            dask_boost.cv(client, {}, dtrain, 1, **options)
    with pytest.raises(DataError, match="tested on 5 rows that it is also trained on"):
        dask_boost.cv(client, {}, dtrain, 1, folds=[(rows, rows[:5])])
