"""Hands a fit's tasks to Dask, each to the worker that it is meant for."""

from __future__ import annotations

import functools
import itertools
import uuid
import warnings
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Client, Future

from dask_boost.cluster.stage import Stage, run_stage
from dask_boost.cluster.watchdog import TASK_PREFIX
from dask_boost.planning.memory import MOST_GATHERED
from dask_boost.planning.resources import Allotment

_PRIORITY = 1000


def stages(
    client: Client, phase: str, by_worker: Mapping[str, Stage], combine: Callable[..., Any] | None
) -> list[Future]:
    """With ``combine``, neighbours join their results in a tree, so that the client gets few."""
    # Dask's dashboard would take "boosting" for a hash, and leave it out of the name.
    name = f"{TASK_PREFIX}{phase.replace('boosting', 'training')}-{uuid.uuid4().hex}"
    numbers, addresses = itertools.count(), list(by_worker)

    def submit(address: str, *call: Any) -> Future:
        key = (name, next(numbers))
        return client.submit(*call, key=key, workers=[address], retries=0, priority=_PRIORITY)

    with warnings.catch_warnings():
        # The cuts of wide data are large, and Dask's advice on that is no use to the caller.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = [submit(address, run_stage, stage) for address, stage in by_worker.items()]
    while combine and len(futures) > MOST_GATHERED:
        futures = [
            submit(addresses[i], functools.reduce, combine, futures[i : i + 2])
            for i in range(0, len(futures), 2)
        ]
        addresses = addresses[::2]
    return futures


def near_their_rows(
    client: Client,
    graph: Mapping[Key, Any],
    keys: list[Key],
    places: Mapping[Key, float],
    workers: Sequence[Allotment],
) -> list[Future]:
    """``places`` says, of tasks that need no others, how far into a matrix their rows are.

    Each goes to the worker that is likely to train on those rows, unless it is busy or gone.
    """
    edges = list(itertools.accumulate(worker.share for worker in workers))
    by_worker: defaultdict[str, dict[Key, Any]] = defaultdict(dict)
    for key, place in places.items():
        by_worker[workers[bisect(edges, place * edges[-1])].address][key] = graph[key]
    placed: list[Future] = []
    try:
        for address, tasks in by_worker.items():
            placed += client.get(
                tasks, list(tasks), workers=[address], allow_other_workers=True, sync=False
            )
        rest = {key: task for key, task in graph.items() if key not in places}
        return client.get(rest, keys, sync=False)
    finally:
        for future in placed:
            future.release()
