"""The time of a round on a TLS cluster, to that on a plain one, on the dense benchmark's table."""

import argparse
import statistics
import time

from harness import cluster, describe_machine, lazy_table

import dask_boost

ROWS, COLUMNS, ROUNDS = 2_000_000, 50, 20


def round_seconds(client, dtrain):
    def seconds(rounds):
        start = time.perf_counter()
        dask_boost.train(client, {}, dtrain, rounds)
        return time.perf_counter() - start

    return (seconds(1 + ROUNDS) - seconds(1)) / ROUNDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    runs = parser.parse_args().runs
    describe_machine()
    with cluster() as plain, cluster(tls=True) as encrypted:
        sides = [
            (client, dask_boost.DaskQuantileDMatrix(client, *lazy_table(ROWS, COLUMNS)))
            for client in (plain, encrypted)
        ]
        for client, dtrain in sides:
            dask_boost.train(client, {}, dtrain, 1)
        pairs = [[round_seconds(*side) for side in sides] for _ in range(runs)]
    for plain_round, tls_round in pairs:
        print(f"plain {plain_round:.3f} s, TLS {tls_round:.3f} s")
    print(f"TLS takes {statistics.median(tls / plain for plain, tls in pairs):.2f} times as long.")


if __name__ == "__main__":
    main()
