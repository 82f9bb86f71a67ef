"""Run by ``make test-gpu``, and by ``test_stand_ins.py`` against pretended libraries."""

import json
import os
import sys
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from click.testing import CliRunner

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DeviceError, TrainingError
from dask_boost._blocks.gpu import package_of, to_host
from dask_boost._model.views import BoosterView
from dask_boost_cli import boost
from tests.containers import GPU_CONTAINERS, held_in, nan_for_zero, sparse_data
from tests.gpu.conftest import cuda_cluster
from tests.support import Tally, chunked, coarse_data, in_background, oracle, running, wait_until

pytestmark = pytest.mark.gpu

X, Y = coarse_data()
PARAMS = {"max_depth": 3}


def assert_close(actual, expected):
    # A GPU adds up gradients in fixed point.
    np.testing.assert_allclose(to_host(actual), expected, atol=2e-3)


class Devices(xgboost.callback.TrainingCallback):
    """Records the device that XGBoost has on each worker. The plan says only what was intended."""

    def __init__(self, directory):
        self.tally = Tally(directory)

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 0:
            # Sparse data shows callbacks a copy.
            training = model.viewed.booster if isinstance(model, BoosterView) else model
            self.tally.add(json.loads(training.save_config())["learner"]["generic_param"]["device"])


def on_gpu(values):
    import cupy

    return chunked(values).map_blocks(cupy.asarray, meta=cupy.asarray(values[:0]))


def gathered(lazy):
    """Partition by partition, as not every container can be joined."""
    parts = [part.compute() for part in np.ravel(np.array(lazy.to_delayed(), object))]
    return {package_of(part) for part in parts}, np.concatenate(list(map(to_host, parts)))


@pytest.mark.parametrize("storage", ["auto", "disk"])
@pytest.mark.parametrize("container", [*GPU_CONTAINERS, "csr_matrix", "NumPy"])
def test_every_container_trains_and_predicts_as_on_a_cpu(gpus, tmp_path, container, storage):
    features, y = sparse_data()
    weights = np.random.default_rng(0).integers(1, 4, len(y)).astype(np.float32)
    data = chunked(nan_for_zero(features)) if container == "NumPy" else held_in(container, features)
    options = {"weight": on_gpu(weights), "storage": storage, "min_values_per_bin": 1}
    dtrain = DaskQuantileDMatrix(gpus, data, on_gpu(y), **options)
    used = Devices(tmp_path)
    out = dask_boost.train(
        gpus, PARAMS, dtrain, 5, evals=[(dtrain, "x")], verbose_eval=False, callbacks=[used]
    )
    assert used.tally.items() == ["cuda:0"] * len(gpus.nthreads())
    csr = scipy.sparse.csr_matrix(features)
    expected = oracle(csr, y, PARAMS, weight=weights).inplace_predict(csr)
    workers = out["report"].plan.workers
    assert {(w.device, w.storage) for w in workers} == {("cuda:0", storage.replace("auto", "gpu"))}
    assert len({worker.gpu for worker in workers}) == len(gpus.nthreads())
    home = "cudf" if container == "cuDF" else "cupy" if container in GPU_CONTAINERS else "numpy"
    for device in (None, "cpu"):
        packages, predicted = gathered(dask_boost.predict(gpus, out, data, device=device))
        assert packages == {home}
        assert_close(predicted, expected)


@pytest.mark.parametrize("container", ["csr_matrix", "NumPy"])
def test_a_working_set_is_boosted_on_the_gpu(gpus, tmp_path, container):
    (features, y), used = sparse_data(), Devices(tmp_path)
    data = chunked(nan_for_zero(features)) if container == "NumPy" else held_in(container, features)
    dtrain = DaskQuantileDMatrix(gpus, data, on_gpu(y), min_values_per_bin=1)
    options = {"working_set": 0.1, "evals": [(dtrain, "x")], "verbose_eval": False}
    out = dask_boost.train(gpus, PARAMS | {"eta": 0.8}, dtrain, 9, callbacks=[used], **options)
    assert used.tally.items() == ["cuda:0"] * len(gpus.nthreads())
    assert {worker.storage for worker in out["report"].plan.workers} == {"gpu"}
    assert len(out["report"].draws) > 1
    rmse = np.sqrt(np.mean((out["booster"].inplace_predict(nan_for_zero(features)) - y) ** 2))
    assert out["history"]["x"]["rmse"][-1] == pytest.approx(rmse, abs=2e-3)
    assert rmse < y.std()


def test_continuous_columns_get_the_cuts_that_a_cpu_finds(gpus, tmp_path):
    features = np.random.default_rng(0).normal(size=X.shape).astype(np.float32)
    features[::7, 1] = np.nan
    dtrain, cuts = DaskQuantileDMatrix(gpus, on_gpu(features), on_gpu(Y)), []
    for device in ("gpu", "cpu"):
        used = Devices(tmp_path / device)
        out = dask_boost.train(gpus, {"device": device}, dtrain, 1, callbacks=[used])
        assert set(used.tally.items()) == {device.replace("gpu", "cuda:0")}
        assert (out["report"].plan.workers[0].device == "cpu") == (device == "cpu")
        cuts.append(dtrain._dataset.cache.shard_format.cuts)
    assert cuts[0] is not cuts[1]
    assert cuts[0].has_edges_of(cuts[1])


@pytest.mark.parametrize("library", ["pandas", "cudf"])
def test_categories_and_nulls_and_a_model_that_serves_on_a_cpu(gpus, library):
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(X[:, -1] > 0, "u", "v"), "y": Y})
    frame.loc[::9, ["a", "b"]] = None
    lazy = dd.from_pandas(frame, 3)
    if library == "cudf":
        cudf = pytest.importorskip("cudf")
        lazy = lazy.map_partitions(cudf.from_pandas, meta=cudf.from_pandas(frame[:0]))
    out = dask_boost.train(gpus, PARAMS, DaskQuantileDMatrix(gpus, lazy[["a", "b"]], lazy.y), 5)
    local = frame[["a", "b"]].astype({"b": "category"})
    expected, booster = oracle(local, Y, PARAMS).inplace_predict(local), out["booster"]
    assert json.loads(booster.save_config())["learner"]["generic_param"]["device"] == "cpu"
    reordered = local.assign(b=local.b.cat.reorder_categories(["v", "u"]))
    assert_close(booster.inplace_predict(reordered), expected)
    packages, predicted = gathered(dask_boost.predict(gpus, out, lazy))
    assert packages == {library}
    assert_close(predicted, expected)


def test_prediction_modes_margins_and_missing_zeros(gpus):
    dtrain = DaskQuantileDMatrix(gpus, on_gpu(X), on_gpu(Y), missing=0)
    booster, local = (
        dask_boost.train(gpus, PARAMS, dtrain, 3)["booster"],
        xgboost.DMatrix(X, missing=0),
    )
    before = booster.save_config()
    for mode in ("pred_contribs", "pred_leaf"):
        _, predicted = gathered(dask_boost.predict(gpus, booster, on_gpu(X), **{mode: True}))
        assert_close(predicted, booster.predict(local, **{mode: True}))
    lazy = dask_boost.inplace_predict(
        gpus, booster, on_gpu(X), base_margin=on_gpu(Y), device="cuda"
    )
    assert booster.save_config() == before
    assert_close(gathered(lazy)[1], booster.inplace_predict(X, base_margin=Y, missing=0))


def test_estimators_metrics_folds_and_raw_values(gpus):
    labels = np.where(Y > 0, "yes", "no")
    model = dask_boost.DaskXGBClassifier(n_estimators=3, eval_metric="auc", device="cuda", **PARAMS)
    model.fit(on_gpu(X), labels, eval_set=[(on_gpu(X[:500]), labels[:500])], verbose=False)
    expected = xgboost.XGBClassifier(n_estimators=3, eval_metric="auc", **PARAMS)
    expected.fit(X, Y > 0, eval_set=[(X[:500], Y[:500] > 0)], verbose=False)
    assert_close(*(own.evals_result()["validation_0"]["auc"] for own in (model, expected)))
    assert_close(gathered(model.predict_proba(on_gpu(X)))[1], expected.predict_proba(X))
    assert gathered(model.predict(on_gpu(X)))[1].tolist() == model.predict(X).tolist()
    for kind in (DaskQuantileDMatrix, DaskDMatrix):
        table = dask_boost.cv(gpus, PARAMS, kind(gpus, on_gpu(X), on_gpu(Y)), 2, shuffle=False)
        assert_close(table, xgboost.cv(PARAMS, xgboost.DMatrix(X, Y), 2, shuffle=False))


def test_one_gpu_of_each_host_and_outdated_settings(gpus):
    dtrain = DaskQuantileDMatrix(gpus, chunked(X), chunked(Y))
    with pytest.warns(FutureWarning, match="Set device='cuda:0'"):
        out = dask_boost.train(gpus, {"tree_method": "gpu_hist", "gpu_id": 0}, dtrain, 1)
    assert len(out["report"].plan.workers) == 1
    with pytest.raises(DeviceError, match="not GPU 99"):
        dask_boost.train(gpus, {"device": "cuda:99"}, dtrain)
    with pytest.raises(DeviceError, match="cannot page the raw values"):
        dask_boost.train(gpus, {}, DaskDMatrix(gpus, chunked(X), chunked(Y), storage="disk"))


def test_a_shard_beyond_device_memory_limit_is_paged_from_the_host():
    def train(rows, columns, rounds=1):
        def make(block_id):
            rng = np.random.default_rng(block_id[0])
            return rng.integers(0, 200, (10_000, columns), np.uint8)

        chunks = ((10_000,) * (len(client.nthreads()) * rows // 10_000), (columns,))
        features = da.map_blocks(make, chunks=chunks, meta=np.empty((0, 0), np.uint8))
        with DaskQuantileDMatrix(client, features, features[:, 0] > 99) as dtrain:
            return dask_boost.train(client, {"max_depth": 1, "eta": 1}, dtrain, rounds)

    with cuda_cluster(device_memory_limit="600MiB") as client:
        out = train(200_000, 400)
        with pytest.warns(UserWarning, match=r"of GPU memory.*a device_memory_limit above"):
            train(2 * 10**6, 2)
    assert {worker.storage for worker in out["report"].plan.workers} == {"memory"}
    assert_close(out["booster"].inplace_predict(np.float32([[0] * 400, [150] * 400])), [0, 1])


def test_a_cpu_worker_is_left_out_even_once_the_gpus_are_lost(tmp_path):
    rounds = Tally(tmp_path)

    class Slowly(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            rounds.add(epoch)
            time.sleep(0.1)

    with cuda_cluster() as client, dask.config.set({"boost.wait-for-replacement": 0}):
        on_gpus = list(client.nthreads())
        worker = [sys.executable, "-m", "dask", "worker", client.scheduler.address, "--no-nanny"]
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        with running([*worker, "--host", "127.0.0.1", "--no-dashboard"], env=no_gpu):
            client.wait_for_workers(len(on_gpus) + 1)
            dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
            assert {w.address for w in dask_boost.plan(client, {}, dtrain).workers} == set(on_gpus)
            fit = in_background(dask_boost.train, client, {}, dtrain, 1000, callbacks=[Slowly()])
            wait_until(rounds.items)
            client.retire_workers(on_gpus)
            with pytest.raises(TrainingError, match="no worker has it"):
                fit.result()


def test_check_trains_on_each_kind_of_device(gpus):
    result = CliRunner().invoke(boost, ["check", "--scheduler", gpus.scheduler.address])
    assert result.exit_code == 0, result.output
    for line in ("CPU: A small fit", "GPU: A small fit", "GPU: CuPy has compiled"):
        assert f"ok      {line}" in result.output
