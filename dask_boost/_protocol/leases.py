"""The ways in which the cluster can end an attempt that another attempt may finish."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from dask_boost.errors import TrainingError

TASK_PREFIX = "boost-"
"""The keys of a fit's own tasks start with this."""


@dataclass(frozen=True)
class Claim:
    workers: frozenset[str] | None
    """Names, which outlast a worker's restart as addresses do not. None is all."""
    matrices: frozenset[str]
    gpus: frozenset[str] = frozenset()
    """Those that it may be given, which workers can have in common."""

    def covers(self, name: object) -> bool:
        return self.workers is None or str(name) in self.workers

    def conflicts_with(self, other: Claim) -> bool:
        if self.workers is None or other.workers is None:
            return True
        return bool(
            self.workers & other.workers or self.matrices & other.matrices or self.gpus & other.gpus
        )


class Interrupted(TrainingError):
    """If a worker was lost, or failed with another error, that is the real cause."""


class Unreachable(Interrupted):
    """A rank could not connect to the tracker or to a peer."""


class LossReason(enum.Enum):
    LEFT = "left the cluster"
    SILENT = "was silent for boost.worker-timeout, and was removed from the cluster"
    PAUSED = "stayed paused for boost.worker-timeout, with work of the fit waiting on it"
    OUT_OF_MEMORY = "was killed for exceeding its memory limit"


@dataclass(frozen=True)
class LostWorker:
    address: str
    name: str
    reason: LossReason

    def __str__(self) -> str:
        who = self.address if self.name == self.address else f"{self.name} ({self.address})"
        return f"Worker {who} {self.reason.value}."


def told(losses: Iterable[LostWorker]) -> str:
    return " ".join(map(str, losses))
