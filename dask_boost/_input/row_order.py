"""Decides whether two collections have their rows in the same order.

Fields are matched by row number, so a wrong answer would silently give rows the wrong labels.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dask_boost._blocks.checksum import Checksum
from dask_boost._input.lineage import Lineage
from dask_boost.errors import DataError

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
        hashes = pd.util.hash_pandas_object(index, categorize=False).to_numpy()
        could_be_numbering = index.dtype.kind == "i" and index.is_monotonic_increasing
        return cls(
            lengths,
            Checksum.from_hashes(hashes),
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
        if self._is_permutation_of(data) or self._has_numbers_out_of_order(data):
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

    def _has_numbers_out_of_order(self, data: RowOrder) -> bool:
        """Whether this seems to be a kept column that was computed, and then sorted."""
        if not (data.is_numbered and self.lineage.is_in_memory) or self.index == data.index:
            return False
        return self._is_permutation_of(RowOrder.from_index((), pd.RangeIndex(self.index.rows)))

    def _matches_persisted(self, other: RowOrder) -> bool:
        """Whether the two match, given that persisting has fixed the order of a shuffle."""
        ours, theirs = self.lineage, other.lineage
        if ours.reorderings or theirs.reorderings or ours.function_run_twice(theirs):
            return False
        if self.index.rows and other.index.rows and self.index != other.index:
            return False
        if ours.is_in_memory or theirs.is_in_memory:
            return True
        return ours.was_reordered_like(theirs) and self.lengths == other.lengths


IN_MEMORY_ORDER = RowOrder(lineage=Lineage(is_in_memory=True))
"""The order of an array in the client's memory."""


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
