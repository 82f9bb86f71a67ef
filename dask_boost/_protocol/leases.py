"""What a fit asks the scheduler for, and how it learns that an attempt has failed."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.events import Event, Snapshot
from dask_boost.errors import TrainingError

TASK_PREFIX = "boost-"
"""The start of the key of each task that a fit submits."""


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

    def conflicts_with(self, other: Claim) -> bool:
        """Whether the two claims have a worker, a matrix or a GPU in common."""
        if self.workers is None or other.workers is None:
            return True
        return bool(
            self.workers & other.workers or self.matrices & other.matrices or self.gpus & other.gpus
        )


@dataclass(frozen=True)
class LeaseRequest:
    """A fit's request for workers, and the client's settings that apply to them."""

    client_id: str
    fit_id: str
    claim: Claim
    device: DeviceRequest
    nthread: int | None
    """The most threads to use on a worker. None is all of its share."""
    timeout: float
    """``boost.worker-timeout``, in seconds."""
    tunes_process: bool
    """``boost.tune-process``."""


class Interrupted(TrainingError):
    """The cluster has ended an attempt, and another attempt may succeed.

    This is often only a symptom. If a worker was lost, or another rank raised an error of its own,
    that is the real cause.
    """


class Unreachable(Interrupted):
    """A rank could not connect to the tracker or to a peer."""


class LossReason(enum.Enum):
    """Why an attempt lost a worker. The value completes a sentence about that worker."""

    LEFT = "left the cluster"
    SILENT = "was silent for boost.worker-timeout, and was removed from the cluster"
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
