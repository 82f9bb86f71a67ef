"""Estimates whether a running fit would finish sooner if it stopped to take in more workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

_PREDICTING_SHARE = 0.05
"""To run a finished round over the rows takes about this share of the time that it took to grow."""
_PLANNING_SECONDS = 1
_BYTES_A_SECOND = 5e8
"""The speed at which ranks are taken to exchange histograms: about that of two on one host."""


@dataclass(frozen=True)
class Pace:
    """How far a fit has got, and how fast it goes on its present workers."""

    rounds_done: int
    rounds_left: int
    round_seconds: float
    binning_seconds: float
    histogram_bytes: float
    """The size of all the histograms that the ranks add up in a round."""


def seconds_saved(pace: Pace, threads_now: Sequence[int], threads_then: Sequence[int]) -> float:
    """Return how much sooner the fit would end on ranks with other threads. It may be negative."""
    exchange_now, exchange_then = (
        _exchange_seconds(pace.histogram_bytes, len(ranks)) for ranks in (threads_now, threads_then)
    )
    computing = max(0, pace.round_seconds - exchange_now)
    round_then = computing * sum(threads_now) / sum(threads_then) + exchange_then
    # The rows move, which takes about as long as to bin them, and are binned and predicted again.
    predicting = _PREDICTING_SHARE * pace.rounds_done * computing
    standstill = 2 * pace.binning_seconds + predicting + _PLANNING_SECONDS
    return pace.rounds_left * (pace.round_seconds - round_then) - standstill


def histogram_bytes(bins: int, tree_nodes: Sequence[int]) -> float:
    """Return ``Pace.histogram_bytes``. A tree needs a histogram for about every fourth node."""
    return 16 * bins * sum(tree_nodes) / 4


def _exchange_seconds(nbytes: float, ranks: int) -> float:
    """Return the time in which so many bytes pass twice around a ring of ranks."""
    return 0 if ranks == 1 else (2 * ranks - 1) / ranks * nbytes / _BYTES_A_SECOND
