"""What happens in a fit. The workers and the client add to one stream, which listeners read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask_boost._planning.plan import Plan

if TYPE_CHECKING:
    from dask_boost._planning.plan import Plan
Scores = dict[str, dict[str, Any]]
"""By eval set and metric. A number, or in cross-validation a mean and a deviation."""


@dataclass(frozen=True)
class Started:
    phase: str
    total: int
    unit: str
    done: int = 0
    """By earlier attempts."""


@dataclass(frozen=True)
class Advanced:
    """A worker's progress since it last told of any."""

    worker: str
    phase: str
    amount: int
    disk: int
    """All that it has spilled."""


@dataclass(frozen=True)
class Completed:
    """The latest phase is whole, though word of its last steps may be on its way."""


@dataclass(frozen=True)
class Planned:
    plan: Plan


@dataclass(frozen=True)
class Spilled:
    """Blocks have outgrown a worker's RAM."""

    worker: str


@dataclass(frozen=True)
class Round:
    number: int
    scores: Scores


@dataclass(frozen=True)
class Warned:
    """By XGBoost, on a worker."""

    text: str


@dataclass(frozen=True)
class Notice:
    """Of a recovery, say, which the user must hear of even with progress turned off."""

    text: str


@dataclass(frozen=True)
class Ended:
    error: str | None


Event = Started | Advanced | Completed | Planned | Spilled | Round | Warned | Notice | Ended


@dataclass(eq=False)
class Step:
    phase: str
    total: int
    unit: str
    done: int
    is_open: bool = True
