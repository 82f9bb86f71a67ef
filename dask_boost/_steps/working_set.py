"""The step that takes the place of binning if there is a working set: gives each rank its rows.

The ranks then draw and bin the samples between their rounds, in ``_worker.working_set``. This
module runs on the client.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dask_boost._blocks.block import BLOCK_WORDS, FEATURES, even_slices, rows_that_fit
from dask_boost._planning.memory import CHUNK_VALUES
from dask_boost._planning.plan import Plan
from dask_boost._planning.working_set import rounds_per_draw
from dask_boost._steps.context import FitContext
from dask_boost._steps.plan import drop_shards
from dask_boost._steps.rows import row_words, rows_for_worker
from dask_boost._steps.shards import binning_spec, feature_weights
from dask_boost._steps.transfer import (
    planned_needs,
    planned_ranges,
    transfer_blocks,
)
from dask_boost._table.dataset import Dataset
from dask_boost._table.selection import Selection
from dask_boost._worker.store import ShardKey
from dask_boost._worker.working_set.spec import StreamSpec, WorkingSetSpec

_SAMPLE_TERMS = ("bins", "cache pages", "per-row state", "histograms")
_UNEVEN = 1.25
"""A block of sparse rows with so many times the average number of rows is still one chunk."""


def prepare_working_set(
    context: FitContext, plan: Plan, seed: int, learning_rate: float
) -> dict[str, WorkingSetSpec]:
    """Move the blocks to the workers that pass over them, and return what each rank is to do."""
    assert plan.working_set is not None
    drop_shards(context, [worker.address for worker in context.session.workers])
    context.train.dataset.state.built, context.train.plan = {}, plan
    transfer_blocks(context, plan, planned_needs(context, plan))
    ranges = {matrix: planned_ranges(plan, matrix) for matrix in context.matrices}
    streams = {matrix: _streams(context, matrix, own) for matrix, own in ranges.items()}
    parts = {worker.address: worker._layout.parts for worker in plan.workers}
    block_rows, weights = _most_rows(context, context.train.dataset), feature_weights(context)
    return {
        worker.address: WorkingSetSpec(
            rows=plan.working_set,
            rounds_per_draw=rounds_per_draw(learning_rate, plan.working_set / context.train.count),
            seed=seed,
            streams=[streams[own][worker.address] for own in (context.train, *context.evals)],
            parts=parts,
            shard=ShardKey(f"working set of {context.session.attempt_id}", "sample"),
            block_rows=block_rows,
            threads=worker._pass_threads,
            boosting_bytes=sum(worker.phases["boosting"].get(term, 0) for term in _SAMPLE_TERMS),
            binning=binning_spec(context, worker, context.shard_format.cuts),
            feature_weights=weights,
        )
        for worker in plan.workers
    }


def _streams(
    context: FitContext, matrix: Selection, ranges: dict[str, range]
) -> dict[str, StreamSpec]:
    """Divide each worker's range of a matrix into chunks."""
    dataset, encoding = matrix.dataset, context.shard_format.encoding
    encoder, most_rows = dataset.encoder(encoding.column_map), _most_rows(context, dataset)
    words = {block.key: block.words / block.rows for block in dataset.catalog.blocks[FEATURES]}

    def chunks(rows: range) -> Iterator[range]:
        """Join small blocks, and split those that have too many rows."""
        start = stop = rows.start
        size = 0.0
        for span in dataset.catalog.spans(FEATURES, rows):
            for first, end in even_slices(span.stop - span.start, most_rows):
                size += (own := (end - first) * words[span.key])
                if start < stop and (size > BLOCK_WORDS or stop - start + end - first > most_rows):
                    yield range(start, stop)
                    start, size = stop, own
                stop += end - first
        yield range(start, stop)

    streams, first_row = {}, 0
    for address, rows in ranges.items():
        own = [
            rows_for_worker(context.session.attempt_id, matrix, r, encoding) for r in chunks(rows)
        ]
        streams[address] = StreamSpec(first_row, [replace(chunk, encoder=encoder) for chunk in own])
        first_row += sum(chunk.count for chunk in own)
    return streams


def _most_rows(context: FitContext, dataset: Dataset) -> int:
    """Return the most rows in a chunk, so that both its features and its margins are few."""
    encoding = context.shard_format.encoding
    words = int(BLOCK_WORDS * (_UNEVEN if encoding.is_sparse else 1))
    by_margins = rows_that_fit(CHUNK_VALUES, context.model_spec.outputs)
    return min(by_margins, rows_that_fit(words, row_words(dataset, encoding)))
