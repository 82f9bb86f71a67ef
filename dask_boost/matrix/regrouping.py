"""Brings the rows of each query together, when the source has them apart.

The rows end up in the order of their queries' hashes, which depends on the data alone.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from dask_boost.cluster.agent import Agent
from dask_boost.cluster.lease import Lease
from dask_boost.cluster.staging import Stager
from dask_boost.config import Limits
from dask_boost.data import query_sort
from dask_boost.data.blocks import BlockKey
from dask_boost.data.catalog import BlockInfo, Receipt, Span
from dask_boost.data.queries import QID, Queries
from dask_boost.data.query_sort import Bundle, Parcel
from dask_boost.matrix.dataset import Dataset
from dask_boost.matrix.gathering import gather, planned_ranges
from dask_boost.planning.memory import STAGING_SHARE
from dask_boost.planning.plan import Plan
from dask_boost.planning.spread import row_ranges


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

    return query_sort.deal(_Shelf(job, step=1), bundles(), edges)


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

    (pile,) = query_sort.deal(shelf, arrivals(), edges=[])
    infos, queries = [], []
    for piece, bundle in enumerate(query_sort.joined(query_sort.in_order(shelf, pile))):
        agent.check_lease(job.lease)
        queries.append(Queries.of(bundle[QID].values))
        for name, block in bundle.items():
            infos.append(BlockInfo.of(BlockKey(name, rank, piece), block, block.filled()[1]))
            shelf.stager.store(infos[-1].key, block)
    return Receipt(infos, queries=Queries.join(queries) if queries else None)
