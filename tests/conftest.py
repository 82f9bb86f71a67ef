import pytest

from tests.support import start_cluster, wait_until_clean


@pytest.fixture(scope="session")
def shared_client():
    """Room for workers that the tests grow, yet little enough that pages on disk are small."""
    with start_cluster(n_workers=2, memory_limit="1300MiB") as client:
        yield client


@pytest.fixture
def client(shared_client):
    """Two worker processes of one thread. A test must leave nothing on them."""
    workers = set(shared_client.nthreads())
    with shared_client.as_current():
        yield shared_client
    wait_until_clean(shared_client)
    assert set(shared_client.nthreads()) == workers, "a worker was restarted"
