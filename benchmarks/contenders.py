"""Each library's way from a table to a model, timed alike."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import dask
import lightgbm
import pandas as pd
import xgboost.dask
from harness import MIB, measure, peak_of

import dask_boost

XGBOOSTS = {"dask_boost": dask_boost, "xgboost.dask": xgboost.dask}


@dataclass(frozen=True)
class Task:
    rounds: int
    params: dict = field(default_factory=dict)


class Stopwatch(xgboost.callback.TrainingCallback):
    """Notes, from inside the workers, when boosting starts and ends."""

    def __init__(self, folder):
        self.path = Path(folder, "times")

    def note(self, model=None):
        with self.path.open("a") as file:
            file.write(f"{time.time()}\n")
        return model

    before_training = after_training = note

    def for_lightgbm(self):
        def before(_):
            self.note()

        before.before_iteration = True
        return [before, lambda _: self.note()]

    def figures(self, start, rounds):
        times = list(map(float, self.path.read_text().split()))
        return {
            "to first round": min(times) - start,
            "ms a round": 1000 * (max(times) - min(times)) / rounds,
        }


@contextlib.contextmanager
def stopwatch():
    with tempfile.TemporaryDirectory() as folder:
        yield Stopwatch(folder)


def best_set_up(name):
    """With Dask's tuning on, the peers cannot pair the partitions of X and y from Parquet."""
    return dask.config.set({} if name == "dask_boost" else {"optimization.tune.active": False})


def fit(name, client, task, collections):
    """``collections`` gives X and y, and then those of any eval set. Returns figures and model."""
    with stopwatch() as watch, best_set_up(name), measure(client) as measured:
        start = time.time()
        train = _lightgbm if name == "lightgbm.dask" else _xgboost
        model, phases = train(name, client, task, watch, *collections())
        figures = watch.figures(start, task.rounds)
    return {"seconds": measured.seconds, **figures, **phases, "MiB": measured.peak / MIB}, model


def _xgboost(name, client, task, watch, X, y, *valid):
    library, options = XGBOOSTS[name], {"enable_categorical": True}
    dtrain = library.DaskQuantileDMatrix(client, X, y, **options)
    evals = (
        [(library.DaskQuantileDMatrix(client, *valid, ref=dtrain, **options), "v")] if valid else []
    )
    out = library.train(
        client, task.params, dtrain, task.rounds, evals=evals, verbose_eval=False, callbacks=[watch]
    )
    return out["booster"], out["report"].seconds if "report" in out else {}


def _lightgbm(name, client, task, watch, X, y):
    """With XGBoost's defaults, so that the trees are alike."""
    model = lightgbm.DaskLGBMRegressor(
        client=client,
        n_estimators=task.rounds,
        learning_rate=0.3,
        max_depth=6,
        num_leaves=64,
        min_child_samples=1,
        reg_lambda=1,
        force_row_wise=True,
        verbose=-1,
    )
    return model.fit(X, y, callbacks=watch.for_lightgbm()).booster_, {}


def in_a_fresh_process(function, *args):
    # A Nanny leaves its settings for threads and for the allocator in its parent's environment.
    for name in dask.config.get("distributed.nanny.pre-spawn-environ"):
        os.environ.pop(name, None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def fit_alone(task, folder, threads):
    """Its rounds are the floor: XGBoost alone, on a matrix already built."""
    with stopwatch() as watch:
        start = time.time()
        table = pd.read_parquet(folder)
        dtrain = xgboost.QuantileDMatrix(table.drop(columns="y"), table["y"], nthread=threads)
        del table
        params = task.params | {"nthread": threads}
        model = xgboost.train(params, dtrain, task.rounds, callbacks=[watch])
        seconds, figures = time.time() - start, watch.figures(start, task.rounds)
    return {"seconds": seconds, **figures, "MiB": peak_of("self") / MIB}, model
