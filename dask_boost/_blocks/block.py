"""Blocks, which hold consecutive rows of one field as float32, either dense or CSR.

Also here are the functions that measure, slice and batch such rows, and a few general helpers for
arrays. Sizes are in words of four bytes: a dense value takes one, a sparse value two, and a sparse
row one more.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from dask.sizeof import sizeof

from dask_boost._blocks.column_set import ColumnSet

FEATURES = "data"
"""The name of the field that holds the features. Others are named as in ``DMatrix.set_info``."""
KEEP = "keep"
"""The name of the field that holds the kept columns, which XGBoost never sees."""
BY = "by"
"""The name of the field that holds the groups to score, which only ``evaluate`` gives a view."""
REPLACEABLE = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")
"""The fields that a view may replace."""
OF_A_VIEW = " of view "
"""In a block's key, this and an id follow the name of a field that a view has replaced."""
BLOCK_WORDS = 2**22
"""The size of a full block: 16 MiB is cheap to hold or send, and large enough to hide overheads."""
Values = Any
"""A float32 NumPy array, or a ``csr_array`` with sorted indices and no duplicates."""
Kind = Literal["numbers", "dates", "durations"]
"""What a column that is not categorical holds. Dates and durations are held as seconds."""


class BlockKey(NamedTuple):
    """Identifies one block of a data set."""

    field: str
    partition: int
    piece: int
    """The block's number among those made from its partition."""
    content: int = 0
    """A hash of the rows, which differs if a recomputed partition comes out differently."""

    @property
    def is_lasting(self) -> bool:
        """Whether the block stays until its matrix or view is closed, and is no mere cache."""
        return self.field == KEEP or OF_A_VIEW in self.field


class Span(NamedTuple):
    """The rows from ``start`` up to ``stop`` of one block, counted from the block's first row."""

    key: BlockKey
    start: int
    stop: int


@dataclass(frozen=True)
class Block:
    """Some consecutive rows of one field, as float32 with NaN for missing."""

    values: Values
    category_names: dict[int, list[str]] = field(default_factory=dict)
    """The names in each categorical column, by position. Its values are indices into that list."""
    sparse_columns: ColumnSet = field(default_factory=ColumnSet)
    """The columns that the user's container held sparsely. A frame may have dense ones too."""
    absent_zeros: ColumnSet = field(default_factory=ColumnSet)
    """The columns in which an absent entry is the number zero. In the others it is NaN."""
    index: pd.Index | None = None
    """The rows' index, if they are the features of a frame. Out-of-fold predictions get it."""
    times: dict[int, Kind] = field(default_factory=dict)
    """The columns that hold dates or durations, by position."""
    exact: dict[int, np.ndarray] = field(default_factory=dict)
    """The dates and whole-number labels that float32 has rounded, by position, with every row."""
    frame: pd.DataFrame | None = None
    """The kept columns as they were given, without their index. ``values`` then has no column."""

    @classmethod
    def of_frame(cls, frame: pd.DataFrame) -> Block:
        """Return a block of kept columns."""
        return cls(np.empty((len(frame), 0), np.float32), frame=frame.reset_index(drop=True))

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.values)

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def nbytes(self) -> int:
        if self.frame is not None:
            return sizeof(self.frame)
        index = 0 if self.index is None or type(self.index) is pd.RangeIndex else self.index.nbytes
        return (
            4 * words_in(self.values) + index + sum(dates.nbytes for dates in self.exact.values())
        )

    def slice(self, start: int, stop: int) -> Block:
        return self._with_rows(_slice(self.values, start, stop), np.s_[start:stop])

    def take(self, rows: np.ndarray) -> Block:
        """Return a copy of the rows that have these numbers."""
        values = self.values
        if self.is_sparse or values.flags.c_contiguous or len(rows) < values.shape[1]:
            return self._with_rows(values[rows], rows)
        # A frame's rows lie column by column, and are gathered faster that way.
        taken = np.empty((len(rows), values.shape[1]), values.dtype, order="F")
        for column in range(values.shape[1]):
            np.take(values[:, column], rows, out=taken[:, column], mode="clip")
        return self._with_rows(taken, rows)

    def _with_rows(self, values: Values, rows: Any) -> Block:
        index = None if self.index is None else self.index[rows]
        exact = {position: column[rows] for position, column in self.exact.items()}
        frame = None if self.frame is None else self.frame.iloc[rows]
        return replace(self, values=values, index=index, exact=exact, frame=frame)

    def copy(self) -> Block:
        """Return a block with a copy of the values, which may be changed."""
        values = self.values.copy() if self.is_sparse else self.values.copy(order="K")
        return replace(self, values=values)

    def column(self, position: int) -> np.ndarray:
        """Return a column's value in every row, with NaN where a sparse row stores none."""
        if not self.is_sparse:
            return self.values[:, position]
        column, (entries, rows) = np.full(self.rows, np.nan, np.float32), self._stored(position)
        column[rows] = self.values.data[entries]
        return column

    def exact_column(self, position: int) -> np.ndarray:
        """Do as ``column``, in float64 and without rounding."""
        column = self.column(position)
        return np.where(np.isnan(column), np.nan, self.exact.get(position, column).astype(float))

    def set_column(self, position: int, column: np.ndarray) -> None:
        """Overwrite the values that a column stores, given one for every row."""
        if self.is_sparse:
            entries, rows = self._stored(position)
            self.values.data[entries] = column[rows]
        else:
            self.values[:, position] = column

    def _stored(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries of a sparse block that are in a column, and their rows."""
        entries = np.flatnonzero(self.values.indices == position)
        return entries, self.values.indptr.searchsorted(entries, "right") - 1

    def value_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the columns that have values, and how many values each has.

        A stored zero does not count in a column of ``absent_zeros``, as it could equally be absent.
        """
        if self.is_sparse:
            data, columns = self.values.data, self.values.indices
            counted, zeros = ~np.isnan(data), np.flatnonzero(data == 0)
            counted[zeros] = ~self.absent_zeros.holds(columns[zeros])
            return np.unique(columns[counted], return_counts=True)
        counts = column_counts(self.values)
        return np.flatnonzero(counts), counts[counts > 0]


def rounded(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return numbers as float32, and also as they are if that has changed any."""
    with np.errstate(over="ignore"):  # An overflow is reported as an infinite value.
        values = numbers.astype(np.float32)
    return values, None if np.array_equal(values, numbers, equal_nan=True) else numbers


def column_counts(values: Values) -> np.ndarray:
    """Count the values that are not missing in each column. Sparse rows must store no NaN."""
    rows, width = values.shape
    if scipy.sparse.issparse(values):
        return np.bincount(values.indices, minlength=width)
    missing = np.isnan(values)
    return rows - missing.sum(axis=0) if missing.any() else np.full(width, rows)


def words_in(values: Values) -> int:
    """Return the size of dense or sparse rows in words."""
    return 2 * values.nnz + values.shape[0] if scipy.sparse.issparse(values) else values.size


def rows_that_fit(words: int, row_words: float) -> int:
    """Return how many rows of ``row_words`` words each fit in ``words``, but at least one."""
    return max(1, int(words // max(1, row_words)))


def even_slices(rows: int, most: int) -> list[tuple[int, int]]:
    """Split rows evenly into the fewest ``(start, stop)`` slices of at most ``most`` rows."""
    count = -(-rows // most)
    return [(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def sparse_slices(values: Values, words: int, extra_row_words: int = 0) -> list[tuple[int, int]]:
    """Split sparse rows into ``(start, stop)`` slices of at most ``words`` words.

    Each row counts as ``extra_row_words`` more than its size. A row that exceeds the limit by
    itself gets a slice of its own.
    """
    ends = _words_before(values) + extra_row_words * np.arange(values.shape[0] + 1)
    slices, start = [], 0
    while start < values.shape[0]:
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + words, "right")) - 1)
        slices.append((start, stop))
        start = stop
    return slices


def rebatch(
    arrays: Iterable[Values], words: int, period: int = sys.maxsize, enough: int = sys.maxsize
) -> Iterator[Values]:
    """Yield the rows of ``arrays`` again, in batches of at most ``words`` words (or of one row).

    A batch also ends at each multiple of ``period`` rows. The batches do not depend on how the rows
    are split among the arrays, with one exception that saves copying: a batch that has reached
    ``enough`` words ends where the current array does.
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
    """Collects the rows of one batch. ``room`` is the number of words that still fit.

    Dense pieces are copied in as they come, so that the batch is never held twice.
    """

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
        """Return the collected rows as one array, and start an empty batch."""
        pieces, joined, rows = self._pieces, self._joined, self.rows
        self._pieces, self._joined, self.rows, self.room = [], None, 0, self._words
        if joined is not None:
            return joined[:rows]
        return pieces[0] if len(pieces) == 1 else scipy.sparse.vstack(pieces)


def _words_before(values: Values) -> np.ndarray:
    """Return the word offset of each sparse row, followed by the total size."""
    return 2 * values.indptr.astype(np.int64) + np.arange(values.shape[0] + 1)


def _rows_within(values: Values, start: int, words: int) -> int:
    """Return how many rows, from row ``start`` on, fit in ``words`` words."""
    if not scipy.sparse.issparse(values):
        return min(len(values) - start, words // (values.size // len(values)))
    ends = _words_before(values)[start:]
    return int(np.searchsorted(ends - ends[0], words, "right")) - 1


def _slice(values: Values, start: int, stop: int) -> Values:
    # SciPy would copy the array even for a slice of all its rows.
    return values if stop - start == values.shape[0] else values[start:stop]


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return a mask of where runs of equal elements start. A change in any key starts a run."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def as_indices(codes: np.ndarray) -> np.ndarray:
    """Convert float codes to integer indices. NaN becomes -1, which picks a table's last entry."""
    return np.fmax(codes, -1).astype(np.intp)


def mix(numbers: np.ndarray) -> np.ndarray:
    """Hash uint64 numbers with the finaliser of SplitMix64.

    Close numbers give unrelated results, and different numbers never give the same result.
    """
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))
