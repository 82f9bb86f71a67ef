from dataclasses import replace

import numpy as np
import pytest

from dask_boost._planning.resources import Probe, WorkerResources, assign_resources, keep_rank_order
from dask_boost._planning.spread import PARTS, row_ranges, shares

GIB = 2**30


def probe(name, nthreads, affinity=range(8), host="h", quota=None, cgroup="", memory=GIB):
    cores = quota or len(affinity)
    return Probe(
        f"tcp://{host}:{name}", str(name), host, nthreads, cores, frozenset(affinity), cgroup,
        memory, 16 * GIB,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("probes", "expected"),
    [
        ([probe(0, 4), probe(1, 4)], [4, 4]),
        ([probe(0, 8), probe(1, 8)], [4, 4]),
        ([probe(0, 8), probe(1, 2)], [6, 2]),
        ([probe(0, 8), probe(1, 8, host="other")], [8, 8]),
        ([probe(0, 8, range(4)), probe(1, 8, range(4, 6))], [4, 2]),
        ([probe(0, 8, range(2)), probe(1, 8)], [2, 6]),
        ([probe(0, 8, quota=2), probe(1, 8, quota=2)], [1, 1]),
        ([probe(0, 8, quota=2, cgroup="a"), probe(1, 8, quota=3, cgroup="b")], [2, 3]),
        ([probe(i, 4, range(2)) for i in range(3)], [1, 1, 1]),
    ],
)
def test_threads_on_a_host(probes, expected):
    threads = {worker.name: worker.nthread for worker in assign_resources(probes)}
    assert [threads[p.name] for p in probes] == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_host_is_neither_oversubscribed_nor_idle(seed):
    rng = np.random.default_rng(seed)
    cores = int(rng.integers(1, 33))
    probes = [probe(i, int(rng.integers(1, 17)), range(cores)) for i in range(rng.integers(1, 7))]
    workers = assign_resources(probes)
    claimed = sum(p.nthreads for p in probes)
    assert sum(w.nthread for w in workers) == max(len(probes), min(cores, claimed))
    assert workers == assign_resources(probes[::-1])


def test_workers_without_a_limit_share_the_rest_of_the_host():
    probes = [probe(0, 1, memory=4 * GIB), probe(1, 1, memory=None), probe(2, 1, memory=0)]
    assert [w.memory_limit / GIB for w in assign_resources(probes)] == [6, 6, 4]


@pytest.mark.parametrize("seed", range(20))
def test_rows_follow_threads_and_are_all_covered(seed):
    rng = np.random.default_rng(seed)
    threads = rng.integers(1, 9, rng.integers(1, 9)).tolist()
    rows = int(rng.integers(1, 10_000))
    ranges = row_ranges(rows, shares(threads))
    assert [row for part in ranges for row in part] == list(range(rows))
    assert ranges[0]
    for part, count in zip(ranges, threads, strict=True):
        assert abs(len(part) - rows * count / sum(threads)) < 1.1


def test_what_one_rank_cannot_take_goes_to_the_others():
    assert shares([1, 1, 2], [PARTS, PARTS // 2, PARTS // 8]) == [
        7 * PARTS // 16,
        7 * PARTS // 16,
        PARTS // 8,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_newcomers_take_the_ranks_of_those_that_left(seed):
    rng = np.random.default_rng(seed)
    earlier = [f"old {i}" for i in rng.permutation(8)]
    present = [name if rng.random() < 0.6 else f"new {i}" for i, name in enumerate(earlier)]
    workers = [WorkerResources(name, name, "host", 2, 2**30) for name in sorted(present)]
    assert [worker.address for worker in keep_rank_order(workers, earlier)] == present


@pytest.mark.parametrize("seed", range(40))
def test_workers_stay_near_their_rows_and_the_division_stays_the_same(seed):
    rng = np.random.default_rng(seed)
    before, after = sorted(rng.integers(1, 30, 2))
    earlier = [f"w{i}" for i in rng.permutation(before)]
    workers = [WorkerResources(f"w{i}", f"w{i}", "host", 2, 2**30) for i in range(after)]
    order = [worker.address for worker in keep_rank_order(workers, earlier)]
    for rank, address in enumerate(earlier):
        start = order.index(address) / after
        assert start < (rank + 1) / before
        assert rank / before < start + 1 / after

    threads = sorted(rng.integers(1, 4, after), reverse=True)
    unequal = [replace(worker, nthread=n) for worker, n in zip(workers, threads, strict=True)]
    ordered = keep_rank_order(unequal[: before + 1], rng.permutation(order))
    assert [worker.nthread for worker in ordered] == threads[: before + 1]
    assert set(ordered) == set(unequal[: before + 1])
