"""One contract, which every sparse container meets."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from dask.sizeof import sizeof
from distributed.protocol import deserialize, serialize

import dask_boost
from dask_boost import DataError
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._input.convert import Converter
from dask_boost._model.schema import Schema
from tests.containers import (
    CONTAINERS,
    collection,
    held_in,
    nan_for_zero,
    sparse_data,
    sparse_frame,
)
from tests.support import assert_close, assert_same_model, chunked, fit, oracle

pytestmark = pytest.mark.in_process

X, y = sparse_data()
CSR = scipy.sparse.csr_matrix(X)
EXPECTED = oracle(CSR, y)
every_container = pytest.mark.parametrize("container", CONTAINERS)


def predict(client, booster, data, **options):
    return np.asarray(dask_boost.predict(client, booster, data, **options).compute())


def blocks_of(partition, **options):
    converter = Converter("data", **options)
    return [piece() for piece in converter.pieces(converter.table(partition, "it"), "it")]


@every_container
def test_trains_and_predicts_as_xgboost_does_on_csr(client, container):
    booster = fit(client, held_in(container, X), chunked(y), min_values_per_bin=1)
    assert booster.num_features() == X.shape[1]

    dense = nan_for_zero(X) if container.endswith("NaN") else X
    for data in (held_in(container, X, 1000), chunked(dense)):
        assert_close(predict(client, booster, data), EXPECTED.inplace_predict(CSR))


@every_container
def test_converts_to_tidy_csr_and_leaves_the_users_data_alone(container):
    partition = CONTAINERS[container](X)
    before = sizeof(partition)
    (block,) = blocks_of(partition)
    np.testing.assert_array_equal(block.values.toarray(), X)
    assert block.values.has_canonical_format
    assert (block.values.dtype, block.values.indices.dtype) == (np.float32, np.int32)
    assert block.value_counts()[0].tolist() == np.flatnonzero(X.any(axis=0)).tolist()
    assert sizeof(partition) == before
    assert blocks_of(CONTAINERS[container](X[:0])) == []


@every_container
def test_dask_knows_its_size(container):
    data = np.tile(X, (10, 1))
    stored = np.count_nonzero(data)
    assert 6 * stored <= sizeof(CONTAINERS[container](data)) <= 80 * stored


@pytest.mark.parametrize("container", ["csr_matrix", "coo_array", "pydata COO", "frame"])
def test_booleans(client, container):
    make = (lambda part: sparse_frame(part, False)) if container == "frame" else container
    booster = fit(client, held_in(make, X != 0), chunked(y))
    assert_close(predict(client, booster, chunked(X != 0)), _oracle_on_own_rows(X != 0))


def _oracle_on_own_rows(values, **options):
    csr = scipy.sparse.csr_matrix(values.astype(np.float32))
    return oracle(csr, y, **options).inplace_predict(csr)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_matrix", "pydata COO"])
def test_arrays_as_users_make_them_chunked_by_columns(client, kind):
    data = da.from_array(X, (700, 15)).map_blocks(CONTAINERS[kind])
    assert_same_model(fit(client, data, chunked(y), min_values_per_bin=1), EXPECTED, CSR)


def test_partitions_of_several_kinds_and_none(client):
    parts = [CSR[:500], X[500:1300], CSR[:0], sparse.COO.from_numpy(X[1300:])]
    booster = fit(client, collection(parts), chunked(y), min_values_per_bin=1)
    assert_same_model(booster, EXPECTED, CSR)
    assert_close(predict(client, booster, collection(parts)), EXPECTED.inplace_predict(CSR))


def test_data_with_no_values_at_all(client):
    empty = held_in("csr_array", np.zeros_like(X))
    assert_close(predict(client, fit(client, empty, chunked(y)), empty), y.mean())


def test_sparse_labels_and_weights(client):
    target, weight = (X[:, 4] > 0).astype("f4"), np.abs(X[:, 5])
    frame = dd.from_pandas(sparse_frame(np.column_stack([target, weight])), 3)
    booster = fit(client, chunked(X), frame[0], weight=frame[1])
    assert_same_model(booster, oracle(X, target, weight=weight), X)


@pytest.mark.parametrize("container", ["csr_array", "pydata COO", "frame"])
def test_an_infinite_value_names_its_column(container):
    bad = X.copy()
    bad[5, 21] = np.inf
    with pytest.raises(DataError, match=r"Column 21 of data.*infinite"):
        blocks_of(CONTAINERS[container](bad))


@pytest.mark.parametrize(
    "partition", [sparse_frame(X, -1), sparse.COO.from_numpy(X, fill_value=-1)], ids=type
)
def test_another_fill_value_is_refused_unless_it_means_missing(partition):
    with pytest.raises(DataError, match=r"fill value -1.*missing=-1"):
        blocks_of(partition)
    (block,) = blocks_of(partition, missing=-1)
    assert (block.values.nnz, bool(block.absent_zeros)) == ((X != -1).sum(), False)


def test_a_fill_value_survives_dask_moving_the_partition(client):
    data = client.persist(chunked(nan_for_zero(X)).map_blocks(sparse.COO, fill_value=np.nan))
    client.replicate(data)
    booster = oracle(X, y)
    Schema(X.shape[1], missing_zeros=ColumnSet()).record_on(booster)
    assert_close(predict(client, booster, data), booster.inplace_predict(nan_for_zero(X)))
    moved = deserialize(*serialize(sparse.COO.from_numpy(nan_for_zero(X), fill_value=np.nan)))
    assert not blocks_of(moved, fill=np.nan)[0].absent_zeros


@pytest.mark.in_process(False)
def test_a_fill_value_survives_joining_columns_across_workers(client):
    blocks = np.hsplit(nan_for_zero(X), 2)
    meta = sparse.COO.from_numpy(blocks[0][:0, :0], fill_value=np.nan)
    futures = [
        client.submit(sparse.COO.from_numpy, block, np.nan, workers=[worker])
        for block, worker in zip(blocks, client.nthreads(), strict=True)
    ]
    columns = [da.from_delayed(f, blocks[0].shape, meta=meta) for f in futures]
    booster = fit(client, da.concatenate(columns, axis=1), chunked(y), min_values_per_bin=1)
    assert_same_model(booster, oracle(nan_for_zero(X), y), nan_for_zero(X))


def test_sparse_text_is_refused():
    with pytest.raises(DataError, match="unsupported dtype"):
        blocks_of(pd.DataFrame({"x": pd.arrays.SparseArray(["a", None])}))


def test_a_partition_of_another_width_is_refused(client):
    with pytest.raises(DataError, match=r"partition 1 of data has 39 columns.*40"):
        fit(client, collection([CSR[:1200], CSR[1200:, :39]]), chunked(y))
