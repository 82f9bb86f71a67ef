"""Named points in a worker's part of a fit, at which a test can stop the worker.

No hook is set outside the tests, so passing a point costs one lookup.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

FaultPoint = Literal[
    "loading",
    "transferring",
    "partitioning-queries",
    "sorting-queries",
    "summarising",
    "binning",
    "joining",
    "drawing",
    "boosting",
    "leaving",
    "saving",
]

hooks: dict[FaultPoint, Callable[[int | None], None]] = {}
"""The function to call at each point. It is given the round while boosting, and otherwise None."""


def fault_point(name: FaultPoint, epoch: int | None = None) -> None:
    """Call the hook that a test has set for this point, if there is one."""
    hook = hooks.get(name)
    if hook:
        hook(epoch)
