"""The time of a fit on the workers that it chooses, to that on the best number, among six.

It goes through a grid of sizes, depths and links. All links but loopback need root.
"""

import argparse
import collections
import contextlib
import statistics
import time

import dask
import pandas as pd
import xgboost
from harness import cluster, describe_machine, lazy_table, partition
from links import linked_cluster

import dask_boost

WORKERS, COUNTS, ROUNDS = 6, (1, 2, 3, 4, 6), 30
SIZES, DEPTHS = [(20_000, 50), (200_000, 50), (2_000_000, 10)], (3, 6, 9)
LINKS = {"loopback": None, "1Gbit": (1000, 0.25e-3), "100Mbit": (100, 2e-3)}
"""Megabits a second, and seconds one way."""
HOPELESS = 1.5
"""Once a count is so many times slower than a lower one, no higher one is tried."""


class Deadline(xgboost.callback.TrainingCallback):
    def __init__(self, seconds):
        self.end = time.time() + seconds

    def after_iteration(self, model, epoch, evals_log):
        return time.time() > self.end


def seconds_of(client, dtrain, depth, workers, most):
    """A fit that is cut short is extrapolated."""
    start, options = time.perf_counter(), {"workers": workers, "callbacks": [Deadline(most)]}
    report = dask_boost.train(client, {"max_depth": depth}, dtrain, ROUNDS, **options)["report"]
    return (time.perf_counter() - start) * ROUNDS / report.rounds_done


def measure(client, dtrain, chosen, repeats):
    """Return the seconds by depth and count: of a fit that bins, and of one that need not."""
    binning, boosting = collections.defaultdict(list), collections.defaultdict(list)
    for _ in range(repeats):
        depths, least = set(DEPTHS), dict.fromkeys(DEPTHS, 600)
        for count in COUNTS:
            depths |= {depth for depth in DEPTHS if count in chosen[depth]}
            if not depths:
                continue
            seconds = dask_boost.train(client, {}, dtrain, 0, workers=count)["report"].seconds
            binning[count].append(seconds.get("binning", 0))
            for depth in sorted(depths):
                taken = seconds_of(client, dtrain, depth, count, 2 * least[depth])
                boosting[depth, count].append(taken)
                least[depth] = min(least[depth], taken)
                if taken > HOPELESS * least[depth]:
                    depths.remove(depth)
    refits = {key: statistics.median(times) for key, times in boosting.items()}
    return {key: taken + max(binning[key[1]]) for key, taken in refits.items()}, refits


def grid(name, link, repeats):
    """Yield a row for each job. ``unaware`` is for a user who has not set ``boost.network``."""
    network = {}
    if link:
        network = {"boost.network.bandwidth": link[0] * 1e6 / 8, "boost.network.latency": link[1]}

    def count(depth, settings):
        with dask.config.set(settings):
            return len(dask_boost.plan(client, {"max_depth": depth}, dtrain, ROUNDS).workers)

    with contextlib.ExitStack() as stack:
        client = stack.enter_context(
            linked_cluster(WORKERS, *link)
            if link
            else cluster(WORKERS, 1, "3GiB", all_workers=False)
        )
        for rows, columns in SIZES:
            with dask_boost.DaskQuantileDMatrix(client, *lazy_table(rows, columns)) as dtrain:
                chosen = {depth: (count(depth, network), count(depth, {})) for depth in DEPTHS}
                firsts, refits = measure(client, dtrain, chosen, repeats)
            for depth, (aware, unaware) in chosen.items():
                first, refit = (
                    {n: taken for (d, n), taken in times.items() if d == depth}
                    for times in (firsts, refits)
                )
                row = {"link": name, "size": f"{rows:,} x {columns}", "depth": depth}
                yield row | {
                    "chosen": aware,
                    "best": min(first, key=first.get),
                    "first fit": first[aware] / min(first.values()),
                    "refit": refit[aware] / min(refit.values()),
                    "unaware": max(t[unaware] / min(t.values()) for t in (first, refit)),
                    "refit seconds": " ".join(f"{n}:{taken:.2f}" for n, taken in refit.items()),
                }


def constants():
    """Print what one thread takes, which the constants of the cost model are fitted to."""
    for rows, columns in [(5000, 50), (20_000, 400), (800_000, 50), (1_000_000, 10)]:
        table, start = partition(0, rows, columns), time.perf_counter()
        dtrain = xgboost.QuantileDMatrix(table[:, :-1], table[:, -1], nthread=1)
        figures = [f"sketching and binning {time.perf_counter() - start:.2f} s"]
        for depth in DEPTHS:
            start = time.perf_counter()
            booster = xgboost.train({"max_depth": depth, "nthread": 1}, dtrain, 10)
            taken = (time.perf_counter() - start) / 10
            splits = statistics.mean(tree.count("yes=") for tree in booster.get_dump())
            figures.append(f"depth {depth}: {1000 * taken:.1f} ms for {splits:.0f} splits")
        print(f"{rows:,} x {columns}: {', '.join(figures)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--constants", action="store_true", help="only time one thread")
    args = parser.parse_args()
    describe_machine()
    if args.constants:
        return constants()
    dask.config.set({"boost.progress": False})
    for name in args.links:
        table = pd.DataFrame(grid(name, LINKS[name], args.repeats))
        print(table.round(2).to_string(index=False), flush=True)
    return None


if __name__ == "__main__":
    main()
