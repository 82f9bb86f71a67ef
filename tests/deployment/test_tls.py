"""On a TLS cluster, the links between ranks are encrypted and authenticated."""

import ctypes
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import Security

import dask_boost
from dask_boost import DaskQuantileDMatrix, TrainingError
from tests.recovery.faults import NO_REPLACEMENT, Trap, in_rank_order, kill
from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    oracle,
    wait_until,
    wait_until_clean,
)

X, Y = coarse_data()
TLS = {"security": True, "protocol": "tls"}
_CLONE_NEWNET = 0x40000000


def absolute_error(predictions, dtrain):
    return "error", float(abs(predictions - dtrain.get_label()).mean())


def train(client, rounds=5, **options):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    evals = [(dtrain, "train")]
    options |= {"evals": evals, "custom_metric": absolute_error, "verbose_eval": False}
    return dask_boost.train(client, {}, dtrain, rounds, **options)


@pytest.mark.parametrize("processes", [True, False])
def test_the_model_is_that_of_one_process(new_cluster, processes):
    with new_cluster(n_workers=4, processes=processes, **TLS) as client:
        out = train(client, max_restarts=0)
        wait_until_clean(client)
    assert len(out["report"].plan.workers) == 4
    assert_same_model(out["booster"], oracle(X, Y), X)


@pytest.mark.faults
@pytest.mark.parametrize(("protocol", "is_readable"), [("tcp", True), ("tls", False)])
def test_a_capture_shows_no_label(new_cluster, tmp_path, protocol, is_readable):
    """The workers are threads, which stay in the network namespace that they start from."""

    def capture():
        if ctypes.CDLL(None).unshare(_CLONE_NEWNET) or not shutil.which("tcpdump"):
            pytest.skip("needs root and tcpdump")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        options = TLS if protocol == "tls" else {"protocol": "tcp"}
        command = f"tcpdump -Z root -i lo -B 65536 --immediate-mode -U -w {path}".split()
        with new_cluster(n_workers=2, processes=False, **options) as client:
            dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
            dask_boost.train(client, {}, dtrain, 1)  # From here on, only ranks send labels.
            with subprocess.Popen(command, stderr=subprocess.PIPE) as dump:
                dump.stderr.readline()
                evals = [(dtrain, "train")]
                dask_boost.train(client, {}, dtrain, 2, evals=evals, custom_metric=absolute_error)
                wait_until(lambda: path.stat().st_size > 500_000)  # Most of the histograms
                dump.send_signal(signal.SIGINT)

    path = tmp_path / "capture"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(capture).result()
    captured = path.read_bytes()
    assert any(run.tobytes() in captured for run in np.split(Y, 750)) == is_readable


@pytest.mark.faults
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_with_a_certificate_of_another_authority_is_refused(new_cluster, rank):
    def swap_certificate(dask_worker):
        own, foreign = dask_worker.security, Security.temporary()
        dask_worker.security = Security(
            tls_ca_file=own.tls_ca_file,
            tls_worker_cert=foreign.tls_worker_cert,
            tls_worker_key=foreign.tls_worker_key,
        )

    with new_cluster(n_workers=2, **TLS) as client:
        client.run(swap_certificate, workers=[in_rank_order(client)[rank]])
        with pytest.raises(TrainingError, match=r"TLS failed.*certificate") as caught:
            train(client, max_restarts=0)
    assert caught.value.booster is None


@pytest.mark.faults
def test_survivors_of_a_kill_go_on(new_cluster, tmp_path):
    with new_cluster(n_workers=3, **TLS) as client, dask.config.set(NO_REPLACEMENT):
        trap = Trap(client, tmp_path, "boosting", 1)
        survivors = set(client.nthreads()) - {trap.address}
        out = trap.train(kill, {}, DaskQuantileDMatrix(client, chunked(X), chunked(Y)), 12)
        assert survivors <= set(client.nthreads())
        wait_until_clean(client)
    assert len(out["report"].recoveries) == 1
    assert_same_model(out["booster"], oracle(X, Y, rounds=12), X)
