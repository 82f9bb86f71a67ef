"""A worker's share of a matrix's rows, which the client names and the worker reads from blocks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xgboost

from dask_boost._blocks import sparse
from dask_boost._blocks.block import FEATURES, Block, Span, Values, rebatch
from dask_boost._blocks.row_set import RowSet
from dask_boost._input.convert import Converter
from dask_boost._model.classes import Classes
from dask_boost._model.encoder import Encoder
from dask_boost._model.unseen import Unseen
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.fields_only import set_each_field


class Piece(NamedTuple):
    """The rows that one block contributes."""

    span: Span
    chosen: RowSet | None
    """Which of the span's rows to take, or None for all."""
    peer: str | None
    """The worker to fetch the block from each time it is read, or None if it is here."""

    def rows_of(self, block: Block) -> Block:
        block = block.slice(self.span.start, self.span.stop)
        return block.take(np.flatnonzero(self.chosen.mask())) if self.chosen else block

    def without_index(self, block: Block) -> Block:
        """Do as ``rows_of``, for training, which has no use for a frame's index."""
        return self.rows_of(replace(block, index=None))


@dataclass(frozen=True)
class Rows:
    """The selected rows in a range of a table, and how to encode them for XGBoost.

    The client makes one with ``rows_for_worker``. The methods run on that worker.
    """

    matrix: str
    count: int
    pieces: dict[str, list[Piece]]
    """Where the rows are, by field."""
    widths: dict[str, int]
    encoder: Encoder | None
    """None if the blocks are encoded already."""
    as_sparse: bool
    classes: Classes | None
    unchecked: frozenset[str] = frozenset()
    """The fields that a view has replaced, of which only the rows that are used need be valid."""
    order: np.ndarray | None = None
    """The order in which to take the rows of those, if the table was sorted by query."""

    def batches(
        self,
        attempt: WorkerAttempt,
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
        for batch in rebatch(self._arrays(attempt, field), words, min(period, self.count), enough):
            attempt.check()
            yield batch
            del batch

    def whole(self, attempt: WorkerAttempt, field: str) -> Values:
        """Return a field's encoded rows as one array."""
        return next(self.batches(attempt, field, sys.maxsize))

    def set_info(self, attempt: WorkerAttempt, dmatrix: xgboost.DMatrix) -> None:
        """Give a DMatrix of these rows their labels, weights, queries and other fields."""
        # XGBoost would split a query that spans two batches, so the queries are set afterwards.
        names = self.pieces.keys() - {FEATURES}
        set_each_field(dmatrix, names, functools.partial(self.whole, attempt))

    def blocks(self, attempt: WorkerAttempt, field: str) -> Iterator[Block]:
        """Yield a field's rows as they are stored, and so before any ``order``."""
        return (self._block(attempt, piece) for piece in self.pieces[field])

    def _block(self, attempt: WorkerAttempt, piece: Piece) -> Block:
        return attempt.blocks.get_part(self.matrix, piece.span.key, piece.peer, piece.without_index)

    def _arrays(self, attempt: WorkerAttempt, field: str) -> Iterator[Values]:
        arrays = self._as_stored(attempt, field)
        if field in self.unchecked and self.order is not None and self.count:
            return iter([np.concatenate(list(arrays))[self.order]])
        return arrays

    def _as_stored(self, attempt: WorkerAttempt, field: str) -> Iterator[Values]:
        for piece in self.pieces[field]:
            block = self._block(attempt, piece)
            if field in self.unchecked:
                Converter(field).check_values(block.values, "of the view")
            if field == FEATURES and self.encoder:
                unseen = Unseen()
                if self.encoder.column_map.schema.categories:
                    attempt.note_unseen(self.matrix, piece.span, unseen)
                yield from self.encoder.encode(block, unseen, as_sparse=self.as_sparse)
            elif field == "label" and self.classes:
                yield self.classes.numbers_in(block)
            else:
                yield block.values
            del block
