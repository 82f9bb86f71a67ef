"""What keeping the blocks on disk costs a single fit, which is the dense case of ``bench.py``."""

import functools
import tempfile

import dask
import dask.dataframe as dd
import pandas as pd
from harness import MIB, alternate, cluster, describe_machine, measure
from study import FEATURES, write

import dask_boost


def run(folder, disk_limit):
    settings = {"boost.progress": False, "boost.disk.limit": disk_limit}
    with dask.config.set(settings), cluster() as client, measure(client) as whole:
        df = dd.read_parquet(folder)
        dtrain = dask_boost.DaskQuantileDMatrix(client, df[FEATURES], df.y)
        report = dask_boost.train(client, {}, dtrain, 50)["report"]
    return {
        "seconds": whole.seconds,
        "binning seconds": report.seconds["binning"],
        "peak MiB": whole.peak / MIB,
        "kept MiB": sum(worker.kept_blocks for worker in report.plan.workers) / MIB,
    }


if __name__ == "__main__":
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        write(folder, 2_000_000)
        runs = {
            "kept": functools.partial(run, folder, None),
            "freed": functools.partial(run, folder, 0),
        }
        print(pd.DataFrame(alternate(runs, repeats=5)).round(2))
