import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from tests.containers import held_in, sparse_data
from tests.support import Tally, assert_close, chunked, coarse_data, counted

X, SCORE = coarse_data(2400)
Y = np.digitize(SCORE, [-2, 2, 6]).astype(np.float32)
QID = np.arange(len(Y)) // 7
SHUFFLED = np.random.default_rng(0).permutation(QID)
PARAMS = {"objective": "rank:ndcg", "eval_metric": ["ndcg@3", "auc"], "max_depth": 3}
QIDS = {
    "sorted": QID,
    "shuffled": SHUFFLED,
    "text": np.char.add("query ", SHUFFLED.astype(str)).astype(object),
    "beyond float32": 2**60 - QID,
    "times": np.datetime64("2020-01-01") + SHUFFLED,
    "one query": QID * 0,
    "two scattered queries": np.arange(len(Y)) % 2,
}


def single_process(params, features, y, qid, weight=None):
    order = np.argsort(queries := pd.factorize(qid)[0], kind="stable")
    if weight is not None:
        weight = weight[np.unique(queries, return_index=True)[1]]
    local = xgboost.DMatrix(features[order], y[order], qid=queries[order], weight=weight)
    history = {}
    booster = xgboost.train(params, local, 4, evals=[(local, "x")], evals_result=history)
    return booster.inplace_predict(features), history["x"]


def assert_ranks_alike(client, params, dtrain, expected):
    out = dask_boost.train(client, params, dtrain, 4, evals=[(dtrain, "x")], verbose_eval=False)
    predicted = dask_boost.predict(client, out, dtrain)
    assert predicted.shape == expected[0].shape
    assert_close(predicted.compute(), expected[0])
    assert list(out["history"]["x"]) == list(expected[1])
    assert_close(list(out["history"]["x"].values()), list(expected[1].values()))
    return out


@pytest.mark.parametrize(
    ("kind", "storage"),
    [*((kind, "memory") for kind in QIDS), ("sorted", "disk"), ("text", "disk")],
)
def test_no_query_is_split(client, kind, storage):
    qid = chunked(QIDS[kind], 100)
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y, 999), qid=qid, storage=storage)
    out = assert_ranks_alike(client, PARAMS, dtrain, single_process(PARAMS, X, Y, QIDS[kind]))
    assert len(out["report"].plan.workers) == (1 if kind == "one query" else 2)


def test_sorted_queries_are_read_once_and_left_in_place(client, tmp_path):
    reads = Tally(tmp_path)
    dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y), qid=chunked(QID))
    workers = dask_boost.train(client, PARAMS, dtrain, 1)["report"].plan.workers
    assert [worker.rows for worker in workers] == [1204, 1196]
    assert len(reads.items()) == 4
    assert not dtrain._dataset.table.catalog.is_regrouped


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_sparse_rows(client, storage):
    features, score = sparse_data()
    y, params = (score > 2).astype(np.float32), {"objective": "rank:map"}
    data = held_in("csr_matrix", features)
    dtrain = DaskQuantileDMatrix(
        client, data, chunked(y), qid=chunked(SHUFFLED), storage=storage, min_values_per_bin=1
    )
    expected = single_process(params, scipy.sparse.csr_matrix(features), y, SHUFFLED)
    assert_ranks_alike(client, params, dtrain, expected)


@pytest.mark.parametrize("qid", ["shuffled", "one query"])
def test_a_frame_with_categories_and_a_second_max_bin(client, qid):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    frame["b"] = pd.Categorical(np.array(list("uvw"))[np.digitize(X[:, 1], [-3, 3])])
    lazy = dd.from_pandas(frame.assign(y=Y, q=QIDS[qid]).astype({"b": str}), 5)
    dtrain = DaskQuantileDMatrix(client, lazy[list("abcdef")], lazy.y, qid=lazy.q)
    order = np.argsort(QIDS[qid], kind="stable")
    local = xgboost.DMatrix(
        frame.iloc[order], Y[order], qid=QIDS[qid][order], enable_categorical=True
    )
    for max_bin in (256, 300):
        booster = dask_boost.train(client, PARAMS | {"max_bin": max_bin}, dtrain, 3)["booster"]
        assert_close(booster.predict(local), xgboost.train(PARAMS, local, 3).predict(local))


def test_raw_values_and_a_custom_metric_that_sees_all_queries(client):
    qid = np.maximum(0, QID - 170)  # One rank has a single query.

    def size(scores, shard):
        return "size", shard.get_group().mean()

    dtrain = DaskDMatrix(client, chunked(X), chunked(Y), qid=chunked(qid))
    assert_ranks_alike(client, PARAMS, dtrain, single_process(PARAMS, X, Y, qid))
    out = dask_boost.train(client, PARAMS, dtrain, 1, evals=[(dtrain, "x")], custom_metric=size)
    assert_close(out["history"]["x"]["size"], [len(qid) / (qid.max() + 1)])


@pytest.mark.parametrize(
    ("more", "weight", "reason"),
    [
        ({}, (1 + SHUFFLED % 5).astype(np.float32), "weights"),
        ({"lambdarank_unbiased": True}, None, "position bias"),
    ],
)
def test_what_needs_one_rank(client, more, weight, reason):
    params = PARAMS | {"eval_metric": "ndcg"} | more
    lazy = None if weight is None else chunked(weight)
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), qid=chunked(SHUFFLED), weight=lazy)
    with pytest.warns(UserWarning, match=reason):
        assert_ranks_alike(client, params, dtrain, single_process(params, X, Y, SHUFFLED, weight))


def test_bad_queries(client):
    def matrix(**fields):
        lazy = {name: chunked(values) for name, values in fields.items()}
        return DaskQuantileDMatrix(client, chunked(X), chunked(Y), **lazy)

    with pytest.raises(DataError, match=r"qid .* has a missing value"):
        dask_boost.train(client, PARAMS, matrix(qid=np.where(QID == 5, np.nan, QID)))
    with pytest.raises(DataError, match="weight differs within a query"):
        dask_boost.train(client, {}, matrix(qid=QID, weight=Y + 1))
    with pytest.raises(DataError, match="the eval set 'v' has none"):
        dask_boost.train(client, PARAMS, matrix(qid=QID), evals=[(matrix(), "v")])
    with pytest.raises(NotImplementedError, match="Pass qid"):
        matrix(group=QID)
