"""Works out the memory and disk that a fit is allowed on each worker, and groups similar ones."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_boost._config import Limits
from dask_boost._planning.job import Usage
from dask_boost._planning.resources import WorkerResources

_STEPS = 128
"""Sizes are rounded to this many steps, and workers whose sizes round alike form a group."""
_SIZES = ("held", "shards", "spillable", "dask_data")
"""The fields of ``Usage`` that are compared in this way."""


@dataclass(frozen=True)
class Budget:
    """A worker, its current usage, and the bytes that a fit is allowed on it."""

    worker: WorkerResources
    usage: Usage
    allowed: int
    """The size that the worker's whole process may reach."""
    disk_allowed: int
    gpu_allowed: int = 0


def budgets(
    workers: Sequence[WorkerResources],
    usages: Sequence[Usage],
    memory_fraction: float,
    gpu_fraction: float = Limits.gpu_fraction,
) -> list[Budget]:
    """Return each worker's budget, given its current usage.

    Workers that spill to the same file system share its free space equally.
    """
    pairs = list(zip(workers, usages, strict=True))
    sharing = Counter((worker.host, usage.file_system) for worker, usage in pairs)
    own_files: Counter[tuple[str, int]] = Counter()
    for worker, usage in pairs:
        own_files[worker.host, usage.file_system] += usage.own_files

    def free(disk: tuple[str, int], usage: Usage) -> int:
        return (usage.disk_free + own_files[disk]) // sharing[disk]

    return [
        Budget(
            worker,
            usage,
            int(worker.memory_limit * memory_fraction),
            min(usage.disk_allowance, free((worker.host, usage.file_system), usage)),
            int(min(usage.gpu.free * gpu_fraction, usage.gpu.limit or math.inf))
            if usage.gpu
            else 0,
        )
        for worker, usage in pairs
    ]


def representative_workers(cluster: Sequence[Budget]) -> tuple[list[Budget], list[int]]:
    """Group similar workers, and return a budget for each group and each worker's group number.

    A group's budget is the worst case of its members, so what fits it fits them all. Planning by
    group makes a thousand workers about as fast to plan as a few.
    """
    groups: defaultdict[Any, list[Budget]] = defaultdict(list)
    keys = list(map(_group_key, cluster))
    for key, budget in zip(keys, cluster, strict=True):
        groups[key].append(budget)
    numbers = {key: number for number, key in enumerate(groups)}
    return list(map(_worst_case, groups.values())), [numbers[key] for key in keys]


def _group_key(budget: Budget) -> tuple[Any, ...]:
    """Return a key that is equal for workers that can be planned as one."""
    usage, room = budget.usage, (budget.allowed, budget.disk_allowed, budget.gpu_allowed)
    return (
        (budget.worker.nthread, budget.worker.gpu is None),
        (usage.layout, usage.has_all_shards, usage.blocks_spilled, usage.disk_is_memory),
        usage.kept_blocks > 0,
        *(int(_STEPS * math.log1p(size)) for size in room),
        *(_STEPS * getattr(usage, name) // max(1, budget.allowed) for name in _SIZES),
    )


def _worst_case(alike: list[Budget]) -> Budget:
    """Return a budget with the highest usage and the lowest allowances in a group."""
    sizes = {name: max(getattr(budget.usage, name) for budget in alike) for name in _SIZES}
    return Budget(
        alike[0].worker,
        replace(alike[0].usage, **sizes),
        min(budget.allowed for budget in alike),
        min(budget.disk_allowed for budget in alike),
        min(budget.gpu_allowed for budget in alike),
    )
