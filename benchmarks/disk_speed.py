"""Boosting from disk against boosting from RAM, with the file cache warm and cold."""

import argparse
import functools
import os
from pathlib import Path

import pandas as pd
from distributed import get_worker
from harness import alternate, cluster, describe_machine, lazy_table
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--memory-limit", default="auto", help="which decides the page size")
    args = parser.parse_args()
    describe_machine()
    with cluster(memory_limit=args.memory_limit) as client:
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
        times = alternate(runs, args.repeats)
    table = pd.DataFrame(times).T
    print(table.assign(ratio=table["seconds"] / times["memory"]["seconds"]).round(2))


if __name__ == "__main__":
    main()
