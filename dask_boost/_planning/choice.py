"""Chooses how many workers a fit takes: those that make it quicker, and all that its memory needs.

The cost model knows nothing of load or timing, so a cluster of the same shape gives the same count.
"""

from __future__ import annotations

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dask_boost._config import Network
from dask_boost._planning.budget import Budget
from dask_boost._planning.cost import Work, crowding
from dask_boost._planning.job import Job, MatrixStats
from dask_boost._planning.planner import make_plan
from dask_boost._planning.resources import WorkerResources

_AS_QUICK = 1.05
"""Of the counts whose time is within this factor of the least, the smallest is taken."""
LACK_OF_ROOM = "as fewer lack the room to train in RAM and to keep the raw rows"
BudgetOf = Callable[[WorkerResources], Budget]


@dataclass(frozen=True)
class Choice:
    """The number of workers for a fit, and why."""

    like: Sequence[WorkerResources]
    """That many of the largest workers. Others may stand in for them, and get the same rows."""
    among: int
    why: str
    least: int = 1
    """The fewest that have the memory."""
    least_memory: int = 0
    """The lowest memory limit with which a worker can stand in."""
    is_given: bool = False
    """Whether the user has said how many."""

    @property
    def count(self) -> int:
        return len(self.like)

    @property
    def least_threads(self) -> int:
        """The fewest threads with which a worker can stand in."""
        return 0 if self.is_given else _least_threads(self.like)

    def __str__(self) -> str:
        if self.among == 1:
            return "The fit takes the only worker."
        share = f"{self.count:,} of" if self.count < self.among else "all"
        return f"The fit takes {share} {self.among:,} workers, {self.why}."


def all_of(workers: Sequence[WorkerResources], why: str) -> Choice:
    return Choice(workers, len(workers), why)


def quickest(job: Job, workers: Sequence[WorkerResources], network: Network) -> Choice:
    """Return the choice that goes by time alone. ``workers`` has the largest first."""
    work = Work.of_job(job)
    seconds = {count: work.seconds_on(workers[:count], network) for count in _counts(workers)}
    least = min(seconds.values())
    count = next(count for count in seconds if seconds[count] <= _AS_QUICK * least)
    if count == len(workers):
        return all_of(workers, "as fewer would be slower")
    ratio = seconds[len(workers)] / seconds[count]
    slower = f"all would take about {ratio:,.{1 if ratio < 10 else 0}f} times as long"
    why = slower if ratio >= 1.1 else "more would be no quicker"
    return Choice(workers[:count], len(workers), f"as {why}")


def with_enough_memory(
    choice: Choice, job: Job, workers: Sequence[WorkerResources], budget_of: BudgetOf
) -> Choice:
    """Return a choice, or else that of the fewest more workers on which the job has room."""
    counts = [count for count in _counts(workers) if count >= max(choice.count, choice.least)]
    counts = counts[:1] if job.model_spec.one_rank else counts
    count = next((n for n in counts[:-1] if has_room(job, workers[:n], budget_of)), counts[-1])
    if count > choice.count:
        choice = Choice(workers[:count], len(workers), LACK_OF_ROOM, least=count)
    if count == len(workers):
        return choice

    def has_room_with(limit: int) -> bool:
        return has_room(job, [replace(w, memory_limit=limit) for w in choice.like], budget_of)

    own = min(worker.memory_limit for worker in choice.like)
    lower = sorted({worker.memory_limit for worker in workers if worker.memory_limit < own})
    least_memory = [*lower, own][bisect_left(lower, True, key=has_room_with)]
    return replace(choice, least_memory=least_memory)


def count_for_each_fold(
    job: Job, in_step: Choice, workers: Sequence[WorkerResources], network: Network
) -> list[int]:
    """Return the numbers of workers on which folds that run apart would end sooner, best first."""
    folds, one = job.model_spec.folds, Work.of_job(first_fold(job))

    @functools.cache
    def seconds(count: int) -> float:
        group = workers[:count]
        least_threads = _least_threads(group)
        alike = sum(worker.nthread >= least_threads for worker in workers)
        at_once = min(folds, alike // count)
        crowded = max(1, crowding(workers[: at_once * count]) / crowding(group))
        # One fit at a time bins the rows of a matrix.
        binning = replace(one, rounds=0).seconds_on(group, network)
        boosting = one.seconds_on(group, network) - binning
        return folds * binning + math.ceil(folds / at_once) * crowded * boosting

    together = Work.of_job(job).seconds_on(in_step.like, network)
    counts = [n for n in _counts(workers) if 2 * n <= len(workers)]
    return sorted((n for n in counts if _AS_QUICK * seconds(n) < together), key=seconds)


def first_fold(job: Job) -> Job:
    """Return the job of the first of some folds."""
    matrices = job.matrices[:: job.model_spec.folds]
    return replace(job, matrices=matrices, model_spec=replace(job.model_spec, folds=1))


def _least_threads(workers: Sequence[WorkerResources]) -> int:
    return math.ceil(min(worker.nthread for worker in workers) / 2)


def _counts(workers: Sequence[WorkerResources]) -> list[int]:
    """Return the counts to choose from. They are few, so that similar fits share their shards."""
    return [*(2**power for power in range((len(workers) - 1).bit_length())), len(workers)]


def has_room(job: Job, workers: Sequence[WorkerResources], budget_of: BudgetOf) -> bool:
    """Whether these workers can train from RAM, and leave the rows for fits on other workers."""

    def in_ram(matrix: MatrixStats) -> MatrixStats:
        return replace(matrix, storage="memory") if matrix.storage == "auto" else matrix

    in_ram_job = replace(job, matrices=tuple(map(in_ram, job.matrices)))
    plan = make_plan(in_ram_job, list(map(budget_of, workers)))
    is_persisted = all(source.is_persisted for source in job.sources)
    return plan.fits and (is_persisted or all(worker.kept_blocks for worker in plan.workers))
