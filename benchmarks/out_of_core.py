"""Trains on data that is many times the memory of two 1 GiB workers, and exists only lazily."""

import argparse

import numpy as np
from harness import MIB, cluster, describe_machine, lazy_table, measure, partition

import dask_boost

# Rows, columns and the share of NaN. The first needs 35 GB of disk.
JOBS = {"dense": (10_800_000, 500, 0), "nan": (5_000_000, 200, 0.02)}
ROUNDS = 10


def run(rows, columns, nan):
    with cluster(memory_limit="1GiB") as client:
        X, y = lazy_table(rows, columns, nan=nan)
        with dask_boost.DaskQuantileDMatrix(client, X, y) as dtrain, measure(client) as measured:
            out = dask_boost.train(client, {}, dtrain, ROUNDS)
    holdout = partition(10**6, 20_000, columns, nan=nan)
    errors = out["booster"].inplace_predict(holdout[:, :-1]) - holdout[:, -1]
    print(out["report"])
    print(
        f"{X.nbytes / 1e9:.1f} GB, {X.nbytes / 2**31:.1f} times the cluster's memory, in "
        f"{measured.seconds:.0f} s with no restart. Peak {measured.peak // MIB} MiB. "
        f"Holdout RMSE {np.sqrt(np.mean(errors**2)):.3f}, from {holdout[:, -1].std():.3f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    job = parser.parse_args().job
    describe_machine()
    run(*JOBS[job])


if __name__ == "__main__":
    main()
