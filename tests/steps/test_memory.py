"""Jobs larger than two workers of about 1 GiB. The ``client`` fixture notices a restart."""

import gc
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
from dask.utils import key_split
from distributed import get_task_stream, wait
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import BudgetError, DaskDMatrix, DaskQuantileDMatrix, DataError
from tests.containers import random_csr
from tests.support import (
    Tally,
    assert_same_model,
    chunked,
    coarse_data,
    counted,
    fit,
    leftovers,
    oracle,
    spill_files,
    wait_until,
)

pytestmark = pytest.mark.timeout(600)

X, Y = coarse_data()
MIB = 2**20


def limit_with_room(nbytes):
    """The same imports can take 100 MiB more just after they are installed."""
    script = "import dask_boost, psutil; print(psutil.Process().memory_info().rss)"
    imports = int(subprocess.check_output([sys.executable, "-c", script]))
    return int((imports + nbytes) / dask.config.get("boost.memory.fraction"))


@pytest.fixture(scope="module")
def shared_client(new_cluster):
    """Workers that no other module's tests have grown."""
    with new_cluster(n_workers=2, spawn=True, memory_limit=limit_with_room(500 * MIB)) as client:
        yield client


def lazy(rows, columns, chunk_rows=50_000, nan=False, tally=None):
    """Two values a column, which XGBoost bins quickly."""

    def make(block_id):
        if tally:
            tally.add(block_id[0])
        bits = np.random.default_rng(block_id[0]).integers(0, 2, (chunk_rows, columns), np.int8)
        values = bits.astype(np.float32)
        # Twin columns cannot hide a gap beside so large a value, so the shards get large.
        values[:2, -1] = (np.nan, 1e37) if nan else 0
        return values

    chunks = ((chunk_rows,) * (rows // chunk_rows), (columns,))
    features = da.map_blocks(make, chunks=chunks, meta=X[:0])
    return features, 3 * features[:, 0] + features[:, 1]


def assert_learns(out):
    rows = np.zeros((2, out["booster"].num_features()), np.float32)
    rows[1, :2] = 1
    np.testing.assert_allclose(out["booster"].inplace_predict(rows), [0, 4], atol=0.01)
    assert_within_the_plan(out)


def assert_within_the_plan(out):
    for worker in out["report"].plan.workers:
        assert max(out["report"].measured[worker.address].values()) <= worker.projected
        assert worker.projected <= worker.allowed


def train(client, features, labels, **options):
    with DaskQuantileDMatrix(client, features, labels, **options) as dtrain:
        return dask_boost.train(client, {"eta": 1, "max_depth": 2}, dtrain, 1)


def storages(out):
    return [worker.storage for worker in out["report"].plan.workers]


@pytest.mark.faults
def test_more_data_than_a_worker_has_memory(client):
    out = train(client, *lazy(1_500_000, 200), workers=min(client.nthreads()))
    assert storages(out) == ["disk"]
    assert_learns(out)


@pytest.mark.faults
def test_more_rows_than_can_be_held_train_on_a_working_set_that_a_checkpoint_keeps(
    client, tmp_path
):
    def fit(rounds, **options):
        options |= {"evals": [(data, "x")], "checkpoint": tmp_path, "verbose_eval": False}
        return dask_boost.train(client, {"eta": 1, "max_depth": 2}, data, rounds, **options)

    data = DaskQuantileDMatrix(client, *lazy(24_000_000, 3, 1_000_000))
    with pytest.raises(BudgetError, match='working_set="auto"'):
        fit(1)
    first = fit(1, working_set="auto")
    assert_learns(first)
    assert storages(first) == ["memory", "memory"]
    with dask.config.set({"boost.memory.fraction": 0.78}):
        resumed = fit(2, working_set="auto")
    assert resumed["report"].plan.working_set == first["report"].plan.working_set > 10**6
    assert resumed["history"]["x"]["rmse"][-1] < 0.01


@pytest.mark.faults
def test_persisted_data_that_fills_the_workers(client):
    features, labels = client.persist(list(lazy(1_500_000, 200)))
    wait([features, labels])
    assert_learns(train(client, features, labels))


@pytest.mark.faults
def test_other_data_on_the_workers_makes_way(client):
    others = [
        client.submit(np.full, 5 * MIB, i, workers=[w], pure=False)
        for w in client.nthreads()
        for i in range(9)
    ]
    wait(others)
    out = train(client, *lazy(1_000_000, 200))
    assert storages(out) == ["memory", "memory"]
    assert_learns(out)
    assert client.submit(np.mean, others[3]).result() == 3


@pytest.mark.faults
def test_a_split_of_one_frame_is_read_within_the_limit(client):
    def read(seed):
        return pd.DataFrame(
            np.random.default_rng(seed).integers(0, 2, (200_000, 50)).astype("f8")
        ).rename(columns=str)

    table = dd.from_map(read, range(8), meta=read(0)[:0])
    dtrain, dvalid = (
        DaskQuantileDMatrix(client, part, 3 * part["0"] + part["1"])
        for part in table.random_split([0.8, 0.2], 0)
    )
    with get_task_stream(client) as tasks:
        out = dask_boost.train(client, {"eta": 1, "max_depth": 2}, dtrain, 1, evals=[(dvalid, "v")])
    assert all(key_split(task["key"]).startswith("boost") for task in tasks.data)
    assert_learns(out)


@pytest.mark.faults
def test_a_new_eval_set_beside_shards_that_fill_the_workers(client):
    dtrain = DaskQuantileDMatrix(client, *lazy(600_000, 200, nan=True))
    params = {"eta": 1, "max_depth": 2}
    assert storages(dask_boost.train(client, params, dtrain, 1)) == ["memory", "memory"]
    dvalid = DaskQuantileDMatrix(client, *lazy(250_000, 200, 250_000))
    assert_learns(dask_boost.train(client, params, dtrain, 1, evals=[(dvalid, "v")]))


@pytest.mark.faults
def test_a_model_that_outgrows_the_workers(client):
    rng = np.random.default_rng(0)
    dtrain = DaskQuantileDMatrix(
        client,
        chunked(rng.integers(0, 16, (60_000, 5)), 30_000),
        chunked(rng.random(60_000), 30_000),
        workers=min(client.nthreads()),
    )
    params = {"max_depth": 16, "eta": 0.001, "num_parallel_tree": 4}
    with pytest.raises(BudgetError, match="fewer or shallower trees"):
        dask_boost.train(client, params, dtrain, 10_000)


@pytest.mark.faults
def test_partitions_of_a_quarter_of_the_limit(client):
    assert_learns(train(client, *lazy(1_200_000, 200, chunk_rows=300_000)))


@pytest.mark.faults
def test_unequal_workers_and_one_without_a_limit(new_cluster):
    with new_cluster(n_workers=1, spawn=True, memory_limit=None) as client:
        client.cluster.new_spec["options"] = client.cluster.new_spec["options"] | {
            "memory_limit": limit_with_room(230 * MIB)
        }
        client.cluster.scale(2)
        client.wait_for_workers(2)
        out = train(client, *lazy(600_000, 200, nan=True))
        assert storages(out) == ["memory", "disk"]
        assert_learns(out)


@pytest.mark.faults
def test_disk_and_memory_give_identical_models(client):
    features = da.random.default_rng(0).normal(size=(400_000, 50), chunks=(60_000, 50))
    features = da.where(features > 2.5, np.nan, features)
    labels = da.nan_to_num(features[:, 0] * features[:, 1])
    params = {"subsample": 0.7, "colsample_bytree": 0.8}
    ram, disk = (fit(client, features, labels, params, 3, storage=s) for s in ("memory", "disk"))
    assert ram.get_dump() == disk.get_dump()


@pytest.mark.faults
def test_a_smaller_histogram_cache_gives_the_same_trees(client):
    rng = np.random.default_rng(0)
    features, labels = rng.integers(0, 250, (30_000, 80)).astype("f4"), rng.normal(size=30_000)
    params = {"max_depth": 13}
    out = dask_boost.train(
        client, params, DaskQuantileDMatrix(client, chunked(features, 9000), chunked(labels)), 1
    )
    assert out["report"].plan.max_cached_hist_node < 2**12
    assert_same_model(out["booster"], oracle(features, labels, params, 1), features)


def test_a_known_shape_is_refused_without_reading(client, tmp_path):
    tally = Tally(tmp_path)
    dtrain = DaskQuantileDMatrix(client, *lazy(300_000_000, 10, 1_000_000, tally=tally))
    plan = dask_boost.plan(client, {}, dtrain)
    assert not plan.fits
    assert [worker.rows for worker in plan.workers] == [150_000_000] * 2
    assert "150,000,000" in str(plan)
    with pytest.raises(BudgetError, match=r"Worker \d .* per-row state.* \d+ such workers"):
        dask_boost.train(client, {}, dtrain)
    assert tally.items() == []


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lazy(4_000_000, 200), {"storage": "memory"}, 'storage="auto"'),
        (lazy(2_000_000, 200, 1_000_000), {}, "smaller partitions"),
    ],
)
def test_other_refusals(client, data, options, message):
    with pytest.raises(BudgetError, match=message):
        train(client, *data, **options)


def test_a_refused_plan_keeps_the_data_for_a_shallower_fit(client, tmp_path):
    tally = Tally(tmp_path)

    def make(block_id):
        tally.add(block_id[0])
        return np.random.default_rng(block_id[0]).random((2000, 600), np.float32)

    features = da.map_blocks(make, chunks=((2000, 2000), (600,)), meta=X[:0])
    dtrain = DaskQuantileDMatrix(client, features, features[:, 0])
    assert "histograms" in dask_boost.plan(client, {"max_depth": 12}, dtrain).refusal
    planned = dask_boost.plan(client, {"max_depth": 3}, dtrain, 1)
    followed = dask_boost.train(client, {"max_depth": 3}, dtrain, 1)["report"].plan
    assert [(w.rows, w.storage) for w in planned.workers] == [
        (w.rows, w.storage) for w in followed.workers
    ]
    assert tally.items() == ["0", "1"]


@pytest.mark.faults
@pytest.mark.parametrize("remedy", ["max_depth", "max_bin"])
def test_a_refusals_remedy_trains_within_the_limit(client, remedy):
    """The labels are noise, so that the tree fills its levels and needs their histograms."""
    rng, params = np.random.default_rng(0), {"max_depth": 11}
    features, labels = rng.random((8000, 300), np.float32), rng.random(8000)
    dtrain = DaskQuantileDMatrix(client, chunked(features, 4000), chunked(labels, 4000))
    with pytest.raises(BudgetError, match="histograms") as caught:
        dask_boost.train(client, params, dtrain, 1)
    params[remedy] = int(re.search(rf"{remedy}=(\d+)", str(caught.value))[1])
    out = dask_boost.train(client, params, dtrain, 1)
    assert "\t" * params["max_depth"] in out["booster"].get_dump()[0]
    assert_within_the_plan(out)


@pytest.mark.faults
def test_summaries_that_outgrow_a_worker_are_refused(client):
    def part(block_id):
        return random_csr(20_000, 100_000, 100, block_id[0])[0]

    data = da.map_blocks(
        part, chunks=((20_000,) * 40, (100_000,)), meta=scipy.sparse.csr_matrix((0, 0), dtype="f4")
    )
    with pytest.raises(BudgetError, match="so many distinct values"):
        fit(client, data, da.zeros(800_000))


def unknown(features, labels):
    keep = features[:, 0] < 9
    return features[keep], labels[keep]


@pytest.mark.faults
def test_a_disk_limit_passed_while_loading(client):
    with dask.config.set({"boost.disk.limit": "300MB"}):
        with pytest.raises(BudgetError, match=r"of disk.*boost\.disk\.limit"):
            train(client, *unknown(*lazy(3_000_000, 200)))
        assert_learns(train(client, *lazy(100_000, 20)))


@pytest.mark.parametrize("written", ["block", "page"])
@pytest.mark.faults
def test_a_disk_that_fills_up_midway(client, written):
    """Someone else takes the space once the plan is made."""

    def fill_disk(dask_worker, on):
        pattern = {"block": "*/*", "page": "*/*/page*"}[written]
        shutil.real_usage = getattr(shutil, "real_usage", shutil.disk_usage)

        def usage(path):
            real = shutil.real_usage(path)
            return real._replace(free=0) if any(Path(path).glob(f"dask-boost-{pattern}")) else real

        shutil.disk_usage = usage if on else shutil.real_usage

    client.run(fill_disk, on=True)
    try:
        with pytest.raises(BudgetError, match=r"is full.*boost\.disk\.directory"):
            train(client, *lazy(600_000, 100), storage="disk")
    finally:
        client.run(fill_disk, on=False)
    assert_learns(train(client, *lazy(100_000, 20), storage="disk"))


@pytest.mark.faults
def test_no_disk_is_needed_for_what_fits_in_memory(client):
    with dask.config.set({"boost.disk.limit": 0}):
        assert_learns(train(client, *lazy(500_000, 200)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
@pytest.mark.parametrize("shape", [tuple, lambda data: unknown(*data)], ids=["known", "unknown"])
@pytest.mark.faults
def test_tmpfs_counts_as_memory(client, shape):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        dask.config.set({"boost.disk.directory": folder}),
    ):
        with pytest.raises(BudgetError, match="tmpfs"):
            train(client, *shape(lazy(3_000_000, 200)))
        assert not list(Path(folder).iterdir())


@pytest.mark.faults
def test_growth_while_boosting_stops_the_fit_and_not_the_worker(client):
    class Leak(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            self.kept = [*getattr(self, "kept", []), np.ones(4 * MIB)]  # Snapshots copy this too.
            time.sleep(0.2)
            return False

    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(BudgetError, match=r"has grown to .* after \d+ rounds"):
        dask_boost.train(client, {}, dtrain, 100, callbacks=[Leak()])


def test_a_failed_fit_leaves_the_next_one_its_memory(client):
    def held():
        with DaskQuantileDMatrix(client, chunked(X), chunked(Y)) as dtrain:
            plan = dask_boost.plan(client, {}, dtrain)
        return sum(worker.phases["boosting"]["already held"] for worker in plan.workers)

    before = held()
    client.run(gc.disable)  # An idle worker may not get round to it for a long time.
    try:
        bad = client.persist(da.ones((1_000_000, 20), chunks=-1) * np.inf)
        with pytest.raises(DataError, match="infinite"):
            train(client, bad, bad[:, 0] > 0)
        client.cancel(bad)
        wait_until(
            lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())
        )
        assert held() - before < bad.nbytes / 2
    finally:
        client.run(gc.enable)


@pytest.mark.faults
def test_shap_interactions_larger_than_the_worker(new_cluster):
    features, _ = lazy(80_000, 60, 80_000)
    booster = oracle(np.eye(60), np.arange(60), {"max_depth": 1}, 1)
    with new_cluster(n_workers=1, spawn=True, memory_limit=limit_with_room(500 * MIB)) as client:
        workers = client.nthreads()
        interactions = dask_boost.predict(client, booster, features, pred_interactions=True)
        assert interactions.nbytes > 1.1 * 2**30
        margins = dask_boost.predict(client, booster, features)
        error = abs(interactions.sum(axis=(1, 2)) - margins).max()
        assert client.compute(error, sync=True) < 1e-3
        assert client.nthreads() == workers


@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
@pytest.mark.parametrize("ending", ["close", "collect"])
def test_spill_files_are_private_and_go_with_the_matrix(client, tmp_path, kind, ending):
    dtrain = kind(client, chunked(X), chunked(Y), storage="disk")
    with dask.config.set({"boost.disk.directory": tmp_path}):
        dask_boost.train(client, {}, dtrain, 1)
    assert not spill_files(client)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o700] * 2
    assert any(path.name.startswith("page") for path in tmp_path.rglob("*"))
    if ending == "close":
        dtrain.close()
    else:
        del dtrain
        gc.collect()
        wait_until(lambda: not list(tmp_path.iterdir()))
    assert not list(tmp_path.iterdir())


@pytest.mark.faults
def test_a_client_that_vanishes_mid_fit(client):
    script = f"""
import dask.array as da, dask_boost, distributed
client = distributed.Client({client.scheduler.address!r})
X = da.random.random((9000, 5), chunks=1000)
dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0], storage="disk")
dask_boost.train(client, {{"max_depth": 1}}, dtrain, 10**6, evals=[(dtrain, "train")])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"[0]")
            assert spill_files(client)
        finally:
            process.kill()
    wait_until(lambda: not any(leftovers(client).values()), lambda: leftovers(client))


@pytest.mark.faults
def test_twenty_fits_do_not_grow_a_worker(client):
    sizes = []
    for i in range(20):
        train(client, *lazy(100_000, 100), storage=("memory", "disk")[i % 2])
        sizes.append(sum(client.run(lambda: psutil.Process().memory_info().rss).values()))
    # Keeping even the labels and bins of each fit would add 20 MB a time.
    assert max(sizes[-4:]) - max(sizes[:4]) < 20 * MIB


def test_a_second_fit_reads_and_bins_nothing_and_is_planned_afresh(client, tmp_path):
    def hold(nbytes, dask_worker):
        dask_worker.ballast = np.ones(nbytes, np.int8)

    reads, deep = Tally(tmp_path), {"max_depth": 13}
    dtrain = DaskQuantileDMatrix(client, counted(np.tile(X, 15), reads), chunked(Y))
    first = dask_boost.train(client, deep, dtrain, 1)["report"]
    room = min(w.allowed - w.projected for w in first.plan.workers)
    client.run(hold, room + 10 * MIB)
    try:
        second = dask_boost.train(client, deep, dtrain, 1)["report"]
    finally:
        client.run(hold, 0)
    assert len(reads.items()) == 5
    assert list(second.seconds) == ["boosting"]
    assert second.plan.max_cached_hist_node < first.plan.max_cached_hist_node
    assert all(worker.fits for worker in second.plan.workers)


@pytest.mark.faults
def test_folds_that_are_larger_than_the_cluster(client):
    with DaskQuantileDMatrix(client, *lazy(400_000, 200, nan=True)) as dtrain:
        found = dask_boost.cv(client, {"eta": 1, "max_depth": 2}, dtrain, 1, return_details=True)
    assert all("disk" in worker._layout.places for worker in found["report"].plan.workers)
    assert_within_the_plan(found)
    assert found["table"]["test-rmse-mean"].item() < 0.01


@pytest.mark.faults
def test_folds_run_in_turn_if_their_per_row_state_does_not_fit(client, caplog):
    with DaskQuantileDMatrix(client, *lazy(6_000_000, 3, 500_000)) as dtrain:
        found = dask_boost.cv(
            client, {"eta": 1, "max_depth": 2}, dtrain, 1, nfold=4, return_details=True
        )
    assert "they run in turn" in caplog.text
    assert found["table"]["test-rmse-mean"].item() < 0.01
    assert_within_the_plan(found)


@pytest.mark.faults
def test_scattered_queries_that_are_larger_than_the_workers_have_room_for(client):
    features, labels = lazy(1_500_000, 200)
    qid = da.random.default_rng(0).integers(0, 50_000, 1_500_000, chunks=70_000)
    dtrain = DaskQuantileDMatrix(client, features, labels, qid=qid)
    params = {"objective": "rank:ndcg", "max_depth": 3}
    out = dask_boost.train(client, params, dtrain, 2, evals=[(dtrain, "x")])
    assert out["history"]["x"]["ndcg@32"][-1] > 0.999
    for worker in out["report"].plan.workers:
        assert max(out["report"].measured[worker.address].values()) <= worker.allowed
