import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import numpy as np
import pytest
from distributed import Client, Event
from xgboost import collective

import dask_boost
from dask_boost import DaskBoostError, DaskQuantileDMatrix, TrainingError
from dask_boost._protocol import rpc
from dask_boost._scheduler.workers import plugin_installer
from dask_boost._session import attempt
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    fit,
    oracle,
    running,
    wait_until,
)

X, Y = coarse_data()


@pytest.mark.faults
def test_one_two_and_three_workers_agree(new_cluster, monkeypatch):
    monkeypatch.setattr(attempt, "MOST_GATHERED", 1)  # So that summaries merge among the workers.
    rng = np.random.default_rng(0)
    features = rng.lognormal(size=(300_000, 4))
    features[rng.random(features.shape) < 0.1] = np.nan
    y = np.nan_to_num(features[:, 0] - np.sqrt(features[:, 1])) + rng.normal(size=len(features))
    predictions = []
    with new_cluster(n_workers=1) as client:
        for count in (1, 2, 3):
            client.cluster.scale(count)
            client.wait_for_workers(count)
            dtrain = DaskQuantileDMatrix(client, chunked(features, 40_000), chunked(y, 40_000))
            out = dask_boost.train(client, {"colsample_bynode": 0.8}, dtrain, 8)
            assert len(out["report"].plan.workers) == count
            predictions.append(out["booster"].inplace_predict(features))
    assert_close(predictions[1], predictions[0])
    assert_close(predictions[2], predictions[0])


def test_a_busy_worker_still_trains_on_its_own_rows(client, tmp_path):
    tally = Tally(tmp_path)

    def objective(predicted, dtrain):
        labels = dtrain.get_label()
        tally.add((collective.get_rank(), int(labels[0]), int(labels[-1]), len(labels)))
        return predicted - labels, np.ones_like(predicted)

    release = Event("release", client)
    blocker = client.submit(lambda: Event("release").wait(60), workers=[min(client.nthreads())])
    wait_until(lambda: any(client.processing().values()))
    dtrain = DaskQuantileDMatrix(client, chunked(X, 100), chunked(np.arange(3000), 100))
    with ThreadPoolExecutor() as pool:
        fitting = pool.submit(dask_boost.train, client, {}, dtrain, 1, obj=objective)
        wait_until(lambda: len(client.processing()[min(client.nthreads())]) > 1)
        release.set()
        fitting.result()
    assert blocker.result()
    assert tally.items() == ["(0, 0, 1499, 1500)", "(1, 1500, 2999, 1500)"]


def test_row_sampling_repeats_itself(client):
    first, second = (fit(client, chunked(X, n), chunked(Y), {"subsample": 0.5}) for n in (90, 999))
    assert first.save_raw() == second.save_raw()


def test_workers_in_the_clients_process(new_cluster):
    with new_cluster(n_workers=2, processes=False, protocol="tcp") as client:
        assert_same_model(fit(client, chunked(X), chunked(Y)), oracle(X, Y), X)


def test_a_cluster_with_no_workers(new_cluster):
    with new_cluster(n_workers=0) as client:
        with (
            dask.config.set({"boost.wait-for-workers": "200ms"}),
            pytest.raises(TrainingError, match="no workers"),
        ):
            fit(client, chunked(X), chunked(Y))
        with ThreadPoolExecutor() as pool:
            fitting = pool.submit(fit, client, chunked(X), chunked(Y))
            client.cluster.scale(1)
            assert_same_model(fitting.result(), oracle(X, Y), X)


@pytest.mark.faults
def test_a_worker_without_dask_boost_and_then_with_another_version(new_cluster):
    def hide():
        sys.modules["dask_boost._worker.plugin"] = None

    def pretend():
        del sys.modules["dask_boost._worker.plugin"]
        from dask_boost._protocol import rpc

        rpc.__version__ = "0.0.1"

    with new_cluster(n_workers=1, spawn=True) as client:
        client.run(hide)
        with pytest.raises(DaskBoostError, match=r"Worker tcp.* cannot load dask_boost"):
            fit(client, chunked(X), chunked(Y))
        client.run(pretend)
        with pytest.raises(DaskBoostError, match=r"has dask_boost 0\.0\.1"):
            dask_boost.predict(client, oracle(X, Y), chunked(X))


@contextlib.contextmanager
def scheduler_process(directory, set_up="pass"):
    """A client of a scheduler that does not share its modules."""
    script = f"import sys; {set_up}; from dask.__main__ import main; main()"
    file = directory / "scheduler.json"
    options = ["--host=127.0.0.1", "--port=0", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
    with (
        running([sys.executable, "-c", script, "scheduler", *options, f"--scheduler-file={file}"]),
        Client(scheduler_file=str(file), set_as_default=False) as client,
    ):
        yield client


@pytest.mark.cluster
def test_another_version_on_the_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr(rpc, "__version__", "9.9")
    with (
        scheduler_process(tmp_path) as client,
        pytest.raises(DaskBoostError, match=r"scheduler has dask_boost 0\..* client has 9\.9"),
    ):
        fit(client, chunked(X), chunked(Y))


@pytest.mark.cluster
def test_a_scheduler_without_dask_boost(tmp_path):
    with (
        scheduler_process(tmp_path, "sys.modules['dask_boost'] = None") as client,
        pytest.raises(DaskBoostError, match="scheduler cannot load dask_boost"),
    ):
        fit(client, chunked(X), chunked(Y))


def test_the_scheduler_keeps_nothing_for_each_call(client):
    def sizes(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        assert all(span.start <= span.stop for span in spans)  # The dashboard asks for these.
        groups = sum(len(span.groups) for span in spans)
        collections = sum(len((span.metadata or {}).get("collections", ())) for span in spans)
        return np.array([len(spans), groups, collections, len(dask_scheduler.task_prefixes)])

    def calls():
        with DaskQuantileDMatrix(client, chunked(X), chunked(Y)) as dtrain:
            dask_boost.evaluate(client, dask_boost.train(client, {}, dtrain, 1), dtrain)
        return client.run_on_scheduler(sizes)

    first, *_, last = (calls() for _ in range(4))
    # A call's last group of tasks may still be ending when it returns.
    assert ((last - first) <= [0, 1, 0, 0]).all()


@pytest.mark.faults
def test_workers_that_are_named_otherwise_than_their_specs_are_not_waited_for(new_cluster, caplog):
    """An SSHCluster's are."""
    features, labels = coarse_data(200_000)
    with new_cluster(n_workers=0) as client:
        spec = client.cluster.new_spec
        client.cluster.worker_spec[0] = spec | {"options": spec["options"] | {"name": "other"}}
        client.cluster.scale(1)
        client.wait_for_workers(1)
        dtrain = DaskQuantileDMatrix(
            client, chunked(features, 10**4), chunked(labels), storage="disk"
        )
        limit = 0.8 * dask_boost.plan(client, {}, dtrain).workers[0].disk
        settings = {"boost.disk.limit": limit, "boost.wait-for-workers": "5s"}
        with (
            dask.config.set(settings),
            pytest.raises(dask_boost.BudgetError, match="2 such workers"),
        ):
            dask_boost.train(client, {}, dtrain, 1)
    assert "Waiting" not in caplog.text


IMPORTING_AT_ONCE = """
import asyncio, importlib, pickle, sys, threading, time

is_halfway = threading.Event()

def hold_the_first_import(event, arguments):
    if event == "import" and arguments[0].startswith("dask_boost."):
        assert threading.current_thread() is threading.main_thread()
    if event == "import" and arguments[0] == sys.argv[1] and not is_halfway.is_set():
        is_halfway.set()
        time.sleep(0.5)

class HasThePlugin:
    plugins = {"dask-boost": None}

async def unpickle_a_task_meanwhile(install):
    installing = asyncio.create_task(install(HasThePlugin()))
    await asyncio.to_thread(is_halfway.wait)
    print(importlib.import_module("dask_boost._worker.loading").__name__)
    await installing

sys.addaudithook(hold_the_first_import)
asyncio.run(unpickle_a_task_meanwhile(pickle.loads(sys.stdin.buffer.read())))
"""


@pytest.mark.faults
@pytest.mark.parametrize("halfway", ["pandas.core.frame", "dask.array.core", "xgboost.core"])
def test_the_plugin_is_installed_while_a_task_imports_one_of_its_modules(halfway):
    command, installer = [sys.executable, "-c", IMPORTING_AT_ONCE, halfway], plugin_installer()
    done = subprocess.run(command, input=cloudpickle.dumps(installer), capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"dask_boost._worker.loading\n"), done.stderr
