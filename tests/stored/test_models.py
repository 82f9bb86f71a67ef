"""Models and pickles that releases have written must go on opening. Never write them again.

To add a release's files, run this module as a script with that release installed, and give it a
new folder. Those of 0.1.0 were written with XGBoost 3.2.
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
pytestmark = pytest.mark.filterwarnings("ignore:.*WARNING:UserWarning")


def table():
    """By arithmetic, as NumPy may change its random numbers."""
    n = np.arange(300)
    X = pd.DataFrame({"a": n * 37 % 101 / 8, "city": np.array(["Köln", "Lima", "Oslo"])[n % 3]})
    return X.assign(rare=pd.arrays.SparseArray(n % 7 // 5 * 2.0, fill_value=0)), n * 37 % 101 // 34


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


def test_a_pickle_opens_in_a_process_that_has_not_imported_us(release):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['report'].plan.fits)"
    with (release[0] / "result.pickle").open("rb") as file:
        assert subprocess.check_output([sys.executable, "-c", script], stdin=file) == b"True\n"


if __name__ == "__main__":
    write(Path(sys.argv[1]))
