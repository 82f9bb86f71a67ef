"""Pins the undocumented behaviour that ``_internals`` relies on.

What takes a worker's coming, going or pause is in ``tests/recovery`` and ``tests/scheduler``, the
handlers are in ``tests/protocol``, and ``add_to_dashboard`` is in ``tests/client/display``.
What tells from a graph how rows are ordered is in ``tests/input/test_pairing.py``.
"""

import asyncio
import contextlib
import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import dask.core
import dask.dataframe as dd
import numpy as np
import pytest
import xgboost
from distributed import get_worker, wait
from xgboost import collective
from xgboost.callback import EarlyStopping
from xgboost.tracker import RabitTracker

from dask_boost._internals import dask_graphs, dask_scheduling, dask_servers, xgboost_native
from tests.support import coarse_data, coarse_frame, in_background, oracle


def test_joint_graph_reads_each_file_once_and_keeps_the_partitions(tmp_path):
    frame = coarse_frame()
    dd.from_pandas(frame, 6).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    graph, (features, labels) = dask_graphs.joint_graph([table[["a"]], table["y"]])
    assert (
        len(features) == len(labels) == sum(not task.dependencies for task in graph.values()) == 6
    )
    np.testing.assert_array_equal(np.concatenate(dask.core.get(graph, labels)), frame.y)


def test_a_frame_made_from_a_graph_is_found_and_replaced_behind_what_is_derived_from_it():
    frame = coarse_frame()
    graph = {("given", 0): frame}
    derived = dd.from_graph(graph, frame[:0], (None, None), list(graph), "given").y + 1
    assert [found is graph for found in dask_graphs.given_graphs(derived)] == [True]
    replaced = dask_graphs.with_frame_replaced(derived, graph, dd.from_pandas(frame[:5], 1))
    np.testing.assert_array_equal(replaced.compute(scheduler="sync"), frame.y[:5] + 1)
    assert dask_graphs.given_graphs(replaced) == []


def test_the_scheduler_reaches_a_worker(client):
    worker = min(client.nthreads())

    async def run(dask_scheduler, call):
        await dask_scheduling.run_on_worker(dask_scheduler, worker, call)
        return dask_scheduling.heartbeat_seconds(dask_scheduler)

    assert client.run_on_scheduler(run, call=np.geterr) == 0.5
    with pytest.raises(RuntimeError, match="TypeError"):
        client.run_on_scheduler(run, call=np.ones)


def test_a_workers_tasks_and_results(client):
    assert client.submit(lambda: dask_servers.running_tasks(get_worker())).result() == 1
    worker = min(client.nthreads())
    result = client.submit(np.ones, 10**6, workers=[worker])
    wait(result)

    def spill(dask_worker):
        before = dask_servers.spillable_bytes(dask_worker)
        while dask_servers.spill_one(dask_worker) >= 0:
            pass
        return (
            before,
            dask_servers.spillable_bytes(dask_worker),
            dask_servers.spilled_bytes(dask_worker),
        )

    before, after, spilled = client.run(spill, workers=[worker])[worker]
    assert spilled >= before >= 8 * 10**6
    assert after == 0
    assert result.result().sum() == 10**6


def test_xgboosts_sockets_are_told_from_pythons():
    before = xgboost_native.xgboost_sockets()
    with socket.create_server(("127.0.0.1", 0)):
        assert xgboost_native.xgboost_sockets() == before
        tracker = RabitTracker(2, "127.0.0.1")
        tracker.start()
        tracker.worker_args()  # Waits until it runs, and so can be stopped.
        assert len(xgboost_native.xgboost_sockets() - before) == 1
    with contextlib.suppress(xgboost.core.XGBoostError):  # No rank has signed off.
        tracker.free()
    assert xgboost_native.xgboost_sockets() == before


WITHOUT_PRIVATE_NAMES = """
import logging

import dask.array as da, distributed.http.scheduler.info, numpy, xgboost.core
from distributed import Client

del distributed.http.scheduler.info.IndividualPlots, xgboost.core._LIB.callback
import dask_boost

logging.basicConfig(format="%(name)s: %(message)s")
options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with Client(processes=False, n_workers=1, **options) as c:
    X = da.from_array(numpy.arange(200.0).reshape(100, 2), 50)
    for _ in range(2):
        out = dask_boost.train(c, {}, dask_boost.DaskQuantileDMatrix(c, X, X[:, 0]), 20)
    assert (dask_boost.predict(c, out, X) == out["booster"].inplace_predict(X.compute())).all()
"""


@pytest.mark.faults
def test_a_renamed_dashboard_class_costs_only_the_page():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stderr.splitlines() if "has no XGBoost page" in line]
    assert [line.split(".")[1] for line in lines] == ["_scheduler", "_client"]
    assert all("IndividualPlots" in line for line in lines)


def test_min_delta():
    assert xgboost_native.min_delta(EarlyStopping(rounds=1, min_delta=0.5)) == 0.5


def test_xgboost_takes_our_answers_for_its_trackers(capfd):
    async def serve():
        async def start(rank, port, error_port):
            addresses[rank] = ("127.0.0.1", port)
            await both.wait()
            return rank, addresses

        async def run(rank):
            async def answer(reader, writer):
                with contextlib.closing(writer):
                    await xgboost_native.answer_as_tracker(
                        reader, writer, "id", partial(start, rank)
                    )

            async with await asyncio.start_server(answer, "127.0.0.1") as server:
                return await asyncio.to_thread(member, server.sockets[0].getsockname()[1])

        addresses, both = [None, None], asyncio.Barrier(2)
        return await asyncio.gather(run(0), run(1))

    def member(port):
        where = {"dmlc_tracker_uri": "127.0.0.1", "dmlc_tracker_port": port}
        with collective.CommunicatorContext(**where, dmlc_task_id="id"):
            collective.communicator_print(f"said by {collective.get_rank()}")
            return collective.get_rank(), collective.allreduce(np.ones(1), collective.Op.SUM)[0]

    assert asyncio.run(serve()) == [(0, 2), (1, 2)]
    assert {"said by 0", "said by 1"} <= set(capfd.readouterr().out.splitlines())


def test_an_estimator_is_given_its_booster():
    estimator, booster = xgboost.XGBRegressor(), oracle(*coarse_data(100))
    xgboost_native.set_booster(estimator, booster)
    assert estimator.get_booster() is booster


@pytest.mark.gpu
def test_what_is_read_from_dask_cuda(tmp_path):
    """This needs dask-cuda itself, but no GPU."""
    files = pytest.importorskip("dask_cuda.device_host_file")
    from dask_cuda.plugins import RMMSetup

    data = files.DeviceHostFile(str(tmp_path), device_memory_limit=5000, memory_limit=10**6)
    data["host"], data.device["gpu"] = np.zeros(100), np.zeros(10)
    pool = RMMSetup(4096, None, False, False, None, None, False, None)
    worker = SimpleNamespace(data=data, plugins={"pool": pool})
    assert dask_servers.is_cuda_worker(worker)
    assert dask_servers.rmm_pool_bytes(worker) == 4096
    assert dask_servers.device_memory_limit(worker) == 5000
    assert dask_servers.gpu_result_bytes(worker) == 80
    assert dask_servers.spillable_bytes(worker) == dask_servers.spill_one(worker) == 800
    assert dask_servers.spill_one(worker) == -1


def test_xgboost_logs_to_the_receiver_of_its_own_thread():
    def train(name):
        xgboost.train({name: 1}, xgboost.DMatrix([[0]], [0]), 1)

    messages = []
    with xgboost_native.xgboost_logging_to(messages.append):
        train("ours")
        in_background(train, "theirs").result()
    with pytest.warns(UserWarning, match="later"):
        train("later")
    assert ['"ours"' in message for message in messages] == [True]


@pytest.mark.parametrize("seed", [0, 7, -3, 2**40])
def test_a_seed_stands_in_for_earlier_rounds(seed):
    data = xgboost.DMatrix(*coarse_data())
    params = {"seed_per_iteration": True, "subsample": 0.5, "eta": 0, "seed": seed}

    def fourth_tree(params, model):
        booster = xgboost.Booster(params, [data], model_file=model)
        booster.update(data, 3)
        return booster.get_dump(with_stats=True)[-1]

    expected = fourth_tree(params, xgboost.train(params, data, 3))
    assert (
        fourth_tree(params | {"seed": xgboost_native.seed_after_rounds(seed, 3)}, None) == expected
    )
    assert fourth_tree(params | {"seed": seed + 1}, None) != expected
