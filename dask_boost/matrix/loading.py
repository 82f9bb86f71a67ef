"""Computes partitions, once each, into blocks on whichever workers Dask chooses."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_boost.cluster import connection, process_memory
from dask_boost.cluster.lease import Lease
from dask_boost.cluster.stage import detaching_errors
from dask_boost.cluster.staging import Stager
from dask_boost.cluster.threads import parallel_map
from dask_boost.config import Limits
from dask_boost.data.blocks import (
    BLOCK_VALUES,
    FEATURES,
    Block,
    BlockKey,
    even_slices,
    rows_in,
)
from dask_boost.data.catalog import BlockInfo, Catalog, Receipt
from dask_boost.data.categories import ColumnKinds
from dask_boost.data.convert import Converter, is_view_of, row_slice
from dask_boost.data.graph import Recipe, check_same_shuffles, partition_graph, recipes
from dask_boost.data.row_order import RowOrder
from dask_boost.matrix.dataset import Dataset, Loaded
from dask_boost.planning import memory

_FAN_IN = 32
_UNKNOWN_PARTITION = 256 * memory.MIB
"""What a partition is taken to weigh until the worker has seen one."""


@dataclass(frozen=True)
class _Load:
    """What the tasks for some fields with equally many partitions have in common."""

    matrix: str
    converters: tuple[Converter, ...]
    limits: Limits
    partition_bytes: int
    to_disk: bool
    check_order: bool


def read(lease: Lease, datasets: Sequence[Dataset], limits: Limits) -> None:
    """Load whole data sets, in one graph because they often come from one source."""
    graph, keys = partition_graph([f for dataset in datasets for f in dataset.fields.values()])
    remaining = iter(keys)
    for dataset in datasets:
        dataset.loaded = Loaded(
            graph=graph, keys={name: next(remaining) for name in dataset.fields}
        )
        check_same_shuffles(graph, dataset.loaded.keys)
        lease.call("own", dataset.client.id, [dataset.loaded.id])
    receipts = _compute(lease, dict.fromkeys(datasets), limits)
    for dataset, receipt in zip(datasets, receipts, strict=True):
        dataset.state.catalog = Catalog(list(dataset.fields), receipt)


def read_again(
    lease: Lease, blocks: Mapping[Dataset, Collection[BlockKey]], limits: Limits
) -> None:
    """Recompute the partitions behind blocks that were released once binned."""
    for dataset, receipt in zip(blocks, _compute(lease, blocks, limits), strict=True):
        dataset.catalog.check_unchanged(receipt)


def forget(dataset: Dataset, *, wait: bool) -> None:
    """Free all that the workers hold. The next fit would read the source again."""
    loaded, dataset.loaded = dataset.loaded, None
    client = dataset.client
    if loaded is not None and client.status == "running":
        send = connection.call if wait and not client.asynchronous else connection.call_soon
        send(client, "drop", client.id, [loaded.id])


def _compute(
    lease: Lease, blocks: Mapping[Dataset, Collection[BlockKey] | None], limits: Limits
) -> list[Receipt]:
    graph: dict[Key, Any] = {}
    for source in {id(dataset.state.graph): dataset.state.graph for dataset in blocks}.values():
        graph |= source
    loads = [
        (dataset, *load)
        for dataset, keys in blocks.items()
        for load in _loads(dataset, keys, limits)
    ]
    token = uuid.uuid4().hex
    leaves: dict[Dataset, list[Key]] = defaultdict(list)
    planned = recipes(graph, [keys for *_, keys in loads])
    for i, ((dataset, load, partition, _), recipe) in enumerate(zip(loads, planned, strict=True)):
        key = (f"boost-load-{token}", i)
        graph[key] = Task(
            key, detaching_errors, _load, load, partition, recipe, *map(TaskRef, recipe.inputs)
        )
        leaves[dataset].append(key)
    return lease.compute(graph, [_join(graph, leaves[dataset]) for dataset in blocks])


def _loads(
    dataset: Dataset, blocks: Collection[BlockKey] | None, limits: Limits
) -> list[tuple[_Load, int, list[Key]]]:
    """Fields with equally many partitions share tasks, as they usually share their source."""
    state = dataset.state
    groups = defaultdict(list)
    for name, keys in state.keys.items():
        groups[len(keys)].append(name)
    frames = [name for name, field in dataset.fields.items() if field.is_frame]
    loads = []
    for count, names in groups.items():
        load = _Load(
            state.id,
            tuple(dataset.fields[name].converter for name in names),
            limits,
            sum(dataset.fields[name].largest_partition for name in names),
            to_disk=dataset.storage == "disk",
            check_order=FEATURES in frames and len(frames) > 1,
        )
        wanted = (
            range(count) if blocks is None else {b.partition for b in blocks if b.field in names}
        )
        loads += [(load, i, [state.keys[name][i] for name in names]) for i in sorted(wanted)]
    return loads


def _join(graph: dict[Key, Any], keys: list[Key]) -> Key:
    """Add a tree of tasks that joins receipts in order."""
    while len(keys) > 1:
        name = f"boost-count-{uuid.uuid4().hex}"
        groups = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
        keys = [(name, i) for i in range(len(groups))]
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, Receipt.join, *map(TaskRef, group))
    return keys[0]


def _load(load: _Load, index: int, recipe: Recipe, *inputs: Any) -> Receipt:
    stager = Stager(load.matrix, load.limits, 0 if load.to_disk else memory.STAGING_SHARE)
    holding = stager.holding

    def needed() -> int:
        size = holding.largest_partition or load.partition_bytes or _UNKNOWN_PARTITION
        return memory.reading_bytes(size if recipe.tasks else 0, size)

    def most_at_once() -> int:
        return int((1 - memory.STAGING_SHARE) * stager.allowed // needed())

    with stager.agent.threads.one(most_at_once):
        if holding.largest_partition or load.partition_bytes:
            stager.make_room(needed())
        partitions = recipe.run(inputs)
        size = sum(map(sizeof, partitions))
        holding.largest_partition = max(holding.largest_partition, size)
        receipts = [
            _store(stager, converter, index, partition, key in recipe.persisted)
            for converter, key, partition in zip(
                load.converters, recipe.outputs, partitions, strict=True
            )
        ]
        fields = [converter.field for converter in load.converters] if load.check_order else []
        orders = {name: RowOrder.of(p) for name, p in zip(fields, partitions, strict=False)}
        del partitions
        if size > memory.MIB:
            process_memory.trim()  # Arrow keeps what a Parquet read has freed.
    return replace(Receipt.join(*receipts), orders=orders, largest_partition=size)


def _store(
    stager: Stager, converter: Converter, index: int, partition: Any, persisted: bool
) -> Receipt:
    where = f"partition {index}"
    table = converter.table(partition, where)
    slices = even_slices(table.shape[0], rows_in(BLOCK_VALUES, table.shape[1]))

    def store_piece(piece: int) -> tuple[BlockInfo, dict[int, list[str]], np.ndarray]:
        block = converter.convert(row_slice(table, *slices[piece]), where)
        is_view = is_view_of(block, table)
        borrowed = is_view and persisted
        if is_view and not borrowed:
            # A view would keep all of its partition alive.
            block = Block(block.values.copy(order="K"), block.labels)
        key, filled = BlockKey(converter.field, index, piece), block.filled()
        stager.store(key, block, borrowed=borrowed)
        return BlockInfo.of(key, block, filled), block.labels, filled

    most = int((1 - memory.STAGING_SHARE) * stager.allowed // (2 * memory.CONVERSION_BYTES))
    with stager.agent.threads.widen(min(len(slices), most)) as threads:
        pieces = list(parallel_map(store_piece, range(len(slices)), threads))
    blocks = [info for info, *_ in pieces]
    if converter.field != FEATURES:
        return Receipt(blocks)
    return Receipt(blocks, ColumnKinds.of(table, [piece[1:] for piece in pieces]))
