"""A worker's share of a matrix's rows, which the client names and the worker reads from blocks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xgboost

from dask_boost._blocks import sparse
from dask_boost._blocks.block import FEATURES, Block, BlockKey, Span, Values, rebatch, rows_that_fit
from dask_boost._blocks.queries import QID, query_sizes, query_weights
from dask_boost._blocks.row_set import RowSet
from dask_boost._client.dataset import Dataset, FeatureEncoding
from dask_boost._client.selection import Selection
from dask_boost._model.classes import Classes
from dask_boost._model.encoder import Encoder
from dask_boost._worker.plugin import BoostWorkerPlugin

SORTED_WORDS = 2**22
"""The most that is sorted at once. Changing this changes the cuts, and so the models."""


def window_rows(dataset: Dataset, encoding: FeatureEncoding) -> int:
    """Return how many rows are summarised together. Like the cuts, it depends on the data alone."""
    row_words: float = encoding.column_map.width
    if encoding.is_sparse and dataset.is_read:
        stored = sum(block.stored for block in dataset.catalog.blocks[FEATURES])
        zeros = dataset.written_zeros(encoding.column_map)
        row_words = 2 * (stored / dataset.catalog.rows + zeros) + 1
    return min(2**17, rows_that_fit(SORTED_WORDS, row_words))


class _Piece(NamedTuple):
    """The rows that one block contributes."""

    span: Span
    chosen: RowSet | None
    """Which of the span's rows to take, or None for all."""
    peer: str | None
    """The worker to fetch the block from each time it is read, or None if it is here."""


@dataclass(frozen=True)
class Rows:
    """The selected rows in a range of a data set, and how to encode them for XGBoost.

    The client makes one with ``for_worker``. The other methods run on that worker.
    """

    attempt_id: str
    matrix: str
    count: int
    pieces: dict[str, list[_Piece]]
    """Where the rows are, by field."""
    widths: dict[str, int]
    encoder: Encoder
    as_sparse: bool
    classes: Classes | None

    @classmethod
    def for_worker(
        cls,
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
                _Piece(span, chosen, peers(span.key) if peers else None)
                for span, chosen in selection.masked_spans(name, rows)
            ]
            for name in fields or dataset.fields
        }
        return cls(
            attempt_id,
            dataset.state.id,
            selection.rows.within(rows).count if selection.rows else len(rows),
            pieces,
            dataset.side_widths | {FEATURES: encoding.column_map.width},
            dataset.encoder(encoding.column_map),
            encoding.is_sparse,
            encoding.classes,
        )

    def batches(
        self,
        plugin: BoostWorkerPlugin,
        field: str,
        words: int,
        period: int = sys.maxsize,
        enough: int = sys.maxsize,
    ) -> Iterator[Values]:
        """Yield a field's encoded rows, in batches of the sizes that ``rebatch`` is given.

        There is always at least one batch, because XGBoost takes an empty batch but not the lack
        of any.
        """
        if not self.count:
            empty = np.empty((0, self.widths[field]), np.float32)
            yield sparse.from_dense(empty) if self.as_sparse and field == FEATURES else empty
        for batch in rebatch(self._arrays(plugin, field), words, min(period, self.count), enough):
            plugin.check_attempt(self.attempt_id)
            yield batch
            del batch

    def whole(self, plugin: BoostWorkerPlugin, field: str) -> Values:
        """Return a field's encoded rows as one array."""
        return next(self.batches(plugin, field, sys.maxsize))

    def set_info(self, plugin: BoostWorkerPlugin, dmatrix: xgboost.DMatrix) -> None:
        """Give a DMatrix of these rows their labels, weights, queries and other fields."""
        sizes = None
        if QID in self.pieces:
            # XGBoost would split a query that spans two batches, so the queries are set afterwards.
            dmatrix.set_group(sizes := query_sizes(self.whole(plugin, QID)))
        for name in self.pieces.keys() - {FEATURES, QID}:
            values = self.whole(plugin, name)
            values = values[:, 0] if values.shape[1] == 1 else values
            if name == "weight" and sizes is not None:
                values = query_weights(values, sizes)
            dmatrix.set_info(**{name: values})

    def _arrays(self, plugin: BoostWorkerPlugin, field: str) -> Iterator[Values]:
        for piece in self.pieces[field]:
            block = self._block(plugin, piece)
            if field == FEATURES:
                yield from self.encoder.encode(block, as_sparse=self.as_sparse)
            elif field == "label" and self.classes:
                yield self.classes.numbers_in(block)
            else:
                yield block.values
            del block

    def _block(self, plugin: BoostWorkerPlugin, piece: _Piece) -> Block:
        (key, start, stop), waiting = piece.span, plugin.during(self.attempt_id)
        if piece.peer:
            (block,) = plugin.fetch_blocks(waiting, piece.peer, self.matrix, [key])
        else:
            block = plugin.store.block(self.matrix, key)
        block = replace(block, index=None).slice(start, stop)
        return block.take(np.flatnonzero(piece.chosen.mask())) if piece.chosen else block
