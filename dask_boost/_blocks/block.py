"""Blocks: runs of rows in the two forms that the rest of the package handles, dense and CSR."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dask_boost._blocks.column_set import ColumnSet

FEATURES = "data"
"""The field that holds the features. The others are named as ``DMatrix.set_info`` names them."""
BLOCK_WORDS = 2**22
"""A full block (16 MiB) is cheap to hold or send, and large enough to hide overheads.

A word is four bytes: a dense value takes one, a sparse value two, and a sparse row one more.
"""
Values = Any
"""A float32 NumPy array, or a ``csr_array`` with sorted indices and no duplicates."""


class BlockKey(NamedTuple):
    field: str
    partition: int
    piece: int
    content: int = 0
    """Tells apart the blocks of a partition that was computed twice and came out differently."""


@dataclass(frozen=True)
class Block:
    """Rows with NaN for missing. A categorical column holds positions in its labels."""

    values: Values
    category_names: dict[int, list[str]] = field(default_factory=dict)
    sparse_columns: ColumnSet = field(default_factory=ColumnSet)
    """Those that the user's container held sparsely. A frame may have others beside them."""
    absent_zeros: ColumnSet = field(default_factory=ColumnSet)
    """The columns in which an absent entry is the number zero. In the others it is NaN."""

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.values)

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def nbytes(self) -> int:
        return 4 * words_in(self.values)

    def slice(self, start: int, stop: int) -> Block:
        return replace(self, values=_slice(self.values, start, stop))

    def filled(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns that have values, and how many. A zero that could be absent is none."""
        if self.is_sparse:
            data, columns = self.values.data, self.values.indices
            counted, zeros = ~np.isnan(data), np.flatnonzero(data == 0)
            counted[zeros] = ~self.absent_zeros.holds(columns[zeros])
            return np.unique(columns[counted], return_counts=True)
        counts = column_counts(self.values)
        return np.flatnonzero(counts), counts[counts > 0]


def column_counts(values: Values) -> np.ndarray:
    """How many values each column has, given that sparse rows store no NaN."""
    rows, width = values.shape
    if scipy.sparse.issparse(values):
        return np.bincount(values.indices, minlength=width)
    missing = np.isnan(values)
    return rows - missing.sum(axis=0) if missing.any() else np.full(width, rows)


def words_in(values: Values) -> int:
    return 2 * values.nnz + values.shape[0] if scipy.sparse.issparse(values) else values.size


def rows_in(words: int, row_words: float) -> int:
    """How many rows of this size make about so many words."""
    return max(1, int(words // max(1, row_words)))


def even_slices(rows: int, most: int) -> list[tuple[int, int]]:
    """Cut rows into the fewest slices of at most ``most``, all of about one length."""
    count = -(-rows // most)
    return [(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def sparse_slices(values: Values, words: int, more_a_row: int = 0) -> list[tuple[int, int]]:
    """Cut sparse rows into slices of at most so many words, or of one row."""
    ends = _words_before(values) + more_a_row * np.arange(values.shape[0] + 1)
    slices, start = [], 0
    while start < values.shape[0]:
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + words, "right")) - 1)
        slices.append((start, stop))
        start = stop
    return slices


def rebatch(
    arrays: Iterable[Values], words: int, period: int = sys.maxsize, enough: int = sys.maxsize
) -> Iterator[Values]:
    """The same rows, in batches that end at so many words and at each multiple of ``period`` rows.

    The batches do not depend on how the rows arrive, except that one of ``enough`` words ends
    where an array does, which spares copying it.
    """
    batch, done = _Batch(words, period), 0
    for array in arrays:
        start = 0
        while start < array.shape[0]:
            rows = min(_rows_within(array, start, batch.room), period - done % period)
            if rows or not batch.rows:
                rows = max(1, rows)
                batch.add(_slice(array, start, start + rows))
                start, done = start + rows, done + rows
            if not rows or batch.room <= 0 or done % period == 0:
                yield batch.drain()
        if batch.rows and words - batch.room >= enough:
            yield batch.drain()
    if batch.rows:
        yield batch.drain()


class _Batch:
    """Dense pieces are copied in as they come, so that the batch is never held twice."""

    def __init__(self, words: int, most_rows: int) -> None:
        self._words, self._most_rows = words, most_rows
        self._pieces: list[Values] = []
        self._joined: np.ndarray | None = None
        self.rows, self.room = 0, words

    def add(self, piece: Values) -> None:
        if not self.rows or scipy.sparse.issparse(piece):
            self._pieces.append(piece)
        else:
            if self._joined is None:
                rows = min(self._most_rows, self._words // piece[0].size)
                self._joined = np.empty_like(piece, shape=(rows, *piece.shape[1:]))
                self._joined[: self.rows] = self._pieces.pop()
            self._joined[self.rows : self.rows + len(piece)] = piece
        self.rows += piece.shape[0]
        self.room -= words_in(piece)

    def drain(self) -> Values:
        pieces, joined, rows = self._pieces, self._joined, self.rows
        self._pieces, self._joined, self.rows, self.room = [], None, 0, self._words
        if joined is not None:
            return joined[:rows]
        return pieces[0] if len(pieces) == 1 else scipy.sparse.vstack(pieces)


def _words_before(values: Values) -> np.ndarray:
    return 2 * values.indptr.astype(np.int64) + np.arange(values.shape[0] + 1)


def _rows_within(values: Values, start: int, words: int) -> int:
    if not scipy.sparse.issparse(values):
        return min(len(values) - start, words // (values.size // len(values)))
    ends = _words_before(values)[start:]
    return int(np.searchsorted(ends - ends[0], words, "right")) - 1


def _slice(values: Values, start: int, stop: int) -> Values:
    # SciPy would copy all the rows.
    return values if stop - start == values.shape[0] else values[start:stop]


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """True at the first element, and wherever any key differs from the one before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def as_indices(codes: np.ndarray) -> np.ndarray:
    """Codes held as floats. NaN becomes -1, which picks the last entry of a table."""
    return np.nan_to_num(codes, nan=-1).astype(np.intp)


def mix(numbers: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: close numbers give unrelated ones, and no two the same."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


class Span(NamedTuple):
    """Some of a block's rows."""

    key: BlockKey
    start: int
    stop: int
