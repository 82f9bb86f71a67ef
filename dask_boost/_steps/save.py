"""The step of ``save``: the workers write their blocks, and then the client the manifest."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dask_boost._blocks import gpu
from dask_boost._blocks.block import BlockKey
from dask_boost._fault_points import fault_point
from dask_boost._planning.memory import CONVERSION_BYTES
from dask_boost._steps.context import FitContext
from dask_boost._steps.cuts import find_summaries
from dask_boost._steps.find_blocks import Needs, find_or_read_blocks, workers_by_rows
from dask_boost._steps.load import load
from dask_boost._steps.transfer import finish_with_blocks
from dask_boost._table.folder import Draft, are_present
from dask_boost._table.manifest import Saved
from dask_boost._table.saved_file import SavedFile, check_dtypes_return
from dask_boost._table.table import Table
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.threads import parallel_map

_Whereabouts = dict[BlockKey, tuple[str | None, SavedFile | None]]
"""For each block, any worker that holds it, and any file that it has had so far."""


@dataclass(frozen=True)
class _WriteSpec:
    """The blocks that one worker is to write."""

    matrix: str
    draft: Draft
    blocks: _Whereabouts


def save(context: FitContext, draft: Draft) -> Table:
    """Save the matrix of ``context.train``, and return its table with the files that it has now."""
    dataset = context.train.dataset
    load(context)
    context.train.check_columns_once()
    if dataset.table.keep:
        check_dtypes_return(gpu.to_host(dataset.table.keep.meta))
    draft.check_loses_no_rows(dataset.table.files, dataset.table.catalog.source.block_keys())
    unchanged = _unchanged_files(context, draft)
    # Rows that have to be sorted by query are saved as they came, and summarised once sorted.
    has_summaries = dataset.binned and not dataset.table.catalog.source.is_scattered
    summaries = find_summaries(context) if has_summaries else None
    table = replace(dataset.table, files=_write_blocks(context, draft, unchanged))
    options = dataset.column_weights, dataset.binned, dataset.max_bin, dataset.min_values_per_bin
    draft.finish(Saved(table, summaries, *options))
    finish_with_blocks(context, None)
    return table


def _unchanged_files(context: FitContext, draft: Draft) -> dict[BlockKey, SavedFile]:
    """Return the files in the folder that have this matrix's blocks, and are still intact."""
    attempt, dataset = context.attempt, context.train.dataset
    candidates: dict[str, dict[BlockKey, SavedFile]] = defaultdict(dict)
    for key, worker in workers_by_rows(attempt, dataset).items():
        if key in draft.earlier and draft.earlier[key].is_copy_of(dataset.table.files.get(key)):
            candidates[worker][key] = draft.earlier[key]
    intact: dict[BlockKey, SavedFile] = {}
    with attempt.timed("saving"):
        for files in attempt.run("saving", _intact_files, candidates) if candidates else ():
            intact |= _by_block_key(files)
    is_damaged = len(intact) < sum(map(len, candidates.values()))
    if is_damaged or not are_present(dataset.table.files.values()):
        dataset.use(dataset.table.without_needless_files())
    return intact


def _write_blocks(
    context: FitContext, draft: Draft, unchanged: Mapping[BlockKey, SavedFile]
) -> dict[BlockKey, SavedFile]:
    """Write each block that the folder lacks, and return the files of all."""
    attempt, dataset = context.attempt, context.train.dataset
    table, holders = dataset.table, find_or_read_blocks(attempt, Needs.unsaved(dataset))[dataset]
    files = dict(unchanged)
    by_writer: dict[str, _Whereabouts] = defaultdict(dict)
    for key, idle_worker in workers_by_rows(attempt, dataset).items():
        if key not in files:
            holder = holders[key][0] if key in holders else None
            writer = holder if holder and holder in attempt.addresses else idle_worker
            by_writer[writer][key] = holder, table.files.get(key)
    specs = {
        writer: _WriteSpec(table.id, draft.for_blocks(blocks), blocks)
        for writer, blocks in by_writer.items()
    }
    count = sum(len(spec.blocks) for spec in specs.values())
    with attempt.timed("saving"), attempt.progress("saving", count, "files"):
        for written in attempt.run("saving", _write_task, specs):
            files |= _by_block_key(written)
    return files


def _by_block_key(files: Mapping[BlockKey, SavedFile]) -> dict[BlockKey, SavedFile]:
    """Restore the keys of a task's result, which Dask sends as plain tuples."""
    return {BlockKey(*key): file for key, file in files.items()}


# On the workers


def _intact_files(
    attempt: WorkerAttempt, files: dict[BlockKey, SavedFile]
) -> dict[BlockKey, SavedFile]:
    def is_intact(key: BlockKey) -> bool:
        attempt.check()
        return files[key].is_intact()

    answers = parallel_map(is_intact, files, attempt.threads_for_blocks())
    return dict(itertools.compress(files.items(), list(answers)))


def _write_task(attempt: WorkerAttempt, spec: _WriteSpec) -> dict[BlockKey, SavedFile]:
    def write(key: BlockKey) -> SavedFile:
        attempt.check()
        holder, earlier = spec.blocks[key]
        from_file = (lambda _: earlier.block()) if earlier else None
        (block,) = attempt.blocks.get(spec.matrix, [key], holder, from_file)
        file = spec.draft.write_block(key, block)
        fault_point("saving")
        attempt.advance("saving", 1)
        return file

    attempt.memory.make_room(2 * CONVERSION_BYTES, attempt.store[spec.matrix].blocks)
    files = parallel_map(write, spec.blocks, attempt.threads_for_blocks())
    return dict(zip(spec.blocks, files, strict=True))
