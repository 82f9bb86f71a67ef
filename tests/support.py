"""Clusters, data and the single-process oracle that the tests share."""

import contextlib
import gc
import os
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import xgboost
from distributed import Client, LocalCluster

import dask_boost
from dask_boost._internals import xgboost_native
from dask_boost._model.kernel import loading as kernel_loading

ROUNDS = 5
START_METHOD = "distributed.worker.multiprocessing-method"


@contextlib.contextmanager
def start_cluster(n_workers, threads_per_worker=1, spawn=False, **options):
    """Tests get it as the ``new_cluster`` fixture. ``spawn`` starts workers as users' are started.

    That takes seconds. But a forked worker has imported dask_boost, has only a part of its
    libraries resident, and writes where ``capfd`` does not look.
    """
    with (
        dask.config.set({START_METHOD: "spawn"} if spawn else {}),
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            dashboard_address="127.0.0.1:0",
            **{"host": "127.0.0.1"} | options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextlib.contextmanager
def running(command, **options):
    """A process, with all that it starts."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def in_background(function, *args, **options):
    """Returns a future. Unlike an executor's, the thread does not outlast a test's timeout."""

    def run():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=run, daemon=True).start()
    return future


def documented_code(page, word):
    """The one block of Python on a page of the manual that has this word."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    (code,) = (own for own in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if word in own)
    return code


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def free_ports(count):
    """Consecutive ones, below those that the kernel hands out."""
    used = {connection.laddr.port for connection in psutil.net_connections("tcp")}
    starts = range(20_000 + os.getpid() % 10_000, 32_000)
    first = next(start for start in starts if used.isdisjoint(range(start, start + count)))
    return list(range(first, first + count))


def listeners(client):
    """The addresses on which the workers' processes listen."""
    return {
        tuple(connection.laddr)
        for pid in client.run(os.getpid).values()
        for connection in psutil.Process(pid).net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


def wait_until(condition, describe=lambda: "", seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting: {describe()}"
        time.sleep(0.02)


def spill_files(client):
    def find(dask_worker):
        return [str(path) for path in Path(dask_worker.local_directory).glob("dask-boost-*/**/*")]

    return [path for paths in client.run(find).values() for path in paths]


def xgboost_ports():
    numbers = {number for number, _ in xgboost_native.xgboost_sockets()}
    connections = psutil.Process().net_connections("tcp") if numbers else []  # It is slow.
    return [c.laddr for c in connections if c.fd in numbers]


def debug_state(dask_worker=None, dask_scheduler=None):
    """What our plugin holds on a worker or the scheduler. It is empty before the first fit."""
    plugin = (dask_worker or dask_scheduler).plugins.get("dask-boost")
    return plugin.debug_state() if plugin else {}


def on_workers(client):
    return client.run(lambda dask_worker: debug_state(dask_worker))


def on_scheduler(client):
    return client.run_on_scheduler(lambda dask_scheduler: debug_state(None, dask_scheduler))


def leftovers(client):
    def on_server(dask_worker=None, dask_scheduler=None):
        held = [item for item in debug_state(dask_worker, dask_scheduler).items() if item[1]]
        return [*held, *xgboost_ports()]

    def on_worker(dask_worker):
        threads = [t.name for t in threading.enumerate() if t.name.startswith("dask-boost")]
        folders = list(map(str, Path(dask_worker.local_directory).glob("dask-boost-*")))
        return [*on_server(dask_worker), *threads, *folders]

    return client.run(on_worker) | {"scheduler": client.run_on_scheduler(on_server)}


def wait_until_clean(client):
    def clean():
        gc.collect()  # A matrix that the test did not close goes once it is collected.
        try:
            return not any(leftovers(client).values())
        except OSError:  # A worker that the test has retired or killed has left just now.
            return False

    wait_until(clean, lambda: leftovers(client))


def load_kernel():
    """Compile it in this process, although the tests leave other functions of Numba to Python."""
    with mock.patch("numba.config.DISABLE_JIT", False):
        kernel_loading.load()


def coarse_data(rows=3000, columns=6, seed=0):
    """Few enough distinct values that XGBoost's cuts and ours must agree."""
    rng = np.random.default_rng(seed)
    X = rng.integers(-40, 40, (rows, columns)).astype(np.float32) / 4
    y = X[:, 0] * X[:, 1] / 10 + X[:, -1] + rng.normal(size=rows)
    return X, y.astype(np.float32)


def windowed_data():
    """Coarse data of three summary windows, of which the second of two ranks summarises the last.

    Each window has values of column 0 that the others lack, so the cuts need every summary.
    """
    window = 2**17
    X, y = coarse_data(2 * window + 20_000, columns=3)
    X[:, 0] += 20 * (np.arange(len(X)) // window)
    return X, y


def coarse_frame(rows=3000, seed=0):
    X, y = coarse_data(rows, seed=seed)
    return pd.DataFrame(X, columns=list("abcdef")).assign(y=y)


def chunked(array, rows=700):
    return da.from_array(array, (rows, *array.shape[1:]))


def fit(client, X, y, params=None, rounds=ROUNDS, **options):
    with dask_boost.DaskQuantileDMatrix(client, X, y, **options) as dtrain:
        return dask_boost.train(client, params or {}, dtrain, rounds)["booster"]


def oracle(X, y, params=None, rounds=ROUNDS, **options):
    dtrain = xgboost.DMatrix(X, y, enable_categorical=True, **options)
    return xgboost.train(params or {}, dtrain, rounds)


def assert_close(actual, expected):
    # Ranks add up gradients in another order, which moves float32 leaves in their last digits.
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_model(actual, expected, X):
    assert actual.num_boosted_rounds() == expected.num_boosted_rounds()
    assert_close(actual.inplace_predict(X), expected.inplace_predict(X))


class Tally:
    """Counts calls across processes, in a file."""

    def __init__(self, directory):
        directory.mkdir(exist_ok=True)
        self.path = directory / "tally"
        self.path.touch()

    def add(self, item):
        with self.path.open("a") as file:
            file.write(f"{item}\n")

    def items(self):
        return sorted(self.path.read_text().splitlines())


def counted(array, tally, rows=700):
    """A lazy array that adds to the tally whenever a partition is computed."""

    def read(block):
        tally.add(block.shape[0])
        return block

    return chunked(array, rows).map_blocks(read, meta=array[:0])
