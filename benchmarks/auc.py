"""The AUC that is reported on sorted rows, and what it adds to a round, beside xgboost.dask."""

import functools
import time

import dask.array as da
import numpy as np
import pandas as pd
import xgboost.dask
from distributed import wait
from harness import alternate, cluster, describe_machine
from sklearn.metrics import roc_auc_score

import dask_boost

ROWS, ROUNDS = 2_000_000, 20
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 4)).astype(np.float32)
X[:, 0].sort()
Y = (2 * X[:, 0] + X[:, 1] * X[:, 2] + RNG.normal(size=ROWS) > 0).astype(np.float32)


def in_halves(client, values):
    """One on each worker, which is where xgboost.dask trains them."""
    pairs = zip(np.array_split(values, 2), client.nthreads(), strict=True)
    parts = [(client.scatter(part, workers=[worker]), part.shape) for part, worker in pairs]
    whole = da.concatenate([da.from_delayed(*part, np.float32) for part in parts]).persist()
    wait(whole)
    return whole


def run(library):
    with cluster() as client:
        dtrain = library.DaskQuantileDMatrix(client, in_halves(client, X), in_halves(client, Y))
        library.train(client, {}, dtrain, 1)
        seconds = {}
        for metric in ("error", "auc"):
            params, start = (
                {"objective": "binary:logistic", "eval_metric": metric},
                time.monotonic(),
            )
            out = library.train(
                client, params, dtrain, ROUNDS, evals=[(dtrain, "x")], verbose_eval=False
            )
            seconds[metric] = time.monotonic() - start
    return {
        "reported": out["history"]["x"]["auc"][-1],
        "true": roc_auc_score(Y, out["booster"].inplace_predict(X)),
        "ms a round": 1000 * (seconds["auc"] - seconds["error"]) / ROUNDS,
    }


if __name__ == "__main__":
    describe_machine()
    runs = {
        module.__name__: functools.partial(run, module) for module in (dask_boost, xgboost.dask)
    }
    print(pd.DataFrame(alternate(runs, repeats=3)).round(7))
