"""Trains a regression on a Parquet table, on workers that Slurm starts and ends."""

import argparse
from pathlib import Path

import dask.dataframe as dd
from dask_jobqueue import SLURMCluster
from distributed import Client

import dask_boost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="Parquet, on a file system that all nodes share")
    parser.add_argument("target", help="the column to predict")
    parser.add_argument("run", type=Path, help="a shared directory for all that is written")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--cores", type=int, default=16, help="of each job")
    parser.add_argument("--memory", default="64GiB", help="of each job")
    parser.add_argument("--rounds", type=int, default=1000)
    args = parser.parse_args()

    cluster = SLURMCluster(
        cores=args.cores,
        memory=args.memory,
        processes=1,
        local_directory="${TMPDIR:-/tmp}",
        walltime="04:00:00",
        worker_extra_args=["--lifetime", "225m", "--lifetime-stagger", "10m"],
    )
    # Unlike `scale`, this submits another job when one ends.
    cluster.adapt(minimum_jobs=args.jobs, maximum_jobs=args.jobs)
    with cluster, Client(cluster) as client:
        prepared = args.run / "matrix"
        if not prepared.exists():  # The folder appears only once it is complete.
            table = dd.read_parquet(args.table.resolve())
            features, label = table.drop(columns=args.target), table[args.target]
            with dask_boost.DaskQuantileDMatrix(client, features, label) as matrix:
                matrix.save(prepared)
        dtrain = dask_boost.open_matrix(client, prepared)
        out = dask_boost.train(
            client,
            {"max_depth": 6},
            dtrain,
            args.rounds,
            checkpoint=args.run / "checkpoints",
        )
    out["booster"].save_model(args.run / "model.ubj")
    print(out["report"])


if __name__ == "__main__":
    main()
