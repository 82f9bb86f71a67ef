"""Loading puts no worker at risk, however large a partition or small a worker."""

import os

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Nanny

import dask_boost
from dask_boost import BudgetError, DaskQuantileDMatrix
from tests.support import assert_close, assert_same_model, coarse_frame, fit, oracle

ROWS, COLUMNS = 700_000, 100


def tall_frame(rows=ROWS, columns=COLUMNS):
    """Its columns are views of one array."""
    values = np.random.default_rng(0).integers(0, 16, rows + columns).astype(float)
    return pd.DataFrame({f"c{i}": values[i : i + rows] for i in range(columns)}, copy=False)


@pytest.fixture(scope="module")
def one_row_group(tmp_path_factory):
    tall_frame().to_parquet(path := tmp_path_factory.mktemp("loading") / "table.parquet")
    return path


@pytest.mark.faults
def test_one_row_group_trains_on_a_smaller_worker_or_is_refused(new_cluster, one_row_group):
    df = dd.read_parquet(one_row_group)
    with new_cluster(n_workers=1, memory_limit=8 * ROWS * COLUMNS) as client:
        processes = client.run(os.getpid)
        dtrain = DaskQuantileDMatrix(client, df, df.c0 > 7)
        out = dask_boost.train(client, {"max_depth": 1, "eta": 1}, dtrain, 1)
        assert dask_boost.evaluate(client, out, dtrain)["rmse"] < 1e-3
        ranked = df.map_partitions(pd.DataFrame.rank)
        with pytest.raises(BudgetError, match=r"534.*MiB as a frame.*'rank'.*row_group_size"):
            dask_boost.plan(client, {}, DaskQuantileDMatrix(client, ranked, ranked.c0))
        assert client.run(os.getpid) == processes


@pytest.mark.faults
@pytest.mark.parametrize("source", ["a function", "Parquet and a function"])
def test_a_small_worker_is_left_out_of_loading(new_cluster, tmp_path, source):
    if source == "a function":
        df = dd.from_map(lambda _: tall_frame(columns=50).copy(), range(3), meta=tall_frame(0, 50))
    else:
        for name, rows in [("0", 10), ("1", ROWS), ("2", ROWS)]:  # The first tells nothing.
            tall_frame(rows, 50).to_parquet(tmp_path / f"{name}.parquet")
        df = dd.read_parquet(tmp_path).map_partitions(pd.DataFrame.copy)
    with new_cluster(n_workers=1, memory_limit="3GiB") as client:
        options = client.cluster.new_spec["options"] | {"memory_limit": "500MiB"}
        client.cluster.worker_spec["small"] = {"cls": Nanny, "options": options}
        client.cluster.scale(2)
        client.wait_for_workers(2)
        processes = client.run(os.getpid)
        out = dask_boost.train(client, {"max_depth": 1}, DaskQuantileDMatrix(client, df, df.c0), 1)
        assert client.run(os.getpid) == processes
    assert not out["report"].recoveries


def test_batches_give_the_model_and_predictions_of_whole_partitions(client, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_boost._steps.load.WHOLE_SHARE", 1e-5)
    frame = coarse_frame().set_axis(pd.RangeIndex(5, 3005))
    frame.to_parquet(tmp_path / "table.parquet")
    df, X = dd.read_parquet(tmp_path / "table.parquet"), frame.drop(columns="y")
    with DaskQuantileDMatrix(client, df.drop(columns="y"), df.y) as dtrain:
        positive = dtrain.subset(df.a > 0)
        booster = dask_boost.train(client, {}, positive, 5)["booster"]
        assert len(dtrain._dataset.table.catalog.blocks["data"]) > 5
        lazy = dask_boost.predict(client, booster, positive, as_frame=True)
    assert_same_model(booster, oracle(X[X.a > 0], frame.y[X.a > 0]), X[X.a > 0])
    predicted = lazy.compute(scheduler=client)  # The matrix has gone, so its blocks are made again.
    assert predicted.index.equals(X.index[X.a > 0])
    assert_close(predicted, booster.inplace_predict(X[X.a > 0]))


def test_a_null_in_one_batch_does_not_split_categories(client, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_boost._steps.load.WHOLE_SHARE", 1e-5)
    codes = np.arange(3000) % 5
    table = pa.table({"zip": pa.array(codes, mask=np.arange(3000) == 2999), "y": codes})
    pq.write_table(table, tmp_path / "table.parquet")
    df = dd.read_parquet(tmp_path / "table.parquet").astype({"zip": "category"})
    booster = fit(client, df[["zip"]], df.y, {"eta": 1, "lambda": 0}, 1)
    assert_close(dask_boost.predict(client, booster, df).compute(scheduler=client)[:-1], codes[:-1])


def test_the_rows_of_a_ref_go_to_disk(client):
    def bytes_in_memory(dask_worker):
        held = dask_worker.plugins["dask-boost"].store.held()
        return sum(matrix.blocks.memory_bytes for matrix in held.values())

    df = dd.from_pandas(coarse_frame(), 3)
    reference = DaskQuantileDMatrix(client, df[["a"]], df.y)
    dask_boost.train(
        client, {}, dtrain := DaskQuantileDMatrix(client, df[["a"]], df.y, ref=reference), 1
    )
    assert not any(client.run(bytes_in_memory).values())
    dtrain.close()
