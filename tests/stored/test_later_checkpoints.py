"""Checkpoints of formats 2 and 3, which 0.2.0 and 0.3.0 wrote with XGBoost 3.2.

Never write them again. Each has 4 rounds. ``expected.json`` has the scores that its release got in
8 rounds without a break. Run as a script, this module writes both into a new folder.
"""

import json
import shutil
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from distributed import Client

import dask_boost
from tests.client.test_checkpoint import Epochs
from tests.support import assert_close

STORED = Path(__file__).parent / "checkpoints"
PARAMS = {"max_depth": 3, "max_cat_to_onehot": 4}  # XGBoost 3.5 has another default for that.
N = pd.Series(np.arange(2000))
"""The tables are made by arithmetic, as NumPy may change its random numbers."""
Y = N * 37 % 1009 // 99 + N % 3 + N % 40 / 9 + N * 53 % 301 / 50 + N % 7
CLEAN = pd.DataFrame(
    {
        "a<b": (N * 37 % 1009 // 5).mask(N % 13 == 0, -999),
        "city": np.array(["Köln", "Lima", "Oslo"])[N % 3],
        "day": pd.to_datetime(19_000 + N % 40, unit="D"),
        "pair": [str([i % 7 / 2, i % 5 / 2]) for i in N],
    }
)
DOUBTFUL = pd.DataFrame(
    {
        "price": (N * 37 % 1009 // 8 / 4).astype(str).mask(N == 1999, "#DIV/0!"),
        "postcode": (N % 7).map("0{}115".format),
        "city": np.array(["", "Lima", "Oslo"])[N % 3],
        "day": pd.to_datetime(19_000 + N % 40, unit="D").dt.strftime("%d %b %Y"),
        "seen": pd.to_datetime(1_700_000_000 + N * 53 % 301 * 47, unit="s"),
    }
)
"""Columns that later releases refuse, or read in another way."""

pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("ignore:.*WARNING:UserWarning")]


def matrix(client, features, **options):
    frame = dd.from_pandas(features.assign(y=Y), 3)
    return dask_boost.DaskQuantileDMatrix(client, frame.drop(columns="y"), frame.y, **options)


def scores(client, dtrain, rounds, **options):
    evals = [(dtrain, "train")]
    out = dask_boost.train(
        client, PARAMS, dtrain, rounds, evals=evals, verbose_eval=False, **options
    )
    history = out["history"]["train"]["rmse"]
    assert_close(dask_boost.evaluate(client, out, dtrain)["rmse"], history[-1])
    return history


def train(client, rounds, **options):
    return scores(client, matrix(client, CLEAN, missing=-999), rounds, **options)


def working_set(client, rounds, **options):
    return scores(client, matrix(client, CLEAN), rounds, working_set=1000, **options)


def cv(client, rounds, **options):
    table = dask_boost.cv(client, PARAMS, matrix(client, CLEAN), rounds, **options)
    return table["test-rmse-mean"].tolist()


def doubtful(client, rounds, **options):
    return scores(client, matrix(client, DOUBTFUL), rounds, **options)


def new_categories(client, rounds, **options):
    model = xgboost.Booster(model_file=STORED / "2" / "two_cities.ubj")
    return scores(client, matrix(client, CLEAN), rounds, xgb_model=model, **options)


FITS = {fit.__name__: fit for fit in (train, working_set, cv, doubtful, new_categories)}


@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("[2-9]/*/")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_it_resumes_and_ends_as_its_release_would_have(client, tmp_path, stored):
    name = stored.name
    if name == "new_categories" and not xgboost.__version__.startswith("3.2."):
        pytest.skip("A checkpoint knows xgb_model by its bytes, which name XGBoost's version.")
    directory, epochs = shutil.copytree(stored, tmp_path / "run"), Epochs(tmp_path)
    for rounds in (6, 8):
        found = FITS[name](client, rounds, checkpoint=directory, callbacks=[epochs])
    assert epochs.seen() == [4, 5, 6, 7]
    # Later versions of XGBoost partition categories a little differently.
    expected = json.loads((stored.parent / "expected.json").read_text())[name]
    assert found == pytest.approx(expected, rel=1e-3)


def write(folder):
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        fits = {fit.__name__: fit for fit in (train, working_set, cv)}
        for name, fit in fits.items():
            fit(client, 4, checkpoint=folder / name)
        expected = {name: fit(client, 8) for name, fit in fits.items()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
