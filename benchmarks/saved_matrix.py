"""What further work on a table costs up to the end of its first round, beside its first fit."""

import argparse
import shutil
import tempfile
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from harness import MIB, alternate, cluster, describe_machine, lazy_table, measure

import dask_boost

NOT_FEATURES = ["id", "other", "weight"]
KEPT = ["id", "date", "other", "weight"]
TARGETS = {
    "another label": 0.08,
    "another weight": 0.08,
    "one column fewer": 0.35,
    "opening": 0.4,
    "opening and appending": 0.5,
}
UNITS = ("seconds", "cpu_seconds")
PARAMS = {"max_depth": 6}


def made_up_flights(rows=3_000_000):
    rng = np.random.default_rng(0)
    airports = np.array([f"{a}{b}X" for a in "ABCDEFGHIJKLMNO" for b in "ABCDEFGHIJKLMNO"])
    minutes = np.sort(rng.integers(0, 180 * 24 * 60, rows))
    return pd.DataFrame(
        {
            "date": pd.Timestamp("2001-01-01") + pd.to_timedelta(minutes, "min"),
            "delay": rng.lognormal(3, 0.8, rows).round() - 20,
            "distance": rng.integers(50, 2500, rows),
            "origin": rng.choice(airports, rows),
            "destination": rng.choice(airports, rows),
        }
    )


def with_features(flights):
    """Nineteen features of numbers, text and dates, as a user might derive them."""
    date, rng = flights.date.dt, np.random.default_rng(0)
    table = flights.assign(
        day=date.normalize(),
        month=date.month,
        weekday=date.day_name(),
        hour=date.hour,
        minute=date.minute,
        is_weekend=date.day_of_week > 4,
        route=flights.origin + "-" + flights.destination,
    )
    for key in ("origin", "destination"):
        table[f"{key}_flights"] = table.groupby(key).distance.transform("size")
        table[f"{key}_distance"] = table.groupby(key).distance.transform("mean")
        table[f"{key}_today"] = table.groupby([key, "day"]).distance.transform("size")
        table[f"{key}_this_hour"] = table.groupby([key, "day", "hour"]).distance.transform("size")
    return table.assign(
        id=2**60 + np.arange(len(table)),
        other=table.delay.abs(),
        weight=rng.uniform(0.5, 2, len(table)),
    )


def arguments(folder):
    table = dd.read_parquet(folder)
    features = table.drop(columns=["delay", *NOT_FEATURES])
    return {"data": features, "label": table.delay, "keep": table[KEPT]}


def first_round(client, make):
    with measure(client) as work:
        dask_boost.train(client, PARAMS, make(), 1)
    return work


def run(folder):
    """Each call has a cluster that has done nothing else, but for the work on the same matrix."""
    costs, saved = {}, folder / "saved"
    with cluster() as client:
        data = dask_boost.DaskQuantileDMatrix(client, **arguments(folder / "old"))
        costs["first fit"] = first_round(client, lambda: data)
        costs["refit"] = first_round(client, lambda: data)
        costs["another label"] = first_round(client, lambda: data.view(label=data.kept.other))
        costs["another weight"] = first_round(client, lambda: data.view(weight=data.kept.weight))
        fewer = [name for name in arguments(folder / "old")["data"].columns if name != "minute"]
        costs["one column fewer"] = first_round(client, lambda: data.view(columns=fewer))
        with measure(client) as costs["saving"]:
            data.save(saved)
    with cluster() as client:
        costs["opening"] = first_round(client, lambda: dask_boost.open_matrix(client, saved))
    with cluster() as client:
        costs["opening and appending"] = first_round(
            client,
            lambda: dask_boost.open_matrix(client, saved).append(**arguments(folder / "new")),
        )
    print(f"  The folder has {sum(f.stat().st_size for f in saved.iterdir()) / MIB:.0f} MiB.")
    shutil.rmtree(saved)
    return {f"{name} {unit}": getattr(cost, unit) for name, cost in costs.items() for unit in UNITS}


def speed(folder, flights, repeats):
    table = with_features(pd.read_parquet(flights) if flights else made_up_flights())
    tenth = len(table) // 11
    for name, rows, files in (("old", table[:-tenth], 10), ("new", table[-tenth:], 2)):
        parts = dd.from_pandas(rows, npartitions=files)
        parts.to_parquet(folder / name, write_index=False, compute_kwargs={"scheduler": "sync"})
    del table, rows, parts
    medians = alternate({"all": lambda: run(folder)}, repeats)["all"]
    names = dict.fromkeys(name.rpartition(" ")[0] for name in medians)
    costs = pd.DataFrame(
        {unit: {name: medians[f"{name} {unit}"] for name in names} for unit in UNITS}
    )
    shares = (costs / costs.loc["first fit"]).add_prefix("share of ")
    print(
        pd.concat([costs, shares, pd.Series(TARGETS, name="target")], axis=1).round(3).to_string()
    )


def memory(folder):
    """Two workers of 1 GiB save and open 8 GiB of rows."""
    rows, columns = 8 * 2**30 // (4 * 200), 200
    allowed = dask.config.get("boost.memory.fraction") * 1024
    with cluster(memory_limit="1GiB") as client, measure(client) as saving:
        X, y = lazy_table(rows, columns)
        keep = dd.from_dask_array(y, columns="y")
        dask_boost.DaskQuantileDMatrix(client, X, y, keep=keep).save(folder / "large")
    with cluster(memory_limit="1GiB") as client:
        data = dask_boost.open_matrix(client, folder / "large")
        opening = first_round(client, lambda: data)
    for name, work in (("reading and saving", saving), ("opening, and one round", opening)):
        print(f"{name}: {work.seconds:.0f} s, {work.peak / MIB:.0f} of {allowed:.0f} MiB allowed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["speed", "memory"])
    parser.add_argument("--flights", help="flights-3m.parquet, from npm's vega-datasets")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch, dask.config.set({"boost.progress": False}):
        if args.case == "speed":
            speed(Path(scratch), args.flights, args.repeats)
        else:
            memory(Path(scratch))
