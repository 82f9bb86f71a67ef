"""Trains on made-up rows that take over twice the memory of the one worker."""

import dask.array as da
from distributed import Client

import dask_boost

ROWS, COLUMNS, MEMORY = 2_200_000, 250, 10**9


def main():
    # Each partition is made when it is read, as one of Parquet would be.
    rng = da.random.default_rng(0)
    X = rng.integers(0, 2, (ROWS, COLUMNS), dtype="int8", chunks=(25_000, -1)).astype("float32")
    y = X[:, 0] * X[:, 1] + X[:, 2]
    with Client(n_workers=1, memory_limit=MEMORY, dashboard_address=None) as client:
        dtrain = dask_boost.DaskQuantileDMatrix(client, X, y)
        report = dask_boost.train(client, {"max_depth": 4}, dtrain, 3)["report"]
    (peaks,) = report.measured.values()
    print(report)
    print(f"Data: {X.nbytes / 1e9:.2f} GB")
    print(f"The worker's limit: {MEMORY / 1e9:.2f} GB")
    print(f"The worker's peak: {max(peaks.values()) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
