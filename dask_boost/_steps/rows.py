"""Names the rows that a worker is to read. This runs on the client."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dask_boost._blocks.block import FEATURES, BlockKey, rows_that_fit
from dask_boost._table.cache import FeatureEncoding
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost._worker.rows import Piece, Rows

SORTED_WORDS = 2**22
"""The most that is sorted at once. Changing this changes the cuts, and so the models."""


def window_rows(table: Table, encoding: FeatureEncoding) -> int:
    """Return how many rows are summarised together. Like the cuts, it depends on the data alone."""
    return min(2**17, rows_that_fit(SORTED_WORDS, row_words(table, encoding)))


def row_words(table: Table, encoding: FeatureEncoding) -> float:
    """Return the average size of an encoded row."""
    if not (encoding.is_sparse and table.is_read):
        return encoding.column_map.width
    stored = sum(block.stored for block in table.catalog.blocks[FEATURES])
    return 2 * (stored / table.catalog.rows + table.written_zeros(encoding.column_map)) + 1


def rows_for_worker(
    view: View,
    rows: range,
    encoding: FeatureEncoding,
    peers: Callable[[BlockKey], str | None] | None = None,
    fields: Iterable[str] | None = None,
) -> Rows:
    """Describe some rows. ``peers`` gives a holder of each block that the worker lacks."""
    table = view.table
    pieces = {
        name: [
            Piece(span, chosen, peers(span.key) if peers else None)
            for span, chosen in view.masked_spans(name, rows)
        ]
        for name in (table.fields if fields is None else fields)
    }
    return Rows(
        table.id,
        view.rows.within(rows).count if view.rows else len(rows),
        pieces,
        table.side_widths | {FEATURES: encoding.column_map.width},
        table.encoder(encoding.column_map),
        encoding.is_sparse,
        encoding.classes,
        frozenset(view.sides),
        view.order_of_sides(rows),
    )
