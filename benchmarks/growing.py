"""A long fit that gains its second worker after a tenth of its rounds, beside fixed clusters."""

import argparse
import functools
import tempfile
import threading
import time
from pathlib import Path

import dask
import pandas as pd
from harness import alternate, cluster, describe_machine, lazy_table
from xgboost.callback import TrainingCallback

import dask_boost


class Mark(TrainingCallback):
    """Makes a file after some round."""

    def __init__(self, epoch, path):
        self.epoch, self.path = epoch, path

    def after_iteration(self, model, epoch, evals_log):
        if epoch == self.epoch:
            self.path.touch()
        return False


def run(args, first, last):
    """The new worker is asked for after a tenth, so the time includes its start and its imports."""

    def grow():
        while not mark.path.exists():
            time.sleep(0.05)
        client.cluster.scale(last)

    with cluster(first) as client, tempfile.TemporaryDirectory() as folder:
        mark, start = Mark(args.rounds // 10, Path(folder, "mark")), time.perf_counter()
        threading.Thread(target=grow, daemon=True).start()
        dtrain = dask_boost.DaskQuantileDMatrix(client, *lazy_table(args.rows, 50))
        out = dask_boost.train(client, {"eta": 0.02}, dtrain, args.rounds, callbacks=[mark])
        figures = {"seconds": time.perf_counter() - start}
    for resize in out["report"].resizes:
        figures |= {"joined at round": resize.round, "seconds without a round": resize.seconds}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=600)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    dask.config.set({"boost.progress": False})
    sizes = {"two workers": (2, 2), "one, then two": (1, 2)}
    runs = {name: functools.partial(run, args, *counts) for name, counts in sizes.items()}
    table = pd.DataFrame(alternate(runs, args.repeats)).T
    print(table.assign(ratio=table.seconds / table.seconds["two workers"]).round(2).to_string())


if __name__ == "__main__":
    main()
