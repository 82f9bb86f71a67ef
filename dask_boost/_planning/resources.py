"""Shares out each host's cores and memory among its workers, and puts the workers in rank order."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dask_boost._blocks.gpu import cuda_ordinal


@dataclass(frozen=True)
class Gpu:
    """One GPU, or one MIG instance of a GPU."""

    uuid: str
    card: str
    """The UUID of the whole GPU, which differs from ``uuid`` for a MIG instance.

    NCCL allows only one rank on each card.
    """
    name: str
    place: tuple[int, ...]
    """The PCI address. Unlike an index, it is the same in every job and container on a host."""
    number: int = 0
    """The N of ``cuda:N``: its order among the GPUs that the workers on its host can see."""


@dataclass(frozen=True)
class Cuda:
    """The GPUs that a worker can see, and whether it can use them."""

    gpus: tuple[Gpu, ...] = ()
    """The visible GPUs, in the order in which CUDA numbers them on this worker."""
    obstacle: str | None = "there is no GPU"
    """Why the worker cannot use a GPU, as a clause for an error message, or None if it can."""
    is_dedicated: bool = False
    """Whether this is a dask-cuda worker, which is started for one GPU."""
    has_nccl: bool = True


@dataclass(frozen=True)
class Hardware:
    """What a worker shares with others, as far as that decides how quick they are together."""

    machine: str = ""
    """An id of the running kernel. Containers that have their own addresses share one."""
    machine_cores: float = math.inf
    host_cores: float = math.inf
    """The cores that the workers of its host have between them."""
    bandwidth: float = 0
    """The bytes a second that its network interface is rated at, or 0 if that does not tell."""


@dataclass(frozen=True)
class Probe:
    """What a worker reports about its threads, memory, XGBoost version and GPUs."""

    address: str
    name: str
    host: str
    nthreads: int
    cores: int
    """The number of cores that CPU affinity and the cgroup's quota leave this process."""
    affinity: frozenset[int]
    cgroup: str
    """The text of ``/proc/self/cgroup``. Workers with the same text share one quota."""
    memory_limit: int | None
    host_memory: int
    xgboost_version: str = ""
    cuda: Cuda = Cuda()
    hardware: Hardware = Hardware()


@dataclass(frozen=True)
class WorkerResources:
    """The threads, memory limit and device that a fit may use on a worker."""

    address: str
    name: str
    host: str
    nthread: int
    memory_limit: int
    device: str = "cpu"
    """The device as this worker's XGBoost names it."""
    cuda: Cuda = Cuda()
    index_on_host: int = 0
    """The worker's number among the workers on its host."""
    hardware: Hardware = Hardware()
    given_share: int | None = None
    """The ``share`` of another worker, if this one stands in for that."""

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that ``device`` names, or None if it names none."""
        number = cuda_ordinal(self.device)
        return None if number is None else self.cuda.gpus[number]

    @property
    def share(self) -> int:
        """The worker's weight when rows are divided: its threads, or 1 on a GPU."""
        return self.given_share or (1 if self.gpu else self.nthread)


def assign_resources(probes: Sequence[Probe]) -> list[WorkerResources]:
    """Return each worker's share of its host, in rank order.

    The order depends on the workers' sizes and names and not on their addresses, so that clusters
    of the same shape get the same ranks.
    """
    hosts = defaultdict(list)
    for probe in sorted(probes, key=lambda probe: (len(probe.name), probe.name)):
        hosts[probe.host].append(probe)
    shares = [
        WorkerResources(
            probe.address,
            probe.name,
            probe.host,
            nthread,
            _memory_limit(probe, neighbours),
            cuda=_with_gpu_numbers(probe.cuda, neighbours),
            index_on_host=index_on_host,
            hardware=replace(probe.hardware, host_cores=_cores_of(neighbours)),
        )
        for neighbours in hosts.values()
        for index_on_host, (probe, nthread) in enumerate(
            zip(neighbours, _divide_cores(neighbours), strict=True)
        )
    ]
    return in_rank_order(shares)


def largest_share(workers: Sequence[WorkerResources]) -> float:
    """Return the share of the rows that the largest of some workers gets."""
    shares = [worker.share for worker in workers]
    return max(shares) / sum(shares)


def in_rank_order(workers: Iterable[WorkerResources]) -> list[WorkerResources]:
    """Sort workers into rank order, with the most threads and memory first.

    Equal workers of one host stay together, so that fewer links between ranks cross the network.
    """
    by_name = sorted(workers, key=lambda worker: (len(worker.name), worker.name))
    hosts = {host: i for i, host in enumerate(dict.fromkeys(worker.host for worker in by_name))}
    return sorted(by_name, key=lambda w: (-w.nthread, -w.memory_limit, hosts[w.host]))


def keep_rank_order(
    workers: Sequence[WorkerResources], earlier: Sequence[str]
) -> list[WorkerResources]:
    """Order the workers so that those at the ``earlier`` addresses keep as many rows as they can.

    Each gets the rank nearest to its earlier place among the rows, and newcomers take the ranks
    between. Only workers of equal shares change places, so the rows are divided in the same way.
    """
    scale = (len(workers) - 1) / max(1, len(earlier) - 1)
    places = {address: i * scale for i, address in enumerate(earlier)}
    order = list(workers)
    for share in {worker.share for worker in workers}:
        ranks = [rank for rank, worker in enumerate(workers) if worker.share == share]
        alike = [workers[rank] for rank in ranks]
        staying = sorted((w for w in alike if w.address in places), key=lambda w: places[w.address])
        chosen, first = {}, 0
        for i, worker in enumerate(staying):
            nearest = bisect_left(ranks, places[worker.address] - 0.5)
            index = min(max(first, nearest), len(ranks) - len(staying) + i)
            chosen[ranks[index]], first = worker, index + 1
        newcomers = (worker for worker in alike if worker.address not in places)
        for rank in ranks:
            order[rank] = chosen.get(rank) or next(newcomers)
    return order


def _with_gpu_numbers(cuda: Cuda, neighbours: Sequence[Probe]) -> Cuda:
    """Number a worker's GPUs by their PCI order among all that its host's workers can see."""
    known = sorted({(gpu.place, gpu.uuid) for probe in neighbours for gpu in probe.cuda.gpus})
    gpus = (replace(gpu, number=known.index((gpu.place, gpu.uuid))) for gpu in cuda.gpus)
    return replace(cuda, gpus=tuple(gpus))


def _cores_of(neighbours: Sequence[Probe]) -> int:
    """Return the cores that the workers of one host may use between them."""
    allowances = {(probe.cgroup, probe.affinity): probe.cores for probe in neighbours}
    return min(sum(allowances.values()), len(frozenset().union(*(a for _, a in allowances))))


def _divide_cores(neighbours: Sequence[Probe]) -> list[int]:
    """Return the threads of each worker on one host, handing out its cores one at a time.

    Every worker gets at least one thread, even if the cores run out.
    """
    masks = {probe.affinity for probe in neighbours}
    masks.add(frozenset().union(*masks))
    # A pool is some cores and the workers that are confined to them.
    pools = [
        (len(mask), {i for i, probe in enumerate(neighbours) if probe.affinity <= mask})
        for mask in masks
    ]
    quotas = {(p.cgroup, p.cores) for p in neighbours if p.cores < len(p.affinity)}
    pools += [
        (cores, {i for i, probe in enumerate(neighbours) if probe.cgroup == cgroup})
        for cgroup, cores in quotas
    ]
    threads = [1] * len(neighbours)
    for count in range(2, max(probe.nthreads for probe in neighbours) + 1):
        for i, probe in enumerate(neighbours):
            if count <= probe.nthreads and all(
                sum(threads[j] for j in members) < cores for cores, members in pools if i in members
            ):
                threads[i] += 1
    return threads


def _memory_limit(probe: Probe, neighbours: Sequence[Probe]) -> int:
    """Return a worker's memory limit. Workers with none share what the others leave of the host."""
    if probe.memory_limit:
        return probe.memory_limit
    taken = sum(other.memory_limit or 0 for other in neighbours)
    unlimited = sum(not other.memory_limit for other in neighbours)
    left = probe.host_memory - taken
    return left // unlimited if left > 0 else probe.host_memory // len(neighbours)
