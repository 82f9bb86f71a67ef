"""Sparse data: at a million columns, and as a frame of SparseDtype."""

import argparse
import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd
from harness import (
    MIB,
    cluster,
    describe_machine,
    lazy_sparse,
    measure,
    sparse_partition,
)
from sklearn.metrics import log_loss

import dask_boost

PARAMS, ROUNDS = {"objective": "binary:logistic", "max_depth": 6}, 10


def million():
    with cluster(memory_limit="1GiB") as client, measure(client) as measured:
        X, y = lazy_sparse(2000, 10**6, 10, partition_rows=500, zipf=False)
        out = dask_boost.train(client, PARAMS, dask_boost.DaskQuantileDMatrix(client, X, y), ROUNDS)
        predicted = dask_boost.predict(client, out, X).compute()
    print(
        f"Fitted {out['booster'].num_features():,} columns and predicted {len(predicted):,} rows "
        f"in {measured.seconds:.1f} s. Peak {measured.peak // MIB} MiB."
    )


def frame_partition(seed, rows, columns, a_row):
    X, y = sparse_partition(seed, rows, columns, a_row)
    X.data = np.ceil(X.data * 2)  # Counts.
    by_column = enumerate(X.T.tocsr())
    table = {f"x{i}": pd.arrays.SparseArray(c.toarray()[0], fill_value=0) for i, c in by_column}
    return pd.DataFrame(table | {"y": y})


def frame(rows=50_000, columns=10_000, a_row=109, partitions=28):
    first = frame_partition(0, rows, columns, a_row)
    make = functools.partial(frame_partition, rows=rows, columns=columns, a_row=a_row)
    with cluster(memory_limit="2GiB") as client, measure(client) as measured:
        table = dd.from_map(make, range(partitions), meta=first.iloc[:0], enforce_metadata=False)
        dtrain = dask_boost.DaskQuantileDMatrix(client, table.drop(columns="y"), table["y"])
        out = dask_boost.train(client, PARAMS, dtrain, ROUNDS)
    X, y = sparse_partition(10**6, rows, columns, a_row)
    X.data = np.ceil(X.data * 2)
    loss = log_loss(y, out["booster"].inplace_predict(X, validate_features=False))
    print(out["report"])
    print(
        f"{partitions * first.memory_usage().sum() / 1e6:.0f} MB, and "
        f"{4 * partitions * rows * columns / 1e9:.0f} GB as dense float32, in "
        f"{measured.seconds:.0f} s. Peak {measured.peak // MIB} MiB. Holdout loss {loss:.3f}."
    )


def main():
    jobs = {job.__name__: job for job in (million, frame)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    args = parser.parse_args()
    describe_machine()
    jobs[args.job]()


if __name__ == "__main__":
    main()
