"""Three hosts, two networks, a firewall and a scheduler behind a proxy."""

import subprocess
import time

import dask
import pytest
from xgboost.collective import Config

import dask_boost
from dask_boost import DaskQuantileDMatrix, TrainingError
from dask_boost._prediction.request import cluster_workers
from tests.deployment.hosts import Hosts
from tests.recovery.faults import IMPATIENT, NO_REPLACEMENT, Trap
from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    oracle,
    wait_until,
    wait_until_clean,
)

pytestmark = pytest.mark.faults

X, Y = coarse_data()
EXPECTED = oracle(X, Y, rounds=12)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Hosts(3, tmp_path_factory.mktemp("hosts")) as hosts:
        try:
            hosts.connect()
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs root, iproute2 and nftables: {error}")
        hosts.start()
        yield hosts


@pytest.fixture
def hosts(network):
    network.revive()
    cluster_workers(network.client)  # Importing us may outlast the impatience that follows.
    with dask.config.set(IMPATIENT | NO_REPLACEMENT):
        yield network
    wait_until_clean(network.client)


def matrix(hosts):
    return DaskQuantileDMatrix(hosts.client, chunked(X), chunked(Y))


def test_training(hosts):
    out = dask_boost.train(hosts.client, {}, matrix(hosts), 12, max_restarts=0)
    assert {hosts.host_of(worker.address) for worker in out["report"].plan.workers} == {1, 2, 3}
    assert_same_model(out["booster"], EXPECTED, X)


@pytest.mark.skipif(not hasattr(Config, "worker_port"), reason="XGBoost 3.2")
def test_behind_a_firewall_every_call_uses_the_open_port(hosts):
    for host in hosts.numbers:
        hosts.open_only(host, 9092)
    with pytest.raises(TrainingError, match=r"cannot reach .* at 198\.18\.2\..*boost.worker-port"):
        dask_boost.train(hosts.client, {}, matrix(hosts))
    with dask.config.set({"boost.worker-port": 9092}), matrix(hosts) as dtrain:
        for _ in range(2):
            out = dask_boost.train(hosts.client, {}, dtrain, 12, max_restarts=0)
        assert dask_boost.evaluate(hosts.client, out, dtrain)["rmse"] < Y.std()
        assert len(dask_boost.cv(hosts.client, {}, dtrain, 2, max_restarts=0)) == 2
    assert_same_model(out["booster"], EXPECTED, X)


def test_a_newcomer_behind_a_firewall_is_left_out(hosts, tmp_path, caplog):
    def join(trap):
        hosts.revive()
        hosts.open_only(3)
        wait_until(lambda: len(cluster_workers(hosts.client)) == 3)
        time.sleep(1)  # For the client to poll.

    hosts.retire(3)
    trap = Trap(hosts.client, tmp_path, "loading")
    # The newcomer is silent while it imports what a task of the loading needs.
    with dask.config.set({"boost.worker-timeout": "8s"}):
        out = trap.train(join, {}, matrix(hosts), 12, max_restarts=0)
    assert "The fit leaves out what has joined: 3." in caplog.text
    assert {hosts.host_of(worker.address) for worker in out["report"].plan.workers} == {1, 2}
    assert_same_model(out["booster"], EXPECTED, X)


def test_a_link_between_workers_that_is_cut_for_a_while(hosts, tmp_path, caplog):
    def cut(trap):
        hosts.cut_from_peers(hosts.host_of(trap.address))
        trap.release()
        wait_until(lambda: "Restart 1" in caplog.text)
        hosts.mend(hosts.host_of(trap.address))

    out = Trap(hosts.client, tmp_path, "boosting", 1).train(cut, {}, matrix(hosts), 12)
    assert len(out["report"].plan.workers) == 3
    assert out["report"].recoveries
    assert_same_model(out["booster"], EXPECTED, X)


def test_a_link_between_workers_that_stays_cut(hosts, tmp_path):
    trap = Trap(hosts.client, tmp_path, "boosting", 1)
    host = hosts.host_of(trap.address)
    with pytest.raises(
        TrainingError, match=r"cannot reach XGBoost's .* at 198\.18\.2\.\d:\d+"
    ) as caught:
        trap.train(lambda _: hosts.cut_from_peers(host), {}, matrix(hosts), 12, max_restarts=1)
    assert caught.value.booster.num_boosted_rounds() >= 1
    hosts.mend(host)
    assert_same_model(dask_boost.train(hosts.client, {}, matrix(hosts), 12)["booster"], EXPECTED, X)


@pytest.mark.parametrize(
    ("fault", "phase", "number"),
    [
        (Hosts.kill, "joining", 1),
        (Hosts.kill, "joining", 0),
        (Hosts.kill, "loading", 2),
        (Hosts.isolate, "boosting", 2),
        (Hosts.kill, "boosting", 0),
    ],
)
def test_a_host_that_vanishes_takes_no_other_along(hosts, tmp_path, fault, phase, number):
    trap = Trap(hosts.client, tmp_path, phase, number)
    host, others = hosts.host_of(trap.address), set(hosts.client.nthreads()) - {trap.address}
    dtrain = DaskQuantileDMatrix(hosts.client, chunked(X, 100), chunked(Y, 100))
    out = trap.train(lambda _: fault(hosts, host), {}, dtrain, 12)
    assert {worker.address for worker in out["report"].plan.workers} == others
    assert "was silent" in out["report"].recoveries[0].cause
    assert_same_model(out["booster"], EXPECTED, X)
