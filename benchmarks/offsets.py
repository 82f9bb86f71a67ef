"""What round 500 costs beside round 10, with and without a base margin."""

import functools
import time

import numpy as np
import pandas as pd
from harness import alternate, cluster, describe_machine, lazy_table
from xgboost.callback import TrainingCallback

import dask_boost

ROWS, COLUMNS, ROUNDS = 200_000, 20, 510


class Clock(TrainingCallback):
    """Records in the history when each round ends."""

    def after_iteration(self, model, epoch, evals_log):
        evals_log.setdefault("clock", {}).setdefault("seconds", []).append(time.perf_counter())
        return False


def run(has_offsets):
    with cluster() as client:
        X, y = lazy_table(ROWS, COLUMNS, partition_bytes=2e6)
        dtrain, dvalid = (
            dask_boost.DaskQuantileDMatrix(
                client, X[rows], y[rows], base_margin=X[rows, 4] / 10 if has_offsets else None
            )
            for rows in (slice(None), slice(None, None, 5))
        )
        options = {"evals": [(dvalid, "valid")], "callbacks": [Clock()], "verbose_eval": False}
        # With a low learning rate, the late trees are as large as the early ones.
        out = dask_boost.train(client, {"eta": 0.005}, dtrain, ROUNDS, **options)
    seconds = np.diff(out["history"]["clock"]["seconds"])
    early, late = (1000 * np.median(seconds[middle - 9 : middle + 9]) for middle in (10, 500))
    return {"round 10, ms": early, "round 500, ms": late, "ratio": late / early}


if __name__ == "__main__":
    describe_machine()
    runs = {
        "without offsets": functools.partial(run, False),
        "with offsets": functools.partial(run, True),
    }
    print(pd.DataFrame(alternate(runs, repeats=3)).round(2))
