"""The real GPU packages, as far as they go without a card. ``make test-cuda`` installs them."""

import importlib.util
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import dask_boost
from dask_boost import DaskQuantileDMatrix, DeviceError
from tests.support import assert_same_model, chunked, coarse_data, fit, oracle

ROOT = Path(__file__).parents[2]
X, Y = coarse_data()
pytestmark = pytest.mark.cuda_packages


def stand_in(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed.protocol.cupy", None)  # So that it is undone.
    spec = importlib.util.spec_from_file_location(name, ROOT / "tests/gpu/stand_ins" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def parameters(function):
    """Cython's functions may have their signature only in the first line of the docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.search(r"\((.*)\)", function.__doc__)[1]
        return [own.partition("=")[0].split()[-1] for own in listed.split(",") if own]


def assert_like(fake, real):
    for name, value in vars(fake).items():
        theirs = getattr(real, name)
        if isinstance(value, SimpleNamespace):
            assert_like(value, theirs)
        elif inspect.isfunction(value):
            assert parameters(value) == parameters(theirs), name


def test_the_stand_ins_have_the_real_names_and_arguments(monkeypatch):
    import cupy
    import pynvml
    from cupyx.scipy import sparse

    fake = stand_in("cupy", monkeypatch)
    assert_like(fake.cuda, cupy.cuda)
    assert all(hasattr(cupy.ndarray, name) for name in [*fake._METHODS, "get", "device", "T"])
    assert "order" in parameters(cupy.ndarray.get)
    used = set(re.findall(r"\bcupy\.(\w+)\(", (ROOT / "dask_boost/_blocks/gpu.py").read_text()))
    assert {"asarray", "sort"} <= used <= set(dir(cupy))
    assert all(hasattr(sparse.coo_matrix, name) for name in ("get", "tocsr", "shape"))
    for name, value in vars(stand_in("pynvml", monkeypatch)).items():
        if name.lower().startswith("nvml"):
            theirs = getattr(pynvml, name)
            assert not inspect.isfunction(value) or len(parameters(value)) == len(
                parameters(theirs)
            )


def test_what_is_read_of_dask_cudas_workers():
    from dask_cuda import LocalCUDACluster
    from dask_cuda.device_host_file import DeviceHostFile
    from dask_cuda.plugins import RMMSetup

    assert "device_memory_limit" in parameters(LocalCUDACluster)
    assert "self.initial_pool_size" in inspect.getsource(RMMSetup)
    assert re.search(
        r"self\.device_buffer = Buffer\(.*self\.device = ", inspect.getsource(DeviceHostFile), re.S
    )


def test_the_arguments_that_cudf_is_given():
    if not importlib.util.find_spec("cudf"):
        pytest.skip("the image has no cuDF")
    import cudf
    import dask_cudf  # noqa: F401

    assert {"index", "name", "nan_as_null"} <= set(parameters(cudf.Series.__init__))
    assert {"index", "columns", "nan_as_null"} <= set(parameters(cudf.DataFrame.__init__))
    assert "na_value" in parameters(cudf.DataFrame.to_cupy)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="the worker would start")
def test_the_compose_files_worker_gets_as_far_as_the_driver(tmp_path):
    service = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["gpu-worker"]
    line = service["command"].replace("scheduler", "127.0.0.1").replace("/spill", str(tmp_path))
    result = subprocess.run(
        [sys.executable, "-m", *shlex.split(line)], capture_output=True, text=True
    )
    assert "NVML" in result.stderr.splitlines()[-1]
    assert "dask_cuda/cuda_worker.py" in result.stderr


def test_a_fit_on_cpus_under_the_dask_that_dask_cuda_pins(new_cluster):
    with new_cluster(2, spawn=True) as client:
        client.run(lambda: __import__("dask_cuda").__name__)
        assert_same_model(fit(client, chunked(X), chunked(Y), {"device": "cpu"}), oracle(X, Y), X)
        if not Path("/dev/nvidiactl").exists():
            dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
            with pytest.raises(DeviceError, match="driver does not answer"):
                dask_boost.train(client, {"device": "cuda"}, dtrain)
