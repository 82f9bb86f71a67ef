from multiprocessing import forkserver

import dask
import pytest

from tests.recovery.faults import refill
from tests.support import start_cluster, wait_until_clean

SETTINGS = {
    "distributed.worker.multiprocessing-method": "forkserver",
    # Dask would close a Nanny whose worker happens to be down again 15 s after an earlier loss.
    "distributed.deploy.lost-worker-timeout": "1 hour",
}


@pytest.fixture(scope="package")
def forked_client():
    """Its workers are forked with everything imported, so a replacement comes at once."""
    forkserver.set_forkserver_preload(["dask_boost", "distributed.nanny", "pytest"])
    forkserver.ensure_running()
    with (
        dask.config.set(SETTINGS),
        start_cluster(n_workers=2, memory_limit="1GiB") as client,
    ):
        yield client


@pytest.fixture
def mortal(forked_client):
    """A client of two workers that a test may kill. It must leave nothing on those that remain."""
    refill(forked_client, 2)
    with forked_client.as_current():
        yield forked_client
    wait_until_clean(forked_client)
