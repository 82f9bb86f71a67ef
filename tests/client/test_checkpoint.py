"""A fit resumed from a checkpoint is the fit that was never stopped."""

import json
import zipfile

import dask.array as da
import dask.dataframe as dd
import fsspec
import numpy as np
import pytest
import scipy.sparse
import xgboost
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from dask_boost._client import checkpoint_format
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    oracle,
)

pytestmark = pytest.mark.in_process

X, Y = coarse_data()
CLASSES = np.digitize(Y, [-3, 3])
TARGETS = np.column_stack([Y, X[:, 2]])
SPARSE = scipy.sparse.hstack([scipy.sparse.csr_array((3000, 500)), X * (X > 2)], "csr")
FRAME = coarse_frame().assign(city=np.array(["Köln", "東京", 'a"b'])[CLASSES]).drop(columns="y")


class Epochs(TrainingCallback):
    def __init__(self, directory):
        self.tally = Tally(directory)

    def after_iteration(self, model, epoch, evals_log):
        if xgboost.collective.get_rank() == 0:
            self.tally.add(epoch)
        return False

    def seen(self):
        return sorted(map(int, self.tally.items()))


def matrix(client, X=X, y=Y, rows=700, **options):
    return DaskQuantileDMatrix(client, chunked(X, rows), chunked(y, rows), **options)


def squared_error(predicted, dtrain):
    return predicted - dtrain.get_label(), np.ones_like(predicted)


def sparse_matrix(client):
    features = da.from_array(SPARSE, (700, -1), asarray=False, meta=scipy.sparse.csr_array((0, 0)))
    return DaskQuantileDMatrix(client, features, chunked(Y))


FITS = {
    "sampled": (matrix, {"subsample": 0.6, "colsample_bylevel": 0.6, "seed": 3}, {}),
    "forest": (
        lambda client: matrix(client, y=CLASSES),
        {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.7},
        {},
    ),
    "vector leaf": (
        lambda client: matrix(client, y=TARGETS),
        {"multi_strategy": "multi_output_tree"},
        {},
    ),
    "dart": (matrix, {"booster": "dart", "rate_drop": 0.4}, {}),
    "linear": (
        lambda client: DaskDMatrix(client, chunked(X), chunked(Y)),
        {"booster": "gblinear", "updater": "coord_descent"},
        {},
    ),
    "approx": (
        lambda client: DaskDMatrix(client, chunked(X), chunked(Y)),
        {"tree_method": "approx", "colsample_bytree": 0.7},
        {},
    ),
    "categories": (
        lambda client: DaskQuantileDMatrix(client, dd.from_pandas(FRAME, 3), chunked(Y)),
        {"monotone_constraints": {"a": 1}},
        {},
    ),
    "sparse": (sparse_matrix, {"monotone_constraints": (0,) * 505 + (-1,)}, {}),
    "on disk, own objective": (
        lambda client: matrix(client, storage="disk"),
        {"eval_metric": ["mae", "rmse"]},
        {"obj": squared_error},
    ),
    "continued, scheduled": (
        matrix,
        {},
        {"xgb_model": oracle(X, Y), "callbacks": [LearningRateScheduler(lambda n: 1 / (n + 2))]},
    ),
}


@pytest.mark.filterwarnings("error:The checkpoint leaves out")
@pytest.mark.parametrize("case", FITS)
def test_resumed_twice_equals_uninterrupted(client, tmp_path, case):
    make, params, options = FITS[case]
    dtrain, epochs = make(client), Epochs(tmp_path / "epochs")
    options = options | {"evals": [(dtrain, "train")], "verbose_eval": False}
    expected = dask_boost.train(client, params, dtrain, 9, **options)
    options["callbacks"] = [*options.get("callbacks", ()), epochs]
    for rounds in (3, 6, 9):
        out = dask_boost.train(client, params, dtrain, rounds, checkpoint=tmp_path / "c", **options)
    assert epochs.seen() == list(range(9))
    assert out["history"].keys() == expected["history"].keys()
    for metric, values in expected["history"]["train"].items():
        assert_close(out["history"]["train"][metric], values)
    actual, wanted = out["booster"], expected["booster"]
    assert actual.num_boosted_rounds() == wanted.num_boosted_rounds()
    assert (actual.attributes(), actual.feature_names) == (
        wanted.attributes(),
        wanted.feature_names,
    )
    rows = {"sparse": SPARSE, "categories": FRAME.astype({"city": "category"})}.get(case, X)
    if case == "categories":  # XGBoost 3.2 cannot match these labels by itself.
        rows = dd.from_pandas(FRAME, 1)
        assert_close(*(dask_boost.predict(client, m, rows).compute() for m in (actual, wanted)))
    else:
        assert_close(*(model.predict(xgboost.DMatrix(rows)) for model in (actual, wanted)))


class Crash(TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        if epoch == 4:
            raise OSError("the job ends here")
        return False


def test_other_partitions_and_a_url(client, tmp_path):
    url, epochs = f"memory://{tmp_path.name}/run", Epochs(tmp_path)
    with pytest.raises(OSError, match="ends here"):
        dask_boost.train(client, {}, matrix(client), 9, checkpoint=url, callbacks=[Crash()])
    dtrain = matrix(client, rows=450, storage="disk")
    out = dask_boost.train(client, {"nthread": 1}, dtrain, 9, checkpoint=url, callbacks=[epochs])
    assert epochs.seen()[0] > 0
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)
    files, path = fsspec.url_to_fs(url)
    assert len(files.ls(path)) == 2


def test_a_finished_fit_gives_its_model_again(client, tmp_path):
    dtrain, dvalid = matrix(client), matrix(client, *coarse_data(600, seed=1))
    options = {"evals": [(dvalid, "v")], "early_stopping_rounds": 3, "checkpoint": tmp_path / "a"}
    first, second = (dask_boost.train(client, {"eta": 1}, dtrain, 99, **options) for _ in "12")
    assert first["booster"].num_boosted_rounds() < 99
    assert second["booster"].attributes() == first["booster"].attributes()
    assert_same_model(second["booster"], first["booster"], X)

    epochs = Epochs(tmp_path / "epochs")
    for _ in "12":
        out = dask_boost.train(client, {}, dtrain, 5, checkpoint=tmp_path / "b", callbacks=[epochs])
    assert epochs.seen() == list(range(5))
    assert_same_model(out["booster"], oracle(X, Y), X)


class Decay(TrainingCallback):
    def __init__(self):
        self.rates, self.rng = np.array([0.5]), np.random.default_rng(0)

    def before_iteration(self, model, epoch, evals_log):
        self.rates = np.append(self.rates, 0.8 * self.rates[-1])
        self.rng.random()
        model.set_param("eta", self.rates[-1])
        return False


def test_a_callback_keeps_its_plain_state_and_is_told_of_the_rest(client, tmp_path):
    dtrain = matrix(client)
    for rounds in (3, 6):
        with pytest.warns(UserWarning, match="leaves out 'rng' of callback Decay"):
            out = dask_boost.train(
                client, {}, dtrain, rounds, checkpoint=tmp_path, callbacks=[Decay()]
            )
    expected = xgboost.train({}, xgboost.DMatrix(X, Y), 6, callbacks=[Decay()])
    assert_same_model(out["booster"], expected, X)


def changed(array, index):
    array = array.copy()
    array[index] += 1
    return array


def test_another_fit_is_refused(client, tmp_path):
    dtrain = matrix(client)
    dask_boost.train(client, {"max_depth": 3}, dtrain, 4, checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def refused(message, params=None, dtrain=dtrain, rounds=9, **options):
        params = {"max_depth": 3} | (params or {})
        with pytest.raises(DataError, match=message):
            dask_boost.train(client, params, dtrain, rounds, checkpoint=tmp_path, **options)

    refused("max_depth was 3, and is now 4", {"max_depth": 4})
    refused("eta was unset, and is now 0.1", {"eta": 0.1})
    refused("max_bin was 256, and is now 16", dtrain=matrix(client, max_bin=16))
    refused("obj was unset, and is now squared_error", obj=squared_error)
    refused("xgb_model was unset", xgb_model=oracle(X, Y))
    refused("evals was unset", evals=[(dtrain, "train")])
    refused(
        "early stopping was unset.*'min_delta': 2", callbacks=[EarlyStopping(rounds=1, min_delta=2)]
    )
    refused("has 4 rounds, and num_boost_round is 3", rounds=3)
    refused("the data of dtrain differs", dtrain=matrix(client, X=changed(X, (1234, 5))))
    refused("the label of dtrain differs", dtrain=matrix(client, y=changed(Y, 2999)))
    refused("the label of dtrain differs", dtrain=matrix(client, y=Y[::-1]))
    refused("the weight of dtrain differs", dtrain=matrix(client, weight=chunked(np.abs(Y))))
    refused("column layout of dtrain", dtrain=matrix(client, feature_names=list("abcdef")))
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_damage_falls_back_and_then_is_an_error(client, tmp_path, caplog):
    dtrain, directory, epochs = matrix(client), tmp_path / "c", Epochs(tmp_path / "epochs")
    for rounds in (3, 6):
        dask_boost.train(client, {}, dtrain, rounds, checkpoint=directory)
    older, newest = sorted(directory.iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    out = dask_boost.train(client, {}, dtrain, 7, checkpoint=directory, callbacks=[epochs])
    assert "Falling back" in caplog.text
    assert epochs.seen()[0] == int(older.stem.partition("-")[2])
    assert_same_model(out["booster"], oracle(X, Y, rounds=7), X)

    for path in directory.iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    with pytest.raises(DataError, match=r"truncated or damaged.*Delete it"):
        dask_boost.train(client, {}, dtrain, 7, checkpoint=directory)


def test_a_newer_format_is_refused(client, tmp_path):
    with zipfile.ZipFile(tmp_path / "checkpoint-00000003.zip", "w") as archive:
        archive.writestr("state.json", json.dumps({"version": checkpoint_format.VERSION + 1}))
    with pytest.raises(DataError, match="newer dask_boost"):
        dask_boost.train(client, {}, matrix(client), checkpoint=tmp_path)


def test_a_place_that_cannot_be_written_is_refused(client, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(DataError, match=r"cannot be written to .*file"):
        dask_boost.train(client, {}, matrix(client), checkpoint=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def test_paths_with_signs_that_fsspec_would_read(client, tmp_path):
    dtrain = matrix(client)
    dask_boost.train(client, {}, dtrain, 1, checkpoint=str(tmp_path / "run[1]::a b"))
    assert [path.parent.name for path in tmp_path.rglob("*.*")] == ["run[1]::a b"]
    with pytest.raises(DataError, match="A URL must"):
        dask_boost.train(client, {}, dtrain, 1, checkpoint="memory://run[1]")


def test_a_write_that_fails_harms_neither_the_fit_nor_the_checkpoint(
    client, tmp_path, monkeypatch, caplog
):
    def fail(*args):
        raise OSError("disk full")

    dtrain = matrix(client)
    dask_boost.train(client, {}, dtrain, 3, checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.zip")}
    monkeypatch.setattr(checkpoint_format, "dump", fail)
    out = dask_boost.train(client, {}, dtrain, 5, checkpoint=tmp_path)
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert "disk full" in caplog.text
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.zip")}
