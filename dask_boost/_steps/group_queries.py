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
from dask_boost._client.session import Lease
from dask_boost._config import Limits
from dask_boost._input.catalog import BlockInfo, Receipt
from dask_boost._planning.memory import STAGING_SHARE
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._steps.transfer import gather, planned_ranges
from dask_boost._worker.memory import Stager
from dask_boost._worker.plugin import Agent

Bundle = dict[str, Block]
"""The same rows of every field."""
_FAN_OUT = 16


@dataclass(frozen=True)
class _Job:
    lease: str
    matrix: str
    fields: tuple[str, ...]
    limits: Limits
    to_disk: bool
    run: int
    """Tells our blocks from those of an attempt that was interrupted."""


def regroup(lease: Lease, plan: Plan, dataset: Dataset, limits: Limits) -> None:
    ranges, catalog = planned_ranges(plan, dataset), dataset.catalog
    gather(lease, plan, {dataset: ranges}, limits)
    to_disk, run = dataset.storage == "disk", secrets.randbits(62)
    job = _Job(lease.id, dataset.state.id, tuple(dataset.fields), limits, to_disk, run)
    shares = row_ranges(2**64, [worker._layout.parts for worker in plan.workers])
    edges = [share.start for share in shares[1:]]
    spans = {w: {n: catalog.spans(n, rows) for n in dataset.fields} for w, rows in ranges.items()}
    piles = lease.run("loading", _deal, {w: (job, own, edges) for w, own in spans.items()})
    incoming = {
        worker: (job, rank, [(peer, own[rank]) for peer, own in zip(ranges, piles, strict=True)])
        for rank, worker in enumerate(ranges)
    }
    dataset.state.catalog = catalog.regrouped(Receipt.join(*lease.run("loading", _sort, incoming)))


class _Shelf:
    def __init__(self, job: _Job, step: int) -> None:
        self.stager = Stager(job.matrix, job.limits, 0 if job.to_disk else STAGING_SHARE)
        self._job, self._step = job, step
        self._numbers = itertools.count()

    def keys(self, number: int) -> list[BlockKey]:
        return [BlockKey(name, -self._step, number, self._job.run) for name in self._job.fields]

    def put(self, bundle: Bundle) -> int:
        self.stager.agent.check_lease(self._job.lease)
        for key in self.keys(number := next(self._numbers)):
            self.stager.store(key, bundle[key.field])
        return number

    def take(self, number: int) -> Bundle:
        store, bundle = self.stager.holding.blocks, {}
        for key in self.keys(number):
            bundle[key.field] = store.get(key)
            store.discard(key)
        return bundle


def _deal(agent: Agent, work: tuple[_Job, dict[str, list[Span]], list[int]]) -> list[list[Parcel]]:
    job, spans, edges = work
    store = agent.holding(job.matrix).blocks
    for key in store.keys() - {span.key for own in spans.values() for span in own}:
        store.discard(key)

    def bundles() -> Iterator[Bundle]:
        """A block goes once it is read, so that the rows are never held twice."""
        pending = {name: iter(own) for name, own in spans.items()}
        rest: Bundle = {}
        while True:
            for name in pending.keys() - rest.keys():
                if (span := next(pending[name], None)) is None:
                    return
                (rest[name],) = store.read([span])
                store.discard(span.key)
            rows = min(block.rows for block in rest.values())
            yield {name: block.slice(0, rows) for name, block in rest.items()}
            rest = {name: b.slice(rows, b.rows) for name, b in rest.items() if b.rows > rows}

    return deal(_Shelf(job, step=1), bundles(), edges)


def _sort(agent: Agent, work: tuple[_Job, int, list[tuple[str, list[Parcel]]]]) -> Receipt:
    job, rank, incoming = work
    dealt, shelf = _Shelf(job, step=1), _Shelf(job, step=2)

    def arrivals() -> Iterator[Bundle]:
        for peer, parcels in incoming:
            for parcel in parcels:
                if peer == agent.worker.address:
                    yield dealt.take(parcel.number)
                else:
                    keys = dict.fromkeys(dealt.keys(parcel.number), True)
                    blocks = agent.fetch(job.lease, peer, job.matrix, keys)
                    yield dict(zip(job.fields, blocks, strict=True))

    (pile,) = deal(shelf, arrivals(), edges=[])
    infos, queries = [], []
    for piece, bundle in enumerate(joined(in_order(shelf, pile))):
        agent.check_lease(job.lease)
        queries.append(Queries.of(bundle[QID].values))
        for name, block in bundle.items():
            infos.append(BlockInfo.of(BlockKey(name, rank, piece), block, block.filled()[1]))
            shelf.stager.store(infos[-1].key, block)
    return Receipt(infos, queries=Queries.join(queries) if queries else None)


class Shelf(Protocol):
    """Where bundles wait, on disk if need be."""

    def put(self, bundle: Bundle) -> int: ...

    def take(self, number: int) -> Bundle: ...


@dataclass(frozen=True)
class Parcel:
    """A bundle on a shelf."""

    number: int
    words: int
    lowest: int
    highest: int


def deal(shelf: Shelf, bundles: Iterable[Bundle], edges: Sequence[int]) -> list[list[Parcel]]:
    """A pile for the hashes below the first edge, and one from each edge on. Rows keep order."""
    piles: list[list[Parcel]] = [[] for _ in range(len(edges) + 1)]
    for bundle in joined(bundles):
        hashes = hashes_in(bundle[QID].values)
        targets = np.array(edges, np.uint64).searchsorted(hashes, "right")
        order = np.argsort(targets, kind="stable")
        ends = targets[order].searchsorted(np.arange(len(piles) + 1))
        for pile, (start, stop) in zip(piles, pairwise(ends), strict=True):
            if len(rows := order[start:stop]):
                part, own = _take(bundle, rows), hashes[rows]
                pile.append(Parcel(shelf.put(part), _words(part), int(own.min()), int(own.max())))
    return piles


def in_order(shelf: Shelf, pile: Sequence[Parcel]) -> Iterator[Bundle]:
    """The rows of a query keep their order, as XGBoost breaks ties by it."""
    if not pile:
        return
    bundles = (shelf.take(parcel.number) for parcel in pile)
    lowest, highest = min(p.lowest for p in pile), max(p.highest for p in pile)
    if lowest == highest:
        yield from bundles
    elif sum(parcel.words for parcel in pile) <= BLOCK_WORDS:
        whole = _concatenate(list(bundles))
        yield _take(whole, np.argsort(hashes_in(whole[QID].values), kind="stable"))
    else:
        edges = [highest - (highest - lowest) * i // _FAN_OUT for i in reversed(range(_FAN_OUT))]
        for smaller in deal(shelf, bundles, edges):
            yield from in_order(shelf, smaller)


def joined(bundles: Iterable[Bundle]) -> Iterator[Bundle]:
    """The same rows, with small bundles put together up to the size of a block."""
    waiting: list[Bundle] = []
    words = 0
    for bundle in bundles:
        if waiting and words + _words(bundle) > BLOCK_WORDS:
            whole, waiting, words = _concatenate(waiting), [], 0
            yield whole
            del whole
        waiting.append(bundle)
        words += _words(bundle)
    if waiting:
        yield _concatenate(waiting)


def _words(bundle: Bundle) -> int:
    return sum(block.nbytes for block in bundle.values()) // 4


def _take(bundle: Bundle, rows: np.ndarray) -> Bundle:
    return {name: replace(block, values=block.values[rows]) for name, block in bundle.items()}


def _concatenate(bundles: Sequence[Bundle]) -> Bundle:
    if len(bundles) == 1:
        return bundles[0]
    return {name: _stacked([bundle[name] for bundle in bundles]) for name in bundles[0]}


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
        for position, labels in block.labels.items():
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
