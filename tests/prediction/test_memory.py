"""Leaves and SHAP values stream to Parquet on a small worker, which is never paused."""

import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pyarrow.dataset
import pytest
import xgboost

import dask_boost
from tests.support import assert_close, coarse_frame, in_background, oracle

COLUMNS = 20


def part(number, rows):
    values = np.random.default_rng(number).integers(0, 4, (rows, COLUMNS), np.int8)
    return pd.DataFrame(values.astype(float)).add_prefix("c")


@pytest.fixture(scope="module")
def small(new_cluster):
    with new_cluster(n_workers=1, threads_per_worker=2, spawn=True, memory_limit="1GiB") as client:
        yield client


@pytest.mark.faults
@pytest.mark.parametrize(
    ("mode", "lengths", "trees"),
    [
        ("pred_contribs", [600_000] * 8, 1),
        ("pred_leaf", [1000] * 5 + [600_000] + [1000] * 2, 250),
        ("pred_interactions", [250_000], 1),
    ],
)
def test_wide_results_stream_within_the_allowance(small, tmp_path, mode, lengths, trees):
    for number, rows in enumerate(lengths):
        part(number, rows).to_parquet(tmp_path / f"{number}.parquet")
    sample = part(0, lengths[0])[:500]
    booster = oracle(sample, sample.c0 * sample.c1, {"max_depth": 2, "eta": 0.02}, trees)
    found = dask_boost.predict(small, booster, dd.read_parquet(tmp_path), **{mode: True})
    if found.ndim == 3:
        width = (COLUMNS + 1) ** 2
        flat = found.map_blocks(
            np.reshape, (-1, width), drop_axis=2, chunks=(np.nan, width), dtype="f4"
        )
        found = dd.from_dask_array(flat)
    writing = found.rename(columns=str).to_parquet(
        tmp_path / "out", compute=False, write_index=False
    )
    (pid,) = small.run(lambda: psutil.Process().pid).values()
    running, peak = in_background(small.compute, writing, sync=True), 0
    while not running.done():
        peak = max(peak, psutil.Process(pid).memory_info().rss)
        time.sleep(0.01)
    running.result()
    assert peak < 0.8 * 2**30  # Where Dask would pause it.
    assert pyarrow.dataset.dataset(tmp_path / "out").count_rows() == sum(lengths)
    expected = booster.predict(xgboost.DMatrix(sample), **{mode: True}).reshape(500, -1)
    assert_close(pd.read_parquet(tmp_path / "out" / "part.0.parquet")[:500], expected)


@pytest.mark.faults
def test_a_result_is_split_only_if_it_must_be_and_then_with_a_warning(small, caplog):
    booster = oracle(part(0, 500), np.arange(500), rounds=1)
    for rows, is_split in [(300_000, False), (600_000, True)]:
        frame = dd.from_map(part, [0], rows=rows, meta=part(0, 0))
        shap = dask_boost.predict(small, booster, frame, pred_contribs=True)
        assert (shap.npartitions > 1) == ("smaller partitions" in caplog.text) == is_split


def test_wide_results_that_fit_stay_aligned_with_their_frame(client):
    frame = dd.from_pandas(coarse_frame(), 3).clear_divisions().reset_index(drop=True)
    features = frame.drop(columns="y")
    booster = oracle(features.compute(), frame.y.compute())
    leaves = dask_boost.predict(client, booster, features, pred_leaf=True)
    expected = booster.predict(xgboost.DMatrix(features.compute()), pred_leaf=True)
    assert_close(frame.assign(leaf=leaves[4]).compute().leaf, expected[:, 4])
