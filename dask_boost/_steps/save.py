"""The step of ``save``: the workers write their blocks, and then the client the manifest."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from dask_boost._blocks.block import BlockKey
from dask_boost._fault_points import fault_point
from dask_boost._planning.memory import CONVERSION_BYTES
from dask_boost._steps.context import FitContext
from dask_boost._steps.cuts import find_summaries
from dask_boost._steps.find_blocks import Needs, find_or_read_blocks, workers_by_rows
from dask_boost._steps.load import load
from dask_boost._steps.transfer import finish_with_blocks
from dask_boost._table.folder import Draft
from dask_boost._table.manifest import Saved
from dask_boost._table.saved_file import SavedFile
from dask_boost._table.table import Table
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.threads import parallel_map


@dataclass(frozen=True)
class _WriteSpec:
    """The blocks that one worker is to write."""

    matrix: str
    draft: Draft
    blocks: dict[BlockKey, tuple[str | None, SavedFile | None]] = field(default_factory=dict)
    """For each, any worker that holds it, and any file that it has in another folder."""


def save(context: FitContext, draft: Draft) -> Table:
    """Save the matrix of ``context.train``, and return its table with the files that it has now."""
    dataset = context.train.dataset
    load(context)
    context.train.check_columns_once()
    if any(draft.has_lost(file) for file in dataset.table.files.values()):
        dataset.use(dataset.table.without_needless_files())
    # Rows that have to be sorted by query are saved as they came, and summarised once sorted.
    has_summaries = dataset.binned and not dataset.table.catalog.source.is_scattered
    summaries = find_summaries(context) if has_summaries else None
    table = replace(dataset.table, files=_write_blocks(context, draft))
    options = dataset.column_weights, dataset.binned, dataset.max_bin, dataset.min_values_per_bin
    draft.finish(Saved(table, summaries, *options))
    finish_with_blocks(context, None)
    return table


def _write_blocks(context: FitContext, draft: Draft) -> dict[BlockKey, SavedFile]:
    """Write each block that the folder lacks, and return the files of all."""
    attempt, dataset = context.attempt, context.train.dataset
    table, holders = dataset.table, find_or_read_blocks(attempt, Needs.unsaved(dataset))[dataset]
    files = {key: file for key, file in table.files.items() if draft.has(file)}
    specs: dict[str, _WriteSpec] = {}
    for key, idle_worker in workers_by_rows(attempt, dataset).items():
        if key not in files:
            holder = holders[key][0] if key in holders else None
            writer = holder if holder and holder in attempt.addresses else idle_worker
            spec = specs.setdefault(writer, _WriteSpec(table.id, draft))
            spec.blocks[key] = holder, table.files.get(key)
    count = sum(len(spec.blocks) for spec in specs.values())
    with attempt.timed("saving"), attempt.progress("saving", count, "files"):
        for written in attempt.run("saving", _write_task, specs):
            files |= written
    return files


# On the workers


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
