"""What a fit asks the scheduler for, and how it learns that an attempt has failed."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dask_boost import _config
from dask_boost._blocks.block import BlockKey
from dask_boost._config import Limits
from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.events import Batch, Event, Snapshot
from dask_boost.errors import TrainingError

TASK_PREFIX = "boost-"
"""The start of the key of each task that a fit submits."""
_MOST_NAMES = 10
_MOST_IDS = 10_000


@dataclass(frozen=True)
class Claim:
    """What a fit needs to itself. Fits whose claims do not conflict run side by side."""

    workers: frozenset[str] | None
    """The workers' names, which outlast a restart as addresses do not. None is all workers."""
    matrices: frozenset[str]
    gpus: frozenset[str] = frozenset()
    """The UUIDs of the GPUs that the fit may be given. Two workers can see the same GPU."""

    def covers(self, name: object) -> bool:
        """Whether the worker of this name is claimed."""
        return self.workers is None or str(name) in self.workers

    def conflict_with(self, other: Claim) -> str | None:
        """Name what the two claims have in common: workers, a matrix or a GPU. None is nothing."""
        if self.workers is None and other.workers is None:
            return "the workers"
        if self.workers is None or other.workers is None:
            shared = self.workers or other.workers
        else:
            shared = self.workers & other.workers
        if shared:
            return f"the workers {sorted(shared)[:_MOST_NAMES]}"
        if self.matrices & other.matrices:
            return "a matrix"
        return "a GPU" if self.gpus & other.gpus else None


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

    @classmethod
    def from_config(cls) -> FitSettings:
        """Read and check the settings of Dask and XGBoost."""
        return cls(
            Limits.from_config(),
            _config.xgboost_config(),
            _config.seconds("worker-timeout", least=2),
            _config.worker_ports(),
            _config.flag("tune-process"),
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


class CallsFromWorkers(Protocol):
    """The methods of ``BoostSchedulerPlugin`` that workers call, which do not import it."""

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
    """The claimed workers that are ready for work, and were not when the attempt began."""
