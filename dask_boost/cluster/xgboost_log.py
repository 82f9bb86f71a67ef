"""Sorts what XGBoost logs on a worker. Left alone, each rank would write it to its own stderr."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable

from dask_boost._internals import xgboost_logging_to
from dask_boost.events import Warned

logger = logging.getLogger(__name__)

COLLECTIVE_SOURCES = r"(socket|comm|loop|allreduce|allgather|broadcast|poll_utils)\.(cc|h):"
_WARNING = re.compile(r"WARNING: \S+:\d+:(.*)", re.DOTALL)
_CHATTER = re.compile(
    # A rank may well have no rows of a small eval set, and lost peers are told of in other words.
    rf"\] (Task \d+ got rank|Rank) \d+$|Empty dataset|/{COLLECTIVE_SOURCES}"
)


def forwarded(tell: Callable[[Warned], None]) -> contextlib.AbstractContextManager[None]:
    """For this thread. What a higher ``verbosity`` asks for is printed here, as XGBoost does."""
    told: set[str] = set()

    def receive(message: str) -> None:
        if _CHATTER.search(message):
            logger.debug(message)
        elif not (warning := _WARNING.search(message)):
            print(message, flush=True)
        elif (text := " ".join(warning[1].split())) not in told:
            told.add(text)
            tell(Warned(text))

    return xgboost_logging_to(receive)
