"""Models and pickles that releases have written must go on opening. Never write them again.

To add a release's files, run this module as a script with that release installed, and give it a
new folder. Use the oldest XGBoost that it supports, whose files all later ones read.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from distributed import Client

import dask_boost

RELEASES = sorted((Path(__file__).parent / "models").glob("*/"))
ESTIMATORS = [name for name in dask_boost.__all__ if name.startswith("DaskXGB")]

# XGBoost warns of every pickle, and of category names, that an earlier version wrote.
pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("ignore:.*WARNING:UserWarning")]


def table():
    """By arithmetic, as NumPy may change its random numbers."""
    n = np.arange(300)
    X = pd.DataFrame({"a": n * 37 % 101 / 8, "city": np.array(["Köln", "Lima", "Oslo"])[n % 3]})
    return X.assign(rare=pd.arrays.SparseArray(n % 7 // 5 * 2.0, fill_value=0)), n * 37 % 101 // 34


def dated_table():
    """Dates, some of them minutes apart, durations, and names that XGBoost forbids."""
    X, y = table()
    n = pd.Series(np.arange(len(X)))
    times = {
        "day": pd.to_datetime(19_000 + n % 40, unit="D"),
        "seen [utc]": pd.to_datetime(1_700_000_000 + n * 53 % 301 * 47, unit="s"),
        "wait<1h": pd.to_timedelta(n % 11, unit="min"),
    }
    return X[["city"]].assign(**times), y + n % 40 / 9 + n * 53 % 301 / 50 + n % 11


def write(folder):
    X, y = table()
    expected = {}
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        for name in ESTIMATORS:
            labels = np.array(["low", "mid", "high"])[y] if "Classifier" in name else y
            options = {"qid": np.arange(len(y)) // 10} if "Ranker" in name else {}
            model = getattr(dask_boost, name)(n_estimators=3, max_depth=2, storage="memory")
            model.fit(X, labels, **options)
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
            model.save_model(folder / f"{name}.ubj")
            expected[name] = model.predict(X[:30]).tolist()
        frame = dd.from_pandas(X.assign(y=y), 2)
        dtrain = dask_boost.DaskQuantileDMatrix(client, frame.drop(columns="y"), frame.y)
        out = dask_boost.train(client, {"max_depth": 2}, dtrain, 3, evals=[(dtrain, "train")])
        (folder / "result.pickle").write_bytes(pickle.dumps(out))
        expected["result"] = dask_boost.predict(client, out, dtrain).compute()[:30].tolist()
        expected["report"] = json.loads(out["report"].to_json())
        X, y = dated_table()
        model = dask_boost.DaskXGBRegressor(n_estimators=6, max_depth=3, early_stopping_rounds=2)
        model.fit(X, y, eval_set=[(X, y)], verbose=False)
        (folder / "dated.pickle").write_bytes(pickle.dumps(model))
        model.save_model(folder / "dated.json")
        expected["dated"] = model.predict(X[:30]).tolist()
        expected["dated report"] = json.loads(model.report_.to_json())
        out = dask_boost.train(client, {"max_depth": 2}, dtrain, 3, working_set=150)
        found = dask_boost.cv(client, {"max_depth": 2}, dtrain, 3, return_details=True)
        reports = {"working set": out["report"], "cv": found["report"]}
        (folder / "reports.pickle").write_bytes(pickle.dumps(reports))
        expected["reports"] = {name: json.loads(own.to_json()) for name, own in reports.items()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param, json.loads((request.param / "expected.json").read_text())


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_predict_as_they_did(release, name):
    folder, expected = release
    pickled, saved = (
        pickle.loads((folder / f"{name}.pickle").read_bytes()),
        getattr(dask_boost, name)(),
    )
    saved.load_model(folder / f"{name}.ubj")
    assert type(pickled) is type(saved)
    assert (pickled.max_depth, pickled.get_params()["storage"]) == (2, "memory")
    for model in (pickled, saved):
        assert model.predict(table()[0][:30]).tolist() == pytest.approx(expected[name], abs=1e-6)


def test_the_result_of_train_keeps_its_model_and_report(release):
    folder, expected = release
    out = pickle.loads((folder / "result.pickle").read_bytes())
    assert isinstance(out["booster"], xgboost.Booster)
    assert isinstance(out["report"], dask_boost.Report)
    assert isinstance(out["report"].plan, dask_boost.Plan)
    assert json.loads(out["report"].to_json()) == expected["report"]
    assert "projected" in repr(out["report"])
    model = dask_boost.DaskXGBRegressor()
    model.load_model(out["booster"].save_raw())
    assert model.predict(table()[0][:30]).tolist() == pytest.approx(expected["result"], abs=1e-6)


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True, ids=lambda folder: folder.name)
def test_a_model_with_dates_and_renamed_columns(release):
    folder, expected = release
    pickled = pickle.loads((folder / "dated.pickle").read_bytes())
    assert json.loads(pickled.report_.to_json()) == expected["dated report"]
    saved = dask_boost.DaskXGBRegressor()
    saved.load_model(folder / "dated.json")
    X = dated_table()[0][:30]
    for model in (pickled, saved):
        assert list(model.feature_names_in_) == list(X)
        for rows in (X, X.astype(str)):
            assert model.predict(rows).tolist() == pytest.approx(expected["dated"], abs=1e-5)


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True, ids=lambda folder: folder.name)
def test_the_reports_of_cv_and_of_a_working_set(release):
    folder, expected = release
    reports = pickle.loads((folder / "reports.pickle").read_bytes())
    assert {name: json.loads(own.to_json()) for name, own in reports.items()} == expected["reports"]
    assert reports["working set"].draws


@pytest.mark.faults
def test_a_pickle_opens_in_a_process_that_has_not_imported_us(release):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['report'].plan.fits)"
    with (release[0] / "result.pickle").open("rb") as file:
        assert subprocess.check_output([sys.executable, "-c", script], stdin=file) == b"True\n"


if __name__ == "__main__":
    write(Path(sys.argv[1]))
