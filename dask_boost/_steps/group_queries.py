"""The step that brings the rows of each query together, if the source has them apart.

The workers sort all rows by the hash of their query, an order that depends on the data alone. Each
puts its rows into a bucket for each rank, and each rank then fetches and sorts its buckets.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import scipy.sparse

from dask_boost._blocks.block import (
    BLOCK_WORDS,
    FEATURES,
    Block,
    BlockKey,
    Kind,
    Span,
    Values,
    as_indices,
)
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import QID, Queries, hashes_in
from dask_boost._blocks.text import parse_columns
from dask_boost._config import Limits
from dask_boost._fault_points import fault_point
from dask_boost._input.catalog import BlockInfo, LoadResult
from dask_boost._planning.memory import STAGING_SHARE
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._steps.context import FitContext
from dask_boost._steps.plan import make_room_to_load, provisional_plan
from dask_boost._steps.transfer import Needs, planned_ranges, transfer_blocks
from dask_boost._table.dataset import Dataset
from dask_boost._table.selection import Selection
from dask_boost._worker.plugin import BoostWorkerPlugin

RowBatch = dict[str, Block]
"""The same rows of every field."""
_FAN_OUT = 16
"""The number of buckets into which one is split that is too large to sort in memory."""


@dataclass(frozen=True)
class StoredBatch:
    """A batch in a ``SpillArea``: its number there, its size, and the range of its hashes."""

    number: int
    words: int
    lowest: int
    highest: int


class SpillArea(Protocol):
    """Where batches wait during the sort, on disk if need be."""

    def put(self, batch: RowBatch) -> int:
        """Keep a batch, and return its number."""

    def take(self, number: int) -> RowBatch:
        """Remove a batch, and return it."""


@dataclass(frozen=True)
class _SortSpec:
    """What every worker needs to know about one sort."""

    attempt_id: str
    matrix: str
    fields: tuple[str, ...]
    limits: Limits
    to_disk: bool
    run: int
    """A random number that tells this sort's blocks from those of one that was interrupted."""
    parsed: dict[int, Kind]
    """The features that some blocks hold as text and others as values, which cannot be joined."""
    missing: float


def group_queries(context: FitContext) -> None:
    """Sort each matrix that has some query's rows apart, and give it a new catalog."""
    for dataset in context.datasets:
        if dataset.catalog.is_scattered:
            plan = provisional_plan(context)
            make_room_to_load(context)
            ranges = planned_ranges(plan, Selection(dataset))
            transfer_blocks(context, plan, Needs.of_ranges(dataset, ranges))
            with context.timed("loading"):
                _sort(context, plan, dataset, ranges)


def _sort(context: FitContext, plan: Plan, dataset: Dataset, ranges: dict[str, range]) -> None:
    session, catalog, fields = context.session, dataset.catalog, tuple(dataset.fields)
    to_disk, run = dataset.storage == "disk", secrets.randbits(62)
    parsed, missing = catalog.kinds.partly_text, dataset.features.converter.missing
    spec = _SortSpec(
        session.attempt_id, dataset.state.id, fields, context.limits, to_disk, run, parsed, missing
    )
    shares = row_ranges(2**64, [worker._layout.parts for worker in plan.workers])
    edges = [share.start for share in shares[1:]]
    outgoing = {
        worker: (spec, {name: catalog.spans(name, rows) for name in fields}, edges)
        for worker, rows in ranges.items()
    }
    buckets = session.run("loading", _partition_task, outgoing)
    incoming = {
        worker: (spec, rank, [(peer, own[rank]) for peer, own in zip(ranges, buckets, strict=True)])
        for rank, worker in enumerate(ranges)
    }
    results = session.run("loading", _sort_task, incoming)
    dataset.state.catalog = catalog.regrouped(LoadResult.join(*results))


# On the workers


def _partition_task(
    plugin: BoostWorkerPlugin, work: tuple[_SortSpec, dict[str, list[Span]], list[int]]
) -> list[list[StoredBatch]]:
    """Put this worker's rows into a bucket for each rank."""
    spec, spans, edges = work
    store = plugin.store[spec.matrix].blocks
    for key in store.keys() - {span.key for own in spans.values() for span in own}:
        store.discard(key)
    fault_point("partitioning-queries")

    def batches() -> Iterator[RowBatch]:
        """Yield the rows, and free each block once it is read, so that none is held twice."""
        pending = {name: iter(own) for name, own in spans.items()}
        rest: RowBatch = {}
        while True:
            for name in pending.keys() - rest.keys():
                if (span := next(pending[name], None)) is None:
                    return
                (block,), parsed = store.read([span]), spec.parsed if name == FEATURES else {}
                rest[name] = parse_columns(block, parsed, spec.missing)
                del block
                store.discard(span.key)
            rows = min(block.rows for block in rest.values())
            yield {name: block.slice(0, rows) for name, block in rest.items()}
            rest = {name: b.slice(rows, b.rows) for name, b in rest.items() if b.rows > rows}

    return partition_by_hash(_BlockArea(plugin, spec, stage=1), batches(), edges)


def _sort_task(
    plugin: BoostWorkerPlugin, work: tuple[_SortSpec, int, list[tuple[str, list[StoredBatch]]]]
) -> LoadResult:
    """Fetch this rank's bucket from every worker, and store its rows as sorted blocks."""
    spec, rank, incoming = work
    partitioned, area = _BlockArea(plugin, spec, stage=1), _BlockArea(plugin, spec, stage=2)
    fault_point("sorting-queries")

    def arrivals() -> Iterator[RowBatch]:
        for peer, bucket in incoming:
            for stored in bucket:
                if peer == plugin.worker.address:
                    yield partitioned.take(stored.number)
                else:
                    keys = partitioned.keys(stored.number)
                    blocks = plugin.fetch_blocks(
                        plugin.during(spec.attempt_id), peer, spec.matrix, keys
                    )
                    plugin.discard_on_peer(spec.attempt_id, peer, spec.matrix, keys)
                    yield dict(zip(spec.fields, blocks, strict=True))

    (bucket,) = partition_by_hash(area, arrivals(), edges=[])
    infos, queries = [], []
    for piece, batch in enumerate(_coalesced(in_order(area, bucket))):
        plugin.check_attempt(spec.attempt_id)
        queries.append(Queries.from_values(batch[QID].values))
        for name, block in batch.items():
            info = BlockInfo.from_block(BlockKey(name, rank, piece), block, block.value_counts()[1])
            area.keep(info.key, block)
            infos.append(info)
    return LoadResult(infos, queries=Queries.join(queries) if queries else None)


class _BlockArea:
    """A ``SpillArea`` in the matrix's own block store, under negative partition numbers."""

    def __init__(self, plugin: BoostWorkerPlugin, spec: _SortSpec, stage: int) -> None:
        self._plugin, self._spec, self._stage = plugin, spec, stage
        self._blocks, self._memory = plugin.store[spec.matrix].blocks, plugin.memory(spec.limits)
        self._numbers = itertools.count()

    def keys(self, number: int) -> list[BlockKey]:
        return [BlockKey(name, -self._stage, number, self._spec.run) for name in self._spec.fields]

    def keep(self, key: BlockKey, block: Block) -> None:
        self._memory.keep(self._blocks, key, block, 0 if self._spec.to_disk else STAGING_SHARE)

    def put(self, batch: RowBatch) -> int:
        self._plugin.check_attempt(self._spec.attempt_id)
        for key in self.keys(number := next(self._numbers)):
            self.keep(key, batch[key.field])
        return number

    def take(self, number: int) -> RowBatch:
        batch = {}
        for key in self.keys(number):
            batch[key.field] = self._blocks.get(key)
            self._blocks.discard(key)
        return batch


def partition_by_hash(
    area: SpillArea, batches: Iterable[RowBatch], edges: Sequence[int]
) -> list[list[StoredBatch]]:
    """Put rows into buckets: one for the hashes below the first edge, and one from each edge on.

    Within a bucket the rows keep their order.
    """
    buckets: list[list[StoredBatch]] = [[] for _ in range(len(edges) + 1)]
    for batch in _coalesced(batches):
        hashes = hashes_in(batch[QID].values)
        targets = np.array(edges, np.uint64).searchsorted(hashes, "right")
        order = np.argsort(targets, kind="stable")
        ends = targets[order].searchsorted(np.arange(len(buckets) + 1))
        for bucket, (start, stop) in zip(buckets, pairwise(ends), strict=True):
            if len(rows := order[start:stop]):
                part, own = _take(batch, rows), hashes[rows]
                bucket.append(
                    StoredBatch(area.put(part), _words(part), int(own.min()), int(own.max()))
                )
    return buckets


def in_order(area: SpillArea, bucket: Sequence[StoredBatch]) -> Iterator[RowBatch]:
    """Yield a bucket's rows sorted by hash, with only a few blocks in memory at a time.

    The rows of a query keep their order, because XGBoost breaks ties by it.
    """
    if not bucket:
        return
    batches = (area.take(stored.number) for stored in bucket)
    lowest, highest = min(b.lowest for b in bucket), max(b.highest for b in bucket)
    if lowest == highest:
        yield from batches
    elif sum(stored.words for stored in bucket) <= BLOCK_WORDS:
        whole = _concatenate(list(batches))
        yield _take(whole, np.argsort(hashes_in(whole[QID].values), kind="stable"))
    else:
        edges = [highest - (highest - lowest) * i // _FAN_OUT for i in reversed(range(_FAN_OUT))]
        for smaller in partition_by_hash(area, batches, edges):
            yield from in_order(area, smaller)


def _coalesced(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """Yield the same rows, with small batches put together up to the size of a block."""
    waiting: list[RowBatch] = []
    words = 0
    for batch in batches:
        if waiting and words + _words(batch) > BLOCK_WORDS:
            whole, waiting, words = _concatenate(waiting), [], 0
            yield whole
            del whole
        waiting.append(batch)
        words += _words(batch)
    if waiting:
        yield _concatenate(waiting)


def _words(batch: RowBatch) -> int:
    return sum(block.nbytes for block in batch.values()) // 4


def _take(batch: RowBatch, rows: np.ndarray) -> RowBatch:
    return {name: block.take(rows) for name, block in batch.items()}


def _concatenate(batches: Sequence[RowBatch]) -> RowBatch:
    if len(batches) == 1:
        return batches[0]
    return {name: _stacked([batch[name] for batch in batches]) for name in batches[0]}


def _stacked(blocks: Sequence[Block]) -> Block:
    """Join blocks into one, and renumber their category codes to match."""
    is_sparse = any(block.is_sparse for block in blocks)
    if is_sparse:
        values = scipy.sparse.vstack([_all_stored(block.values) for block in blocks], "csr")
    else:
        values = np.concatenate([block.values for block in blocks])
    codes: dict[int, dict[str, int]] = {}
    stop = 0
    for block in blocks:
        start, stop = stop, stop + block.rows
        for position, names in block.category_names.items():
            known = codes.setdefault(position, {})
            table = np.array([*(known.setdefault(text, len(known)) for text in names), np.nan])
            if is_sparse:
                entries = slice(values.indptr[start], values.indptr[stop])
                data, own = values.data[entries], values.indices[entries] == position
            else:
                data, own = values[start:stop, position], slice(None)
            data[own] = table[as_indices(data[own])]
    return Block(
        values,
        {position: list(known) for position, known in codes.items()},
        ColumnSet.union(block.sparse_columns for block in blocks),
        ColumnSet.union(block.absent_zeros for block in blocks),
        times={position: kind for block in blocks for position, kind in block.times.items()},
        exact={
            position: np.concatenate([block.exact_column(position) for block in blocks])
            for position in set[int]().union(*(block.exact for block in blocks))
        },
    )


def _all_stored(values: Values) -> Values:
    """Return rows as CSR. Dense rows store every entry, as leaving one out would change it."""
    if scipy.sparse.issparse(values):
        return values
    rows, width = values.shape
    columns = np.tile(np.arange(width, dtype=np.int32), rows)
    starts = np.arange(rows + 1, dtype=np.int32) * width
    return scipy.sparse.csr_array((values.ravel(), columns, starts), values.shape)
