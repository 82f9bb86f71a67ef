"""The cost model: how long a job takes on some workers, from its sizes and their hardware alone.

The rows are divided among the ranks. But each rank searches all histograms for splits, and sends
them all around a ring, however few rows it has. The constants are seconds of one thread, fitted to
fits on one to four workers. ``benchmarks/worker_count.py`` repeats such measurements. Only their
ratios to each other and to the network decide anything.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dask_boost._config import Network
from dask_boost._planning.job import Job
from dask_boost._planning.resources import WorkerResources

_ROW_AND_LEVEL = 5e-9
"""To send a row down one level of a tree."""
_VALUE, _VALUE_AND_LEVEL = 0.6e-9, 0.2e-9
"""To add a value to the root's histogram, and to those of one level, of which half are built."""
_VALUE_TO_BIN = 70e-9
_BIN_TO_SEARCH = 16e-9
_BYTE_TO_SEND, _BYTE_TO_ENCRYPT = 1.5e-9, 5e-9
_STEP_ON_ONE_HOST = 50e-6
_CALL, _JOINING = 0.05, 0.08
"""What any fit takes, and what connecting its ranks adds each time that they double."""
_WAITING = 0.2
"""Ranks wait for the slowest of them, by this share of their work."""
_USUAL_BANDWIDTH = 1.25e9
"""10 Gbit/s, for a network interface that does not tell its speed."""
_ROWS_FOR_A_LEAF = 10
"""A deep tree has a leaf for about so many times the fewest rows that one may have."""
_REUSE = 2
"""Shards are taken to serve so many fits, which share the time that it takes to bin them."""
_ROUNDS_FOR_A_SAMPLE = 10
_PREDICTING_SHARE = 0.05
"""To run a finished round over the rows takes about this share of the time that it took to grow."""
_PLANNING = 1


@dataclass(frozen=True)
class Work:
    """The sizes of a job that decide its time."""

    rounds: int
    row_seconds: float
    """What one thread would take for the rows in a round."""
    binning_seconds: float
    bins: int
    """The entries in one node's histogram."""
    splits: float
    """The nodes that are split in a round, in all of its trees."""
    exchanges: float
    """How often the ranks add something up in a round."""

    @classmethod
    def of_job(cls, job: Job) -> Work:
        spec, train = job.model_spec, job.matrices[0]
        leaves = min(
            2 ** min(spec.max_depth or 40, 40),
            spec.max_leaves or math.inf,
            max(2, train.rows / (_ROWS_FOR_A_LEAF * spec.least_leaf_rows)),
        )
        levels = min(spec.max_depth or math.inf, 2 * math.log2(leaves))
        outputs = spec.outputs * spec.parallel_trees
        trees = spec.folds * (spec.parallel_trees if spec.vector_leaf else outputs)
        rows = sum(matrix.rows for matrix in job.streamed or job.matrices)
        values = sum(matrix.stored(matrix.rows) for matrix in job.trained)
        row_seconds = outputs * (
            rows * levels * _ROW_AND_LEVEL + values * (_VALUE + levels * _VALUE_AND_LEVEL)
        )
        binning = _VALUE_TO_BIN * sum(matrix.stored(matrix.rows) for matrix in job.matrices)
        if spec.approx:
            row_seconds += binning
        elif job.streamed:
            row_seconds += binning / _ROUNDS_FOR_A_SAMPLE
        return cls(
            spec.rounds,
            row_seconds,
            binning,
            job.bins * (spec.outputs if spec.vector_leaf else 1),
            trees * (leaves - 1),
            trees * (2 + (leaves if spec.lossguide else levels)),
        )

    @property
    def histogram_bytes(self) -> float:
        """The size of what the ranks add up in a round: one histogram for every second split."""
        return 16 * self.bins * self.splits / 2

    def seconds_on(self, ranks: Sequence[WorkerResources], network: Network) -> float:
        """Return the time of the whole fit."""
        on_rows = self.rounds * self.row_seconds + self.binning_seconds / _REUSE
        repeated = self.rounds * self.repeated_seconds(ranks, network)
        return _CALL + _JOINING * math.log2(len(ranks)) + on_rows / _speed(ranks) + repeated

    def repeated_seconds(self, ranks: Sequence[WorkerResources], network: Network) -> float:
        """Return the part of a round that more ranks do not shorten."""
        count = len(ranks)
        searching = _BIN_TO_SEARCH * self.bins * self.splits / min(r.nthread for r in ranks)
        if ranks[0].gpu:
            searching = 0  # It has not been measured, and is far quicker than on a thread.
        if count == 1:
            return searching
        steps = 2 * count - 1
        sent = steps / count * self.histogram_bytes
        is_encrypted = ranks[0].address.startswith("tls")
        sending = sent * (_BYTE_TO_SEND + is_encrypted * _BYTE_TO_ENCRYPT)
        stepping = self.exchanges * steps * _STEP_ON_ONE_HOST
        seconds = crowding(ranks) * (searching + sending + stepping)
        if len({rank.host for rank in ranks}) == 1:
            return seconds
        slowest = min(rank.hardware.bandwidth or _USUAL_BANDWIDTH for rank in ranks)
        on_the_wire = sent / (network.bandwidth or slowest)
        return seconds + on_the_wire + self.exchanges * steps * network.latency


@dataclass(frozen=True)
class Pace:
    """How far a running fit has got, and how fast it goes on its present workers."""

    rounds_done: int
    rounds_left: int
    round_seconds: float
    binning_seconds: float


def seconds_saved(
    work: Work,
    pace: Pace,
    now: Sequence[WorkerResources],
    then: Sequence[WorkerResources],
    network: Network,
) -> float:
    """Return how much sooner a running fit would end on other ranks. It may be negative."""
    repeated_now, repeated_then = (work.repeated_seconds(ranks, network) for ranks in (now, then))
    on_rows = max(0, pace.round_seconds - repeated_now)
    round_then = on_rows * _speed(now) / _speed(then) + repeated_then
    # The rows move, which takes about as long as to bin them, and are binned and predicted again.
    predicting = _PREDICTING_SHARE * pace.rounds_done * on_rows
    standstill = 2 * pace.binning_seconds + predicting + _PLANNING
    return pace.rounds_left * (pace.round_seconds - round_then) - standstill


def _speed(ranks: Sequence[WorkerResources]) -> float:
    """Return how many times as fast as one thread some ranks get through rows."""
    waiting = 1 + _WAITING if len(ranks) > 1 else 1
    return sum(rank.share for rank in ranks) / crowding(ranks) / waiting


def crowding(ranks: Sequence[WorkerResources]) -> float:
    """Return the most threads that have to share one core, and at least 1."""
    by_host: dict[str, float] = defaultdict(float)
    by_machine: dict[str, float] = defaultdict(float)
    for rank in ranks:
        by_host[rank.host] += rank.share / rank.hardware.host_cores
        by_machine[rank.hardware.machine or rank.host] += rank.share / rank.hardware.machine_cores
    return max(1, *by_host.values(), *by_machine.values())
