"""Brings blocks to the workers whose rows they hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from dask_boost._blocks.block import BLOCK_WORDS, BlockKey
from dask_boost._client.dataset import Dataset
from dask_boost._client.session import FitSession
from dask_boost._config import Limits
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._protocol.leases import Interrupted
from dask_boost._steps import load
from dask_boost._worker.memory import Stager
from dask_boost._worker.plugin import BoostWorkerPlugin

_GATHERING_SHARE = 0.8
"""The plan has room for a worker's own blocks, but not also for those it has yet to give away."""


@dataclass(frozen=True)
class _Pull:
    matrix: str
    peer: str
    keys: dict[BlockKey, bool]
    """True where nobody else needs the block, so that it moves and is not copied."""


@dataclass(frozen=True)
class _Gather:
    session: str
    limits: Limits
    spill: list[str]
    pulls: list[_Pull]


def planned_ranges(plan: Plan, dataset: Dataset) -> dict[str, range]:
    parts = [worker._layout.parts for worker in plan.workers]
    ranges = row_ranges(dataset.catalog.rows, parts, dataset.catalog.query_starts)
    return {worker.address: rows for worker, rows in zip(plan.workers, ranges, strict=True)}


def gather(
    session: FitSession, plan: Plan, wanted: Mapping[Dataset, Mapping[str, range]], limits: Limits
) -> None:
    """Give each worker the blocks for some rows of each data set, in RAM or on disk as planned."""
    on_disk = {worker.address: worker._layout.blocks_on_disk for worker in plan.workers}
    needs = {
        dataset: {
            worker: [
                span.key for name in dataset.fields for span in dataset.catalog.spans(name, rows)
            ]
            for worker, rows in ranges.items()
        }
        for dataset, ranges in wanted.items()
    }
    holders = _holders(session, list(wanted))
    if absent := _absent(needs, holders):
        load.read_again(session, absent, limits)
        holders = _holders(session, list(wanted))
        if _absent(needs, holders):
            raise Interrupted("A worker left with partitions that it had just loaded.")
    pulls = defaultdict(list)
    for dataset, by_worker in needs.items():
        for worker, pull in _pulls(dataset, by_worker, holders[dataset]):
            pulls[worker].append(pull)
    matrices = [dataset.state.id for dataset in wanted]
    jobs = {
        worker: _Gather(session.id, limits, matrices if spill else [], pulls[worker])
        for worker, spill in on_disk.items()
        if spill or pulls[worker]
    }
    session.run("loading", _gather, jobs)


_Holders = dict[Dataset, dict[BlockKey, list[str]]]


def _holders(session: FitSession, datasets: list[Dataset]) -> _Holders:
    ids = [dataset.state.id for dataset in datasets]
    held: dict[str, list[set[BlockKey]]] = session.ask_all("block_keys", ids)
    holders: _Holders = {dataset: {} for dataset in datasets}
    for worker, inventory in held.items():
        for dataset, keys in zip(datasets, inventory, strict=True):
            for key in keys:
                holders[dataset].setdefault(key, []).append(worker)
    return holders


def _absent(
    needs: Mapping[Dataset, Mapping[str, list[BlockKey]]], holders: _Holders
) -> dict[Dataset, set[BlockKey]]:
    absent = {d: set().union(*needs[d].values()) - holders[d].keys() for d in needs}
    return {dataset: keys for dataset, keys in absent.items() if keys}


def _pulls(
    dataset: Dataset, needs: Mapping[str, list[BlockKey]], holders: Mapping[BlockKey, list[str]]
) -> list[tuple[str, _Pull]]:
    """Small blocks from one peer travel together, up to the size of a full one."""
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
                latest[peer], room[peer] = _Pull(dataset.state.id, peer, {}), BLOCK_WORDS
                pulls.append((worker, latest[peer]))
            latest[peer].keys[key] = takers[key] == 1
            room[peer] -= words[key]
    return pulls


def _gather(plugin: BoostWorkerPlugin, job: _Gather) -> None:
    for matrix in job.spill:
        plugin.holding(matrix).blocks.spill(job.limits)
    for pull in job.pulls:
        stager = Stager(pull.matrix, job.limits, _GATHERING_SHARE)
        blocks = plugin.fetch(job.session, pull.peer, pull.matrix, pull.keys)
        for key, block in zip(pull.keys, blocks, strict=True):
            stager.store(key, block)
