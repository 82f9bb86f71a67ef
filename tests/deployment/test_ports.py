"""The ports that a fit opens, fixed ones, and stray connections to them."""

import contextlib
import socket

import dask
import psutil
import pytest
from xgboost import collective
from xgboost.collective import Config

import dask_boost
from dask_boost import DaskQuantileDMatrix, TrainingError
from dask_boost._collective import sockets
from dask_boost._collective.tracker import LocalTracker
from tests.recovery.faults import IMPATIENT, At, Trap
from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    free_ports,
    listeners,
    oracle,
    wait_until,
    wait_until_clean,
)

X, Y = coarse_data()
has_worker_port = pytest.mark.skipif(not hasattr(Config, "worker_port"), reason="XGBoost 3.2")


def matrix(client):
    return DaskQuantileDMatrix(client, chunked(X), chunked(Y))


def test_ranks_that_have_joined_listen_only_on_loopback_and_ignore_strays(client, tmp_path):
    def connect(trap):
        opened = listeners(client) - before
        assert [host for host, _ in opened] == ["127.0.0.1"] * 2
        for address in opened:
            for message in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 100):
                strays.enter_context(socket.create_connection(address)).sendall(message)

    before = listeners(client)
    with contextlib.ExitStack() as strays:
        out = Trap(client, tmp_path, "boosting").train(connect, {}, matrix(client), 9)
        assert listeners(client) == before
    assert not out["report"].recoveries
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


@pytest.mark.faults
@pytest.mark.parametrize("message", [b"", b"GET / HTTP/1.1\r\n\r\n" * 20, None])
def test_a_stray_connection_to_a_rank_that_is_joining_costs_a_restart(client, tmp_path, message):
    def connect(trap):
        # The other rank has its tracker and its own port, and waits for the one that is held.
        wait_until(lambda: [host for host, _ in listeners(client) - before] == ["127.0.0.1"] * 2)
        for address in listeners(client) - before:
            stray = strays.enter_context(socket.create_connection(address))
            stray.close() if message is None else stray.sendall(message)

    before = listeners(client)
    with contextlib.ExitStack() as strays, dask.config.set(IMPATIENT):
        out = Trap(client, tmp_path, "joining", 1).train(connect, {}, matrix(client), 5)
    assert len(out["report"].recoveries) == 1
    assert_same_model(out["booster"], oracle(X, Y), X)


def test_strays_that_come_before_a_rank_has_told_its_ports_cost_nothing(new_cluster, monkeypatch):
    async def start_after_strays(tracker, *ports):
        for port in ports:
            strays.enter_context(socket.create_connection(("127.0.0.1", port)))
        socket.create_connection(("127.0.0.1", ports[0])).close()
        return await start(tracker, *ports)

    start = LocalTracker._start
    monkeypatch.setattr(LocalTracker, "_start", start_after_strays)
    options = {"processes": False, "protocol": "tcp"}
    with contextlib.ExitStack() as strays, new_cluster(n_workers=2, **options) as client:
        booster = dask_boost.train(client, {}, matrix(client), 5, max_restarts=0)["booster"]
        wait_until_clean(client)
    assert_same_model(booster, oracle(X, Y), X)


def test_what_a_rank_prints_through_xgboost_appears_on_its_worker(new_cluster, tmp_path, capfd):
    say = At(tmp_path, [1], 1, lambda: collective.communicator_print("from rank 1"))
    with new_cluster(n_workers=2, processes=False, protocol="tcp") as client:
        dask_boost.train(client, {}, matrix(client), 3, callbacks=[say])
    assert capfd.readouterr().out == "from rank 1\n"


@has_worker_port
def test_fixed_ports_serve_one_call_after_another(client, tmp_path):
    def check_ports():
        assert sockets.with_an_end_at([("127.0.0.1", port) for port in ports])

    ports, dtrain = free_ports(2), matrix(client)
    with dask.config.set({"boost.worker-port": f"{ports[0]}:{ports[1]}"}):
        for rank in (0, 1):
            check = At(tmp_path, [rank], rank, check_ports)
            out = dask_boost.train(client, {}, dtrain, 5, callbacks=[check], max_restarts=0)
        assert dask_boost.evaluate(client, out, dtrain)["rmse"] < Y.std()
    assert (tmp_path / "at-1").exists()
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert not [c for c in psutil.net_connections("tcp") if c.laddr.port in ports]


@has_worker_port
def test_a_taken_port_is_named_and_coll_cfg_overrides_it(client):
    (port,) = free_ports(1)  # Both workers are on this host, so one takes it from the other.
    with dask.config.set({"boost.worker-port": port}):
        with pytest.raises(TrainingError, match=f"cannot listen on port {port}.*in use"):
            dask_boost.train(client, {}, matrix(client))
        config = Config(worker_port=lambda: 0, tracker_host_ip="127.0.0.2", tracker_port=port)
        out = dask_boost.train(client, {}, matrix(client), 5, coll_cfg=config)
    assert_same_model(out["booster"], oracle(X, Y), X)


@pytest.mark.parametrize("setting", ["high", "9:8", 0, 70_000, [9092]])
def test_a_setting_that_is_no_port_is_refused(client, setting):
    refused = pytest.raises(ValueError, match=r"boost\.worker-port")
    with dask.config.set({"boost.worker-port": setting}), refused:
        dask_boost.train(client, {}, matrix(client))


def test_ipv6(new_cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with new_cluster(n_workers=2, host="[::1]") as client:
        out = dask_boost.train(client, {}, matrix(client), 5, max_restarts=0)
    assert_same_model(out["booster"], oracle(X, Y), X)
