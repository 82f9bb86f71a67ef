"""Which fit gets which workers, and when."""

import itertools
import random
from types import SimpleNamespace

import pytest
from distributed import Status

from dask_boost._planning.choice import Choice
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.leases import Claim, Demand, ShardsName
from dask_boost._scheduler.lease import Lease
from dask_boost._scheduler.queue import LeaseQueue
from tests.one_loop import lease_request


class Cluster:
    def __init__(self, *threads):
        self.workers = [
            WorkerResources(f"tcp://{n}", str(n), "host", count, 2**30)
            for n, count in enumerate(threads)
        ]
        idle = {"status": Status.running, "processing": (), "long_running": (), "nthreads": 1}
        self.states = {w.address: SimpleNamespace(name=w.name, **idle) for w in self.workers}
        self.queue = LeaseQueue(
            lambda lease: [worker for worker in self.workers if lease.claim.covers(worker.name)],
            self.states,
        )

    def ask(self, fit, demand, names=None, matrix=None):
        request = lease_request(SimpleNamespace(id="client"), fit, names, matrix)
        self.queue[fit] = Lease(request, demand, is_probed=True)
        self.queue.grant()

    def boost(self, fit):
        lease = self.queue[fit]
        ranks = [worker for worker in self.workers if lease.holds(worker.name)]
        lease.latest_ranks = [worker.address for worker in ranks]
        if lease.demand.shards:
            self.queue.record_group(lease)
        lease.grant(Claim.of_workers(ranks, frozenset()))
        self.queue.grant()

    def release(self, fit):
        del self.queue[fit]
        self.queue.grant()

    def held(self):
        return {
            fit: "".join(worker.name for worker in self.workers if lease.holds(worker.name))
            for fit, lease in self.queue.items()
        }


def test_a_matrix_is_one_fits_until_that_boosts():
    cluster = Cluster(1, 1, 1)
    for fit in "ab":
        cluster.ask(fit, Demand(1), matrix="x")
    cluster.ask("c", Demand(1), matrix="y")
    assert cluster.held() == {"a": "0", "b": "", "c": "2"}
    assert cluster.queue.wait_of(cluster.queue["b"]).wanted == "its matrix"
    cluster.boost("a")
    assert cluster.held() == {"a": "0", "b": "1", "c": "2"}


def test_free_workers_are_kept_for_a_large_fit_but_no_more_than_it_needs():
    cluster = Cluster(1, 1, 1, 1)
    for fit, count in {"a": 1, "b": 1, "c": 1, "large": 3, "small": 1}.items():
        cluster.ask(fit, Demand(count))
    cluster.release("a")
    assert cluster.held() == {"b": "1", "c": "2", "large": "", "small": ""}
    cluster.release("b")
    assert cluster.held() == {"c": "2", "large": "013", "small": ""}


def test_a_fit_gets_the_workers_that_hold_its_shards_and_spares_those_of_others():
    cluster = Cluster(*[1] * 6)

    def run(rows, count):
        cluster.ask("fit", Demand(count, shards=ShardsName("matrix", rows)))
        cluster.boost("fit")
        workers = cluster.held()["fit"]
        cluster.release("fit")
        return workers

    fits = [("all", 1), ("subset", 2), ("other", 1), ("subset", 2), ("all", 1), ("other", 1)]
    assert list(itertools.starmap(run, fits)) == ["0", "12", "3", "12", "0", "3"]


def test_a_far_smaller_worker_stands_in_only_for_a_number_that_was_given():
    cluster = Cluster(8, 4, 1)
    like = cluster.workers[:1]
    for fit in "abc":
        cluster.ask(fit, Demand.for_choice(Choice(like, 3, ""), None))
    cluster.ask("given", Demand.for_choice(Choice(like, 3, "", is_given=True), None))
    assert cluster.held() == {"a": "0", "b": "1", "c": "", "given": "2"}


def test_a_fit_that_lacks_workers_leaves_its_matrix_to_others():
    cluster = Cluster(1, 1)
    cluster.ask("long", Demand(), "0", "x")
    cluster.boost("long")
    cluster.ask("behind", Demand(), "0", "x")
    cluster.ask("beside", Demand(), "1", "x")
    assert cluster.held() == {"long": "0", "behind": "", "beside": "1"}


def test_paused_and_occupied_workers_are_taken_last():
    cluster = Cluster(1, 1, 1)
    paused, occupied, _ = cluster.states.values()
    paused.status, occupied.processing = Status.paused, ["a task"]
    for fit in "abc":
        cluster.ask(fit, Demand(1))
    assert cluster.held() == {"a": "2", "b": "1", "c": "0"}


def test_reading_takes_all_that_are_free_once_half_are():
    cluster = Cluster(*[1] * 6)
    cluster.ask("a", Demand(2))
    cluster.ask("b", Demand(2))
    cluster.ask("reading", Demand(enough=100, enough_share=0.5))
    assert cluster.held()["reading"] == ""
    cluster.release("a")
    assert cluster.held()["reading"] == "0145"


@pytest.mark.parametrize("seed", range(40))
def test_no_worker_is_shared_and_no_fit_starves(seed):
    """A small fit arrives at each step, so there is never a lull for a large one to use."""
    rng, cluster, arrivals = random.Random(seed), Cluster(2, 2, 1, 1, 1), {}
    for step in range(300):
        names = rng.choice([None, None, None, "01", "123"])
        demand = Demand(rng.choice([1, 1, 1, 1, 2, 4, None]))
        if len(cluster.queue) < 12:
            cluster.ask(str(step), demand, names, rng.choice("xyz"))
            arrivals[str(step)] = step
        granted = cluster.queue.granted
        assert granted
        assert not any(a.held.conflict_with(b.held) for a, b in itertools.combinations(granted, 2))
        for lease in granted:
            suitable = [worker for worker in cluster.workers if lease.claim.covers(worker.name)]
            held = cluster.held()[lease.request.fit_id]
            assert len(held) == min(lease.demand.most or len(suitable), len(suitable))
            assert all(map(lease.claim.covers, held))
        oldest = min(granted, key=lambda lease: lease.since)
        (cluster.boost if oldest.held.matrices else cluster.release)(oldest.request.fit_id)
        assert all(step - arrivals[fit] < 60 for fit in cluster.queue)
