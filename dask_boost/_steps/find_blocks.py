"""Finds the blocks that a step needs: on the workers, in saved files, and last from the source."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from dask.typing import Key

from dask_boost._blocks.block import KEEP, BlockKey
from dask_boost._input.source_run import SourceChanged, SourceRun
from dask_boost._planning.memory import STAGING_SHARE
from dask_boost._protocol.events import Notice
from dask_boost._protocol.leases import Interrupted
from dask_boost._protocol.rpc import Call
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.load_tasks import Source, load_partitions
from dask_boost._table.dataset import Dataset
from dask_boost._table.saved_file import DamagedMatrix, SavedFile
from dask_boost._table.view import View
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import CategoryNames
from dask_boost._worker.threads import parallel_map

Holders = dict[BlockKey, list[str]]
"""The workers that hold each block of one matrix."""
_Blocks = Mapping[Dataset, Collection[BlockKey]]


class ReloadNeeded(Exception):
    """Some blocks cannot be had as the attempt meant to, so another has to begin."""


@dataclass
class Needs:
    """The blocks that a step reads, by table."""

    at_worker: dict[Dataset, dict[str, list[BlockKey]]] = field(default_factory=dict)
    """The blocks that each worker must hold."""
    anywhere: dict[Dataset, set[BlockKey]] = field(default_factory=dict)
    """All the blocks that some worker must hold, including those."""
    side_runs: dict[SourceRun, Dataset] = field(default_factory=dict)
    """What has made the fields that views replace."""

    @classmethod
    def of_ranges(cls, dataset: Dataset, ranges: Mapping[str, range]) -> Needs:
        """Return the need of each worker for a range of a table's rows."""
        needs = cls()
        for worker, rows in ranges.items():
            needs.add(View(dataset), rows, worker)
        return needs

    @classmethod
    def unsaved(cls, dataset: Dataset, fields: Iterable[str] | None = None) -> Needs:
        """Return the need for those blocks of the source, in some or all fields, without a file."""
        table = dataset.table
        return cls(anywhere={dataset: table.catalog.source.block_keys(fields) - table.files.keys()})

    def add(
        self,
        matrix: View,
        rows: range,
        worker: str | None,
        fields: Iterable[str] | None = None,
    ) -> None:
        """Add the blocks of the selected rows in a range, for one worker or for None to hold."""
        dataset = matrix.dataset
        names = matrix.table.fields if fields is None else fields
        keys = [span.key for name in names for span in matrix.spans(name, rows)]
        self.anywhere.setdefault(dataset, set()).update(keys)
        self.side_runs |= {side.reading.run: dataset for side in matrix.sides.values()}
        if worker:
            self.at_worker.setdefault(dataset, {}).setdefault(worker, []).extend(keys)


def find_or_read_blocks(attempt: FitAttempt, needs: Needs) -> dict[Dataset, Holders]:
    """Return who holds each block, after reading those that no worker has."""
    holders = block_holders(attempt, list(needs.anywhere))
    absent = absent_blocks(needs, holders)
    if not absent:
        return holders
    of_tables: dict[Dataset, set[BlockKey]] = defaultdict(set)
    of_views: dict[Dataset, set[BlockKey]] = defaultdict(set)
    for dataset, keys in absent.items():
        table = dataset.table
        for key in keys - table.files.keys():
            (of_tables if key.field in table.stored_fields else of_views)[dataset].add(key)
        if table.keep and dataset in of_views:  # Those may be computed from the kept columns.
            kept = Needs.unsaved(dataset, [KEEP]).anywhere[dataset]
            of_tables[dataset] |= kept - holders[dataset].keys()
    with attempt.timed("loading"):
        for dataset, keys in absent.items():
            _read_files(attempt, dataset, keys & dataset.table.files.keys(), needs)
        _read_tables_again(attempt, {dataset: keys for dataset, keys in of_tables.items() if keys})
        changed = _compute_again(attempt, needs.side_runs, of_views)
    if changed:
        raise SourceChanged.in_field(min(changed.values()))
    holders = block_holders(attempt, list(needs.anywhere))
    if absent_blocks(needs, holders):
        raise Interrupted("A worker left with partitions that it had just loaded.")
    return holders


def block_holders(attempt: FitAttempt, datasets: list[Dataset]) -> dict[Dataset, Holders]:
    """Return who holds each block. None of them is dropped for room before the attempt ends."""
    by_id = {dataset.table.id: dataset for dataset in datasets}
    held = attempt.call_claimed_workers(Call(BoostWorkerPlugin.use_blocks, list(by_id)))
    holders: dict[Dataset, Holders] = {dataset: {} for dataset in datasets}
    for worker, by_matrix in held.items():
        for matrix, keys in by_matrix.items():
            for key in keys:
                holders[by_id[matrix]].setdefault(key, []).append(worker)
    return holders


def absent_blocks(needs: Needs, holders: Mapping[Dataset, Holders]) -> dict[Dataset, set[BlockKey]]:
    """Return the needed blocks that no worker has."""
    absent = {dataset: keys - holders[dataset].keys() for dataset, keys in needs.anywhere.items()}
    return {dataset: keys for dataset, keys in absent.items() if keys}


def workers_by_rows(attempt: FitAttempt, dataset: Dataset) -> dict[BlockKey, str]:
    """Return for each block of the source the worker that is likely to train on its rows."""
    catalog, workers = dataset.table.catalog.source, {}
    edges = list(accumulate(worker.share for worker in attempt.workers))
    for blocks in catalog.blocks.values():
        for block, stop in zip(blocks, accumulate(block.rows for block in blocks), strict=True):
            place = (stop - block.rows / 2) / catalog.rows
            workers[block.key] = attempt.addresses[bisect(edges, place * edges[-1])]
    return workers


def _read_files(attempt: FitAttempt, dataset: Dataset, keys: set[BlockKey], needs: Needs) -> None:
    """Have each saved block read by a worker that needs it."""
    if not keys:
        return
    table, readers = dataset.table, workers_by_rows(attempt, dataset)
    for worker, wanted in needs.at_worker.get(dataset, {}).items():
        readers |= dict.fromkeys(wanted, worker)
    specs: dict[str, _FilesSpec] = {}
    for key in sorted(keys):
        empty = _FilesSpec(table.id, 0 if dataset.storage == "disk" else STAGING_SHARE)
        specs.setdefault(readers[key], empty).files[key] = table.files[key]
    try:
        with attempt.progress("loading", len(keys), "files"):
            attempt.run("loading", _read_files_task, specs)
    except DamagedMatrix as error:
        if not all(map(table.run_of, keys)):
            raise
        attempt.emit(Notice(f"{error} Meanwhile, the source is read in place of the files."))
        dataset.use(table.without_needless_files())
        raise ReloadNeeded from None


def _read_tables_again(attempt: FitAttempt, blocks: _Blocks) -> None:
    """Recompute the partitions behind blocks that were lost, or not kept.

    If the blocks differ, their matrix counts as unread again and ``SourceChanged`` is raised.
    Reading it whole then shows whether a shuffle has only reordered its rows.
    """
    regrouped = [dataset for dataset in blocks if dataset.table.catalog.is_regrouped]
    for dataset in regrouped:
        dataset.use(dataset.table.to_read_again())
    if regrouped:
        raise ReloadNeeded
    runs = {run: dataset for dataset in blocks for run in dataset.table.runs}
    changed = _compute_again(attempt, runs, blocks)
    for dataset in changed:
        dataset.use(dataset.table.to_read_again())
    if changed:
        raise SourceChanged.in_field(min(changed.values()))


def _compute_again(
    attempt: FitAttempt, runs: Mapping[SourceRun, Dataset], blocks: _Blocks
) -> dict[Dataset, str]:
    """Load the partitions behind some blocks. Returns each matrix's field that has changed."""
    graph: dict[Key, Any] = {}
    sources, wanted = [], {}
    for run, dataset in runs.items():
        keys = set(filter(run.has_made, blocks.get(dataset, ())))
        if not keys:
            continue
        graph, wanted[run] = graph | run.graph, keys
        for name in run.fields:
            partitions = {run.partition_of(key) for key in keys if key.field == name}
            sources.append(Source(dataset, dataset.table.id, run, name, partitions))
    changed, results = {}, load_partitions(attempt, graph, sources) if sources else {}
    for run, keys in wanted.items():
        missing = keys - {block.key for block in results[run.id].blocks}
        if missing:
            changed[runs[run]] = run.fields[min(missing).field].converter.field
    return changed


# On the workers


@dataclass(frozen=True)
class _FilesSpec:
    """The saved blocks that one worker is to read."""

    matrix: str
    share: float
    """The share of its allowance from which on the blocks spill."""
    files: dict[BlockKey, SavedFile] = field(default_factory=dict)


def _read_files_task(attempt: WorkerAttempt, spec: _FilesSpec) -> None:
    store = attempt.store[spec.matrix].blocks

    def read(key: BlockKey) -> None:
        attempt.check()
        block = spec.files[key].block()
        names = {
            position: store.category_names.setdefault(position, CategoryNames()).shared(texts)
            for position, texts in block.category_names.items()
        }
        attempt.memory.keep(store, key, replace(block, category_names=names), spec.share)
        attempt.advance("loading", 1)

    list(parallel_map(read, spec.files, attempt.threads_for_blocks()))
