"""A working set on data that is far larger than its 1 GiB workers, and exists only lazily."""

import argparse

import dask
import numpy as np
from harness import MIB, cluster, describe_machine, lazy_task, measure, task_partition

import dask_boost

JOBS = {"narrow": (2, 100_000_000, 10), "wide": (1, 27_000_000, 200)}
"""The workers, rows and columns. The second is 20 GiB, and needs as much disk."""
PARAMS = {"eta": 0.2}


def run(workers, rows, columns, rounds, working_set):
    with (
        dask.config.set({"boost.progress": False}),
        cluster(workers, memory_limit="1GiB") as client,
    ):
        data = dask_boost.DaskQuantileDMatrix(
            client, *lazy_task("intricate-regression", rows, columns)
        )
        with data, measure(client) as measured:
            out = dask_boost.train(client, PARAMS, data, rounds, working_set=working_set)
        events = [event for w in client.nthreads() for _, event in client.get_events(w)]
        pauses = [event for event in events if event.get("status") == "paused"]
    holdout = task_partition("intricate-regression", 10**6, 200_000, columns)
    errors = out["booster"].inplace_predict(holdout[:, :-1]) - holdout[:, -1]
    print(out["report"])
    print(
        f"{4 * rows * columns / 2**30:.1f} GiB, {rounds} rounds in {measured.seconds:.0f} s, with "
        f"{len(pauses)} pauses and no restart. Peak {measured.peak // MIB} MiB. "
        f"Holdout RMSE {np.sqrt(np.mean(errors**2)):.4f}.",
        flush=True,
    )
    return out["report"].seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--working-set", type=dask.config.interpret_value, default="auto")
    parser.add_argument(
        "--exact-rows", type=int, help="extrapolate the exact fit from so many rows"
    )
    args = parser.parse_args()
    describe_machine()
    workers, rows, columns = JOBS[args.job]
    seconds = sum(run(workers, rows, columns, args.rounds, args.working_set).values())
    if args.exact_rows:
        phases = run(workers, args.exact_rows, columns, 10, None)
        phases["boosting"] *= args.rounds / 10
        exact = sum(phases.values()) * rows / args.exact_rows
        print(f"The exact fit would take {exact:.0f} s. The ratio is {seconds / exact:.3f}.")


if __name__ == "__main__":
    main()
