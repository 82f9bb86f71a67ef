"""The step that brings the rows of each query together, if the source has them apart.

The workers sort all rows by the hash of their query, an order that depends on the data alone. Each
puts its rows into a bucket for each rank, and each rank then fetches and sorts its buckets.
"""

from __future__ import annotations

import functools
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
from dask_boost._blocks.queries import QID, Queries, QueryRuns, hashes_in, query_runs
from dask_boost._blocks.text import parse_columns
from dask_boost._fault_points import fault_point
from dask_boost._input.catalog import BlockInfo, LoadResult
from dask_boost._planning.memory import STAGING_SHARE
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import Needs
from dask_boost._steps.plan import make_room_to_load, provisional_plan
from dask_boost._steps.transfer import planned_ranges, transfer_blocks
from dask_boost._table.dataset import Dataset
from dask_boost._table.view import View
from dask_boost._worker.attempt import WorkerAttempt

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

    matrix: str
    fields: tuple[str, ...]
    to_disk: bool
    run: int
    """A random number that tells this sort's blocks from those of one that was interrupted."""
    parsed: dict[int, Kind]
    """The features that some blocks hold as text and others as values, which cannot be joined."""
    missing: float
    keeps_source: bool
    """Whether the unsorted blocks stay, from which a numbered table is predicted."""


def group_queries(context: FitContext) -> None:
    """Sort each matrix that has some query's rows apart, and give it a new catalog."""
    for dataset in context.datasets:
        if dataset.table.catalog.is_scattered:
            plan = provisional_plan(context)
            make_room_to_load(context)
            ranges = planned_ranges(plan, View(dataset))
            transfer_blocks(context, plan, Needs.of_ranges(dataset, ranges))
            with context.attempt.timed("loading"):
                _sort(context, plan, dataset, ranges)


def _sort(context: FitContext, plan: Plan, dataset: Dataset, ranges: dict[str, range]) -> None:
    attempt, table = context.attempt, dataset.table
    catalog, fields = table.catalog, tuple(table.fields)
    to_disk, run = dataset.storage == "disk", secrets.randbits(62)
    parsed, missing = catalog.kinds.partly_text, table.features.converter.missing
    keeps_source = table.is_numbered and not catalog.block_keys() <= table.files.keys()
    spec = _SortSpec(table.id, fields, to_disk, run, parsed, missing, keeps_source)
    shares = row_ranges(2**64, [worker._layout.parts for worker in plan.workers])
    edges = [share.start for share in shares[1:]]
    outgoing = {
        worker: (spec, rank, {name: catalog.spans(name, rows) for name in fields}, edges)
        for rank, (worker, rows) in enumerate(ranges.items())
    }
    buckets, runs = zip(*attempt.run("loading", _partition_task, outgoing), strict=True)
    incoming = {
        worker: (
            spec,
            rank,
            [(peer, by_rank[rank]) for peer, by_rank in zip(ranges, buckets, strict=True)],
        )
        for rank, worker in enumerate(ranges)
    }
    results = attempt.run("loading", _sort_task, incoming)
    regrouped = catalog.regrouped(LoadResult.join(*results), list(itertools.chain(*runs)))
    dataset.use(table.with_catalog(regrouped))


# On the workers


def _partition_task(
    attempt: WorkerAttempt, work: tuple[_SortSpec, int, dict[str, list[Span]], list[int]]
) -> tuple[list[list[StoredBatch]], list[QueryRuns]]:
    """Put this worker's rows into a bucket for each rank. Returns those, and the order they had."""
    spec, rank, spans, edges = work
    held, runs = attempt.store[spec.matrix], []
    store = held.blocks
    for key in store.keys() - {span.key for of_field in spans.values() for span in of_field}:
        store.discard(key)
    fault_point("partitioning-queries")

    def take(span: Span) -> Block:
        """Return some rows and free their block, so that none is held twice."""
        key, block = span.key, attempt.store.block(spec.matrix, span.key)
        if spec.keeps_source:
            attempt.memory.keep_for_good(held, key, block)
        store.discard(key)
        block = block.slice(span.start, span.stop)
        if key.field == QID:
            runs.append(query_runs(block.values))
        return parse_columns(block, spec.parsed if key.field == FEATURES else {}, spec.missing)

    def batches() -> Iterator[RowBatch]:
        pending = {name: iter(spans[name]) for name in spans}
        rest: RowBatch = {}
        while True:
            for name in pending.keys() - rest.keys():
                span = next(pending[name], None)
                if span is None:
                    return
                rest[name] = take(span)
            rows = min(block.rows for block in rest.values())
            yield {name: block.slice(0, rows) for name, block in rest.items()}
            rest = {name: b.slice(rows, b.rows) for name, b in rest.items() if b.rows > rows}

    return partition_by_hash(_BlockArea(attempt, spec, rank, stage=1), batches(), edges), runs


def _sort_task(
    attempt: WorkerAttempt, work: tuple[_SortSpec, int, list[tuple[str, list[StoredBatch]]]]
) -> LoadResult:
    """Fetch this rank's bucket from every worker, and store its rows as sorted blocks."""
    spec, rank, incoming = work
    area = _BlockArea(attempt, spec, rank, stage=2)
    fault_point("sorting-queries")

    def arrivals() -> Iterator[RowBatch]:
        for peers_rank, (peer, bucket) in enumerate(incoming):
            for stored in bucket:
                keys = _keys(spec, peers_rank, 1, stored.number)
                blocks = attempt.blocks.get(spec.matrix, keys, peer)
                attempt.blocks.discard_on(peer, spec.matrix, keys)
                yield dict(zip(spec.fields, blocks, strict=True))

    (bucket,) = partition_by_hash(area, arrivals(), edges=[])
    infos, queries = [], []
    for piece, batch in enumerate(_coalesced(in_order(area, bucket))):
        attempt.check()
        queries.append(Queries.from_values(batch[QID].values))
        for name, block in batch.items():
            info = BlockInfo.from_block(BlockKey(name, rank, piece), block, block.value_counts()[1])
            area.keep(info.key, block)
            infos.append(info)
    return LoadResult(infos, queries=Queries.join(queries) if queries else None)


def _keys(spec: _SortSpec, rank: int, stage: int, number: int) -> list[BlockKey]:
    """Return the keys of a batch that waits on a rank. Their partition is negative."""
    return [BlockKey(name, -stage, number, spec.run + rank) for name in spec.fields]


class _BlockArea:
    """A ``SpillArea`` in the matrix's own block store."""

    def __init__(self, attempt: WorkerAttempt, spec: _SortSpec, rank: int, stage: int) -> None:
        self._attempt, self._blocks = attempt, attempt.store[spec.matrix].blocks
        self._keys = functools.partial(_keys, spec, rank, stage)
        self._share = 0 if spec.to_disk else STAGING_SHARE
        self._numbers = itertools.count()

    def keep(self, key: BlockKey, block: Block) -> None:
        self._attempt.memory.keep(self._blocks, key, block, self._share)

    def put(self, batch: RowBatch) -> int:
        self._attempt.check()
        number = next(self._numbers)
        for key in self._keys(number):
            self.keep(key, batch[key.field])
        return number

    def take(self, number: int) -> RowBatch:
        batch = {}
        for key in self._keys(number):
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
            rows = order[start:stop]
            if len(rows):
                part = _take(batch, rows)
                lowest, highest = int(hashes[rows].min()), int(hashes[rows].max())
                bucket.append(StoredBatch(area.put(part), _words(part), lowest, highest))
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
                data, in_column = values.data[entries], values.indices[entries] == position
            else:
                data, in_column = values[start:stop, position], slice(None)
            data[in_column] = table[as_indices(data[in_column])]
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
