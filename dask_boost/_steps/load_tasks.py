"""Runs the tasks that load some partitions, on the workers that have room for them."""

from __future__ import annotations

import math
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from dask_boost._blocks.block import BlockKey
from dask_boost._config import Limits
from dask_boost._input.graph import (
    InlinedSubgraph,
    inlined_subgraphs,
    needed_keys,
)
from dask_boost._input.row_column import RowColumn
from dask_boost._input.source import Field
from dask_boost._input.source_run import SourceRun
from dask_boost._planning.memory import (
    SIMILAR_LIMITS,
    reading_bytes,
    room_on_a_fresh_worker,
)
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.leases import TASK_PREFIX
from dask_boost._session.attempt import FitAttempt
from dask_boost._table.dataset import Dataset
from dask_boost._worker.loading import (
    LoadResults,
    LoadSpec,
    Target,
    load_task,
    merge_results,
    merge_task,
)
from dask_boost._worker.memory import NoRoomToLoad
from dask_boost._worker.task import call_with_plugin
from dask_boost.errors import BudgetError

_FAN_IN, _FAN_IN_WITH_NAMES = 32, 8
"""The results that one task merges. Those of frames may each hold many category names."""


@dataclass(frozen=True)
class Source:
    """The partitions to load of one field of a matrix, or of a column that has come later."""

    dataset: Dataset
    matrix: str
    """The id under which the workers are to hold its blocks."""
    run: SourceRun
    name: str
    """The field's name in the run."""
    partitions: Collection[int]
    column: RowColumn | None = None

    @property
    def field(self) -> Field:
        return self.run.fields[self.name]

    @property
    def keys(self) -> list[Key]:
        return self.run.keys[self.name]


class _Load(NamedTuple):
    """One task, which loads a partition of some sources."""

    spec: LoadSpec
    partition: int
    place: float
    """How far into the rows the partition is, from 0 to 1."""
    subgraph: InlinedSubgraph


def load_partitions(
    attempt: FitAttempt, graph: dict[Key, Any], sources: Sequence[Source]
) -> LoadResults:
    """Run a task for each of the partitions that are to be loaded."""
    limits, tasks, keys = attempt.session.settings.limits, [], []
    for group in _groups(graph, sources):
        spec, count = _load_spec(group, limits), len(group[0].keys)
        for i in sorted(set[int]().union(*(source.partitions for source in group))):
            tasks.append((spec, i, (i + 0.5) / count))
            keys.append([source.keys[i] for source in group])
    subgraphs = inlined_subgraphs(graph, keys)
    loads = [_Load(*task, subgraph) for task, subgraph in zip(tasks, subgraphs, strict=True)]
    fan_in = (
        _FAN_IN_WITH_NAMES if any(s.dataset.table.features.is_frame for s in sources) else _FAN_IN
    )

    def run(loads: Sequence[_Load], workers: Sequence[WorkerResources]) -> LoadResults:
        while True:
            try:
                return _run(attempt, graph, loads, workers, fan_in)
            except NoRoomToLoad as error:
                workers = [w for w in workers if w.memory_limit > SIMILAR_LIMITS * error.limit]
                if not workers:
                    raise BudgetError(str(error)) from None
                attempt.keep_off_other_workers()

    with attempt.progress("loading", len(loads), "partitions"):
        size, results = max(load.spec.partition_bytes for load in loads), []
        largest = _with_room(attempt.workers, math.inf, limits)
        # Results that Dask computes for several tasks must come from one run of the graph.
        if len(largest) < len(attempt.workers) and not (size or any(s.inputs for s in subgraphs)):
            results.append(run(loads[:1], largest))
            size, loads = max(r.largest_partition for r in results[0].values()), loads[1:]
        if loads:
            needed = reading_bytes(size, size, any(load.spec.from_frames for load in loads))
            results.append(run(loads, _with_room(attempt.workers, needed, limits)))
    return results[0] if len(results) == 1 else merge_results(results)


def _with_room(
    workers: Sequence[WorkerResources], needed: float, limits: Limits
) -> list[WorkerResources]:
    """Return the workers that have room for a task of so many bytes, and at least the largest."""
    most = max(worker.memory_limit for worker in workers)
    return [
        worker
        for worker in workers
        if SIMILAR_LIMITS * worker.memory_limit >= most
        or room_on_a_fresh_worker(limits.memory_fraction * worker.memory_limit) >= needed
    ]


def _run(
    attempt: FitAttempt,
    graph: dict[Key, Any],
    loads: Sequence[_Load],
    workers: Sequence[WorkerResources],
    fan_in: int,
) -> LoadResults:
    name = f"{TASK_PREFIX}loading-{uuid.uuid4().hex}"
    least_limit = min(worker.memory_limit for worker in workers)
    places: dict[Key, float] = {}
    graph = dict(graph) if any(load.subgraph.inputs for load in loads) else {}
    for i, (spec, partition, place, subgraph) in enumerate(loads):
        inputs = map(TaskRef, subgraph.inputs)
        graph[name, i] = Task(
            (name, i), call_with_plugin, load_task, spec, least_limit, partition, subgraph, *inputs
        )
        if not subgraph.inputs:
            places[name, i] = place
    keys: list[Key] = [(name, i) for i in range(len(loads))]
    root = _add_merge_tree(graph, keys, fan_in, loads[0].spec.limits)
    (results,) = attempt.compute(graph, [root], places, workers)
    return results


def _groups(graph: Mapping[Key, Any], sources: Sequence[Source]) -> list[list[Source]]:
    """Group the sources that can be loaded by one task for each partition.

    Those with a common task should be together. If two of our tasks needed the same read, Dask
    would run it for them, outside our limits on threads and memory.
    """
    groups: list[tuple[list[Source], set[Key]]] = []
    for source in sources:
        tasks = set(needed_keys(graph, source.keys[:1]))
        for group, group_tasks in groups:
            is_related = group[-1].run is source.run or tasks & group_tasks
            if is_related and len(group[0].keys) == len(source.keys):
                group.append(source)
                group_tasks |= tasks
                break
        else:
            groups.append(([source], tasks))
    return [group for group, _ in groups]


def _load_spec(group: Sequence[Source], limits: Limits) -> LoadSpec:
    targets = [
        Target(
            source.matrix,
            source.run.id,
            source.field.converter,
            BlockKey(source.name, source.run.first_partition, 0),
            source.column is not None,
            source.column.reducer if source.column else None,
            source.dataset.storage == "disk",
            source.field.is_frame and source.dataset.table.features.is_frame,
        )
        for source in group
    ]
    fields = [source.field for source in group]
    sizes = [field.largest_partition for field in fields]
    return LoadSpec(
        tuple(targets),
        limits,
        sum(sizes) if all(sizes) else 0,
        group[0].run.largest_whole,
        any(field.is_frame for field in fields),
        any(field.may_be_sparse for field in fields),
    )


def _add_merge_tree(graph: dict[Key, Any], keys: list[Key], fan_in: int, limits: Limits) -> Key:
    """Add a tree of tasks that merges these tasks' results in order, and return its root."""
    while len(keys) > 1:
        name = f"{TASK_PREFIX}tallying-{uuid.uuid4().hex}"
        groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
        keys = [(name, i) for i in range(len(groups))]
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, call_with_plugin, merge_task, limits, List(*map(TaskRef, group)))
    return keys[0]
