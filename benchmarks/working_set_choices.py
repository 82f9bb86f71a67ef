"""The holdout loss of a working set, with other choices for its constants.

The worker is a thread of this process, so that the constants can be patched.
"""

import argparse
import contextlib
from unittest import mock

import dask
import dask.dataframe as dd
import xgboost
from cases import flight_tables, split
from distributed import Client
from harness import TASKS, describe_machine, lazy_task, task_partition

import dask_boost
from dask_boost._planning import working_set
from dask_boost._worker.working_set import importance


def shares(hessian, even):
    return [(importance, "HESSIAN_SHARE", hessian), (importance, "EVEN_SHARE", even)]


CHOICES = {
    "all rows": [],
    "as built": [],
    "gradient alone": shares(0, 1e-12),
    "hessian 1": shares(1, 0.01),
    "even 0.1": shares(0.1, 0.1),
    "uniform": shares(0, 1e6),
    **{f"learning {n}": [(working_set, "LEARNING_PER_DRAW", n)] for n in (1, 6, 12)},
}
FLIGHTS = {"flights-delay": TASKS["regression"], "flights-late": TASKS["rare"]}
"""Real data: the delay on arrival, and whether it is over three hours, as 1.2% are."""


def data_of(task, rows):
    """The lazy features and labels to train on, and a holdout."""
    if task in TASKS:
        table = task_partition(task, 10**6, 300_000, 12)
        return *lazy_task(task, rows, 12), xgboost.DMatrix(table[:, :-1], table[:, -1], nthread=1)
    train, valid = (part.copy() for part in flight_tables()[0].values())
    if task == "flights-late":
        train["arr_delay"], valid["arr_delay"] = train.arr_delay > 180, valid.arr_delay > 180
    X, y = split(dd.from_pandas(train, 4), "arr_delay")
    return X, y, xgboost.DMatrix(*split(valid, "arr_delay"), enable_categorical=True, nthread=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS | FLIGHTS)
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=CHOICES)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--eta", type=float, default=0.2)
    parser.add_argument("--rounds", type=int, default=180)
    args = parser.parse_args()
    describe_machine()
    dask.config.set({"boost.progress": False})
    with Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0"
    ) as client:
        for task in args.tasks:
            X, y, holdout = data_of(task, args.rows)
            params = (TASKS | FLIGHTS)[task] | {"eta": args.eta}
            with dask_boost.DaskQuantileDMatrix(client, X, y) as data:
                for name in args.choices:
                    with contextlib.ExitStack() as stack:
                        for patch in CHOICES[name]:
                            stack.enter_context(mock.patch.object(*patch))
                        out = dask_boost.train(
                            client,
                            params,
                            data,
                            args.rounds,
                            working_set=None if name == "all rows" else args.share,
                        )
                    loss, seconds = (
                        out["booster"].eval(holdout).rpartition(":")[2],
                        out["report"].seconds["boosting"],
                    )
                    drawing = sum(own.seconds for own in out["report"].draws)
                    times = f"{seconds:.1f} s, of which drawing {drawing:.1f} s"
                    print(f"{task}, {name}: loss {float(loss):.5f}, {times}", flush=True)


if __name__ == "__main__":
    main()
