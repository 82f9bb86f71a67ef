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
    data = dask_boost.DaskQuantileDMatrix(client, flights[FEATURES], flights.arr_delay)
    # Subsets that exist before the first fit are read along with the matrix.
    past, recent = data.subset(flights.month <= 9), data.subset(flights.month > 9)
    slices = {name: data.subset(flights.origin == name) for name in ("EWR", "JFK", "LGA")}
    slices["over 2,000 miles"] = data.subset(flights.distance > 2000)

    # No aircraft is on both sides of a fold.
    found = dask_boost.cv(
        client,
        PARAMS,
        past,
        60,
        groups=flights.tailnum,
        early_stopping_rounds=5,
        return_details=True,
    )
    rounds, rmse = len(found["table"]), found["table"]["test-rmse-mean"].iloc[-1]
    print(f"RMSE on other aircraft, after {rounds} rounds: {rmse:.2f}")
    print(f"Mean out-of-fold prediction: {found['predictions'].mean().compute():.2f}")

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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_flights(folder)
        with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
            study(client, dd.read_parquet(folder))
