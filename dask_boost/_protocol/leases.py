"""What a fit asks the scheduler for, and how it learns that an attempt has failed."""

from __future__ import annotations

import enum
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dask_boost import _config
from dask_boost._blocks.block import BlockKey
from dask_boost._config import Limits, Network
from dask_boost._planning.choice import Choice
from dask_boost._planning.devices import DeviceRequest, gpus_of
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.events import Batch, Event, Snapshot
from dask_boost.errors import TrainingError

TASK_PREFIX = "boost-"
"""The start of the key of each task that a fit submits."""
_MOST_IDS = 10_000


@dataclass(frozen=True)
class Claim:
    """Some workers, matrices and GPUs: those that a fit may use, or those that it has to itself."""

    workers: frozenset[str] | None
    """The workers' names, which outlast a restart as addresses do not. None is all workers."""
    matrices: frozenset[str]
    gpus: frozenset[str] = frozenset()
    """The UUIDs of GPUs. Two workers can see the same one."""

    @classmethod
    def of_workers(cls, workers: Sequence[WorkerResources], matrices: frozenset[str]) -> Claim:
        return cls(frozenset(worker.name for worker in workers), matrices, gpus_of(workers))

    @classmethod
    def of_all(cls, claims: Iterable[Claim]) -> Claim:
        """Return the claim on all that is in any of some claims."""
        claims, nothing = list(claims), frozenset[str]()
        names = [claim.workers for claim in claims if claim.workers is not None]
        return cls(
            nothing.union(*names) if len(names) == len(claims) else None,
            nothing.union(*(claim.matrices for claim in claims)),
            nothing.union(*(claim.gpus for claim in claims)),
        )

    def covers(self, name: object) -> bool:
        """Whether the worker of this name is claimed."""
        return self.workers is None or str(name) in self.workers

    def conflict_with(self, other: Claim) -> bool:
        """Whether the two claims have a worker, a matrix or a GPU in common."""
        if self.workers is None or other.workers is None:
            share_workers = frozenset() not in (self.workers, other.workers)
        else:
            share_workers = bool(self.workers & other.workers)
        return bool(share_workers or self.matrices & other.matrices or self.gpus & other.gpus)


class ShardsName(NamedTuple):
    """What fits have in common if the same workers could train them on the same shards."""

    matrix: str
    """The ``claim_id`` of the training matrix."""
    rows: str


@dataclass(frozen=True)
class Demand:
    """How many of the workers that a fit may use an attempt asks for. By default that is all."""

    most: int | None = None
    """It takes this many of those that are free. None is all of those."""
    enough: int | None = None
    """It waits only until so many are free. None is ``most``, or else all that there are."""
    enough_share: float = 1
    """It never waits for more than this share of all."""
    least_threads: int = 0
    least_memory: int = 0
    names: frozenset[str] | None = None
    """The only workers that will do."""
    shards: ShardsName | None = None

    @classmethod
    def for_choice(cls, choice: Choice, shards: ShardsName | None) -> Demand:
        """Return the demand for the chosen workers, or for others that can stand in."""
        if choice.count == choice.among:
            return cls(enough=choice.count, shards=shards)
        threads, memory = choice.least_threads, choice.least_memory
        return cls(choice.count, least_threads=threads, least_memory=memory, shards=shards)

    def suits(self, worker: WorkerResources) -> bool:
        is_large = worker.nthread >= self.least_threads and worker.memory_limit >= self.least_memory
        return is_large and (self.names is None or worker.name in self.names)

    def needed_of(self, count: int) -> int:
        """Return how many of so many suitable workers have to be free."""
        return min(math.ceil(self.enough_share * count), self.enough or count, self.most or count)


class Queued(NamedTuple):
    """What a fit is waiting for, in words."""

    for_log: str | None
    """None if no other fit is in its way."""
    for_dashboard: str
    """It names other fits by their cards, and not by their users."""
    is_only_behind_caller: bool = False


class Grant(NamedTuple):
    """The workers of an attempt that has begun."""

    workers: list[WorkerResources]
    """In rank order."""
    possible_ranks: list[WorkerResources]
    """All that the fit may use, whether or not they are free, the largest first."""
    has_others: bool
    """Whether the cluster has workers that the attempt must keep off."""


@dataclass(frozen=True)
class FitSettings:
    """The client's settings, which apply to all that the workers do for a fit."""

    limits: Limits
    xgboost_config: dict[str, Any]
    timeout: float
    """``boost.worker-timeout``, in seconds."""
    ports: Sequence[int]
    """Those of ``boost.worker-port``, of which a rank takes the first that is free. 0 is any."""
    tunes_process: bool
    """``boost.tune-process``."""
    uses_all_workers: bool
    network: Network

    @classmethod
    def from_config(cls) -> FitSettings:
        """Read and check the settings of Dask and XGBoost."""
        return cls(
            Limits.from_config(),
            _config.xgboost_config(),
            _config.seconds("worker-timeout", least=2),
            _config.worker_ports(),
            _config.flag("tune-process"),
            _config.flag("use-all-workers"),
            Network.from_config(),
        )


@dataclass(frozen=True)
class LeaseRequest:
    """A fit's request for workers."""

    client_id: str
    fit_id: str
    user: str
    """Who runs the fit, as other fits that wait for it are told."""
    xgboost_version: str
    claim: Claim
    device: DeviceRequest
    nthread: int | None
    """The most threads to use on a worker. None is all of its share."""
    settings: FitSettings
    caller: str | None = None
    """The id of the fit whose client callback makes this call, and which waits for it."""


class CallsFromWorkers(Protocol):
    """The methods on the scheduler that workers call, which do not import its plugin."""

    async def meet(self, attempt_id: str, stage: str, rank: int, value: Any) -> list[Any]: ...

    async def add_events(self, attempt_id: str, batch: Batch) -> None: ...

    async def is_heard_from(self, worker: str, seconds: float) -> bool: ...

    async def holders_of(self, matrix: str, key: BlockKey) -> list[str]: ...

    async def has_ended(self, numbering: str) -> bool: ...


class EndedIds:
    """The ids of things that have ended, by which to refuse a message that arrives too late.

    Calls travel on several connections, so the one that ends a lease, say, can overtake the one
    that begins it. Only the latest ids are kept.
    """

    def __init__(self) -> None:
        self._ids: OrderedDict[str, None] = OrderedDict()

    def add(self, ended: str) -> None:
        self._ids[ended] = None
        if len(self._ids) > _MOST_IDS:
            self._ids.popitem(last=False)

    def __contains__(self, candidate: str) -> bool:
        return candidate in self._ids


class Interrupted(TrainingError):
    """The cluster has ended an attempt, and another attempt may succeed.

    This is often only a symptom. If a worker was lost, or another rank raised an error of its own,
    that is the real cause.
    """


class Unreachable(Interrupted):
    """Some workers, given by their addresses, could not connect to each other.

    If that ``is_lasting``, another attempt on the same workers would fare no better.
    """

    def __init__(self, message: str, workers: Iterable[str] = (), is_lasting: bool = True) -> None:
        super().__init__(message)
        self.workers, self.is_lasting = frozenset(workers), is_lasting


class SpillLost(Interrupted):
    """A spill file was deleted or damaged. The next attempt makes it again."""


class LossReason(enum.Enum):
    """Why an attempt lost a worker. The value completes a sentence about that worker."""

    LEFT = "left the cluster"
    RETIRED = "was retired"
    SILENT = "was silent for boost.worker-timeout, and was removed from the cluster"
    UNRESPONSIVE = "was silent for boost.worker-timeout, and the fit has left it out"
    PAUSED = "stayed paused for boost.worker-timeout, with work of the fit waiting on it"
    OUT_OF_MEMORY = "was killed for exceeding its memory limit"


@dataclass(frozen=True)
class LostWorker:
    """A worker that an attempt can no longer use."""

    address: str
    name: str
    reason: LossReason

    def __str__(self) -> str:
        who = self.address if self.name == self.address else f"{self.name} ({self.address})"
        return f"Worker {who} {self.reason.value}."


def describe(lost: Iterable[LostWorker]) -> str:
    """Return a sentence for each lost worker."""
    return " ".join(map(str, lost))


@dataclass(frozen=True)
class PollResult:
    """What the scheduler knows about a fit's latest attempt."""

    events: list[Event | Snapshot]
    """What the workers have sent since the client last polled."""
    lost: list[LostWorker]
    peaks: dict[str, dict[str, int]]
    """Each worker's peak memory by phase. This is empty until the attempt has ended."""
    arrivals: frozenset[str] = frozenset()
    """The free workers that the fit may use, and could not have had when the attempt began."""
