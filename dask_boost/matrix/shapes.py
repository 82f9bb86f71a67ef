"""Describes a matrix to the planner, from what is known about it so far."""

from __future__ import annotations

from dask_boost.data.blocks import FEATURES
from dask_boost.matrix.dataset import Dataset, Form
from dask_boost.planning.job import Fill, Shape

_SPARSE_COLUMN = 0.25
"""XGBoost stores a column sparsely below 0.2. Its pages are not our blocks, hence the margin."""


def shape_of(
    dataset: Dataset, form: Form, *, binned: bool, evaluated: bool, may_lose_categories: bool
) -> Shape:
    features, width = dataset.features, form.narrowing.width
    known_rows = [sum(field.partition_rows or ()) for field in dataset.fields.values()]
    rows = dataset.catalog.rows if dataset.is_read else max(known_rows)
    blocks = dataset.catalog.blocks[FEATURES] if dataset.is_read else []
    zeros = dataset.written_zeros(form.narrowing)
    absent = max(0, sum(block.rows * (features.width - zeros) - block.stored for block in blocks))
    loses_zeros = bool(form.narrowing.schema.missing_zeros) and features.converter.missing != 0
    uncounted = form.is_sparse or loses_zeros or (dataset.is_read and dataset.is_sparse)
    fill = None
    if form.is_sparse:
        stored = [min(b.rows * width, b.stored + b.rows * zeros) for b in blocks]
        fill = Fill.of(
            [block.rows for block in blocks],
            stored,
            len(dataset.occupancy.well_filled) + zeros,
            sum(block.rare for block in blocks),
        )
    unread_words = 0 if dataset.is_sparse else rows * features.width
    return Shape(
        rows=rows,
        width=width,
        side_values=sum(dataset.side_widths.values()),
        storage=dataset.storage,
        binned=binned,
        filled=1 - absent / max(1, rows * features.width),
        fill=fill,
        longest_row=max(
            (block.longest_row + zeros for block in blocks), default=1 if fill else None
        ),
        has_missing=absent > 0 or may_lose_categories or uncounted,
        has_sparse_column=uncounted or any(block.emptiest < _SPARSE_COLUMN for block in blocks),
        block_words=sum(block.words for block in blocks) or unread_words,
        partition_bytes=(
            dataset.catalog.largest_partition if dataset.is_read else features.largest_partition
        ),
        is_frame=features.is_frame,
        converted_whole=dataset.is_sparse,
        evaluated=evaluated,
        query_starts=dataset.catalog.query_starts if dataset.is_read else None,
    )
