"""Decides whether two collections have their rows in the same order.

Fields are matched by row number, so a wrong answer would silently give rows the wrong labels.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dask_boost._blocks.block import even_slices
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.row_set import RowSet
from dask_boost._input.lineage import SAVED_SHUFFLE, Lineage
from dask_boost.errors import DataError

_HASHED_AT_ONCE = 2**18
_FROM_ONE_FRAME = (
    "Select both from one frame, after any merge, sort or shuffle, and pass them without .values "
    "or .to_dask_array(). If that frame is persisted, you may also take arrays from it. A "
    "column that comes later can be kept with keep=, and taken from the matrix's own `kept`."
)
_PREDICT_THE_FRAME = (
    "The data comes from a merge, sort or shuffle, whose rows Dask orders anew for each result, so "
    "these predictions could not be put beside their rows. Persist the frame first, or predict the "
    "frame itself with as_frame=True and assign the result to it."
)


@dataclass(frozen=True)
class RowOrder:
    """What is known of the order of a collection's rows.

    Adding those of its partitions gives that of the collection, except for its ``lineage``.
    """

    lengths: tuple[int, ...] = ()
    index: Checksum = field(default_factory=Checksum)
    """It has no rows for an array, or if the index was not looked at."""
    is_numbering: bool = True
    """Whether every partition's index just counts from zero."""
    is_unique: bool = True
    """Whether no partition's index has a label twice."""
    is_distinctive: bool = False
    """Whether the index cannot be one that ``reset_index`` or ``merge`` has made."""
    lineage: Lineage = field(default_factory=Lineage)
    table: str | None = None
    """The ``table_token``, if this is the order of a table."""
    is_numbered: bool = False
    """Whether that table's kept columns and predictions have the rows' numbers as their index."""

    @classmethod
    def from_partition(cls, partition: Any) -> RowOrder:
        """Return the row order of a partition. Only a frame's has an index."""
        return cls.from_index(tuple(getattr(partition, "shape", ())[:1]), index_of(partition))

    @classmethod
    def from_index(cls, lengths: tuple[int, ...], index: pd.Index | None) -> RowOrder:
        """Return the row order of a partition that has this index, if any."""
        if index is None:
            return cls(lengths)
        could_be_numbering = index.dtype.kind == "i" and index.is_monotonic_increasing
        return cls(
            lengths,
            index_checksum(index),
            index.equals(pd.RangeIndex(len(index))),
            index.is_unique,
            len(index) > 0 and (index.name is not None or not could_be_numbering),
        )

    def __add__(self, later: RowOrder) -> RowOrder:
        return RowOrder(
            self.lengths + later.lengths,
            self.index + later.index,
            self.is_numbering and later.is_numbering,
            self.is_unique and later.is_unique,
            self.is_distinctive or later.is_distinctive,
        )

    @property
    def identifies_rows(self) -> bool:
        """Whether the index tells which row is which."""
        return self.is_unique and self.is_distinctive

    def check_against(self, data: RowOrder, name: str) -> None:
        """Raise ``DataError`` unless the column ``name`` has its rows in the order of ``data``."""
        if self.lineage.follows_table(data.table):
            return
        if self._is_permutation_of(data):
            raise DataError(
                f"data and {name} have the same index in different orders, so their rows do "
                f"not match. {_FROM_ONE_FRAME}"
            )
        is_shown_by_index = self.index == data.index and self.identifies_rows
        if not (
            self.lineage.is_one_run_with(data.lineage)
            or (is_shown_by_index and data.identifies_rows)
            or self._matches_persisted(data)
        ):
            raise _unpaired(data.lineage, self.lineage, name)

    def _is_permutation_of(self, other: RowOrder) -> bool:
        is_permuted = self.index.has_rows_of(other.index) and self.index != other.index
        return is_permuted and not (self.is_numbering and other.is_numbering)

    def check_numbers(self, data: RowOrder, numbers: Checksum, name: str) -> None:
        """Raise if a column comes from a table's kept columns, and has other rows than ``numbers``.

        In memory, only its being in another order than those shows that it comes from there.
        """
        if self.is_numbering or self.index == numbers:
            return
        was_computed = self.index.has_rows_of(numbers) and self.index != data.index
        if self.lineage.follows_table(data.table) or (self.lineage.is_in_memory and was_computed):
            raise DataError(
                f"{name} does not have the index of the matrix's `kept`, so it has other rows or "
                "another order. Take it from the `kept` of this matrix or of the whole one, and "
                "undo any sort with `sort_index`."
            )

    def _matches_persisted(self, other: RowOrder) -> bool:
        """Whether the two match, given that persisting has fixed the order of a shuffle."""
        ours, theirs = self.lineage, other.lineage
        if ours.reorderings or theirs.reorderings or ours.function_run_twice(theirs):
            return False
        if SAVED_SHUFFLE in theirs.past_reorderings:  # Nothing else can have its order.
            return False
        if self.index.rows and other.index.rows and self.index != other.index:
            return False
        if ours.is_in_memory or theirs.is_in_memory:
            return True
        return ours.was_reordered_like(theirs) and self.lengths == other.lengths


IN_MEMORY_ORDER = RowOrder(lineage=Lineage(is_in_memory=True))
"""The order of an array in the client's memory."""


def index_checksum(index: pd.Index) -> Checksum:
    return Checksum.from_hashes(pd.util.hash_pandas_object(index, categorize=False).to_numpy())


@functools.lru_cache(maxsize=16)
def numbers_checksum(first: int, total: int, selected: RowSet | None) -> Checksum:
    """Return the checksum of the index that some of a table's rows have in a numbered frame."""
    checksum = Checksum()
    for start, stop in even_slices(total, _HASHED_AT_ONCE):
        numbers = first + np.arange(start, stop)
        numbers = numbers[selected.mask(start, stop)] if selected else numbers
        checksum += index_checksum(pd.Index(numbers))
    return checksum


def index_of(partition: Any) -> pd.Index | None:
    """Return a frame's index, on the host, or None for an array."""
    index: Any = getattr(partition, "index", None)
    index = index.to_pandas() if hasattr(index, "to_pandas") else index
    return index if isinstance(index, pd.Index) else None


def check_may_pair(data: Lineage, other: Lineage, name: str) -> None:
    """Raise ``DataError`` if the graphs show that reading the rows could not prove them paired."""
    are_frames = data.is_frame and other.is_frame
    is_recomputed = data.reorderings or other.reorderings or data.function_run_twice(other)
    if is_recomputed and not (are_frames or data.is_one_run_with(other)):
        raise _unpaired(data, other, name)


def unplaceable_predictions() -> DataError:
    """Return the error for predictions whose order no other result of the source would have."""
    return DataError(_PREDICT_THE_FRAME)


def _unpaired(data: Lineage, other: Lineage, name: str) -> DataError:
    is_reordered = [side.is_shuffled for side in (data, other)]
    function = data.function_run_twice(other)
    if function:
        cause = f"Dask calls {function} once for data and once for {name}"
    elif all(is_reordered):
        cause = f"data and {name} come from separate runs of a merge, sort or shuffle"
    else:
        moved, unmoved = ("data", name) if is_reordered[0] else (name, "data")
        cause = f"{moved} comes from a merge, sort or shuffle, and {unmoved} does not"
    return DataError(f"{cause}, so their rows may be in different orders. {_FROM_ONE_FRAME}")
