"""Time and peak worker memory beside xgboost.dask, from Parquet files to a finished model."""

import argparse
import functools
import tempfile

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost.dask
from harness import MIB, alternate, cluster, describe_machine, measure, partition

import dask_boost

ROWS, COLUMNS, FILES, ROUNDS = 2_000_000, 50, 10, 50
NAMES = [*(f"x{i}" for i in range(COLUMNS)), "y"]
HOLDOUT = partition(FILES, 200_000, COLUMNS)


def run(library, folder, workers, threads):
    # With tuning on, xgboost.dask cannot pair the partitions of X and y.
    with cluster(workers, threads) as client, dask.config.set({"optimization.tune.active": False}):
        with measure(client) as measured:
            table = dd.read_parquet(folder)
            dtrain = library.DaskQuantileDMatrix(client, table.drop(columns="y"), table["y"])
            out = library.train(client, {}, dtrain, ROUNDS)
        predicted = out["booster"].inplace_predict(HOLDOUT[:, :-1])
    return {
        "seconds": measured.seconds,
        "peak MiB": measured.peak / MIB,
        "CPU / wall": measured.cpu_seconds / measured.seconds,
        "holdout RMSE": np.sqrt(np.mean((predicted - HOLDOUT[:, -1]) ** 2)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="on each worker")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        for i in range(FILES):
            frame = pd.DataFrame(partition(i, ROWS // FILES, COLUMNS), columns=NAMES)
            frame.to_parquet(f"{folder}/{i}.parquet")
        runs = {
            library.__name__: functools.partial(run, library, folder, args.workers, args.threads)
            for library in (dask_boost, xgboost.dask)
        }
        medians = pd.DataFrame(alternate(runs, args.repeats))
    print(medians.assign(ratio=medians["dask_boost"] / medians["xgboost.dask"]).round(3))


if __name__ == "__main__":
    main()
