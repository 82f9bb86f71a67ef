"""Trains on data that is many times the memory of its 1 GiB workers, and exists only lazily."""

import argparse

import numpy as np
from harness import MIB, cluster, describe_machine, lazy_table, measure, partition

import dask_boost

# Rows for each worker, columns and the share of NaN. The first needs 18 GB of disk a worker.
JOBS = {"dense": (5_400_000, 500, 0), "nan": (2_500_000, 200, 0.02)}
ROUNDS = 10


def run(workers, rows, columns, nan):
    with cluster(workers, memory_limit="1GiB") as client:
        X, y = lazy_table(workers * rows, columns, nan=nan)
        with dask_boost.DaskQuantileDMatrix(client, X, y) as dtrain, measure(client) as measured:
            out = dask_boost.train(client, {}, dtrain, ROUNDS)
    holdout = partition(10**6, 20_000, columns, nan=nan)
    errors = out["booster"].inplace_predict(holdout[:, :-1]) - holdout[:, -1]
    print(out["report"])
    print(
        f"{X.nbytes / 1e9:.1f} GB, {X.nbytes / workers / 2**30:.1f} times the cluster's memory, in "
        f"{measured.seconds:.0f} s with no restart. Peak {measured.peak // MIB} MiB. "
        f"Holdout RMSE {np.sqrt(np.mean(errors**2)):.3f}, from {holdout[:, -1].std():.3f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    describe_machine()
    run(arguments.workers, *JOBS[arguments.job])


if __name__ == "__main__":
    main()
