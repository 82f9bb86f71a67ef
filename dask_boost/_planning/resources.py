"""What each worker has, and its share of a host that it may not have to itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dask_boost._blocks.gpu import number_in


@dataclass(frozen=True)
class Gpu:
    uuid: str
    card: str
    """The UUID of the whole GPU, where this is a MIG instance. NCCL takes one rank a card."""
    name: str
    place: tuple[int, ...]
    """On the PCI bus. Unlike an index, it is the same in every job and container on a host."""
    number: int = 0
    """The N of ``cuda:N``: its order among the GPUs that the workers on its host can see."""


@dataclass(frozen=True)
class Cuda:
    gpus: tuple[Gpu, ...] = ()
    """In the order of the worker's own ordinals."""
    obstacle: str | None = "there is no GPU"
    is_dedicated: bool = False
    """A worker of dask-cuda."""
    has_nccl: bool = True


@dataclass(frozen=True)
class Probe:
    """What a worker says about itself."""

    address: str
    name: str
    host: str
    nthreads: int
    cores: int
    """The cores that affinity and cgroup quota leave this process."""
    affinity: frozenset[int]
    cgroup: str
    memory_limit: int | None
    host_memory: int
    versions: tuple[str, str] = ("", "")
    """Of dask_boost and XGBoost."""
    cuda: Cuda = Cuda()


@dataclass(frozen=True)
class WorkerResources:
    """What a fit may use on a worker."""

    address: str
    name: str
    host: str
    nthread: int
    memory_limit: int
    device: str = "cpu"
    """As this worker's XGBoost names it."""
    cuda: Cuda = Cuda()
    index_on_host: int = 0
    """Its number among the workers on its host."""

    @property
    def gpu(self) -> Gpu | None:
        number = number_in(self.device)
        return None if number is None else self.cuda.gpus[number]

    @property
    def share(self) -> int:
        """Its claim to rows, beside the other ranks'."""
        return 1 if self.gpu else self.nthread


def assign_resources(probes: Sequence[Probe]) -> list[WorkerResources]:
    """Allotments in rank order, which depends on the cluster's shape before its addresses."""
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
            cuda=_numbered(probe.cuda, neighbours),
            index_on_host=index_on_host,
        )
        for neighbours in hosts.values()
        for index_on_host, (probe, nthread) in enumerate(
            zip(neighbours, _threads(neighbours), strict=True)
        )
    ]
    return in_rank_order(shares)


def in_rank_order(workers: Iterable[WorkerResources]) -> list[WorkerResources]:
    """The largest first. Those of a host stay together, so that fewer links cross the network."""
    by_name = sorted(workers, key=lambda worker: (len(worker.name), worker.name))
    hosts = {host: i for i, host in enumerate(dict.fromkeys(worker.host for worker in by_name))}
    return sorted(by_name, key=lambda w: (-w.nthread, -w.memory_limit, hosts[w.host]))


def keep_rank_order(
    workers: Sequence[WorkerResources], earlier: Sequence[str]
) -> list[WorkerResources]:
    """Give newcomers the ranks of those that left, so that the others keep their rows."""
    present = {worker.address: worker for worker in workers}
    if len(workers) != len(earlier):
        return list(workers)
    previous = set(earlier)
    newcomers = (worker for worker in workers if worker.address not in previous)
    order = [present.get(address) or next(newcomers) for address in earlier]
    same_shares = [worker.share for worker in order] == [worker.share for worker in workers]
    return order if same_shares else list(workers)


def _numbered(cuda: Cuda, neighbours: Sequence[Probe]) -> Cuda:
    known = sorted({(gpu.place, gpu.uuid) for probe in neighbours for gpu in probe.cuda.gpus})
    gpus = (replace(gpu, number=known.index((gpu.place, gpu.uuid))) for gpu in cuda.gpus)
    return replace(cuda, gpus=tuple(gpus))


def _threads(neighbours: Sequence[Probe]) -> list[int]:
    """Deal out one host's cores in turns. Every worker gets a thread, even if cores run out."""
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
    for turn in range(2, max(probe.nthreads for probe in neighbours) + 1):
        for i, probe in enumerate(neighbours):
            if turn <= probe.nthreads and all(
                sum(threads[j] for j in members) < cores for cores, members in pools if i in members
            ):
                threads[i] += 1
    return threads


def _memory_limit(probe: Probe, neighbours: Sequence[Probe]) -> int:
    """Workers with no limit share what the others leave of the host."""
    if probe.memory_limit:
        return probe.memory_limit
    taken = sum(other.memory_limit or 0 for other in neighbours)
    unlimited = sum(not other.memory_limit for other in neighbours)
    left = probe.host_memory - taken
    return left // unlimited if left > 0 else probe.host_memory // len(neighbours)
