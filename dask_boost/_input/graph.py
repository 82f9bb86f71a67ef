"""Builds the Dask graph behind some fields, and finds the tasks that a loading task can inline."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import dask.core
from dask.sizeof import sizeof
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.typing import Key
from distributed import Client

from dask_boost._input.source import Field
from dask_boost._internals import dask_graphs

T = TypeVar("T")

_MOST_INLINED = 64
"""The most tasks to inline. Running more one after another would lose real parallelism."""


def partition_graph(fields: Sequence[Field]) -> tuple[dict[Key, GraphNode], list[list[Key]]]:
    """Return one graph for all the fields, and the keys of each field's partitions in row order."""
    graph: dict[Key, GraphNode] = {}
    keys: dict[int, list[Key]] = {}
    for is_frame in (True, False):  # Dask cannot optimise frames and arrays together.
        chosen = [i for i, field in enumerate(fields) if field.is_frame == is_frame]
        if chosen:
            part, part_keys = dask_graphs.joint_graph([fields[i].collection for i in chosen])
            graph |= part
            keys |= dict(zip(chosen, part_keys, strict=True))
    return graph, [keys[i] for i in range(len(fields))]


def map_over_partitions(
    client: Client,
    function: Callable[[Any], T],
    graph: dict[Key, GraphNode],
    keys: Sequence[Sequence[Key]],
) -> list[list[T]]:
    """Compute the partitions of some fields, and return what a function makes of each."""
    name = f"boost-inspect-{uuid.uuid4().hex}"
    tasks = [
        [Task((name, field, i), function, TaskRef(key)) for i, key in enumerate(of_field)]
        for field, of_field in enumerate(keys)
    ]
    wanted = [[task.key for task in of_field] for of_field in tasks]
    return client.get(graph | {task.key: task for of_field in tasks for task in of_field}, wanted)


def is_persisted(graph: Mapping[Key, GraphNode], keys: Sequence[Key]) -> bool:
    """Return whether Dask holds all these partitions, whatever we do."""
    return not any(is_computed(graph, key) for key in keys)


@dataclass(frozen=True)
class InlinedSubgraph:
    """The tasks that compute some partitions, to be run inside the task that consumes them.

    If Dask ran them, a worker would read its next partition before the last was converted, in a
    thread outside our limits. Inlined, a raw partition exists only while our task has room for it.
    """

    tasks: dict[Key, GraphNode]
    inputs: tuple[Key, ...]
    """The results that Dask must supply: persisted, shared, or from too many tasks to inline."""
    outputs: tuple[Key, ...]
    """The keys of the partitions."""
    persisted: frozenset[Key]
    """The outputs that stay in the workers' memory whatever we do."""

    def run(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], int]:
        """Compute the partitions from the values of ``inputs``, and return them with a size.

        The size is their total in bytes, or that of a larger intermediate result, such as a read.
        """
        given = {key: DataNode(key, value) for key, value in zip(self.inputs, inputs, strict=True)}
        results = _MeasuringCache()
        partitions = dask.core.get(self.tasks | given, list(self.outputs), cache=results)
        return partitions, max(results.largest, sum(map(sizeof, partitions)))


class _MeasuringCache(dict[Key, Any]):
    """A cache for ``dask.core.get`` that records the size of the largest result put into it."""

    largest = 0

    def __setitem__(self, key: Key, value: Any) -> None:
        self.largest = max(self.largest, sizeof(value))
        super().__setitem__(key, value)


def inlined_subgraphs(
    graph: Mapping[Key, GraphNode], wanted: Sequence[Sequence[Key]]
) -> list[InlinedSubgraph]:
    """Return a subgraph for each group of keys, holding the tasks that no other group needs."""
    users = needed_keys(graph, [key for group in wanted for key in group])
    return [_subgraph(graph, users, tuple(group)) for group in wanted]


def needed_keys(graph: Mapping[Key, GraphNode], wanted: Sequence[Key]) -> Counter[Key]:
    """Return ``wanted`` and every key that they depend on, with how many times each is used."""
    users = Counter(wanted)
    pending = list(users)
    while pending:
        for dependency in _dependencies(graph, pending.pop()):
            if dependency not in users:
                pending.append(dependency)
            users[dependency] = users.get(dependency, 0) + 1
    return users


def _subgraph(
    graph: Mapping[Key, GraphNode], users: Counter[Key], outputs: tuple[Key, ...]
) -> InlinedSubgraph:
    """Inline the tasks behind ``outputs`` whose every use, as counted in ``users``, is inlined."""
    tasks: dict[Key, GraphNode] = {}
    persisted = frozenset(key for key in outputs if not is_computed(graph, key))
    own_users: dict[Key, int] = {}
    pending = list(outputs)
    while pending:
        key = pending.pop()
        own_users[key] = own_users.get(key, 0) + 1
        is_ours_alone = own_users[key] == users[key] and is_computed(graph, key)
        if is_ours_alone and not dask_graphs.needs_the_scheduler(graph[key]):
            tasks[key] = graph[key]
            pending.extend(graph[key].dependencies)
        if len(tasks) > _MOST_INLINED:
            return InlinedSubgraph({}, tuple(dict.fromkeys(outputs)), outputs, persisted)
    return InlinedSubgraph(
        tasks, tuple(key for key in own_users if key not in tasks), outputs, persisted
    )


def is_computed(graph: Mapping[Key, GraphNode], key: Key) -> bool:
    """Return whether the graph has a task that computes ``key``.

    A persisted result has none: it is absent from the graph, or refers to itself.
    """
    task = graph.get(key)
    return isinstance(task, GraphNode) and key not in task.dependencies


def _dependencies(graph: Mapping[Key, GraphNode], key: Key) -> frozenset[Key]:
    return graph[key].dependencies if is_computed(graph, key) else frozenset()
