"""The tasks that load: each computes a partition once there is room, and keeps it as blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, BlockKey
from dask_boost._blocks.queries import QID, Queries
from dask_boost._config import Limits
from dask_boost._fault_points import fault_point
from dask_boost._input.batches import ParquetSubgraph
from dask_boost._input.catalog import BlockInfo, ColumnStats, LoadResult
from dask_boost._input.convert import Converter, is_view_of
from dask_boost._input.graph import InlinedSubgraph
from dask_boost._input.kinds import ColumnKinds, survey, survey_partition
from dask_boost._input.row_column import Reducer, reduced
from dask_boost._input.row_order import RowOrder, index_of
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
from dask_boost.errors import DataError

_MOST_BATCH_BYTES = 64 * MIB
LoadResults = dict[str, LoadResult]
"""What some tasks have loaded, by the id of the ``SourceRun``."""


@dataclass(frozen=True)
class Target:
    """What a task does with the partition of one source."""

    matrix: str
    result_id: str
    converter: Converter
    first_block: BlockKey
    """The key of the first partition's first block."""
    is_column: bool
    """Whether it is a ``RowColumn``, which a fit may load without using it."""
    reducer: Reducer | None
    """Set if the partitions are reduced and returned, instead of stored."""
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
    largest_whole: int
    """The size above which a partition of Parquet is read in batches."""
    from_frames: bool
    may_be_sparse: bool


def load_task(
    plugin: BoostWorkerPlugin,
    spec: LoadSpec,
    least_limit: int,
    index: int,
    subgraph: InlinedSubgraph,
    *inputs: Any,
) -> LoadResults:
    """Compute partition ``index`` of some fields once there is room, and store it as blocks.

    ``least_limit`` is the memory of the smallest worker that the client has found to have room.
    """
    memory, held = plugin.memory(spec.limits), plugin.store[spec.targets[0].matrix]
    parquet = ParquetSubgraph(subgraph, inputs)
    is_large = parquet.nbytes > spec.largest_whole
    is_batched = is_large and not parquet.obstacle
    batch_bytes = min(spec.largest_whole // 2, _MOST_BATCH_BYTES)
    reader_bytes = 2 * spec.largest_whole if is_batched else 0
    expected = batch_bytes if is_batched else parquet.nbytes or spec.partition_bytes

    def needed(size: int) -> int:
        # A sparse partition is converted whole, which takes as much as computing one.
        whole = subgraph.tasks or spec.may_be_sparse
        return reading_bytes(size if whole else 0, size, spec.from_frames) + reader_bytes

    def likely_needed() -> int:
        return needed(max(held.largest_partition, expected) or UNKNOWN_PARTITION)

    with plugin.threads.acquire_one(likely_needed, memory.loading_room):
        if held.largest_partition or expected:
            memory.make_room(likely_needed(), held.blocks)
        if is_large and not is_batched:
            memory.check_whole_read(index, parquet.nbytes, needed(expected), parquet.obstacle)
        memory.check_not_smaller(least_limit)
        if is_batched:
            batches = parquet.batches(batch_bytes, reader_bytes, memory.scratch_file)
        else:
            batches = map(subgraph.run, [inputs])
        stores = [
            _PartitionStore(plugin, memory, target, index, key in subgraph.persisted)
            for target, key in zip(spec.targets, subgraph.outputs, strict=True)
        ]
        largest = 0
        for partitions, size in batches:
            largest = max(largest, size)
            held.note_partition(size)
            for i, store in enumerate(stores):
                if not is_batched or partitions[i] is not None:
                    store.add(partitions[i])
            del partitions
            if size > MIB:
                process.trim()
    plugin.advance("loading", 1)
    results = merge_results([{store.target.result_id: store.result()} for store in stores])
    return {m: replace(result, largest_partition=largest) for m, result in results.items()}


def merge_task(
    plugin: BoostWorkerPlugin, limits: Limits, parts: Sequence[LoadResults]
) -> LoadResults:
    """Merge results. Category names that fitted on each worker may be too many together."""
    merged = merge_results(parts)
    for result in merged.values():
        contents = result.kinds.contents.values()
        found = {
            column.label: (len(column.names), names_bytes(column.names)) for column in contents
        }
        plugin.memory(limits).check_category_names(found)
    return merged


def merge_results(parts: Sequence[LoadResults]) -> LoadResults:
    """Join the results of consecutive partitions."""
    matrices = {matrix for part in parts for matrix in part}
    return {m: LoadResult.join(*(part[m] for part in parts if m in part)) for m in matrices}


class _PartitionStore:
    """Takes one field's partition, whole or batch by batch, and sums up what it held."""

    def __init__(
        self,
        plugin: BoostWorkerPlugin,
        memory: WorkerMemory,
        target: Target,
        index: int,
        is_persisted: bool,
    ) -> None:
        self.target = target
        self._plugin, self._memory, self._index = plugin, memory, index
        self._is_persisted = is_persisted
        self._results: list[LoadResult] = []
        self._indexes: list[pd.Index] = []
        self._rows = 0

    def add(self, batch: Any) -> None:
        target = self.target
        try:
            self._results.append(self._load(batch))
        except DataError as error:
            if not target.is_column:
                raise
            self._results.append(LoadResult(pieces=[DataError(str(error))]))
        self._rows += sum(getattr(batch, "shape", ())[:1])
        labels = index_of(batch) if target.check_order else None
        if labels is not None:
            self._indexes.append(labels)

    def result(self) -> LoadResult:
        index = self._indexes[0].append(self._indexes[1:]) if self._indexes else None
        orders = {self.target.converter.field: RowOrder.from_index((self._rows,), index)}
        return LoadResult.join(LoadResult(orders=orders), *self._results)

    def _load(self, batch: Any) -> LoadResult:
        target, where = self.target, f"partition {self._index}"
        if target.reducer:
            return LoadResult(pieces=reduced(target.converter, target.reducer, batch, where))
        first = target.first_block._replace(
            partition=target.first_block.partition + self._index,
            piece=sum(len(result.blocks) for result in self._results),
        )
        return _store(self._plugin, self._memory, target, first, batch, where, self._is_persisted)


def _store(
    plugin: BoostWorkerPlugin,
    memory: WorkerMemory,
    target: Target,
    first: BlockKey,
    partition: Any,
    where: str,
    persisted: bool,
) -> LoadResult:
    """Convert rows to blocks on any idle threads, and keep them under keys from ``first`` on."""
    converter, held = target.converter, plugin.store[target.matrix]
    blocks, share = held.blocks, 0 if target.to_disk else STAGING_SHARE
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
            [BlockInfo.from_block(first._replace(piece=first.piece + piece), block, counts)],
            classes=frozenset(block.category_names[0] if converter.as_classes else ()),
            queries=Queries.from_values(block.values) if converter.field == QID else None,
        )
        if converter.field == FEATURES:
            stats = ColumnStats.from_block(block, columns, counts)
            block, kinds = survey(converter, table, block, stats.filled)
            names = {p: shared(p, texts) for p, texts in block.category_names.items()}
            block = replace(block, category_names=names)
            result = replace(result, kinds=kinds.with_names(shared), column_stats=stats)
        key = result.blocks[0].key
        if key.is_lasting:
            memory.keep_for_good(held, key, block)
        else:
            memory.keep(blocks, key, block, share, borrowed=is_view and persisted)
        fault_point("loading")
        return result

    most = memory.loading_room() // (2 * CONVERSION_BYTES)
    with plugin.threads.borrow_idle(min(len(makers), most)) as threads:
        pieces = list(parallel_map(store_piece, range(len(makers)), threads))
    has_features = converter.field == FEATURES and makers
    kinds = survey_partition(converter, table, lengths) if has_features else ColumnKinds()
    found = {label: (len(kept), kept.nbytes) for label, kept in list(blocks.category_names.items())}
    memory.check_category_names(found)
    return LoadResult.join(LoadResult(kinds=kinds), *pieces)
