"""The bytes that a round sends between workers, beside the formula. It counts all of loopback."""

import psutil
from harness import cluster, describe_machine, lazy_table

import dask_boost

COLUMNS, BINS, DEPTH, ROUNDS = 50, 256, 6, 20


def sent_in_a_fit(client, dtrain, rounds):
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    dask_boost.train(client, {"max_depth": DEPTH, "max_bin": BINS}, dtrain, rounds)
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before


def main():
    describe_machine()
    histograms = 16 * COLUMNS * BINS * 2 ** (DEPTH - 1)
    for workers, rows in ((2, 100_000), (2, 400_000), (4, 100_000), (8, 100_000)):
        with cluster(workers) as client:
            dtrain = dask_boost.DaskQuantileDMatrix(client, *lazy_table(rows, COLUMNS))
            _, short, long = (sent_in_a_fit(client, dtrain, n) for n in (1, 1, 1 + ROUNDS))
        measured = (long - short) / ROUNDS / workers
        expected = (2 * workers - 1) / workers * histograms
        print(
            f"{workers} workers, {rows:,} rows: each sends {measured / 1e6:.1f} MB a round, "
            f"and by the formula {expected / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
