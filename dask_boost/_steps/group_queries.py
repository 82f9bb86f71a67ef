"""Brings the rows of each query together, when the source has them apart.

The rows end up in the order of their queries' hashes, which depends on the data alone.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np
import scipy.sparse

from dask_boost._blocks.block import BLOCK_WORDS, Block, BlockKey, Span, Values, as_indices
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import QID, Queries, hashes_in
from dask_boost._client.dataset import Dataset
from dask_boost._client.session import FitSession
from dask_boost._config import Limits
from dask_boost._input.catalog import BlockInfo, LoadResult
from dask_boost._planning.memory import STAGING_SHARE
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._steps.transfer import gather, planned_ranges
from dask_boost._worker.memory import Stager
from dask_boost._worker.plugin import BoostWorkerPlugin

RowBatch = dict[str, Block]
"""The same rows of every field."""
_FAN_OUT = 16


@dataclass(frozen=True)
class _Job:
    session: str
    matrix: str
    fields: tuple[str, ...]
    limits: Limits
    to_disk: bool
    run: int
    """Tells our blocks from those of an attempt that was interrupted."""


def regroup(session: FitSession, plan: Plan, dataset: Dataset, limits: Limits) -> None:
    ranges, catalog = planned_ranges(plan, dataset), dataset.catalog
    gather(session, plan, {dataset: ranges}, limits)
    to_disk, run = dataset.storage == "disk", secrets.randbits(62)
    job = _Job(session.id, dataset.state.id, tuple(dataset.fields), limits, to_disk, run)
    shares = row_ranges(2**64, [worker._layout.parts for worker in plan.workers])
    edges = [share.start for share in shares[1:]]
    spans = {w: {n: catalog.spans(n, rows) for n in dataset.fields} for w, rows in ranges.items()}
    buckets = session.run(
        "loading", _partition_task, {w: (job, own, edges) for w, own in spans.items()}
    )
    incoming = {
        worker: (job, rank, [(peer, own[rank]) for peer, own in zip(ranges, buckets, strict=True)])
        for rank, worker in enumerate(ranges)
    }
    dataset.state.catalog = catalog.regrouped(
        LoadResult.join(*session.run("loading", _sort, incoming))
    )


class _StoreArea:
    def __init__(self, job: _Job, step: int) -> None:
        self.stager = Stager(job.matrix, job.limits, 0 if job.to_disk else STAGING_SHARE)
        self._job, self._step = job, step
        self._numbers = itertools.count()

    def keys(self, number: int) -> list[BlockKey]:
        return [BlockKey(name, -self._step, number, self._job.run) for name in self._job.fields]

    def put(self, batch: RowBatch) -> int:
        self.stager.plugin.check_lease(self._job.session)
        for key in self.keys(number := next(self._numbers)):
            self.stager.store(key, batch[key.field])
        return number

    def take(self, number: int) -> RowBatch:
        store, batch = self.stager.holding.blocks, {}
        for key in self.keys(number):
            batch[key.field] = store.get(key)
            store.discard(key)
        return batch


def _partition_task(
    plugin: BoostWorkerPlugin, work: tuple[_Job, dict[str, list[Span]], list[int]]
) -> list[list[StoredBatch]]:
    job, spans, edges = work
    store = plugin.holding(job.matrix).blocks
    for key in store.keys() - {span.key for own in spans.values() for span in own}:
        store.discard(key)

    def batches() -> Iterator[RowBatch]:
        """A block goes once it is read, so that the rows are never held twice."""
        pending = {name: iter(own) for name, own in spans.items()}
        rest: RowBatch = {}
        while True:
            for name in pending.keys() - rest.keys():
                if (span := next(pending[name], None)) is None:
                    return
                (rest[name],) = store.read([span])
                store.discard(span.key)
            rows = min(block.rows for block in rest.values())
            yield {name: block.slice(0, rows) for name, block in rest.items()}
            rest = {name: b.slice(rows, b.rows) for name, b in rest.items() if b.rows > rows}

    return partition_by_hash(_StoreArea(job, step=1), batches(), edges)


def _sort(
    plugin: BoostWorkerPlugin, work: tuple[_Job, int, list[tuple[str, list[StoredBatch]]]]
) -> LoadResult:
    job, rank, incoming = work
    dealt, area = _StoreArea(job, step=1), _StoreArea(job, step=2)

    def arrivals() -> Iterator[RowBatch]:
        for peer, stored_batches in incoming:
            for stored in stored_batches:
                if peer == plugin.worker.address:
                    yield dealt.take(stored.number)
                else:
                    keys = dict.fromkeys(dealt.keys(stored.number), True)
                    blocks = plugin.fetch(job.session, peer, job.matrix, keys)
                    yield dict(zip(job.fields, blocks, strict=True))

    (bucket,) = partition_by_hash(area, arrivals(), edges=[])
    infos, queries = [], []
    for piece, batch in enumerate(joined(in_order(area, bucket))):
        plugin.check_lease(job.session)
        queries.append(Queries.from_hashes(batch[QID].values))
        for name, block in batch.items():
            infos.append(
                BlockInfo.from_block(BlockKey(name, rank, piece), block, block.filled()[1])
            )
            area.stager.store(infos[-1].key, block)
    return LoadResult(infos, queries=Queries.join(queries) if queries else None)


class SpillArea(Protocol):
    """Where bundles wait, on disk if need be."""

    def put(self, batch: RowBatch) -> int: ...

    def take(self, number: int) -> RowBatch: ...


@dataclass(frozen=True)
class StoredBatch:
    """A bundle on a shelf."""

    number: int
    words: int
    lowest: int
    highest: int


def partition_by_hash(
    area: SpillArea, batches: Iterable[RowBatch], edges: Sequence[int]
) -> list[list[StoredBatch]]:
    """A pile for the hashes below the first edge, and one from each edge on. Rows keep order."""
    buckets: list[list[StoredBatch]] = [[] for _ in range(len(edges) + 1)]
    for batch in joined(batches):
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
    """The rows of a query keep their order, as XGBoost breaks ties by it."""
    if not bucket:
        return
    batches = (area.take(stored.number) for stored in bucket)
    lowest, highest = min(p.lowest for p in bucket), max(p.highest for p in bucket)
    if lowest == highest:
        yield from batches
    elif sum(stored.words for stored in bucket) <= BLOCK_WORDS:
        whole = _concatenate(list(batches))
        yield _take(whole, np.argsort(hashes_in(whole[QID].values), kind="stable"))
    else:
        edges = [highest - (highest - lowest) * i // _FAN_OUT for i in reversed(range(_FAN_OUT))]
        for smaller in partition_by_hash(area, batches, edges):
            yield from in_order(area, smaller)


def joined(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """The same rows, with small bundles put together up to the size of a block."""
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
    return {name: replace(block, values=block.values[rows]) for name, block in batch.items()}


def _concatenate(batches: Sequence[RowBatch]) -> RowBatch:
    if len(batches) == 1:
        return batches[0]
    return {name: _stacked([batch[name] for batch in batches]) for name in batches[0]}


def _stacked(blocks: Sequence[Block]) -> Block:
    is_sparse = any(block.is_sparse for block in blocks)
    if is_sparse:
        values = scipy.sparse.vstack([_all_stored(block.values) for block in blocks], "csr")
    else:
        values = np.concatenate([block.values for block in blocks])
    codes: dict[int, dict[str, int]] = {}
    stop = 0
    for block in blocks:
        start, stop = stop, stop + block.rows
        for position, labels in block.category_names.items():
            known = codes.setdefault(position, {})
            table = np.array([*(known.setdefault(text, len(known)) for text in labels), np.nan])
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
    )


def _all_stored(values: Values) -> Values:
    """Beside sparse rows, an entry that a dense row left out would change its meaning."""
    if scipy.sparse.issparse(values):
        return values
    rows, width = values.shape
    columns = np.tile(np.arange(width, dtype=np.int32), rows)
    starts = np.arange(rows + 1, dtype=np.int32) * width
    return scipy.sparse.csr_array((values.ravel(), columns, starts), values.shape)
