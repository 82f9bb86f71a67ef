"""``coll_cfg``, and TLS."""

import socket
import warnings

import pytest
from distributed import get_client
from xgboost.collective import Config

import dask_boost
from dask_boost import DaskQuantileDMatrix, TrainingError
from tests.recovery.faults import At
from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    fit,
    free_port,
    oracle,
    xgboost_ports,
)

X, Y = coarse_data()
has_worker_port = pytest.mark.skipif(not hasattr(Config, "worker_port"), reason="XGBoost 3.2")


def train(client, config, **options):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    return dask_boost.train(client, {}, dtrain, 5, coll_cfg=config, **options)["booster"]


def test_the_tracker_listens_where_it_is_told(client, tmp_path):
    port = free_port()

    def check():
        assert ("127.0.0.2", port) in get_client().run_on_scheduler(xgboost_ports)

    config = Config(tracker_host_ip="127.0.0.2", tracker_port=port)
    booster = train(client, config, callbacks=[At(tmp_path, [1], 0, check)])
    assert (tmp_path / "at-1").exists()
    assert_same_model(booster, oracle(X, Y), X)


@pytest.mark.faults
def test_a_fixed_port_serves_one_fit_after_another(client):
    config = Config(tracker_port=free_port())
    assert train(client, config).save_raw() == train(client, config).save_raw()


def test_a_taken_tracker_port_is_named(client):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(TrainingError, match=f"cannot listen on 127.0.0.1:{port}.*in use"):
            train(client, Config(tracker_port=port))


@has_worker_port
def test_a_taken_worker_port_is_named(client):
    port = free_port()  # Both workers are on this host, so one takes it from the other.
    with pytest.raises(TrainingError, match=f"cannot listen on port {port}"):
        train(client, Config(worker_port=port))


def test_a_tls_cluster_warns_once(new_cluster):
    with (
        new_cluster(n_workers=2, processes=False, security=True, protocol="tls") as client,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_model(fit(client, chunked(X), chunked(Y)), oracle(X, Y), X)
    (warning,) = [warning for warning in caught if "TLS" in str(warning.message)]
    assert warning.filename.endswith("support.py")
