"""One model for each small segment of a table: from subsets of a matrix, and from ``groupby``."""

import argparse
import functools
import tempfile
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import xgboost
from harness import alternate, cluster, describe_machine, partition

import dask_boost

ROWS, FILES, SEGMENTS, ROUNDS, SUBSETS = 1_000_000, 20, 1100, 10, 10
FEATURES = [f"x{i}" for i in range(20)]


def cpu_seconds():
    """Those of the client, the scheduler and the workers."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def for_each_model(work, count):
    start, cpu = time.perf_counter(), cpu_seconds()
    work()
    return {"seconds": (time.perf_counter() - start) / count, "CPU": (cpu_seconds() - cpu) / count}


def with_subsets(df):
    """The matrix is read before the clock starts."""
    with cluster(all_workers=False) as client:
        data = dask_boost.DaskQuantileDMatrix(client, df[FEATURES], df.y, keep=df[["segment"]])
        segment = data.kept.segment

        def train(numbers):
            for number in numbers:
                dask_boost.train(client, {}, data.subset(segment == number), ROUNDS)

        train([SUBSETS])
        return for_each_model(lambda: train(range(SUBSETS)), SUBSETS)


def fit_one(rows):
    dtrain = xgboost.DMatrix(rows[FEATURES], rows.y)
    return xgboost.train({"nthread": 1}, dtrain, ROUNDS).save_raw()


def with_groupby(df):
    with cluster():
        models = df.groupby("segment")[[*FEATURES, "y"]].apply(fit_one, meta=("model", object))
        return for_each_model(models.compute, SEGMENTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    dask.config.set({"boost.progress": False})
    with tempfile.TemporaryDirectory() as folder:
        for i in range(FILES):
            frame = pd.DataFrame(partition(i, ROWS // FILES, 20), columns=[*FEATURES, "y"])
            frame["segment"] = np.random.default_rng(i).integers(0, SEGMENTS, len(frame))
            frame.to_parquet(f"{folder}/{i}.parquet")
        df = dd.read_parquet(folder)
        runs = {run.__name__: functools.partial(run, df) for run in (with_subsets, with_groupby)}
        print(pd.DataFrame(alternate(runs, args.repeats)).round(3).to_string())


if __name__ == "__main__":
    main()
