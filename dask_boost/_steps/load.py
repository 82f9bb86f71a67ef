"""Computes partitions, once each, into blocks on whichever workers Dask chooses."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, Block, BlockKey
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.queries import QID, Queries
from dask_boost._client import connection
from dask_boost._client.dataset import Dataset, Loaded
from dask_boost._client.session import FitSession
from dask_boost._config import Limits
from dask_boost._input.catalog import BlockInfo, Catalog, ColumnKinds, ColumnStats, LoadResult
from dask_boost._input.convert import Converter, is_view_of
from dask_boost._input.graph import (
    InlinedSubgraph,
    check_same_shuffles,
    inlined_subgraphs,
    needed_keys,
    partition_graph,
)
from dask_boost._input.row_order import RowOrder
from dask_boost._planning import memory
from dask_boost._protocol.leases import TASK_PREFIX
from dask_boost._worker import process
from dask_boost._worker.memory import Stager
from dask_boost._worker.task import detaching_errors
from dask_boost._worker.threads import parallel_map
from dask_boost.errors import DataError

_FAN_IN = 32
_Group = list[tuple[Dataset, str]]
"""Fields with equally many partitions, which one task a partition loads together."""
LoadResults = dict[str, LoadResult]
"""By matrix."""


class SourceChanged(DataError):
    """A source came out differently the second time."""

    @classmethod
    def in_field(cls, field: str) -> SourceChanged:
        return cls(
            f"Some of {field} had to be computed again, and came out differently. Seed what is "
            "random in it or write it to Parquet, and make a new matrix."
        )


class ReloadNeeded(Exception):
    """Regrouped blocks are lacking. Their data set has to be read whole."""


def read(session: FitSession, datasets: Sequence[Dataset], limits: Limits) -> None:
    """Load whole data sets, in one graph because they often come from one source."""
    graph, keys = partition_graph([f for dataset in datasets for f in dataset.fields.values()])
    remaining = iter(keys)
    for dataset in datasets:
        earlier = dataset.loaded or Loaded()
        forget(dataset, wait=True)
        dataset.loaded = Loaded(
            graph=graph,
            keys={name: next(remaining) for name in dataset.fields},
            binning=earlier.binning,
            earlier_checksums=earlier.earlier_checksums,
        )
        check_same_shuffles(graph, dataset.loaded.keys)
        dataset.client = dataset.client or session.client
        session.call("own", dataset.client.id, dataset.loaded.holder, dataset.loaded.id)
    results = _compute(session, dict.fromkeys(datasets), limits)
    for dataset, result in zip(datasets, results, strict=True):
        catalog = Catalog(list(dataset.fields), result)
        if earlier_checksums := dataset.state.earlier_checksums:
            _check_same_rows(earlier_checksums, catalog.checksums)
        dataset.state.catalog = catalog


def _check_same_rows(earlier: Mapping[str, Checksum], now: Mapping[str, Checksum]) -> None:
    for name in earlier:
        if not now[name].has_rows_of(earlier[name]):
            raise SourceChanged.in_field(name)
    # Were only one of these reordered, the rows would have other labels.
    reordered = {name for name in earlier if now[name] != earlier[name]}
    if "label" in earlier and len(odd := reordered & {FEATURES, "label"}) == 1:
        raise SourceChanged.in_field(odd.pop())


def read_again(
    session: FitSession, blocks: Mapping[Dataset, Collection[BlockKey]], limits: Limits
) -> None:
    """Recompute the partitions behind blocks that were lost, or released once binned.

    A data set whose blocks differ becomes unread: a shuffle may only have reordered its rows.
    """
    if regrouped := [dataset for dataset in blocks if dataset.catalog.is_regrouped]:
        for dataset in regrouped:
            _mark_unread(dataset)
        raise ReloadNeeded
    changed = []
    for dataset, result in zip(blocks, _compute(session, blocks, limits), strict=True):
        if missing := set(blocks[dataset]) - {block.key for block in result.blocks}:
            _mark_unread(dataset)
            changed.append(min(missing).field)
    if changed:
        raise SourceChanged.in_field(changed[0])


def _mark_unread(dataset: Dataset) -> None:
    dataset.state.earlier_checksums, dataset.state.catalog = dataset.catalog.checksums, None


def adopt(session: FitSession, dataset: Dataset) -> None:
    """A pickled copy uses what the workers hold for its original, if that is still open."""
    if dataset.loaded and not dataset.loaded.holder:
        dataset.client, holder = session.client, uuid.uuid4().hex
        is_held = session.call("share", session.client.id, holder, dataset.loaded.id)
        dataset.loaded = replace(dataset.loaded, holder=holder) if is_held else None


def forget(dataset: Dataset, *, wait: bool) -> None:
    """Free all that the workers hold. The next fit would read the source again."""
    loaded, dataset.loaded = dataset.loaded, None
    client = dataset.client
    if loaded and loaded.holder and client and client.status == "running":
        send = connection.call if wait and not client.asynchronous else connection.call_soon
        send(client, "drop", loaded.holder, loaded.id)


def _compute(
    session: FitSession, blocks: Mapping[Dataset, Collection[BlockKey] | None], limits: Limits
) -> list[LoadResult]:
    graph: dict[Key, Any] = {}
    for source in {id(dataset.state.graph): dataset.state.graph for dataset in blocks}.values():
        graph |= source
    loads = []
    for group in _groups(graph, list(blocks)):
        spec, columns = _load_spec(group, limits), [d.state.keys[name] for d, name in group]
        wanted: set[int] = set()
        for dataset, name in group:
            keys = blocks[dataset]
            every = range(len(columns[0]))
            wanted.update(every if keys is None else (k.partition for k in keys if k.field == name))
        loads += [
            (spec, i, (i + 0.5) / len(every), [own[i] for own in columns]) for i in sorted(wanted)
        ]
    name = f"{TASK_PREFIX}loading-{uuid.uuid4().hex}"
    planned = inlined_subgraphs(graph, [keys for *_, keys in loads])
    places: dict[Key, float] = {}
    graph = graph if any(subgraph.inputs for subgraph in planned) else {}
    for i, ((spec, partition, place, _), subgraph) in enumerate(zip(loads, planned, strict=True)):
        inputs = map(TaskRef, subgraph.inputs)
        graph[name, i] = Task(
            (name, i), detaching_errors, load_task, spec, partition, subgraph, *inputs
        )
        if not subgraph.inputs:
            places[name, i] = place
    root = _join(graph, [(name, i) for i in range(len(loads))])
    with session.step("loading", len(loads), "partitions"):
        (results,) = session.compute(graph, [root], places)
    return [results[dataset.state.id] for dataset in blocks]


def _groups(graph: Mapping[Key, Any], datasets: Sequence[Dataset]) -> list[_Group]:
    """A source that two tasks share is left to Dask, outside our limits. So they become one."""
    groups: list[tuple[_Group, int, set[Key]]] = []
    for dataset in datasets:
        for name, keys in dataset.state.keys.items():
            sources = set(needed_keys(graph, keys[:1]))
            for group, count, group_sources in groups:
                if count == len(keys) and (group[-1][0] is dataset or sources & group_sources):
                    group.append((dataset, name))
                    group_sources |= sources
                    break
            else:
                groups.append(([(dataset, name)], len(keys), sources))
    return [group for group, *_ in groups]


def _load_spec(group: _Group, limits: Limits) -> LoadSpec:
    targets = []
    for dataset, name in group:
        frames = [other for other, field in dataset.fields.items() if field.is_frame]
        check_order = FEATURES in frames and len(frames) > 1
        converter = dataset.fields[name].converter
        targets.append(Target(dataset.state.id, converter, dataset.storage == "disk", check_order))
    fields = [dataset.fields[name] for dataset, name in group]
    sizes = [field.largest_partition for field in fields]
    return LoadSpec(
        tuple(targets),
        limits,
        sum(sizes) if all(sizes) else 0,
        any(field.is_frame for field in fields),
        any(field.may_be_sparse for field in fields),
    )


def _join(graph: dict[Key, Any], keys: list[Key]) -> Key:
    """Add a tree of tasks that joins receipts in order."""
    while len(keys) > 1:
        name = f"{TASK_PREFIX}tallying-{uuid.uuid4().hex}"
        groups = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
        keys = [(name, i) for i in range(len(groups))]
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, join, List(*map(TaskRef, group)))
    return keys[0]


@dataclass(frozen=True)
class Target:
    """One field of one matrix."""

    matrix: str
    converter: Converter
    to_disk: bool
    check_order: bool


@dataclass(frozen=True)
class LoadSpec:
    """What the tasks for some fields have in common."""

    targets: tuple[Target, ...]
    limits: Limits
    partition_bytes: int
    """0 if that is unknown."""
    from_frames: bool
    may_be_sparse: bool


def load_task(spec: LoadSpec, index: int, subgraph: InlinedSubgraph, *inputs: Any) -> LoadResults:
    stagers = [
        Stager(target.matrix, spec.limits, 0 if target.to_disk else memory.STAGING_SHARE)
        for target in spec.targets
    ]
    stager, holding = stagers[0], stagers[0].holding

    def known_size() -> int:
        return max(holding.largest_partition, spec.partition_bytes)

    def needed() -> int:
        size = known_size() or memory.UNKNOWN_PARTITION
        # A sparse partition is converted whole, which takes as much as computing one.
        whole = subgraph.tasks or spec.may_be_sparse
        return memory.reading_bytes(size if whole else 0, size, spec.from_frames)

    with stager.plugin.threads.acquire_one(lambda: stager.working_room() // needed()):
        if known_size():
            stager.make_room(needed())
        partitions, size = subgraph.run(inputs)
        holding.largest_partition = max(holding.largest_partition, size)
        results = [
            {target.matrix: _store(own, target, index, partition, key in subgraph.persisted)}
            for own, target, key, partition in zip(
                stagers, spec.targets, subgraph.outputs, partitions, strict=True
            )
        ]
        del partitions
        if size > memory.MIB:
            process.trim()
    stager.plugin.advance("loading", 1)
    return {m: replace(result, largest_partition=size) for m, result in join(results).items()}


def join(parts: Sequence[LoadResults]) -> LoadResults:
    matrices = {matrix for part in parts for matrix in part}
    return {m: LoadResult.join(*(part[m] for part in parts if m in part)) for m in matrices}


def _store(
    stager: Stager, target: Target, index: int, partition: Any, persisted: bool
) -> LoadResult:
    converter, where = target.converter, f"partition {index}"
    # Blocks wait in host memory, which can spill and leaves the GPU's to XGBoost.
    persisted, partition = persisted and not gpu.holds(partition), gpu.to_host(partition)
    table = converter.table(partition, where)
    makers = converter.pieces(table, where)

    def store_piece(piece: int) -> tuple[LoadResult, dict[int, list[str]], ColumnStats]:
        block = makers[piece]()
        is_view = is_view_of(block, table)
        if is_view and not persisted:
            # A view would keep all of its partition alive.
            block = Block(block.values.copy(order="K"), block.category_names)
        columns, counts = block.filled()
        info = BlockInfo.from_block(BlockKey(converter.field, index, piece), block, counts)
        stager.store(info.key, block, borrowed=is_view and persisted)
        result = LoadResult(
            [info],
            classes=frozenset(block.category_names[0] if converter.as_classes else ()),
            queries=Queries.from_hashes(block.values) if converter.field == QID else None,
        )
        return result, block.category_names, ColumnStats.from_block(block, columns, counts)

    most = stager.working_room() // (2 * memory.CONVERSION_BYTES)
    with stager.plugin.threads.borrow_idle(min(len(makers), most)) as threads:
        pieces = list(parallel_map(store_piece, range(len(makers)), threads))
    orders = {converter.field: RowOrder.from_partition(partition)} if target.check_order else {}
    result = LoadResult.join(LoadResult(orders=orders), *(own for own, *_ in pieces))
    if converter.field != FEATURES:
        return result
    return replace(
        result,
        kinds=ColumnKinds.from_table(
            table, [(labels, found.filled) for _, labels, found in pieces]
        ),
        column_stats=ColumnStats.union([found for *_, found in pieces]),
    )
