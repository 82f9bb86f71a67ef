"""Forecasts whether a running fit would finish sooner on more workers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dask_boost._planning.job import Job
from dask_boost._planning.plan import Plan

_TREE_SECONDS = 15e-9
"""The time that one thread takes to predict one row with one tree of depth 6."""
_PLANNING_SECONDS = 0.5
"""The time that an attempt takes apart from its work on the rows."""
_BIN_BYTES = 16


@dataclass(frozen=True)
class Link:
    """The measured speed of the network between two workers."""

    latency: float
    """The seconds that a message takes one way."""
    bandwidth: float
    """In bytes a second."""


@dataclass(frozen=True)
class Pace:
    """How far a fit has got, and how fast it goes on its present workers."""

    rounds_done: int
    rounds_left: int
    round_seconds: float
    start_seconds: float
    """The time that the ranks took to get through their first round, beyond a usual round's."""
    binning_seconds: float
    """The time that one thread, or one GPU, takes to build all shards."""
    tree_nodes: Sequence[int]
    """The size of each tree in the latest round."""


@dataclass(frozen=True)
class Forecast:
    """What changing to another plan would do to the time of a fit, in seconds."""

    saved: float
    """By how much the remaining rounds would be quicker. It may be negative."""
    cost: float
    """How long the rounds would stand still for the change."""

    @property
    def gain(self) -> float:
        return self.saved - self.cost


def forecast(
    job: Job, now: Plan, then: Plan, pace: Pace, link: Link, *, is_prepared: bool = False
) -> Forecast:
    """Compare going on under ``now`` with changing to ``then``.

    Unless they are prepared already, the newcomers first fetch and bin their rows. The rounds go on
    meanwhile, so that costs nothing but leaves fewer of them to speed up.
    """
    exchange_now, exchange_then = (
        _allreduce_seconds(job, len(plan.workers), pace.tree_nodes, link) for plan in (now, then)
    )
    computing = max(0, pace.round_seconds - exchange_now)
    quicker = computing * (1 - load(then) / load(now)) - (exchange_then - exchange_now)
    share = max(worker.rows for worker in then.workers) / max(1, job.train.rows)
    fetching = sum(m.block_bytes(int(share * m.rows)) for m in job.sources) / link.bandwidth
    binning = pace.binning_seconds * load(then)
    rows = sum(matrix.rows for matrix in job.streamed or job.matrices)
    trees = pace.rounds_done * len(pace.tree_nodes) / job.model_spec.folds
    predicting = _TREE_SECONDS * rows * trees * load(then)
    # Some rows also move between the present workers, unless there is only one.
    moving = fetching / 2 if len(now.workers) > 1 else 0
    rounds = pace.rounds_left - (0 if is_prepared else (fetching + binning) / pace.round_seconds)
    return Forecast(
        quicker * max(0, rounds),
        moving + binning + predicting + pace.start_seconds + _PLANNING_SECONDS,
    )


def load(plan: Plan) -> float:
    """Return the share of the rows that each thread, or the GPU, of the busiest worker has."""
    total = max(1, sum(worker.rows for worker in plan.workers))
    return max(w.rows / total / (1 if w.gpu else w.nthread) for w in plan.workers)


def _allreduce_seconds(job: Job, ranks: int, tree_nodes: Sequence[int], link: Link) -> float:
    """Return the time in which the ranks add up the histograms of one round.

    A tree needs one for about every fourth node. Each level's are passed twice around the ring.
    """
    if ranks == 1:
        return 0
    spec = job.model_spec
    nbytes = sum(tree_nodes) / 4 * job.bins * _BIN_BYTES * (spec.outputs if spec.vector_leaf else 1)
    exchanges = 1 + sum(n / 2 if spec.lossguide else math.log2(n + 1) for n in tree_nodes)
    return (2 * ranks - 1) / ranks * nbytes / link.bandwidth + 2 * ranks * exchanges * link.latency
