"""The cost model, against what was measured on 50 columns, and the choices that follow from it."""

import random
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from dask_boost._config import Network
from dask_boost._planning import choice
from dask_boost._planning.budget import Budget
from dask_boost._planning.cost import Pace, Work, seconds_saved
from dask_boost._planning.job import Job, MatrixStats, ModelSpec, Usage
from dask_boost._planning.resources import Hardware, WorkerResources
from dask_boost._worker.probe import _rated_bandwidth

GIB = 2**30
LAN = Network()


def job(rows, columns=50, folds=1, **model):
    spec = ModelSpec(**{"rounds": 200, "folds": folds} | model)
    return Job((MatrixStats(rows, columns),) * folds, spec, 256 * columns, 256)


def hosts(count, threads=1, memory=64 * GIB, **hardware):
    return [
        WorkerResources(
            f"tcp://{n}", str(n), str(n), threads, memory, hardware=Hardware(**hardware)
        )
        for n in range(count)
    ]


def one_host(count, cores):
    return [replace(worker, host="here") for worker in hosts(count, host_cores=cores)]


def count_for(job, workers, network=LAN):
    return choice.quickest(job, workers, network).count


def budgets(**usage):
    return lambda w: Budget(w, Usage(2**28, **usage), int(0.75 * w.memory_limit), 2**50)


def test_the_histograms_are_of_the_size_that_was_captured_on_the_wire():
    """Each of two ranks sends 10 MB in a round on 50 columns, at a depth of 6."""
    assert 9e6 < 1.5 * Work.of_job(job(100_000)).histogram_bytes < 11e6


def test_a_small_fit_is_as_slow_on_six_workers_as_it_was_measured_to_be():
    """That was 5.1 times as long as on one, on two cores."""
    work, workers = Work.of_job(job(40_000)), one_host(6, cores=2)
    assert 4 < work.seconds_on(workers, LAN) / work.seconds_on(workers[:1], LAN) < 7
    assert count_for(job(40_000), workers) == 1


def test_an_interface_gives_its_rated_speed_in_bytes(monkeypatch):
    addresses = {"eth0:1": [SimpleNamespace(address="10.0.0.1")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": SimpleNamespace(speed=1000)})
    assert (_rated_bandwidth("10.0.0.1"), _rated_bandwidth("10.0.0.2")) == (125e6, 0)


def test_workers_beyond_the_cores_are_not_taken():
    assert count_for(job(10**8), one_host(6, cores=2)) == 2
    assert count_for(job(10**8), one_host(6, cores=6)) == 6
    containers = hosts(6, machine="shared", machine_cores=2)
    assert count_for(job(10**8), containers) == 2


def test_the_link_is_that_of_the_setting_or_else_of_the_interfaces():
    medium, slow, fast = job(10**6), hosts(8, bandwidth=12.5e6), hosts(8)
    assert (count_for(medium, slow), count_for(medium, fast)) == (1, 8)
    assert count_for(medium, fast, Network(bandwidth=12.5e6)) == 1
    assert count_for(medium, slow, Network(bandwidth=1.25e9)) == 8
    assert count_for(medium, fast, Network(latency=0.01)) == 1
    assert count_for(medium, [replace(worker, host="here") for worker in slow]) == 8


@pytest.mark.parametrize("seed", range(20))
def test_more_rows_never_take_fewer_workers(seed):
    rng = random.Random(seed)
    workers = hosts(rng.choice([2, 6, 100, 1000]), threads=rng.choice([1, 16]))
    shape = {"columns": rng.choice([5, 500]), "max_depth": rng.choice([2, 6, 10])}
    counts = [count_for(job(10**power, **shape), workers) for power in range(4, 13)]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (1, len(workers))


@pytest.mark.parametrize(("gibibytes", "expected"), [(64, 1), (1, 4), (0.4, 8)])
def test_memory_takes_more_workers_than_time_would(gibibytes, expected):
    large, workers = job(10**7), hosts(8, memory=int(gibibytes * GIB), bandwidth=1e5)
    quickest = choice.quickest(large, workers, LAN)
    chosen = choice.with_enough_memory(quickest, large, workers, budgets())
    assert (quickest.count, chosen.count, chosen.least) == (1, expected, expected)
    assert ("lack the room" in str(chosen)) == (expected > 1)


@pytest.mark.parametrize(("rows", "expected"), [(40_000, 1), (10**7, 8)])
def test_rows_that_tmpfs_cannot_keep_take_all_workers(rows, expected):
    """Fits on other workers would read the source again."""
    workers = hosts(8, bandwidth=1e5)
    quickest, on_tmpfs = choice.quickest(job(rows), workers, LAN), budgets(disk_is_memory=True)
    assert choice.with_enough_memory(quickest, job(rows), workers, on_tmpfs).count == expected


@pytest.mark.parametrize(("rows", "least"), [(40_000, 1), (10**7, 4), (10**8, 64)])
def test_a_smaller_worker_stands_in_if_it_has_the_memory(rows, least):
    workers = [
        replace(worker, memory_limit=gibibytes * GIB)
        for worker, gibibytes in zip(hosts(3, bandwidth=1e3), (64, 4, 1), strict=True)
    ]
    quickest = choice.quickest(job(rows), workers, LAN)
    chosen = choice.with_enough_memory(quickest, job(rows), workers, budgets())
    assert (chosen.count, chosen.least_memory) == (1, least * GIB)


def test_folds_run_apart_only_where_that_is_quicker():
    def counts(folds, workers):
        return choice.count_for_each_fold(folds, choice.quickest(folds, workers, LAN), workers, LAN)

    assert counts(job(40_000, folds=5), hosts(8))[0] == 1
    assert counts(job(10**6, folds=4, rounds=2000), hosts(16))[0] == 4
    assert counts(job(10**9, folds=5), hosts(4)) == []
    assert counts(job(40_000, folds=5), one_host(4, cores=1)) == []


def saved(rows, now, then, **pace):
    return seconds_saved(Work.of_job(job(rows)), Pace(**pace), now, then, LAN)


def test_a_second_worker_pays_on_a_million_rows_but_not_for_the_last_rounds():
    """A round fell from 0.13 s to 0.11 s, and the change took 4 s."""
    two, pace = one_host(2, cores=2), {"round_seconds": 0.13, "binning_seconds": 5}
    assert saved(10**6, two[:1], two, rounds_done=100, rounds_left=500, **pace) > 0
    assert saved(10**6, two[:1], two, rounds_done=500, rounds_left=100, **pace) < 0


@pytest.mark.parametrize("count", [2, 6])
def test_more_workers_never_pay_on_40_000_rows(count):
    """A round rose from 0.016 s on one worker to 0.033 s on two."""
    workers, pace = hosts(count), {"round_seconds": 0.016, "binning_seconds": 0.25}
    assert saved(40_000, workers[:1], workers, rounds_done=100, rounds_left=50_000, **pace) < 0


def test_more_workers_do_not_pay_without_more_threads():
    pace = {"rounds_done": 100, "rounds_left": 500, "round_seconds": 0.13, "binning_seconds": 5}
    assert saved(10**6, hosts(1, threads=2), hosts(2), **pace) < 0
