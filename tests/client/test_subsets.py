"""A subset is a matrix of its parent's rows, and the source is read once for all of them."""

import copy
import gc
import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from tests.containers import held_in, sparse_data
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    counted,
    on_workers,
    oracle,
    spill_files,
    wait_until,
)

X, Y = coarse_data()
ROW = np.arange(len(Y))
FRAME = coarse_frame().assign(month=1 + ROW // 250, customer=ROW % 97).set_axis(7 + 2 * ROW)
FEATURES = list("abcdef")


def train(client, matrix, params=None, rounds=3, **options):
    return dask_boost.train(client, params or {}, matrix, rounds, verbose_eval=False, **options)


def counted_frame(tally, frame=FRAME):
    def read(part):
        tally.add(len(part))
        return part

    return dd.from_pandas(frame, 4).map_partitions(read, meta=frame[:0])


def test_a_whole_study_reads_the_source_once(client, tmp_path):
    df = counted_frame(reads := Tally(tmp_path))
    with DaskQuantileDMatrix(client, df[FEATURES], df.y) as data:
        past, recent = data.subset(df.month <= 9), data.subset(df.month > 9)
        december = recent.subset(df.month == 12)
        found = dask_boost.cv(client, {}, past, 3, groups=df.customer, return_details=True)
        out = train(client, past, evals=[(recent, "recent")])
        dask_boost.cv(client, {"max_depth": 2}, past, 2, groups=df.customer)
        dask_boost.cv(client, {}, data, 2)
        train(client, data, {"max_bin": 16})
        scores = dask_boost.evaluate(client, out, december)
        lazy = [dask_boost.predict(client, out, matrix) for matrix in (data, december)]
        everyone, last, out_of_fold = dask.compute(*lazy, found["predictions"])
        assert len(reads.items()) == 4
        assert all(worker.kept_blocks > 0 for worker in out["report"].plan.workers)
        assert "kept blocks" in repr(out["report"])
    assert not spill_files(client)
    assert_close(everyone, out["booster"].inplace_predict(FRAME[FEATURES]))
    assert_close(last, everyone[2750:])
    assert_close(scores["rmse"], np.sqrt(np.mean((last - Y[2750:]) ** 2)))
    assert out_of_fold.index.equals(FRAME.index[:2250])
    # What is computed after the matrix has closed comes from the source.
    assert_close(lazy[1].compute(), last)


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("mask", [ROW < 600, ROW % 3 == 1], ids=["consecutive", "scattered"])
def test_the_model_is_xgboosts_on_those_rows_with_the_parents_cuts(client, storage, mask):
    weights, params = 1 + ROW % 4, {"max_bin": 16}
    data = DaskQuantileDMatrix(
        client, chunked(X), chunked(Y), weight=chunked(weights), storage=storage
    )
    out = train(client, data.subset(chunked(mask, 1100)), params, evals=[(data, "all")])
    assert [worker.rows for worker in out["report"].plan.workers] == [mask.sum() // 2] * 2
    cuts = data._dataset.cache.shard_format.cuts.reference(None)
    local = xgboost.QuantileDMatrix(X[mask], Y[mask], weight=weights[mask], ref=cuts, max_bin=16)
    assert_same_model(out["booster"], xgboost.train(params, local, 3), X)


def test_raw_and_sparse_rows(client):
    data, mask = DaskDMatrix(client, chunked(X), chunked(Y)), ROW >= 1000
    assert_same_model(
        train(client, data.subset(mask))["booster"], oracle(X[mask], Y[mask], {}, 3), X
    )
    features, y = sparse_data()
    mask, local = np.arange(len(y)) % 4 > 0, scipy.sparse.csr_matrix(features)
    data = DaskQuantileDMatrix(client, held_in("csr_matrix", features), chunked(y))
    booster = train(client, subset := data.subset(mask), {"max_depth": 2})["booster"]
    expected = oracle(local[mask], y[mask], {"max_depth": 2}, 3).inplace_predict(local[mask])
    assert_close(dask_boost.predict(client, booster, subset).compute(), expected)


def test_a_subset_of_a_subset_takes_a_mask_of_either_length(client):
    data, model = (
        DaskDMatrix(client, chunked(X), chunked(Y), base_margin=chunked(Y / 3, 450)),
        oracle(X, Y),
    )
    odd, expected = data.subset(ROW % 2 == 1), model.inplace_predict(X, base_margin=Y / 3)[2001::2]
    for mask in (ROW > 2000, list(ROW[1::2] > 2000)):
        assert_close(dask_boost.predict(client, model, odd.subset(mask)).compute(), expected)


def test_one_row(client):
    data = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    one = data.subset(ROW == 2999)
    assert_close(train(client, one)["booster"].inplace_predict(X[:1]), Y[-1])
    assert len(train(client, data, evals=[(one, "one")])["history"]["one"]["rmse"]) == 3


@pytest.mark.parametrize("qid", [ROW // 6, ROW % 500], ids=["together", "apart"])
def test_queries(client, qid):
    grades, params, mask = np.digitize(Y, [0, 5]), {"objective": "rank:ndcg"}, qid % 3 > 0
    data = DaskQuantileDMatrix(client, chunked(X), chunked(grades), qid=chunked(qid))
    booster = train(client, subset := data.subset(chunked(mask)), params)["booster"]
    rows = np.flatnonzero(mask)[np.argsort(qid[mask], kind="stable")]
    expected = oracle(X[rows], grades[rows], params, 3, qid=qid[rows])
    assert_close(
        dask_boost.predict(client, booster, subset).compute(), expected.inplace_predict(X[mask])
    )
    with pytest.raises(DataError, match="only some rows of a query"):
        train(client, data.subset(ROW > 3), params)


def test_a_mask_from_the_same_shuffle_is_paired_with_its_rows(client, caplog):
    df = dd.from_pandas(FRAME, 4).merge(
        dd.from_pandas(pd.DataFrame({"customer": range(97)}), 3), broadcast=False
    )
    model, data = oracle(FRAME[FEATURES], Y), DaskDMatrix(client, df[FEATURES], df.y)
    errors = (model.inplace_predict(FRAME[FEATURES]) - Y) ** 2
    for month in (3, 4):  # The second is made once the matrix has been read.
        subset = data.subset(df.month == month)
        expected = np.sqrt(errors[FRAME.month == month].mean())
        assert_close(dask_boost.evaluate(client, model, subset)["rmse"], expected)
    assert caplog.text.count("The data is read again") == 1


def test_bad_masks_do_no_harm(client):
    df = dd.from_pandas(FRAME, 4)
    data = DaskQuantileDMatrix(client, df[FEATURES], df.y)
    for mask in (df.month, ROW % 2, "month > 3", df[["a"]] > 0, None, np.ones((3000, 1), bool)):
        with pytest.raises(DataError, match=r"mask has the d?type"):
            data.subset(mask)
    bad = {
        "has 2,750 rows, and the matrix has 3,000": df[df.month < 12].a > 0,
        "has a missing value": (df.a > 0).astype("boolean").where(df.month < 12),
        "selects no rows": df.month > 12,
        "has the dtype": pd.Series(["yes"] * 3000, dtype=object),
        "same index in different orders": FRAME.a[::-1] > 0,
    }
    subsets = {message: data.subset(mask) for message, mask in bad.items()}
    booster = train(client, data)["booster"]
    for message, subset in subsets.items():
        with pytest.raises(DataError, match=message):
            train(client, subset)
    with pytest.raises(DataError, match="has 5 rows"):
        data.subset(np.ones(5, bool))
    assert_same_model(train(client, data)["booster"], booster, FRAME[FEATURES])


def test_closing_and_copying(client):
    def shards():
        return sum(len(state["shards"]) for state in on_workers(client).values())

    subset = DaskQuantileDMatrix(client, chunked(X), chunked(Y)).subset(ROW < 900)
    gc.collect()  # The subset keeps its parent.
    booster = train(client, subset)["booster"]
    assert "subset of 900 rows" in repr(subset)
    for duplicate in (copy.copy(subset), pickle.loads(pickle.dumps(subset))):
        assert_same_model(train(client, duplicate)["booster"], booster, X)
        duplicate.close()
        wait_until(lambda: not shards())
    train(client, subset)
    subset._parent.close()
    with pytest.raises(DataError, match="subset or view of a matrix that is closed"):
        train(client, subset)


def test_kept_blocks_give_way_to_what_a_fit_needs(client, tmp_path):
    """Each worker has 48 kB of each matrix's blocks."""
    reads = [Tally(tmp_path / name) for name in "ab"]
    first, second = (
        DaskQuantileDMatrix(client, counted(X, own, 750), chunked(Y, 750)) for own in reads
    )
    with dask.config.set({"boost.disk.limit": "60kB"}):
        train(client, first)
        train(client, second)
        train(client, second, {"max_bin": 8})
        assert [len(own.items()) for own in reads] == [4, 4]
        assert_same_model(train(client, first, {"max_bin": 99})["booster"], oracle(X, Y, {}, 3), X)
        assert [len(own.items()) for own in reads] == [8, 4]
    with dask.config.set({"boost.disk.limit": "1kB"}):
        report = train(client, DaskQuantileDMatrix(client, chunked(X), chunked(Y)))["report"]
    assert not any(worker.kept_blocks for worker in report.plan.workers)


def test_persisted_rows_get_no_second_copy(client):
    features = client.persist(chunked(X))
    data = DaskQuantileDMatrix(client, features, chunked(Y))
    booster = train(client, subset := data.subset(ROW < 2000))["booster"]
    assert not spill_files(client)
    assert_close(
        dask_boost.predict(client, booster, subset).compute(), booster.inplace_predict(X[:2000])
    )


def test_a_mask_in_memory_may_be_refilled_afterwards(client):
    data, mask = DaskQuantileDMatrix(client, chunked(X), chunked(Y)), np.arange(len(Y)) < 100
    subset = data.subset(mask)
    mask[:] = True
    assert len(dask_boost.predict(client, oracle(X, Y), subset).compute()) == 100
