"""What snapshots cost a fit that is left alone, and what a killed worker costs one that is not."""

import argparse
import functools
import os
import signal
import tempfile
import time
from pathlib import Path

import pandas as pd
from harness import alternate, cluster, describe_machine, lazy_sparse, lazy_table
from xgboost import collective
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost._worker.boosting import snapshots
from dask_boost._worker.boosting.snapshots import Snapshotter


def set_snapshots(taken):
    """On a worker. Returns the times and durations of those taken since the last call."""
    take, is_due = vars(snapshots).setdefault("real", (Snapshotter.take, Snapshotter.is_due))
    earlier, snapshots.log = getattr(snapshots, "log", []), []

    def timed(*args):
        start = time.perf_counter()
        snapshot = take(*args)
        snapshots.log.append((start, time.perf_counter() - start))
        return snapshot

    Snapshotter.take, Snapshotter.is_due = timed, is_due if taken else False
    return earlier


def snapshot_cost(args):
    def run(taken, checkpoint):
        client.run(set_snapshots, taken)
        with tempfile.TemporaryDirectory() as directory:
            out = dask_boost.train(
                client,
                {"eta": 0.02},
                dtrain,
                args.rounds or 2000,
                evals=[(dtrain, "train")],
                early_stopping_rounds=100,
                verbose_eval=False,
                checkpoint=directory if checkpoint else None,
            )
        log = pd.DataFrame(max(client.run(set_snapshots, True).values()), columns=["at", "took"])
        seconds = out["report"].seconds["boosting"]
        return {
            "seconds": seconds,
            "% in snapshots": 100 * log.took.sum() / seconds,
            "longest gap": log["at"].diff().max(),
        }

    with cluster(args.workers) as client:
        dtrain = dask_boost.DaskQuantileDMatrix(client, *lazy_table(args.rows or 10_000, 20))
        runs = {
            "none": functools.partial(run, False, False),
            "snapshots": functools.partial(run, True, False),
            "checkpoints": functools.partial(run, True, True),
        }
        medians = pd.DataFrame(alternate(runs, args.repeats)).T
    print(medians.assign(ratio=medians.seconds / medians.seconds["none"]).round(3))


class Kill(TrainingCallback):
    """Kills rank 1 after a round, and notes when the fit is that far again."""

    def __init__(self, epoch, directory):
        self.epoch, self.killed, self.back = epoch, directory / "killed", directory / "back"

    def after_iteration(self, model, epoch, evals_log):
        if epoch == self.epoch and collective.get_rank() == 1:
            if self.killed.exists():
                self.back.touch()
            else:
                self.killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return False


def recovery_time(args):
    if args.what == "sparse":
        data, rounds = lazy_sparse(args.rows or 200_000, 200_000, 40), args.rounds or 10
    else:
        data, rounds = lazy_table(args.rows or 2_000_000, 50), args.rounds or 50

    def run():
        with cluster() as client, tempfile.TemporaryDirectory() as directory:
            dtrain = dask_boost.DaskQuantileDMatrix(client, *data)
            # What the second fit spends before boosting is then all for the lost shard.
            dask_boost.train(client, {}, dtrain, 1)
            kill = Kill(rounds - 2, Path(directory))
            report = dask_boost.train(client, {}, dtrain, rounds, callbacks=[kill])["report"]
            lost = kill.back.stat().st_mtime - kill.killed.stat().st_mtime
        rebuilding = report.seconds["loading"] + report.seconds["binning"]
        return {
            "seconds lost": lost,
            "rebuilding": rebuilding,
            "the rest": lost - rebuilding,
            "rounds redone": kill.epoch + 1 - report.recoveries[0].round,
        }

    print(pd.DataFrame(alternate({args.what: run}, args.repeats)).round(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["snapshots", "dense", "sparse"])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--workers", type=int, default=2, help="for snapshots")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    (snapshot_cost if args.what == "snapshots" else recovery_time)(args)


if __name__ == "__main__":
    main()
