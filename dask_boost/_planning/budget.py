"""What a fit is allowed on each worker."""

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
"""Workers are alike if their sizes fall within the same of so many steps."""
_SIZES = ("held", "shards", "spillable", "dask_data")


@dataclass(frozen=True)
class Budget:
    """A worker, and what a fit is allowed on it."""

    worker: WorkerResources
    usage: Usage
    allowed: int
    disk_allowed: int
    gpu_allowed: int = 0


def budgets(
    workers: Sequence[WorkerResources],
    usages: Sequence[Usage],
    memory_fraction: float,
    gpu_fraction: float = Limits.gpu_fraction,
) -> list[Budget]:
    """Workers that spill to one file system share its free space."""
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
    """The worst of each group of workers that are alike, and each worker's group.

    A thousand workers are then planned about as fast as a few.
    """
    groups: defaultdict[Any, list[Budget]] = defaultdict(list)
    keys = list(map(_likeness, cluster))
    for key, budget in zip(keys, cluster, strict=True):
        groups[key].append(budget)
    numbers = {key: number for number, key in enumerate(groups)}
    return list(map(_worst, groups.values())), [numbers[key] for key in keys]


def _likeness(budget: Budget) -> tuple[Any, ...]:
    usage, room = budget.usage, (budget.allowed, budget.disk_allowed, budget.gpu_allowed)
    return (
        (budget.worker.nthread, budget.worker.gpu is None),
        (usage.layout, usage.has_all_shards, usage.blocks_spilled, usage.disk_is_memory),
        *(int(_STEPS * math.log1p(size)) for size in room),
        *(_STEPS * getattr(usage, name) // max(1, budget.allowed) for name in _SIZES),
    )


def _worst(alike: list[Budget]) -> Budget:
    sizes = {name: max(getattr(budget.usage, name) for budget in alike) for name in _SIZES}
    return Budget(
        alike[0].worker,
        replace(alike[0].usage, **sizes),
        min(budget.allowed for budget in alike),
        min(budget.disk_allowed for budget in alike),
        min(budget.gpu_allowed for budget in alike),
    )
