"""Gives the workers access to the blocks that a step reads, and keeps them afterwards.

The blocks of a whole matrix move to the worker that trains on their rows. Those of a subset or a
fold stay where they are and are fetched as they are read, since a worker's share of the selected
rows may lie in any share of the blocks.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dask_boost._blocks.block import BLOCK_WORDS, BlockKey
from dask_boost._fault_points import fault_point
from dask_boost._planning.plan import Plan
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import Holders, Needs, find_or_read_blocks
from dask_boost._steps.rows import rows_for_worker
from dask_boost._table.dataset import Dataset
from dask_boost._table.view import View
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.rows import Rows

_TRANSFER_SHARE = 0.8
"""Arriving blocks spill from this share of the allowance on.

The plan has room for a worker's own blocks, but not also for those that it has yet to give away.
"""


@dataclass(frozen=True)
class _Pull:
    """Some blocks that a worker fetches from a peer in one message."""

    matrix: str
    peer: str
    keys: list[BlockKey] = field(default_factory=list)
    moved: list[BlockKey] = field(default_factory=list)
    """Those of the keys that nobody else needs, whose blocks the peer frees afterwards."""


@dataclass(frozen=True)
class TransferSpec:
    """The blocks that one worker is to spill and to fetch."""

    spill: list[str]
    """The matrices whose blocks the plan puts on this worker's disk."""
    pulls: list[_Pull] = field(default_factory=list)


def transfer_blocks(context: FitContext, plan: Plan, needs: Needs) -> None:
    """Put the blocks where they are needed, in RAM or on disk as planned."""
    matrices = [dataset.table.id for dataset in needs.anywhere]
    in_memory = [
        w.address for w in plan.workers if not (w._layout.blocks_on_disk or w._keeps_blocks)
    ]
    drop_kept = Call(BoostWorkerPlugin.drop_kept_blocks, matrices)
    context.session.call_each(dict.fromkeys(in_memory, drop_kept))
    holders = find_or_read_blocks(context.attempt, needs)
    specs = {
        worker.address: TransferSpec(spill=matrices if worker._layout.blocks_on_disk else [])
        for worker in plan.workers
    }
    for dataset, by_worker in needs.at_worker.items():
        for address, pull in _pulls(dataset, by_worker, holders[dataset]):
            specs[address].pulls.append(pull)
    with_work = {address: spec for address, spec in specs.items() if spec.spill or spec.pulls}
    with context.attempt.timed("loading"):
        context.attempt.run("loading", _transfer_task, with_work)


def peers_of(worker: str, holders: Holders) -> Callable[[BlockKey], str | None]:
    """Return what ``rows_for_worker`` takes as ``peers``."""
    return lambda key: None if worker in holders[key] else holders[key][0]


def rows_by_worker(
    context: FitContext, workers: Sequence[WorkerResources], fields: Sequence[str] | None = None
) -> dict[str, Rows]:
    """Divide the rows of ``context.train`` by threads, for a step that reads them once."""
    matrix, encoding, needs = context.train, context.encoding(), Needs()
    needs.add(matrix, range(matrix.table.catalog.rows), None, fields)
    holders = find_or_read_blocks(context.attempt, needs)[matrix.dataset]
    ranges = matrix.ranges([worker.share for worker in workers])
    return {
        worker.address: rows_for_worker(
            matrix,
            rows,
            encoding,
            peers_of(worker.address, holders),
            fields,
        )
        for worker, rows in zip(workers, ranges, strict=True)
    }


def finish_with_blocks(context: FitContext, plan: Plan | None) -> None:
    """Have the workers keep their blocks on disk where there is room, and free the rest."""
    context.attempt.call_claimed_workers(finishing_with_blocks(context, plan))


def finishing_with_blocks(context: FitContext, plan: Plan | None) -> Call[BoostWorkerPlugin, None]:
    """Return the call that ``finish_with_blocks`` makes on each worker."""
    datasets = [d for d in dict.fromkeys([*context.datasets, context.cuts_owner]) if d.held]
    matrices = [dataset.cache.id for dataset in datasets]
    keepable = [dataset.cache.id for dataset in datasets if not dataset.table.is_persisted]
    full = (
        {worker.address for worker in plan.workers if not worker._keeps_blocks} if plan else set()
    )
    finish = BoostWorkerPlugin.finish_with_blocks
    return Call(finish, context.attempt.id, matrices, keepable, full, context.limits)


def planned_needs(context: FitContext, plan: Plan) -> Needs:
    """Return the blocks that all workers of a plan need. A working set's passes fetch none."""
    needs = Needs()
    for matrix in context.matrices:
        stays = matrix.is_subset and plan.working_set is None
        for worker, rows in planned_ranges(plan, matrix).items():
            needs.add(matrix, rows, None if stays else worker)
    return needs


def planned_ranges(plan: Plan, matrix: View) -> dict[str, range]:
    """Return the range of the table's rows from which the plan gives each worker its share."""
    ranges = matrix.ranges([worker._layout.parts for worker in plan.workers])
    return {worker.address: rows for worker, rows in zip(plan.workers, ranges, strict=True)}


def _pulls(
    dataset: Dataset, needs: Mapping[str, list[BlockKey]], holders: Holders
) -> list[tuple[str, _Pull]]:
    """Return what each worker must fetch. Small blocks travel together, up to a full one's size."""
    # Two subsets of a matrix may need the same block.
    needs = {worker: list(dict.fromkeys(keys)) for worker, keys in needs.items()}
    takers = Counter(key for keys in needs.values() for key in keys)
    words = {b.key: b.words for blocks in dataset.table.catalog.blocks.values() for b in blocks}
    pulls = []
    for worker, keys in needs.items():
        latest: dict[str, _Pull] = {}
        room: dict[str, int] = defaultdict(int)
        for key in keys:
            if worker in holders[key]:
                continue
            peer = holders[key][0]
            size = words.get(key, BLOCK_WORDS)  # The catalog has no blocks of views.
            if size > room[peer]:
                latest[peer], room[peer] = _Pull(dataset.table.id, peer), BLOCK_WORDS
                pulls.append((worker, latest[peer]))
            latest[peer].keys.append(key)
            if takers[key] == 1:
                latest[peer].moved.append(key)
            room[peer] -= size
    return pulls


# On the workers


def _transfer_task(attempt: WorkerAttempt, spec: TransferSpec) -> None:
    """Spill this worker's blocks if the plan says so, and fetch those that it lacks."""
    fault_point("transferring")
    for matrix in spec.spill:
        store = attempt.store[matrix].blocks
        if not store.is_kept:
            store.spill(attempt.limits)
    for pull in spec.pulls:
        store = attempt.store[pull.matrix].blocks
        blocks = attempt.blocks.get(pull.matrix, pull.keys, pull.peer)
        for key, block in zip(pull.keys, blocks, strict=True):
            attempt.memory.keep(store, key, block, _TRANSFER_SHARE)
        if pull.moved:
            attempt.blocks.discard_on(pull.peer, pull.matrix, pull.moved)
