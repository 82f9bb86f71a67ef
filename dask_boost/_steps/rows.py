"""Names the rows that a worker is to read. This runs on the client."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dask_boost._blocks.block import FEATURES, BlockKey, rows_that_fit
from dask_boost._table.dataset import Dataset, FeatureEncoding
from dask_boost._table.selection import Selection
from dask_boost._worker.rows import Piece, Rows

SORTED_WORDS = 2**22
"""The most that is sorted at once. Changing this changes the cuts, and so the models."""


def window_rows(dataset: Dataset, encoding: FeatureEncoding) -> int:
    """Return how many rows are summarised together. Like the cuts, it depends on the data alone."""
    return min(2**17, rows_that_fit(SORTED_WORDS, row_words(dataset, encoding)))


def row_words(dataset: Dataset, encoding: FeatureEncoding) -> float:
    """Return the average size of an encoded row."""
    if not (encoding.is_sparse and dataset.is_read):
        return encoding.column_map.width
    stored = sum(block.stored for block in dataset.catalog.blocks[FEATURES])
    return 2 * (stored / dataset.catalog.rows + dataset.written_zeros(encoding.column_map)) + 1


def rows_for_worker(
    attempt_id: str,
    selection: Selection,
    rows: range,
    encoding: FeatureEncoding,
    peers: Callable[[BlockKey], str | None] | None = None,
    fields: Iterable[str] | None = None,
) -> Rows:
    """Describe some rows. ``peers`` gives a holder of each block that the worker lacks."""
    dataset = selection.dataset
    pieces = {
        name: [
            Piece(span, chosen, peers(span.key) if peers else None)
            for span, chosen in selection.masked_spans(name, rows)
        ]
        for name in fields or dataset.fields
    }
    return Rows(
        attempt_id,
        dataset.state.id,
        selection.rows.within(rows).count if selection.rows else len(rows),
        pieces,
        dataset.side_widths | {FEATURES: encoding.column_map.width},
        dataset.encoder(encoding.column_map),
        encoding.is_sparse,
        encoding.classes,
    )
