"""A whole study from Parquet, beside the same study written for xgboost.dask.

It is a split by time, 3 folds by customer on the earlier rows, a refit on all rows, and scores on
4 slices.
"""

import argparse
import functools
import tempfile
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost.dask
from harness import MIB, alternate, cluster, describe_machine, measure, partition

import dask_boost

FEATURES, FILES = [f"x{i}" for i in range(50)], 10


def write(folder, rows):
    for i in range(FILES):
        frame = pd.DataFrame(partition(i, rows // FILES, len(FEATURES)), columns=[*FEATURES, "y"])
        rng, number = np.random.default_rng(i), i * len(frame) + np.arange(len(frame))
        frame["month"] = 1 + 12 * number // rows
        frame["customer"] = rng.integers(0, 20_000, len(frame))
        frame["region"] = frame.customer % 4
        frame.to_parquet(f"{folder}/{i}.parquet")


def with_dask_boost(client, df, rounds):
    """Yields the name and the RMSE of each part once it is done."""
    data = dask_boost.DaskQuantileDMatrix(client, df[FEATURES], df.y)
    past, recent = data.subset(df.month <= 9), data.subset(df.month > 9)
    slices = [data.subset(df.region == region) for region in range(4)]
    out = dask_boost.train(client, {}, past, rounds, evals=[(recent, "x")], verbose_eval=False)
    yield "split", out["history"]["x"]["rmse"][-1]
    table = dask_boost.cv(client, {}, past, rounds, groups=df.customer)
    yield "folds", table["test-rmse-mean"].iloc[-1]
    out = dask_boost.train(client, {}, data, rounds)
    yield "refit", None
    yield "slices", np.mean([dask_boost.evaluate(client, out, own)["rmse"] for own in slices])


def with_xgboost_dask(client, df, rounds, persists):
    def fit(train, test=None):
        dtrain = xgboost.dask.DaskQuantileDMatrix(client, train[FEATURES], train.y)
        tests = [] if test is None else [test]
        evals = [
            (xgboost.dask.DaskQuantileDMatrix(client, own[FEATURES], own.y, ref=dtrain), "x")
            for own in tests
        ]
        return xgboost.dask.train(client, {}, dtrain, rounds, evals=evals, verbose_eval=False)

    def error(train, test):
        return fit(train, test)["history"]["x"]["rmse"][-1]

    df = df.persist() if persists else df
    past = df[df.month <= 9]
    yield "split", error(past, df[df.month > 9])
    fold = past.customer % 3
    yield "folds", np.mean([error(past[fold != k], past[fold == k]) for k in range(3)])
    out = fit(df)
    yield "refit", None
    predicted = xgboost.dask.inplace_predict(client, out, df[FEATURES])
    sums = dd.map_partitions(sums_by_region, df[["y", "region"]], predicted, align_dataframes=False)
    totals = sums.compute().groupby(level=0).sum()
    yield "slices", np.sqrt(totals["sum"] / totals["count"]).mean()


def sums_by_region(frame, predicted):
    return ((frame.y - predicted.to_numpy()) ** 2).groupby(frame.region).agg(["sum", "count"])


def run(study, folder, rounds):
    # xgboost.dask cannot read Parquet whose partitions Dask has merged.
    settings = {"boost.progress": False, "optimization.tune.active": study is with_dask_boost}
    figures = {}
    with dask.config.set(settings), cluster(all_workers=False) as client, measure(client) as whole:
        start = time.perf_counter()
        for part, error in study(client, dd.read_parquet(folder), rounds):
            figures[f"{part} s"], start = time.perf_counter() - start, time.perf_counter()
            figures |= {f"{part} RMSE": error} if error else {}
    return {"seconds": whole.seconds, "peak MiB": whole.peak / MIB} | figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    studies = {
        "dask_boost": with_dask_boost,
        "xgboost.dask": functools.partial(with_xgboost_dask, persists=False),
        "xgboost.dask, persisted": functools.partial(with_xgboost_dask, persists=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        write(folder, args.rows)
        runs = {n: functools.partial(run, own, folder, args.rounds) for n, own in studies.items()}
        table = pd.DataFrame(alternate(runs, args.repeats))
    print(table.round(3).to_string())
    print((table.iloc[:2].rdiv(table["dask_boost"][:2], axis=0)).round(2).to_string())


if __name__ == "__main__":
    main()
