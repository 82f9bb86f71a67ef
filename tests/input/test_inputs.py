"""However the rows are held, the model is the one that a single process gets from them."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_worker, wait

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    fit,
    oracle,
)

pytestmark = pytest.mark.in_process

X, Y = coarse_data()
FRAME = coarse_frame()


def unknown(array):
    return array[da.ones(len(array), dtype=bool, chunks=array.chunks[:1])]


def split(frame):
    return frame.drop(columns="y"), frame["y"]


ARRAYS = {
    "plain": lambda: (chunked(X), chunked(Y)),
    "chunked differently": lambda: (
        da.from_array(X, ((1800, 1200), 6)),
        da.from_array(Y, ((1200, 1800),)),
    ),
    "different counts": lambda: (chunked(X, 100), chunked(Y, 1300)),
    "by columns": lambda: (da.from_array(X, (700, 2)), chunked(Y)),
    "only by columns": lambda: (da.from_array(X, (-1, 1)), chunked(Y)),
    "unknown sizes": lambda: (unknown(chunked(X, 700)), unknown(chunked(Y, 1100))),
    "unknown and by columns": lambda: (unknown(da.from_array(X, (700, 4))), chunked(Y)),
    "empty partitions": lambda: (da.from_array(X, ((0, 0, 1000, 0, 2000, 0), 6)), chunked(Y)),
    "one partition": lambda: (chunked(X, -1), chunked(Y, -1)),
    "500 partitions": lambda: (chunked(X, 6), chunked(Y, 6)),
    "float64 by column": lambda: (chunked(np.asfortranarray(X, "f8")), chunked(Y[:, None])),
    "frame and array": lambda: (dd.from_pandas(FRAME, 4).drop(columns="y"), chunked(Y)),
    "array and series": lambda: (chunked(X), dd.from_pandas(FRAME, 7)["y"]),
    "frame values": lambda: tuple(c.values for c in split(dd.from_pandas(FRAME, 4))),
    "label in a frame": lambda: (chunked(X), dd.from_pandas(FRAME, 3)[["y"]]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_layouts(client, name):
    booster = fit(client, *ARRAYS[name]())
    booster.feature_names = None
    assert_same_model(booster, oracle(X, Y), X)


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.in_process(False)
def test_persisted_on_one_worker_is_spread_over_both(client, frames):
    given = split(dd.from_pandas(FRAME, 4)) if frames else (chunked(X), chunked(Y))
    given = [client.persist(c, workers=min(client.nthreads())) for c in given]
    wait(given)
    out = dask_boost.train(client, {}, DaskQuantileDMatrix(client, *given), 5)
    assert [worker.rows for worker in out["report"].plan.workers] == [1500, 1500]
    assert_same_model(out["booster"], oracle(*split(FRAME)), split(FRAME)[0])
    np.testing.assert_array_equal(given[0].compute(), X)


def test_a_partition_of_several_blocks(client):
    big, y = coarse_data(90_000, 100)
    lazy = dask.delayed(lambda: coarse_data(90_000, 100)[0])()
    features, expected = da.from_delayed(lazy, big.shape, "f4"), oracle(big, y, rounds=2)
    for storage in ("memory", "disk"):
        booster = fit(client, features, chunked(y, 50_000), rounds=2, storage=storage)
        assert_same_model(booster, expected, big)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_columns_selected_lazily_from_parquet(client, tmp_path, as_arrays):
    weights = np.random.default_rng(0).integers(1, 4, len(FRAME))
    dd.from_pandas(FRAME.assign(w=weights, unused="text"), 10).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    given = [table[list("abcdef")], table["y"], table["w"]]
    if as_arrays:
        given = [collection.values for collection in given]
    booster = fit(client, *given[:2], weight=given[2])
    assert_same_model(booster, oracle(X, Y, weight=weights), X)


def test_filtered_and_shuffled_frame(client):
    table = dd.from_pandas(FRAME, 8)
    table = table[table.a > 8].shuffle("a")
    kept = FRAME[FRAME.a > 8]
    assert_same_model(fit(client, *split(table)), oracle(*split(kept)), split(kept)[0])


@pytest.mark.parametrize("frames", [False, True])
def test_each_partition_is_computed_once(client, tmp_path, frames):
    tally = Tally(tmp_path)

    def read(i):
        tally.add(i)
        return FRAME[i * 500 : (i + 1) * 500] if frames else FRAME.values[i * 500 : (i + 1) * 500]

    if frames:
        table = dd.from_map(read, range(6), meta=FRAME)
        parts = [split(table[table.a < 5]), split(table[table.a >= 5])]
    else:
        table = da.concatenate(
            [da.from_delayed(dask.delayed(read)(i), (500, 7), "f4") for i in range(6)]
        )
        parts = [(rows[:, :6], rows[:, 6]) for rows in (table[:2200], table[2200:])]
    dtrain, dvalid = (DaskQuantileDMatrix(client, *part) for part in parts)
    dask_boost.plan(client, {}, dtrain, evals=[(dvalid, "valid")])
    for depth in (3, 4):
        dask_boost.train(client, {"max_depth": depth}, dtrain, 2, evals=[(dvalid, "valid")])
    assert tally.items() == list("012345")


def test_bool_nullable_and_arrow_dtypes(client):
    clean = (FRAME * 4).round().assign(a=(FRAME.a > 0).astype(float), b=(FRAME.b > 0).astype(float))
    clean.loc[::7, ["b", "c", "d", "e"]] = np.nan
    dtypes = {
        "a": bool,
        "b": "boolean",
        "c": "Int64",
        "d": "int32[pyarrow]",
        "e": "Float64",
        "f": "int8",
        "y": "double[pyarrow]",
    }
    booster = fit(client, *split(dd.from_pandas(clean.astype(dtypes), 4)))
    assert_same_model(booster, oracle(*split(clean)), split(clean)[0])


def test_a_partition_with_its_columns_in_another_order(client):
    features = split(FRAME)[0]
    parts = [features[:1000], features[1000:][list("fedcba")]]
    table = dd.from_map(lambda i: parts[i], range(2), meta=features, enforce_metadata=False)
    assert_same_model(fit(client, table, chunked(Y)), oracle(features, Y), features)


def test_partitioning_does_not_change_the_cuts_of_continuous_columns(client):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(150_000, 3))
    y = np.sin(3 * wide[:, 0]) + wide[:, 1]
    first, second = (fit(client, chunked(wide, rows), chunked(y, rows)) for rows in (9000, 70_001))
    assert_close(first.inplace_predict(wide), second.inplace_predict(wide))


def with_value(array, value):
    changed = array.copy()
    changed[1500, ...] = value
    return chunked(changed)


BAD = {
    "3,000 rows, but label has 2,999": lambda: (chunked(X), chunked(Y[1:])),
    "3,000 rows, but label has 2,998": lambda: (unknown(chunked(X)), unknown(chunked(Y[2:]))),
    "no rows": lambda: (chunked(X)[:0], chunked(Y)[:0]),
    "matrix has no rows": lambda: split(dd.from_pandas(FRAME, 3).query("a > 99")),
    r"label \(partition 2\) has a NaN": lambda: (chunked(X), with_value(Y, np.nan)),
    r"label \(partition 2\) has a NaN or inf": lambda: (chunked(X), with_value(Y, -np.inf)),
    r"Column 0 of data \(partition 2\) has an inf": lambda: (with_value(X, np.inf), chunked(Y)),
    "'z' of data has the unsupported": lambda: split(dd.from_pandas(FRAME.assign(z=1j), 2)),
    "complex": lambda: (chunked(X.astype(complex)), chunked(Y)),
    "3 dimensions": lambda: (chunked(X[..., None]), chunked(Y)),
    "no columns": lambda: (dd.from_pandas(FRAME, 2)[[]], chunked(Y)),
    "different orders": lambda: (
        dd.from_pandas(split(FRAME)[0], 3),
        dd.from_pandas(FRAME.y.sample(frac=1, random_state=0), 3, sort=False),
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data(client, message):
    with pytest.raises(DataError, match=message):
        fit(client, *BAD[message]())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"storage": "ram"}, ValueError, "storage"),
        ({"weight": Y}, TypeError, "weight must be a Dask"),
        ({"weight": chunked(X)}, DataError, "weight has 6 columns"),
        ({"feature_names": ["a"]}, DataError, "1 entries for 6"),
        ({"feature_names": list("aabcde")}, DataError, "'a' 2 times"),
        ({"feature_types": ["text"] * 6}, DataError, "'text'"),
        ({"feature_types": ["c"] * 6}, DataError, "Column 0 .* whole numbers"),
        ({"feature_weights": [-1] * 6}, DataError, "negative"),
        ({"max_bin": 1}, ValueError, "max_bin"),
    ],
)
def test_bad_arguments(client, options, error, message):
    with pytest.raises(error, match=message):
        fit(client, chunked(X), chunked(Y), **options)


@pytest.mark.parametrize("method", ["p2p", "tasks", "disk", "broadcast"])
@pytest.mark.parametrize("operation", ["merge", "set_index"])
def test_rows_that_are_shuffled_twice_are_refused(client, tmp_path, operation, method):
    dd.from_pandas(FRAME.assign(key=np.arange(3000) % 97), 8).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    if operation == "merge":
        options = (
            {"broadcast": True}
            if method == "broadcast"
            else {"shuffle_method": method, "broadcast": False}
        )
        table = table.merge(dd.from_pandas(pd.DataFrame({"key": range(97)}), 2), **options)
    else:
        table = table.set_index(
            "key", divisions=[0, 50, 96], shuffle_method=method.replace("broadcast", "tasks")
        )
    features = table[list("abcdef")]
    with pytest.raises(DataError, match="separate runs"):
        fit(client, features, table["y"].values)
    assert_same_model(fit(client, features, table["y"]), oracle(X, Y), X)


def test_arrays_that_are_permuted_alike(client):
    order = np.random.default_rng(0).permutation(3000)
    assert_same_model(fit(client, chunked(X)[order], chunked(Y)[order]), oracle(X, Y), X)


def test_long_columns_and_short_ones_in_one_shard(client):
    table = coarse_frame(2 * 2**14 + 10).astype({"a": int})
    lazy = dd.from_pandas(table, npartitions=2)
    dtrain = DaskQuantileDMatrix(client, lazy.drop(columns="y"), lazy.y)
    dvalid = DaskQuantileDMatrix(client, *split(dd.from_pandas(table[:50], 1)))
    booster = dask_boost.train(client, {}, dtrain, 5, evals=[(dvalid, "v")])["booster"]
    expected = oracle(features := table.drop(columns="y"), table.y)
    assert booster.feature_types == expected.feature_types
    assert_same_model(booster, expected, features)


@pytest.mark.in_process(False)
def test_partitions_are_read_by_the_worker_that_trains_on_them(client, tmp_path):
    def read(block, block_id):
        reads.add(f"{block_id[0]} {get_worker().address}")
        return block

    reads = Tally(tmp_path)
    features = chunked(X, 750).map_blocks(read, meta=X[:0])
    plan = dask_boost.plan(client, {}, DaskQuantileDMatrix(client, features, chunked(Y, 750)))
    homes = {f"{i} {plan.workers[i // 2].address}" for i in range(4)}
    # A worker that is done first may take one more.
    assert len(homes.intersection(reads.items())) >= 3
