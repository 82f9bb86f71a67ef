"""Scores by group, thresholds and permutations beside one score, and serving beside XGBoost."""

import argparse
import functools
import json
import tempfile
import time
import timeit

import dask
import dask.dataframe as dd
import pandas as pd
from harness import MIB, alternate, cluster, describe_machine, lazy_table, measure

import dask_boost

FEATURES = ["date", "distance", "origin", "destination", "hour", "weekday"]
PARAMS = {"objective": "binary:logistic"}
METRICS = ["auc", "logloss"]


def read_flights(path, every):
    table = pd.read_parquet(path)[::every].reset_index(drop=True)
    dates = table.date.dt
    return table.assign(late=table.delay > 15, hour=dates.hour, weekday=dates.day_of_week)


def seconds_of(work):
    start = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start}


def judge(client, data, model, repeats):
    evaluate = functools.partial(dask_boost.evaluate, client, model, data, metrics=METRICS)
    calls = {
        "one score": evaluate,
        "by origin": functools.partial(evaluate, by="origin"),
        "thresholds": functools.partial(dask_boost.thresholds, client, model, data),
        "30 permutations": functools.partial(
            dask_boost.permutation_importance, client, model, data, metric="auc"
        ),
    }
    print(f"\n{data.num_row():,} rows, {len(calls['by origin']())} origins")
    runs = {name: functools.partial(seconds_of, call) for name, call in calls.items()}
    seconds = pd.DataFrame(alternate(runs, repeats)).loc["seconds"]
    print(pd.DataFrame({"seconds": seconds, "ratio": seconds / seconds["one score"]}).round(2))


def microseconds_of(function, rows):
    return {"microseconds": timeit.timeit(lambda: function(rows), number=300) / 300 * 1e6}


def serve(booster, table, repeats):
    model = dask_boost.DaskXGBClassifier()
    model.load_model(booster)
    records = json.loads(table[FEATURES][:100].to_json(orient="records", date_format="iso"))
    inputs = {"dict": records[0], "frame": pd.DataFrame(records[:1]), "100 dicts": records}
    for name, rows in inputs.items():
        calls = {
            "dask_boost": (model.predict_proba, rows),
            "XGBoost": (model.get_booster().inplace_predict, dask_boost.encode(model, rows)),
        }
        runs = {own: functools.partial(microseconds_of, *call) for own, call in calls.items()}
        ours, theirs = pd.DataFrame(alternate(runs, 3 * repeats)).loc["microseconds"]
        trees = booster.num_boosted_rounds()
        print(f"{trees} trees, {name}: {ours:.0f} and {theirs:.0f} µs, ratio {ours / theirs:.2f}")


def speed(args):
    for every in (10, 1):
        table = read_flights(args.flights, every)
        with tempfile.TemporaryDirectory() as folder, cluster(all_workers=False) as client:
            rows = dd.from_pandas(table, 10)
            rows.to_parquet(folder, compute_kwargs={"scheduler": "sync"})
            lazy = dd.read_parquet(folder)
            data = dask_boost.DaskQuantileDMatrix(
                client, lazy[FEATURES], lazy.late, keep=lazy[["origin"]]
            )
            if every > 1:
                large = dask_boost.train(client, PARAMS, data, 500)["booster"]
                small = large[:100]
                small.set_attr(**large.attributes())
            judge(client, data, small, args.repeats)
    for booster in (small, large):
        serve(booster, table, args.repeats)


def memory(args):
    """2.4 GB of rows, on workers that cannot hold all permutations at once."""
    X, y = lazy_table(6_000_000, 100)
    with cluster(memory_limit="1GiB") as client:
        sample = dask_boost.DaskQuantileDMatrix(client, X[:200_000], y[:200_000] > 1)
        model = dask_boost.train(client, PARAMS | {"max_depth": 4}, sample, 30)
        sample.close()
        data = dask_boost.DaskQuantileDMatrix(client, X, y > 1)
        calls = {
            "one score, with reading": (dask_boost.evaluate, {"metrics": METRICS}),
            "by": (dask_boost.evaluate, {"metrics": METRICS, "by": (30 * X[:, 5]).round()}),
            "thresholds": (dask_boost.thresholds, {}),
            "permutations": (dask_boost.permutation_importance, {"features": range(20)}),
        }
        for name, (function, options) in calls.items():
            with measure(client) as measured:
                function(client, model, data, **options)
            print(f"{name}: {measured.seconds:.0f} s, {measured.peak / MIB:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("speed")
    timing.add_argument("--flights", required=True, help="flights-3m.parquet of vega-datasets")
    timing.add_argument("--repeats", type=int, default=3)
    timing.set_defaults(run=speed)
    commands.add_parser("memory").set_defaults(run=memory)
    args = parser.parse_args()
    describe_machine()
    dask.config.set({"boost.progress": False})
    args.run(args)


if __name__ == "__main__":
    main()
