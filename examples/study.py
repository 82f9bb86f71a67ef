"""Develops a model of flight delays, and reads the table once for all of it.

The table is the CC0 `nycflights13` data set, drawn from the US Bureau of Transportation Statistics.
"""

import tempfile
from importlib.metadata import distribution

import dask.dataframe as dd
import pandas as pd
from distributed import Client

import dask_boost

FEATURES = ["sched_dep_time", "dep_delay", "sched_arr_time", "distance", "carrier", "origin"]
PARAMS = {"max_depth": 6, "learning_rate": 0.3}


def write_flights(folder):
    path = distribution("nycflights13").locate_file("nycflights13/data/flights.csv.zip")
    flights = pd.read_csv(path, usecols=[*FEATURES, "month", "tailnum", "arr_delay"]).dropna()
    dd.from_pandas(flights, npartitions=4).to_parquet(folder, compute_kwargs={"scheduler": "sync"})


def study(client, flights):
    keep = flights[["month", "origin", "distance", "tailnum", "arr_delay"]]
    data = dask_boost.DaskQuantileDMatrix(client, flights[FEATURES], flights.arr_delay, keep=keep)
    kept = data.kept
    past, recent = data.subset(kept.month <= 9), data.subset(kept.month > 9)
    slices = {name: data.subset(kept.origin == name) for name in ("EWR", "JFK", "LGA")}
    slices["over 2,000 miles"] = data.subset(kept.distance > 2000)

    # No aircraft is on both sides of a fold.
    found = dask_boost.cv(
        client,
        PARAMS,
        past,
        60,
        groups=kept.tailnum,
        early_stopping_rounds=5,
        return_details=True,
    )
    rounds, rmse = len(found["table"]), found["table"]["test-rmse-mean"].iloc[-1]
    print(f"RMSE on other aircraft, after {rounds} rounds: {rmse:.2f}")
    print(f"Mean out-of-fold prediction: {found['predictions'].mean().compute():.2f}")
    errors = past.kept.assign(error=found["predictions"] - past.kept.arr_delay)
    print(errors.groupby("origin").error.mean().compute().round(2))

    out = dask_boost.train(client, PARAMS, past, rounds)
    print(f"RMSE on later months: {dask_boost.evaluate(client, out, recent)['rmse']:.2f}")

    final = dask_boost.train(client, PARAMS, data, rounds)
    print(final["report"])
    scores = {
        name: dask_boost.evaluate(client, final, rows, metrics=["rmse", "mae"])
        for name, rows in slices.items()
    }
    print("The refitted model, on slices of its own training rows:")
    print(pd.DataFrame(scores).T.round(2))

    is_late = data.view(
        label=kept.arr_delay > 15, columns=[n for n in FEATURES if n != "dep_delay"]
    )
    earlier, later = is_late.subset(kept.month <= 9), is_late.subset(kept.month > 9)
    out = dask_boost.train(client, PARAMS | {"objective": "binary:logistic"}, earlier, 20)
    auc = dask_boost.evaluate(client, out, later, metrics="auc")["auc"]
    print(f"AUC for being late, without knowing the delay at departure: {auc:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_flights(folder)
        with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
            study(client, dd.read_parquet(folder))
