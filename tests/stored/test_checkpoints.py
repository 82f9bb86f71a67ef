"""Checkpoints that releases have written must go on resuming. Never write them again."""

import shutil
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dask_boost
from tests.client.test_checkpoint import Epochs
from tests.support import assert_close

pytestmark = pytest.mark.in_process

STORED = Path(__file__).parent / "checkpoints"
"""Each has 4 rounds of ``train``. The first format's were written with XGBoost 3.2."""


def table(kind):
    """By arithmetic, as NumPy may change its random numbers."""
    n = np.arange(2000)
    frame = pd.DataFrame(
        {"a": n * 37 % 1009 / 8, "b": n * 11 % 17, "y": n * 37 % 1009 // 99 + n % 3}
    )
    if kind == "sparse":
        columns = scipy.sparse.coo_array((n % 3 + 1.0, (n, n % 5 * 7)), (2000, 40)).toarray()
        frame = frame.join(pd.DataFrame(columns).add_prefix("s").astype(pd.SparseDtype(float, 0)))
    else:
        frame["city"] = np.array(["Köln", "Lima", "Oslo"])[n % 3]
    if kind == "text":
        frame = frame.assign(a=frame.a.astype(str), b=(frame.b > 8).astype(str))
    return dd.from_pandas(frame, 3)


def train(client, kind, rounds, **options):
    frame = table(kind)
    dtrain = dask_boost.DaskQuantileDMatrix(client, frame.drop(columns="y"), frame["y"])
    options |= {"evals": [(dtrain, "train")], "early_stopping_rounds": 5, "verbose_eval": False}
    if kind == "text":  # Its column y is a spare one.
        options["evals"] = [(dask_boost.DaskQuantileDMatrix(client, frame, frame["y"]), "train")]
    return dask_boost.train(client, {"max_depth": 3}, dtrain, rounds, **options)


@pytest.mark.parametrize("name", ["1-dense", "1-sparse"])
def test_it_resumes(client, tmp_path, name):
    kind, epochs = name.partition("-")[2], Epochs(tmp_path / "epochs")
    directory = shutil.copytree(STORED / name, tmp_path / "run")
    out = train(client, kind, 8, checkpoint=directory, callbacks=[epochs])
    expected = train(client, kind, 8)
    assert epochs.seen() == [4, 5, 6, 7]
    assert out["booster"].best_iteration == expected["booster"].best_iteration
    assert_close(out["history"]["train"]["rmse"], expected["history"]["train"]["rmse"])
    assert_close(*(dask_boost.predict(client, o, table(kind)).compute() for o in (out, expected)))


def test_text_that_was_read_as_categories_stays_so(client, tmp_path):
    directory, epochs = shutil.copytree(STORED / "1-text", tmp_path / "run"), Epochs(tmp_path)
    for rounds in (6, 8):
        out = train(client, "text", rounds, checkpoint=directory, callbacks=[epochs])
    assert epochs.seen() == [4, 5, 6, 7]
    assert out["booster"].feature_types == ["c", "c", "c"]
    errors = (dask_boost.predict(client, out, frame := table("text")) - frame.y).compute()
    assert_close(out["history"]["train"]["rmse"][-1], np.sqrt(np.mean(errors**2)))


def test_resuming_does_not_change_how_a_later_fit_reads_the_matrix(client, tmp_path):
    frame = table("text")
    dtrain = dask_boost.DaskQuantileDMatrix(client, frame.drop(columns="y"), frame["y"])
    options = {
        "evals": [(dask_boost.DaskQuantileDMatrix(client, frame, frame["y"]), "train")],
        "early_stopping_rounds": 5,
        "checkpoint": shutil.copytree(STORED / "1-text", tmp_path / "run"),
    }
    dask_boost.train(client, {"max_depth": 3}, dtrain, 5, **options)
    later = dask_boost.train(client, {}, dtrain, 1)["booster"]
    assert later.feature_types == ["float", "float", "c"]
