"""Brings blocks to the workers that need their rows. Several steps start with this."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from dask_boost._blocks.block import BLOCK_WORDS, BlockKey
from dask_boost._client.dataset import Dataset
from dask_boost._client.session import FitSession
from dask_boost._config import Limits
from dask_boost._fault_points import fault_point
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._protocol.leases import Interrupted
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.load import read_again
from dask_boost._worker.plugin import BoostWorkerPlugin

_TRANSFER_SHARE = 0.8
"""Arriving blocks spill from this share of the allowance on.

The plan has room for a worker's own blocks, but not also for those that it has yet to give away.
"""
_Needs = Mapping[str, list[BlockKey]]
"""The blocks of one matrix that each worker needs."""
_Holders = dict[BlockKey, list[str]]
"""The workers that hold each block of one matrix."""


@dataclass(frozen=True)
class _Pull:
    """Some blocks that a worker fetches from a peer in one message."""

    matrix: str
    peer: str
    keys: list[BlockKey] = field(default_factory=list)
    moved: list[BlockKey] = field(default_factory=list)
    """Those of the keys that nobody else needs, whose blocks the peer frees afterwards."""


@dataclass(frozen=True)
class _TransferSpec:
    """The blocks that one worker is to spill and to fetch."""

    attempt_id: str
    limits: Limits
    spill: list[str]
    """The matrices whose blocks the plan puts on this worker's disk."""
    pulls: list[_Pull]


def transfer_blocks(
    context: FitContext, plan: Plan, wanted: Mapping[Dataset, Mapping[str, range]]
) -> None:
    """Give each worker the blocks for a range of each matrix's rows, in RAM or on disk as planned.

    Blocks that no worker has are read from the source again.
    """
    session = context.session
    needs = {
        dataset: {worker: _keys_of(dataset, rows) for worker, rows in ranges.items()}
        for dataset, ranges in wanted.items()
    }
    with context.timed("loading"):
        holders = _holders(session, list(wanted))
        if absent := _absent(needs, holders):
            read_again(session, absent, context.limits)
            holders = _holders(session, list(wanted))
            if _absent(needs, holders):
                raise Interrupted("A worker left with partitions that it had just loaded.")
        pulls = defaultdict(list)
        for dataset, by_worker in needs.items():
            for address, pull in _pulls(dataset, by_worker, holders[dataset]):
                pulls[address].append(pull)
        matrices, specs = [dataset.state.id for dataset in wanted], {}
        for worker in plan.workers:
            spill, own = matrices if worker._layout.blocks_on_disk else [], pulls[worker.address]
            if spill or own:
                specs[worker.address] = _TransferSpec(
                    session.attempt_id, context.limits, spill, own
                )
        session.run("loading", _transfer_task, specs)


def planned_ranges(plan: Plan, dataset: Dataset) -> dict[str, range]:
    """Return the rows of a matrix that the plan gives each worker."""
    parts = [worker._layout.parts for worker in plan.workers]
    ranges = row_ranges(dataset.catalog.rows, parts, dataset.catalog.query_starts)
    return {worker.address: rows for worker, rows in zip(plan.workers, ranges, strict=True)}


def _keys_of(dataset: Dataset, rows: range) -> list[BlockKey]:
    return [span.key for name in dataset.fields for span in dataset.catalog.spans(name, rows)]


def _holders(session: FitSession, datasets: list[Dataset]) -> dict[Dataset, _Holders]:
    by_id = {dataset.state.id: dataset for dataset in datasets}
    held = session.call_claimed_workers(Call(BoostWorkerPlugin.block_keys, list(by_id)))
    holders: dict[Dataset, _Holders] = {dataset: {} for dataset in datasets}
    for worker, by_matrix in held.items():
        for matrix, keys in by_matrix.items():
            for key in keys:
                holders[by_id[matrix]].setdefault(key, []).append(worker)
    return holders


def _absent(
    needs: Mapping[Dataset, _Needs], holders: Mapping[Dataset, _Holders]
) -> dict[Dataset, set[BlockKey]]:
    """Return the needed blocks that no worker has."""
    absent = {d: set().union(*needs[d].values()) - holders[d].keys() for d in needs}
    return {dataset: keys for dataset, keys in absent.items() if keys}


def _pulls(dataset: Dataset, needs: _Needs, holders: _Holders) -> list[tuple[str, _Pull]]:
    """Return what each worker must fetch. Small blocks travel together, up to a full one's size."""
    takers = Counter(key for keys in needs.values() for key in keys)
    words = {b.key: b.words for blocks in dataset.catalog.blocks.values() for b in blocks}
    pulls = []
    for worker, keys in needs.items():
        latest: dict[str, _Pull] = {}
        room: dict[str, int] = defaultdict(int)
        for key in keys:
            if worker in holders[key]:
                continue
            peer = holders[key][0]
            if words[key] > room[peer]:
                latest[peer], room[peer] = _Pull(dataset.state.id, peer), BLOCK_WORDS
                pulls.append((worker, latest[peer]))
            latest[peer].keys.append(key)
            if takers[key] == 1:
                latest[peer].moved.append(key)
            room[peer] -= words[key]
    return pulls


# On the workers


def _transfer_task(plugin: BoostWorkerPlugin, spec: _TransferSpec) -> None:
    fault_point("transferring")
    memory = plugin.memory(spec.limits)
    for matrix in spec.spill:
        plugin.store[matrix].blocks.spill(spec.limits)
    for pull in spec.pulls:
        store = plugin.store[pull.matrix].blocks
        blocks = plugin.fetch_blocks(spec.attempt_id, pull.peer, pull.matrix, pull.keys)
        for key, block in zip(pull.keys, blocks, strict=True):
            memory.keep(store, key, block, _TRANSFER_SHARE)
        if pull.moved:
            plugin.discard_on_peer(spec.attempt_id, pull.peer, pull.matrix, pull.moved)
