"""How many of a worker's two threads a short fit keeps busy, and how many XGBoost alone does."""

import time

import dask
import pandas as pd
import xgboost
from harness import alternate, cluster, describe_machine, lazy_table, measure

import dask_boost

X, Y = lazy_table(600_000, 40, partition_bytes=12e6)
ROUNDS = 10


def in_a_worker():
    with (
        dask.config.set({"boost.progress": False}),
        cluster(1, 2) as client,
        measure(client) as whole,
    ):
        out = dask_boost.train(client, {}, dask_boost.DaskQuantileDMatrix(client, X, Y), ROUNDS)
    phases = out["report"].seconds
    figures = {"busy": whole.cpu_seconds / whole.seconds, "seconds": whole.seconds}
    return figures | phases | {"between phases": whole.seconds - sum(phases.values())}


def xgboost_alone():
    """Only what XGBoost does in that fit: binning with known cuts, and boosting."""
    features, labels = dask.compute(X, Y, scheduler="threads")
    with xgboost.config_context(nthread=2):
        ref = xgboost.QuantileDMatrix(features[:20_000])
        start, cpu = time.perf_counter(), time.process_time()
        matrix = xgboost.QuantileDMatrix(features, labels, ref=ref)
        binning = time.perf_counter() - start
        xgboost.train({}, matrix, ROUNDS)
    seconds = time.perf_counter() - start
    figures = {"busy": (time.process_time() - cpu) / seconds, "seconds": seconds}
    return figures | {"binning": binning, "boosting": seconds - binning}


if __name__ == "__main__":
    describe_machine()
    print(
        pd.DataFrame(alternate({"dask_boost": in_a_worker, "XGBoost": xgboost_alone}, 5)).round(2)
    )
