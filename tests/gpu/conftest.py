import contextlib

import dask
import pytest
from distributed import Client

from tests.support import START_METHOD, wait_until_clean


@contextlib.contextmanager
def cuda_cluster(**options):
    from dask_cuda import LocalCUDACluster

    with (
        dask.config.set({START_METHOD: "spawn"}),  # Each worker must start CUDA for itself.
        LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="package")
def shared_gpus():
    with cuda_cluster() as client:
        yield client


@pytest.fixture
def gpus(shared_gpus):
    """A client of a worker for each GPU. A test must leave nothing on them."""
    with shared_gpus.as_current():
        yield shared_gpus
    wait_until_clean(shared_gpus)
