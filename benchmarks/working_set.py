"""Curves of holdout loss against time: a working set, xgboost.dask, and other ways to sample.

The clock runs from Parquet files to each round.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost.dask
from harness import MIB, TASKS, cluster, describe_machine, measure, task_partition
from matplotlib.figure import Figure
from xgboost.callback import TrainingCallback

import dask_boost

FEATURES, FILES, ROUNDS, STEP = [f"x{i}" for i in range(24)], 50, 300, 10
TARGETS = {"intricate-rare": 0.2, "intricate-balanced": 0.25, "intricate-regression": 0.35}
"""The share of xgboost.dask's time within which a working set is to reach its final loss."""
TARGETS |= {task.removeprefix("intricate-"): target for task, target in TARGETS.items()}
SHOWN = ["intricate-rare", "intricate-balanced", "intricate-regression", "balanced"]
"""The tasks of the manual's chart. On the last one, xgboost.dask converges."""
MOST_ROUNDS, MOST_SECONDS = 500, 100
RIVALS_SHARE = 0.15
"""The rows that a fixed sample gets, with which it takes nearly a working set's memory."""


class Clock(TrainingCallback):
    """Records in the history when each round ends."""

    def after_iteration(self, model, epoch, evals_log):
        evals_log.setdefault("clock", {}).setdefault("time", []).append(time.time())
        return False


class Deadline(TrainingCallback):
    def __init__(self):
        self.end = time.time() + MOST_SECONDS

    def after_iteration(self, model, epoch, evals_log):
        return time.time() > self.end


def ours(client, df, params, callbacks=(), weight=None, storage="auto", **options):
    data = dask_boost.DaskQuantileDMatrix(
        client, df[FEATURES], df.y, weight=weight, storage=storage
    )
    return dask_boost.train(
        client,
        params,
        data,
        MOST_ROUNDS,
        callbacks=[Clock(), *callbacks],
        verbose_eval=False,
        **options,
    )


def exact(client, df, params, share):
    data = xgboost.dask.DaskQuantileDMatrix(client, df[FEATURES], df.y)
    return xgboost.dask.train(client, params, data, ROUNDS, callbacks=[Clock()], verbose_eval=False)


def working_set(client, df, params, share):
    return ours(client, df, params, storage="disk", working_set=share)


def sample_of_its_size(client, df, params, share):
    return ours(client, df.sample(frac=share, random_state=0), params)


def sample_in_its_memory(client, df, params, share):
    return sample_of_its_size(client, df, params, RIVALS_SHARE)


def fewer_negatives(client, df, params, share):
    negatives = df[df.y == 0].sample(frac=RIVALS_SHARE, random_state=0)
    kept = dd.concat([df[df.y == 1], negatives])
    return ours(client, kept, params, weight=kept.y + (1 - kept.y) / RIVALS_SHARE)


def gradient_based(client, df, params, share):
    """It needs all rows in memory. With less, it can at best match the fixed sample."""
    sampling = {"sampling_method": "gradient_based", "subsample": share}
    return ours(client, df, params | sampling, [Deadline()])


CONTENDERS = {
    "xgboost.dask": exact,
    "working set": working_set,
    "sample of its size": sample_of_its_size,
    "sample in its memory": sample_in_its_memory,
    "fewer negatives": fewer_negatives,
    "gradient_based": gradient_based,
}


def losses(task, booster):
    """The holdout's log loss or RMSE after every ``STEP`` rounds."""
    table, margins = task_partition(task, 10**6, 1_000_000, len(FEATURES)), None
    X, y = np.ascontiguousarray(table[:, :-1]), table[:, -1].astype(float)
    for stop in range(STEP, booster.num_boosted_rounds() + 1, STEP):
        options = {"iteration_range": (stop - STEP, stop), "validate_features": False}
        margins = booster.inplace_predict(X, predict_type="margin", base_margin=margins, **options)
        if task.endswith("regression"):
            yield np.sqrt(np.mean((margins - y) ** 2))
        else:
            yield np.mean(np.logaddexp(0, margins) - y * margins)


def run(task, contender, folder, share):
    # xgboost.dask cannot read Parquet whose partitions Dask has merged.
    settings = {"boost.progress": False, "optimization.tune.active": False}
    with dask.config.set(settings), cluster() as client, measure(client) as whole:
        start, params = time.time(), TASKS[task] | {"eta": 0.2}
        out = CONTENDERS[contender](client, dd.read_parquet(folder), params, share)
    out["booster"].set_param({"nthread": 0})
    return {
        "seconds": [own - start for own in out["history"]["clock"]["time"][STEP - 1 :: STEP]],
        "losses": list(losses(task, out["booster"])),
        "peak MiB": whole.peak / MIB,
    }


def seconds_to(loss, curve):
    """When a curve first reaches a loss, or NaN if it never does."""
    reached = np.flatnonzero(np.array(curve["losses"]) <= loss)
    return curve["seconds"][reached[0]] if len(reached) else np.nan


def summary(curves):
    final, whole = (curves["xgboost.dask"][key][-1] for key in ("losses", "seconds"))
    rows = {}
    for name, curve in curves.items():
        least = min(curve["losses"])
        rows[name] = {
            "least loss": least,
            "at round": STEP * (1 + np.argmin(curve["losses"])),
            "at seconds": round(seconds_to(least, curve)),
            "time to the final loss": round(seconds_to(final, curve) / whole, 2),
            "peak MiB": round(curve["peak MiB"]),
        }
        if "working set" in curves:
            ratios = [
                seconds_to(loss, curves["working set"]) / seconds_to(loss, curve)
                for loss in np.unique(np.minimum.accumulate(curve["losses"]))
            ]
            rows[name]["working set's time to its least loss"] = round(ratios[0], 2)
            rows[name]["at worst to any of its losses"] = round(np.max(ratios), 2)
    return pd.DataFrame.from_dict(rows, orient="index").round(6).to_string()


def chart(results, path):
    figure = Figure((4 * len(results), 3.6), layout="constrained")
    for axes, (task, curves) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        exact_curve = curves["xgboost.dask"]
        for name, curve in curves.items():
            colour = f"C{list(CONTENDERS).index(name)}"
            axes.plot(curve["seconds"], curve["losses"], label=name, color=colour)
        least, early = min(min(own["losses"]) for own in curves.values()), exact_curve["losses"][4]
        axes.axvline(
            TARGETS[task] * exact_curve["seconds"][-1], color="grey", linestyle=":", label="target"
        )
        axes.set(title=task, xlabel="seconds", ylim=(least - (early - least) / 20, early))
        axes.set_ylabel("RMSE" if task.endswith("regression") else "log loss")
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TARGETS, default=SHOWN)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--share", type=float, help="by default 0.05 of rare events, and else 0.1")
    parser.add_argument("--results", type=Path, help="a JSON file of curves to add to")
    parser.add_argument("--chart", help="a PNG file to write")
    args = parser.parse_args()
    describe_machine()
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for task in args.tasks:
        is_rare = task.endswith("rare")
        share = args.share or (0.05 if is_rare else 0.1)
        with tempfile.TemporaryDirectory() as folder:
            for i in range(FILES):
                table = task_partition(task, i, args.rows // FILES, len(FEATURES))
                pd.DataFrame(table, columns=[*FEATURES, "y"]).to_parquet(
                    f"{folder}/{i}.parquet", use_dictionary=False
                )
            for name in args.contenders:
                if name != "fewer negatives" or is_rare:
                    results.setdefault(task, {})[name] = run(task, name, folder, share)
                    if args.results:
                        args.results.write_text(json.dumps(results))
        print(f"{task}\n{summary(results[task])}", flush=True)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
