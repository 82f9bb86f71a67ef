"""What can be run of the GPU paths with no GPU. It says nothing of XGBoost's CUDA code."""

import importlib.util
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest
import xgboost
from distributed import get_worker

import dask_boost
from dask_boost import BudgetError, DaskQuantileDMatrix, DeviceError
from dask_boost._blocks import gpu
from dask_boost._collective import communicator
from dask_boost._config import xgboost_config
from dask_boost._worker import device
from dask_boost._worker import probe as gpu_probe
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.threads import parallel_map
from tests.support import Tally, chunked, coarse_data, counted, oracle

STAND_INS = Path(__file__).parent / "stand_ins"
X, Y = coarse_data()
needs_no_gpu = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="there is a real GPU")


@needs_no_gpu
@pytest.mark.faults
@pytest.mark.timeout(600)
def test_the_gpu_tests():
    command = [sys.executable, "-m", "pytest", "-qx", "-m", "gpu", "-p", "no:cacheprovider"]
    path = os.pathsep.join([str(STAND_INS), os.environ.get("PYTHONPATH", "")])
    settings = {"PYTHONPATH": path, "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
    result = subprocess.run(
        [*command, STAND_INS.parent, STAND_INS.parents[1] / "test_examples.py"],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def stand_in(monkeypatch, name):
    spec = importlib.util.spec_from_file_location(name, STAND_INS / f"{name}.py")
    monkeypatch.setitem(sys.modules, "distributed.protocol.cupy", None)  # So that it is undone.
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.fixture
def probe(monkeypatch):
    nvml = stand_in(monkeypatch, "pynvml")

    def look(cards, setting, order="FASTEST_FIRST", has_driver=True):
        nvml.CARDS, nvml.HAS_DRIVER = cards, has_driver
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting or "")
        if setting is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        gpus, obstacle = gpu_probe._look()
        return obstacle or [gpu.uuid.replace("abc", "") for gpu in gpus]

    return look


THREE, SLICED, MIXED = [("T4", 0)] * 3, [("A100", 2), ("A100", 0)], [("T4", 0), ("A100", 0)]


@pytest.mark.parametrize(
    ("cards", "setting", "expected"),
    [
        (THREE, None, ["GPU-0", "GPU-1", "GPU-2"]),
        (THREE, "1,2,0", ["GPU-1", "GPU-2", "GPU-0"]),
        (THREE, "2, 0", ["GPU-2", "GPU-0"]),
        (THREE, "1,-1,0", ["GPU-1"]),
        (THREE, "1,7,0", ["GPU-1"]),
        (THREE, "GPU-2abc,GPU-0a", ["GPU-2", "GPU-0"]),
        (MIXED, "GPU-1abc", ["GPU-1"]),
        (SLICED, "MIG-0abc-1abc,MIG-0abc-0abc", ["MIG-0-1"]),
        (SLICED, "0", ["MIG-0-0"]),
        (SLICED, "1", ["GPU-1"]),
        ([(None, 0), ("T4", 0)], "GPU-1abc", ["GPU-1"]),
        ([(None, 0), ("T4", 0)], "0", ["GPU-1"]),
        *(
            (THREE, none, "there is no GPU with")
            for none in ("", "-1", "NoDevFiles", "0,0", "GPU-")
        ),
        ([], None, "there is no GPU"),
        (MIXED, "1", "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_the_probe(probe, cards, setting, expected):
    found = probe(cards, setting)
    assert expected in found if isinstance(expected, str) else found == expected


def test_the_probe_with_an_order_and_with_no_driver(probe):
    assert probe(MIXED, "1", order="PCI_BUS_ID") == ["GPU-1"]
    assert "Driver Not Loaded" in probe(THREE, None, has_driver=False)


@needs_no_gpu
def test_a_gpu_that_xgboost_cannot_use_is_refused_before_reading(new_cluster, tmp_path):
    """NVML shows GPUs and CUDA finds none, as with too old a driver. XGBoost is the real one."""
    reads = Tally(tmp_path)
    with new_cluster(1) as client:
        client.run(lambda: sys.path.append(str(STAND_INS)))
        dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y))
        with pytest.raises(DeviceError, match="given cuda:1 on worker 0, and took cpu"):
            dask_boost.train(client, {"device": "gpu:1"}, dtrain)
        assert not reads.items()
        with pytest.raises(DeviceError, match="took cpu"):
            client.compute(dask_boost.predict(client, oracle(X, Y), dtrain, device="cuda")).result()
        assert dask_boost.plan(client, {}, dtrain).workers[0].device == "cpu"


def test_devices_that_a_cpu_cluster_lacks(client, tmp_path):
    reads = Tally(tmp_path)
    dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y))
    for params, message in [
        ({"device": "sycl:cpu"}, "cannot use sycl:cpu"),
        ({"device": "tpu"}, "Choose 'cpu'"),
        ({"device": "cpu", "updater": "grow_gpu_hist"}, "name different devices"),
    ]:
        with pytest.raises(DeviceError, match=message):
            dask_boost.train(client, params, dtrain)
    assert not reads.items()
    with pytest.raises(DeviceError, match="cannot use sycl"):
        dask_boost.predict(client, oracle(X, Y), chunked(X), device="sycl").compute(
            scheduler=client
        )
    with pytest.raises(DeviceError, match="approx_contribs only on CPUs"):
        dask_boost.predict(client, oracle(X, Y), chunked(X), approx_contribs=True, device="cuda")


@needs_no_gpu
def test_data_in_memory_on_a_gpu_asks_for_one(client, monkeypatch):
    with pytest.raises(DeviceError, match="no worker has it"):
        dask_boost.DaskXGBRegressor().fit(stand_in(monkeypatch, "cupy").asarray(X), Y)


@needs_no_gpu
def test_an_estimator_from_gpus_predicts_on_cpus_and_imports_nothing_for_them(client):
    model = dask_boost.DaskXGBRegressor(n_estimators=2).fit(X, Y)
    model.set_params(tree_method="gpu_hist", device="cuda")
    with pytest.raises(DeviceError, match="device='cpu'"):
        model.predict(chunked(X))
    assert (model.predict(chunked(X), device="cpu").compute() == model.predict(X)).all()
    with pytest.raises(DeviceError, match="on the client, and took cpu"):
        model.predict(X, device="cuda")
    assert not {"cupy", "cudf", "dask_cuda"} & sys.modules.keys()


def test_what_cupy_raises_gets_a_remedy(monkeypatch):
    def too_old(device):
        raise RuntimeError("cudaErrorInsufficientDriver")

    cupy = stand_in(monkeypatch, "cupy")
    full = type("OutOfMemoryError", (MemoryError,), {"__module__": "cupy.cuda.memory"})
    with (
        pytest.raises(BudgetError, match="GPU of worker 3"),
        device.working_on("cuda:0", "worker 3"),
    ):
        raise full
    with pytest.raises(BudgetError), device.working_on("cuda:0", "worker 3"):
        raise MemoryError("std::bad_alloc: out_of_memory: CUDA error")
    with pytest.raises(BudgetError), device.first_use("cuda:0", "worker 3"):
        raise xgboost.core.XGBoostError("common.cu: 16: cudaErrorMemoryAllocation: out of memory")
    monkeypatch.setattr(cupy.runtime, "setDevice", too_old)
    with pytest.raises(DeviceError, match=r"cuda:0 on worker 3: cudaErrorInsufficientDriver\. "):
        device.working_on("cuda:0", "worker 3").__enter__()


def test_a_thread_takes_no_memory_of_a_gpu_that_it_has_not_used(monkeypatch):
    cupy = stand_in(monkeypatch, "cupy")
    with device.working_on("cuda:1", "worker 3"):
        gpu.to_device_of(gpu.upload(X), Y)
        assert outside_communicator(cupy.runtime.getDevice) == 1
        assert list(parallel_map(lambda _: cupy.runtime.getDevice(), range(2), 2)) == [1, 1]
    gpu.free_bytes("cuda:1")
    assert cupy.contexts == {1}
    with gpu.using("cuda:2"):
        assert cupy.runtime.getDevice() == 2
    assert cupy.runtime.getDevice() == 1


def test_the_async_pool_is_set_up_on_gpus_only_and_its_unused_part_is_free(monkeypatch):
    cupy, given = stand_in(monkeypatch, "cupy"), []
    with dask.config.set({"boost.gpu.async-pool": True}):
        settings = xgboost_config()
    with device.configured(settings, "cpu"):
        assert "allocator" not in cupy.pool
    monkeypatch.setattr(xgboost, "config_context", lambda **own: nullcontext(given.append(own)))
    with device.configured(settings, "cuda:0"):
        assert given[0]["use_cuda_async_pool"]
    assert (cupy.pool["threshold"], cupy.pool["allocator"]) == (cupy.FREE_BYTES, "from the pool")
    cupy.pool.update(reserved=700, used=200)
    assert gpu.free_bytes("cuda:0") == cupy.FREE_BYTES - 200


def test_a_cupy_without_nvrtc_fails_when_the_device_is_tried(monkeypatch):
    def isnan(values):
        raise RuntimeError("CuPy failed to load libnvrtc.so.13")

    stand_in(monkeypatch, "cupy").isnan = isnan
    monkeypatch.setattr(device, "check_device_used", lambda *arguments: None)
    with pytest.raises(DeviceError, match=r"kernel on worker 3: .*libnvrtc.*cupy-cuda13x\[ctk\]"):
        device.try_device("cuda:0", "worker 3")


def test_an_xgboost_without_cuda(client):
    def obstacle():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": False})
            return gpu_probe.probe_cuda(get_worker()).obstacle

    assert "built without CUDA" in client.submit(obstacle).result()


def test_nccl_follows_dask_unless_told_otherwise_and_its_errors_get_a_hint(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    communicator.use_dask_interface_for_nccl("tcp://127.0.0.1:1")
    assert os.environ == {"NCCL_SOCKET_IFNAME": "=lo"}
    os.environ["NCCL_SOCKET_IFNAME"] = "ib0"
    communicator.use_dask_interface_for_nccl("tcp://127.0.0.1:1")
    error = Exception(
        "[1]: \n- [nccl_stub.cc:39]: NCCL failure: unhandled system error.\nStack trace"
    )
    message = str(communicator.nccl_failure(error, "3"))
    assert "worker 3, with NCCL_SOCKET_IFNAME=ib0: NCCL failure: unhandled system error." in message


def test_gpus_of_several_hosts_are_refused_under_tls_unless_that_is_accepted():
    def check(*addresses):
        communicator.check_nccl_is_private([SimpleNamespace(address=a, gpu="0") for a in addresses])

    check("tcp://10.0.0.1:1", "tcp://10.0.0.2:1")
    check("tls://10.0.0.1:1", "tls://10.0.0.1:2")
    with pytest.raises(DeviceError, match=r"NCCL.*boost\.gpu\.allow-unencrypted"):
        check("tls://10.0.0.1:1", "tls://10.0.0.2:1")
    with dask.config.set({"boost.gpu.allow-unencrypted": True}):
        check("tls://10.0.0.1:1", "tls://10.0.0.2:1")
