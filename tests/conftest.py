"""The tiers, and the clusters that tests share."""

import gc
import os
from multiprocessing import forkserver

import dask
import pytest
import threadpoolctl

from tests.recovery.faults import refill
from tests.support import START_METHOD, start_cluster, wait_until_clean

QUIET = {
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.worker.profile.enabled": False,
}
"""Dask's diagnostics of itself would take a fifth of a core for each idle cluster."""


def pytest_addoption(parser):
    parser.addoption(
        "--worker-processes", action="store_true", help="also for the tests marked in_process"
    )


def pytest_configure():
    # Tests run side by side. In a child process, OpenMP would spin on cores that others need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # Clients of the mock S3 must neither look for real credentials, nor use a proxy.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # Fits as small as the tests' would take one worker, and prove nothing about several ranks.
    os.environ["DASK_BOOST__USE_ALL_WORKERS"] = "True"
    dask.config.set({"boost.use-all-workers": True})


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    """A test that is not marked with a tier gets one from the fixtures that it uses."""
    for item in items:
        if any(map(item.get_closest_marker, ("pure", "cluster", "faults", "gpu", "cuda_packages"))):
            continue
        if "mortal" in item.fixturenames:
            item.add_marker("faults")
        elif {"new_cluster", "client"} & set(item.fixturenames):
            item.add_marker("cluster")
        else:
            item.add_marker("pure")


def pytest_runtest_setup():
    # Most tests end with a collection, which need scan only what the test made.
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    # The oracle's threads would spin while they wait for a core that a worker has.
    threadpoolctl.threadpool_limits(1)


@pytest.fixture
def choosing():
    """The default, under which a fit takes only the workers that make it quicker."""
    with dask.config.set({"boost.use-all-workers": False}):
        yield


@pytest.fixture(scope="session")
def new_cluster():
    """``start_cluster``, with workers that are forked with everything imported."""
    # A Nanny sets these for its worker, but libraries read them only as they load.
    variables = dask.config.get("distributed.nanny.pre-spawn-environ")
    os.environ.update({name: str(value) for name, value in variables.items()})
    forkserver.set_forkserver_preload(["tests.preloaded"])
    forkserver.ensure_running()
    with dask.config.set(QUIET | {START_METHOD: "forkserver"}):
        yield start_cluster


@pytest.fixture(scope="session")
def shared_client(new_cluster):
    """Room for workers that the tests grow, yet little enough that pages on disk are small."""
    with new_cluster(n_workers=2, memory_limit="1300MiB") as client:
        yield client


@pytest.fixture(scope="module")
def shared_in_process():
    # A client that the worker starts sets "scheduler" for the whole process.
    with (
        dask.config.set(QUIET, scheduler=None),
        start_cluster(1, processes=False, host=None) as client,
    ):
        yield client


@pytest.fixture
def client(request):
    """Two worker processes of one thread. A test must leave nothing on them.

    A test that is marked ``in_process`` gets one worker in this process, which takes half the time.
    """
    marker = request.node.get_closest_marker("in_process")
    is_in_process = marker and all(marker.args) and not request.config.option.worker_processes
    shared = request.getfixturevalue("shared_in_process" if is_in_process else "shared_client")
    workers = set(shared.nthreads())
    with shared.as_current():
        yield shared
    wait_until_clean(shared)
    assert set(shared.nthreads()) == workers, "a worker was restarted"


@pytest.fixture(scope="module")
def shared_mortal(new_cluster):
    """Few modules use it, and even an idle cluster takes CPU time from the others."""
    with new_cluster(n_workers=2, memory_limit="1GiB") as client:
        yield client
        # Dask fails to close a cluster while a worker that was retired is still on its way out.
        for nanny in list(client.cluster._created):
            client.cluster.sync(nanny.close)


@pytest.fixture
def mortal(shared_mortal):
    """A client of two workers that a test may kill. It must leave nothing on those that remain."""
    # Dask would close a Nanny whose worker happens to be down again 15 s after an earlier loss.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1 hour"}):
        refill(shared_mortal, 2)
        with shared_mortal.as_current():
            yield shared_mortal
        wait_until_clean(shared_mortal)
