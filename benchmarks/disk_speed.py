"""Boosting from disk against boosting from RAM, with the file cache warm and cold."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import pandas as pd
import xgboost
from distributed import get_worker
from harness import alternate, cluster, describe_machine, lazy_table, partition
from xgboost.callback import TrainingCallback

import dask_boost

ROWS, COLUMNS, ROUNDS = 2_000_000, 100, 20


class EvictCache(TrainingCallback):
    """Before each round, has the kernel forget the worker's pages. Each round rereads them once."""

    def before_iteration(self, model, epoch, evals_log):
        for path in Path(get_worker().local_directory).glob("dask-boost-*/*/page*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return False


def boost(client, dtrain, callbacks=()):
    out = dask_boost.train(client, {}, dtrain, ROUNDS, callbacks=callbacks)
    return {"seconds": out["report"].seconds["boosting"]}


class Pages(xgboost.DataIter):
    """One worker's rows, in the 12 pages that a worker of 1 GiB has."""

    def __init__(self, **options):
        super().__init__(**options)
        self.reset()

    def reset(self):
        self.seeds = iter(range(12))

    def next(self, input_data):
        if (seed := next(self.seeds, None)) is not None:
            table = partition(seed, ROWS // 24, COLUMNS)
            input_data(data=table[:, :-1], label=table[:, -1])
        return seed is not None


def without_dask(repeats):
    """What paging costs XGBoost itself, on one thread."""

    def run(matrix):
        before = os.times()
        xgboost.train({"nthread": 1}, matrix, ROUNDS // 2)
        user, system = (a - b for a, b in zip(os.times()[:2], before, strict=False))
        return {"seconds": user + system, "in the kernel": system}

    with tempfile.TemporaryDirectory() as folder:
        matrices = {
            "memory": xgboost.QuantileDMatrix(Pages()),
            "disk, warm": xgboost.ExtMemQuantileDMatrix(Pages(cache_prefix=f"{folder}/page")),
        }
        times = alternate({n: functools.partial(run, m) for n, m in matrices.items()}, repeats)
        matrices.clear()
    return times


def with_dask(repeats, memory_limit):
    with cluster(memory_limit=memory_limit) as client:
        X, y = lazy_table(ROWS, COLUMNS)
        memory, disk = (
            dask_boost.DaskQuantileDMatrix(client, X, y, storage=storage)
            for storage in ("memory", "disk")
        )
        runs = {
            "memory": functools.partial(boost, client, memory),
            # In this order, the cold run leaves the cache warm.
            "disk, cold": functools.partial(boost, client, disk, [EvictCache()]),
            "disk, warm": functools.partial(boost, client, disk),
        }
        return alternate(runs, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--memory-limit", default="auto", help="which decides the page size")
    parser.add_argument("--without-dask", action="store_true", help="time XGBoost alone")
    args = parser.parse_args()
    describe_machine()
    times = (
        without_dask(args.repeats)
        if args.without_dask
        else with_dask(args.repeats, args.memory_limit)
    )
    table = pd.DataFrame(times).T
    print(table.assign(ratio=table["seconds"] / times["memory"]["seconds"]).round(2))


if __name__ == "__main__":
    main()
