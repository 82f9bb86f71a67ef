"""The step that takes the place of binning if there is a working set: gives each rank its rows.

The ranks then draw and bin the samples between their rounds, in ``_worker.working_set``. This
module runs on the client.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dask_boost._blocks.block import BLOCK_WORDS, FEATURES, even_slices, rows_that_fit
from dask_boost._model.kernel.codes import Codebook
from dask_boost._planning.memory import CHUNK_VALUES
from dask_boost._planning.plan import Plan
from dask_boost._planning.working_set import rounds_per_draw
from dask_boost._steps.context import FitContext
from dask_boost._steps.plan import drop_shards
from dask_boost._steps.rows import row_words, rows_for_worker
from dask_boost._steps.shards import feature_weights
from dask_boost._steps.transfer import (
    planned_needs,
    planned_ranges,
    transfer_blocks,
)
from dask_boost._table.cache import FeatureEncoding, ShardFormat
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost._worker.binning import BinningSpec
from dask_boost._worker.store import ShardKey
from dask_boost._worker.working_set.spec import StreamSpec, WorkingSetSpec

_SAMPLE_TERMS = ("bins", "cache pages", "per-row state", "histograms")
_UNEVEN = 1.25
"""A block of sparse rows with so many times the average number of rows is still one chunk."""


def prepare_working_set(
    context: FitContext, plan: Plan, shard_format: ShardFormat, seed: int, learning_rate: float
) -> dict[str, WorkingSetSpec]:
    """Move the blocks to the workers that pass over them, and return what each rank is to do."""
    assert plan.working_set is not None
    drop_shards(context, context.attempt.addresses)
    context.train.dataset.cache.record_layout(context.attempt.addresses, {})
    context.train.record_plan(plan)
    encoding, outputs = shard_format.encoding, context.model_spec.outputs
    transfer_blocks(context, plan, planned_needs(context, plan))
    uses_kernel = all(worker._uses_kernel for worker in plan.workers)
    streams = {}
    for matrix in context.matrices:
        codebook = context.codebook(matrix, shard_format) if uses_kernel else None
        streams[matrix] = _streams(plan, matrix, encoding, outputs, codebook)
    parts = {worker.address: worker._layout.parts for worker in plan.workers}
    block_rows = _most_rows(context.train.table, encoding, outputs)
    weights = feature_weights(context.train, encoding.column_map)
    return {
        worker.address: WorkingSetSpec(
            rows=plan.working_set,
            rounds_per_draw=rounds_per_draw(learning_rate, plan.working_set / context.train.count),
            seed=seed,
            streams=[streams[matrix][worker.address] for matrix in (context.train, *context.evals)],
            parts=parts,
            shard=ShardKey(f"working set of {context.attempt.id}", "sample"),
            block_rows=block_rows,
            threads=worker._pass_threads,
            boosting_bytes=sum(worker.phases["boosting"].get(term, 0) for term in _SAMPLE_TERMS),
            binning=BinningSpec(worker._layout, shard_format.column_map, shard_format.cuts),
            feature_weights=weights,
        )
        for worker in plan.workers
    }


def _streams(
    plan: Plan, matrix: View, encoding: FeatureEncoding, outputs: int, codebook: Codebook | None
) -> dict[str, StreamSpec]:
    """Divide each worker's range of a matrix into chunks."""
    table = matrix.table
    encoder, most_rows = table.encoder(encoding.column_map), _most_rows(table, encoding, outputs)
    words = {block.key: block.words / block.rows for block in table.catalog.blocks[FEATURES]}

    def chunk_ranges(rows: range) -> Iterator[range]:
        """Join small blocks, and split those that have too many rows."""
        start = stop = rows.start
        size = 0.0
        for span in table.catalog.spans(FEATURES, rows):
            for first, end in even_slices(span.stop - span.start, most_rows):
                added = (end - first) * words[span.key]
                is_full = size + added > BLOCK_WORDS or stop - start + end - first > most_rows
                if start < stop and is_full:
                    yield range(start, stop)
                    start, size = stop, 0
                size += added
                stop += end - first
        yield range(start, stop)

    streams, first_row = {}, 0
    for address, rows in planned_ranges(plan, matrix).items():
        chunks = [rows_for_worker(matrix, part, encoding) for part in chunk_ranges(rows)]
        # One encoder for all is sent only once.
        chunks = [replace(chunk, encoder=encoder) for chunk in chunks]
        streams[address] = StreamSpec(first_row, chunks, codebook)
        first_row += sum(chunk.count for chunk in chunks)
    return streams


def _most_rows(table: Table, encoding: FeatureEncoding, outputs: int) -> int:
    """Return the most rows in a chunk, so that both its features and its margins are few."""
    words = int(BLOCK_WORDS * (_UNEVEN if encoding.is_sparse else 1))
    return min(
        rows_that_fit(CHUNK_VALUES, outputs), rows_that_fit(words, row_words(table, encoding))
    )
