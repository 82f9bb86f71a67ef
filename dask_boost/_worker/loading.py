"""The tasks that load: each computes a partition once there is room, and keeps it as blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, BlockKey
from dask_boost._blocks.queries import QID, Queries
from dask_boost._config import Limits
from dask_boost._fault_points import fault_point
from dask_boost._input.catalog import BlockInfo, ColumnStats, LoadResult
from dask_boost._input.convert import Converter, is_view_of
from dask_boost._input.graph import (
    InlinedSubgraph,
)
from dask_boost._input.kinds import ColumnKinds, survey, survey_partition
from dask_boost._input.row_column import Reducer, reduced
from dask_boost._input.row_order import RowOrder
from dask_boost._planning.memory import (
    CONVERSION_BYTES,
    MIB,
    STAGING_SHARE,
    UNKNOWN_PARTITION,
    names_bytes,
    reading_bytes,
)
from dask_boost._worker import process
from dask_boost._worker.memory import WorkerMemory
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import CategoryNames
from dask_boost._worker.threads import parallel_map

LoadResults = dict[str, LoadResult]
"""What some tasks have loaded, by the id of the matrix or of the ``RowColumn``."""


@dataclass(frozen=True)
class Target:
    """What a task does with the partition of one source."""

    matrix: str
    result_id: str
    converter: Converter
    reducer: Reducer | None
    """Set for a ``RowColumn``, whose partitions are reduced and returned instead of stored."""
    to_disk: bool
    check_order: bool
    """Whether to checksum the index, to notice frames whose rows are in different orders."""


@dataclass(frozen=True)
class LoadSpec:
    """What the tasks for a group of fields have in common."""

    targets: tuple[Target, ...]
    limits: Limits
    partition_bytes: int
    """The size of the largest partition, or 0 if that is unknown."""
    from_frames: bool
    may_be_sparse: bool


def load_task(
    plugin: BoostWorkerPlugin, spec: LoadSpec, index: int, subgraph: InlinedSubgraph, *inputs: Any
) -> LoadResults:
    """Compute partition ``index`` of some fields once there is room, and store it as blocks."""
    memory, held = plugin.memory(spec.limits), plugin.store[spec.targets[0].matrix]

    def known_size() -> int:
        return max(held.largest_partition, spec.partition_bytes)

    def needed() -> int:
        size = known_size() or UNKNOWN_PARTITION
        # A sparse partition is converted whole, which takes as much as computing one.
        whole = subgraph.tasks or spec.may_be_sparse
        return reading_bytes(size if whole else 0, size, spec.from_frames)

    with plugin.threads.acquire_one(needed, memory.loading_room):
        if known_size():
            memory.make_room(needed(), held.blocks)
        partitions, size = subgraph.run(inputs)
        held.largest_partition = max(held.largest_partition, size)
        results = [
            {t.result_id: _store(plugin, memory, t, index, partition, key in subgraph.persisted)}
            for t, key, partition in zip(spec.targets, subgraph.outputs, partitions, strict=True)
        ]
        del partitions
        if size > MIB:
            process.trim()
    plugin.advance("loading", 1)
    return {m: replace(own, largest_partition=size) for m, own in _merge_results(results).items()}


def merge_task(
    plugin: BoostWorkerPlugin, limits: Limits, parts: Sequence[LoadResults]
) -> LoadResults:
    """Merge results. Category names that fitted on each worker may be too many together."""
    merged = _merge_results(parts)
    for result in merged.values():
        contents = result.kinds.contents.values()
        found = {own.label: (len(own.names), names_bytes(own.names)) for own in contents}
        plugin.memory(limits).check_category_names(found)
    return merged


def _merge_results(parts: Sequence[LoadResults]) -> LoadResults:
    matrices = {matrix for part in parts for matrix in part}
    return {m: LoadResult.join(*(part[m] for part in parts if m in part)) for m in matrices}


def _store(
    plugin: BoostWorkerPlugin,
    memory: WorkerMemory,
    target: Target,
    index: int,
    partition: Any,
    persisted: bool,
) -> LoadResult:
    """Convert one field's partition to blocks, on any idle threads, and keep them."""
    converter, where = target.converter, f"partition {index}"
    orders = {converter.field: RowOrder.from_partition(partition, target.check_order)}
    if target.reducer:
        return LoadResult(
            orders=orders, pieces=reduced(converter, target.reducer, partition, where)
        )
    blocks, share = plugin.store[target.matrix].blocks, 0 if target.to_disk else STAGING_SHARE
    # Blocks wait in host memory, which can spill and leaves the GPU's to XGBoost.
    persisted, partition = persisted and not gpu.is_on_gpu(partition), gpu.to_host(partition)
    table = converter.table(partition, where)
    lengths = converter.list_lengths(table, where)
    converter = converter.with_lists(lengths)
    makers = converter.pieces(table, where)

    def shared(position: int, names: Sequence[str]) -> list[str]:
        """Return the worker's one copy of these names, as most come up in every partition."""
        label = table.columns[converter.origins[position]]
        return blocks.category_names.setdefault(label, CategoryNames()).shared(names)

    def store_piece(piece: int) -> LoadResult:
        block = makers[piece]()
        is_view = is_view_of(block, table)
        if is_view and not persisted:
            # A view would keep all of its partition alive.
            block = replace(block, values=block.values.copy(order="K"))
        columns, counts = block.value_counts()
        result = LoadResult(
            [BlockInfo.from_block(BlockKey(converter.field, index, piece), block, counts)],
            classes=frozenset(block.category_names[0] if converter.as_classes else ()),
            queries=Queries.from_values(block.values) if converter.field == QID else None,
        )
        if converter.field == FEATURES:
            stats = ColumnStats.from_block(block, columns, counts)
            block, kinds = survey(converter, table, block, stats.filled)
            names = {p: shared(p, own) for p, own in block.category_names.items()}
            block = replace(block, category_names=names)
            result = replace(result, kinds=kinds.with_names(shared), column_stats=stats)
        memory.keep(blocks, result.blocks[0].key, block, share, borrowed=is_view and persisted)
        fault_point("loading")
        return result

    most = memory.loading_room() // (2 * CONVERSION_BYTES)
    with plugin.threads.borrow_idle(min(len(makers), most)) as threads:
        pieces = list(parallel_map(store_piece, range(len(makers)), threads))
    has_features = converter.field == FEATURES and makers
    kinds = survey_partition(converter, table, lengths) if has_features else ColumnKinds()
    found = {label: (len(own), own.nbytes) for label, own in list(blocks.category_names.items())}
    memory.check_category_names(found)
    return LoadResult.join(LoadResult(kinds=kinds, orders=orders), *pieces)
