"""A fit leaves the rest of a process as it found it: its settings, sockets and event loop."""

import copy
import ctypes
import os
import socket
import struct
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Client

import dask_boost
from dask_boost import DaskQuantileDMatrix
from dask_boost._input import in_memory
from dask_boost._internals import dask_graphs, xgboost_native
from dask_boost._worker import memory
from tests.recovery.faults import IMPATIENT, NO_REPLACEMENT, Trap, in_rank_order, kill
from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    fit,
    oracle,
    wait_until,
)

X, Y = coarse_data()


def test_threads_leave_dasks_configuration_as_it_was():
    def convert(_):
        dask_graphs.joint_graph([in_memory.collection(frame, "X")])

    frame, before, interval = (
        coarse_frame(50),
        copy.deepcopy(dask.config.config),
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(convert, range(80)))
    finally:
        sys.setswitchinterval(interval)
    assert dask.config.config == before


def test_fits_in_threads_leave_the_settings_and_warning_filters(client):
    def run(_):
        model = dask_boost.DaskXGBRegressor(n_estimators=1)
        model.client = client
        return model.fit(frame, Y)

    frame = coarse_frame()
    run(0)
    before = copy.deepcopy(dask.config.config), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
    assert (dask.config.config, warnings.filters) == before


def open_as_a_c_library_would(port, dask_worker):
    dask_worker.foreign = [socket.create_connection(("127.0.0.1", port))]
    dask_worker.foreign.append(socket.create_server(("127.0.0.1", 0)))
    for connection in dask_worker.foreign:
        connection.set_inheritable(True)


def use_and_close(dask_worker):
    with dask_worker.foreign[0] as connection, dask_worker.foreign[1] as listener:
        socket.create_connection(listener.getsockname()).close()
        connection.sendall(b"intact")
        return struct.unpack("ii", connection.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8))[0]


@pytest.mark.parametrize("point", ["joining", "boosting"])
def test_sockets_that_another_library_opens_while_a_rank_joins(mortal, tmp_path, point):
    def open_then_go_on(trap):
        # Rank 1 is held, so rank 0 waits inside its join, connected to its own tracker.
        wait_until(lambda: len(on_survivor(xgboost_native.xgboost_sockets)) >= 2)
        on_survivor(open_as_a_c_library_would, server.getsockname()[1])
        if later:
            trap.release()
            later.wait_until_held()
        kill(trap)

    def on_survivor(*call):
        return mortal.run(*call, workers=[survivor])[survivor]

    survivor = in_rank_order(mortal)[0]
    (tmp_path / "later").mkdir()
    later = Trap(mortal, tmp_path / "later", point, 1) if point != "joining" else None
    with socket.create_server(("127.0.0.1", 0)) as server:
        dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y))
        out = Trap(mortal, tmp_path, "joining", 1).train(open_then_go_on, {}, dtrain, 9)
        assert on_survivor(use_and_close) == 0
        with server.accept()[0] as accepted:
            assert accepted.recv(10) == b"intact"
    assert len(out["report"].recoveries) == 1
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


def test_a_worker_that_holds_the_gil_for_another_task_is_left_alone(mortal, tmp_path):
    """The fit's own tasks are queued behind that one by the time it falls silent."""
    busy, pids = in_rank_order(mortal)[1], mortal.run(os.getpid)

    def other_work():
        wait_until((tmp_path / "loading").exists)
        return ctypes.PyDLL(None).sleep(6)

    def read(partition):
        (tmp_path / "loading").touch()
        return partition

    other = mortal.submit(other_work, workers=[busy])
    wait_until(
        lambda: mortal.scheduler_info()["workers"][busy]["metrics"]["task_counts"].get("executing")
    )
    dtrain = DaskQuantileDMatrix(mortal, chunked(X).map_blocks(read, meta=X[:0]), chunked(Y))
    with dask.config.set(IMPATIENT | NO_REPLACEMENT):
        out = dask_boost.train(mortal, {}, dtrain, 5, max_restarts=0)
    assert [busy in recovery.cause for recovery in out["report"].recoveries] == [True]
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert other.result() == 0
    assert mortal.run(os.getpid) == pids


def test_a_slow_disk_does_not_block_the_event_loop(client, tmp_path):
    def slow_down():
        def slowly(directory):
            memory.remove_abandoned = original
            (tmp_path / "reached").touch()
            wait_until((tmp_path / "answered").exists)

        original, memory.remove_abandoned = memory.remove_abandoned, slowly

    client.run(slow_down)
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fit, client, chunked(X), chunked(Y))
        wait_until((tmp_path / "reached").exists)
        client.run((tmp_path / "answered").touch)
        assert_same_model(fitting.result(), oracle(X, Y), X)


@pytest.mark.faults
def test_a_worker_imports_us_away_from_its_event_loop(new_cluster):
    def watch_imports():
        import sys
        import threading

        def record(event, arguments):
            if event == "import" and arguments[0] == "xgboost.core":
                sys.importing_thread = threading.get_ident()

        sys.addaudithook(record)
        return threading.get_ident()

    with new_cluster(n_workers=1, spawn=True) as client:
        (loop,) = client.run(watch_imports).values()
        fit(client, chunked(X), chunked(Y))
        (importer,) = client.run(lambda: sys.importing_thread).values()
    assert importer != loop


@pytest.mark.cluster
def test_workers_of_one_process_swap_blocks_without_sockets():
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(processes=False, n_workers=2, **options) as client:
        assert_same_model(fit(client, chunked(X), chunked(Y)), oracle(X, Y), X)
