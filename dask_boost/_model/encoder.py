"""Brings a table's blocks into line with a model: its columns, its categories and its zeros."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dask_boost._blocks import gpu, sparse
from dask_boost._blocks.block import BLOCK_WORDS, Block, Values, sparse_slices
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._model.column_map import ColumnMap
from dask_boost.errors import DataError


@dataclass(frozen=True)
class Encoder:
    """What it returns means to XGBoost what the block meant: NaN and absent are missing."""

    column_map: ColumnMap
    positions: list[int] | None = None
    """Where the model's columns are in the table, or None if they are in place."""
    from_frame: bool = False
    """An array can only hold a category as its code. In a frame a number is ambiguous."""

    def encode(self, block: Block, *, as_sparse: bool) -> Iterator[Values]:
        """The block's rows, in several parts if they take more room once encoded."""
        if not block.is_sparse:
            values = self._dense(block)
            yield sparse.from_dense(values) if as_sparse else values
            return
        zeros = self.written_zeros(block.absent_zeros)
        growth = 4 * len(zeros) if as_sparse else self.column_map.width
        for start, stop in sparse_slices(block.values, BLOCK_WORDS, growth):
            values = self._sparse(block.slice(start, stop))
            if as_sparse:
                yield _with_zeros(values, zeros)
            else:
                yield sparse.to_dense(values, zeros)

    def valued_zeros(self, absent_zeros: ColumnSet) -> ColumnSet:
        """The model's positions where the table leaves zeros out, but it reads them as values."""
        missing = self.column_map.schema.missing_zeros
        # With no record it is as in XGBoost, which densifies frames and not arrays.
        if not absent_zeros or (missing is None and not self.from_frame):
            return ColumnSet()
        if self.positions is not None:
            absent_zeros = ColumnSet.from_positions(
                np.flatnonzero(absent_zeros.holds(self.positions))
            )
        return absent_zeros - (missing or ColumnSet())

    def written_zeros(self, absent_zeros: ColumnSet) -> np.ndarray:
        """Our columns among those."""
        return np.flatnonzero(self.valued_zeros(absent_zeros).holds(self.column_map.columns))

    @cached_property
    def sources(self) -> np.ndarray:
        """The table's column for each of ours."""
        columns = self.column_map.columns
        return columns if self.positions is None else np.array(self.positions)[columns]

    @cached_property
    def _zero_is_missing(self) -> np.ndarray:
        return (self.column_map.schema.missing_zeros or ColumnSet()).holds(self.column_map.columns)

    def _targets(self, columns: Any) -> np.ndarray:
        """Our column for each of these of the table's, or -1."""
        return self._source_index.get_indexer(columns)

    @cached_property
    def _source_index(self) -> pd.Index:
        index = pd.Index(self.sources, dtype=np.int32)
        index.get_indexer(index[:1].to_numpy())  # Its hash table must not be built by two threads.
        return index

    def _dense(self, block: Block) -> np.ndarray:
        values = block.values
        if self.positions is not None or self.column_map.kept is not None:
            values = values[:, self.sources]
        elif block.category_names or self._zero_is_missing.any():
            values = values.copy(order="K")
        self._recode(values, lambda column: (slice(None), column), block.category_names)
        if self._zero_is_missing.any():
            values[(values == 0) & gpu.beside(values, self._zero_is_missing)] = np.nan
        return values

    def _sparse(self, block: Block) -> Values:
        """A NaN stays stored for now, because an absent entry may yet be written as zero."""
        data, columns = block.values.data.copy(), self._targets(block.values.indices)
        self._recode(data, lambda column: columns == column, block.category_names)
        zeros = np.flatnonzero(data == 0)
        data[zeros[self._zero_is_missing[columns[zeros]]]] = np.nan
        values = sparse.select(block.values, columns >= 0, self.column_map.width, columns, data)
        if self.positions is not None:
            values.sort_indices()
        return values

    def _recode(
        self, data: np.ndarray, entries: Callable[[int], Any], category_names: dict[int, list[str]]
    ) -> None:
        schema, positions = self.column_map.schema, self.column_map.columns
        columns = self._targets(np.array(list(category_names), np.int32)) if category_names else ()
        labelled = set()
        for column, used in zip(columns, category_names.values(), strict=True):
            if column < 0:
                continue
            labelled.add(position := int(positions[column]))
            if position in schema.categories:
                index = entries(column)
                data[index] = schema.categories[position].recode(data[index], used)
            elif used:
                raise self._mismatch(position, "text or categories", "numbers")
        if self.from_frame:
            for position in schema.categories.keys() - labelled:
                if not np.isnan(data[entries(self.column_map.column_of(position))]).all():
                    raise self._mismatch(position, "numbers", "categories")

    def _mismatch(self, position: int, found: str, expected: str) -> DataError:
        return DataError(
            f"{self.column_map.schema.describe(position)} holds {found}, but the model is trained "
            f"on {expected} there. Give it the dtype it has in training, with `astype`."
        )


def _with_zeros(values: Values, columns: np.ndarray) -> Values:
    """Store the absent entries of some columns as zeros, and drop the NaNs."""
    if len(columns):
        rows, entries = values.shape[0], values.tocoo()
        data = np.append(entries.data, np.zeros(rows * len(columns), np.float32))
        coords = (
            np.append(entries.row, np.arange(rows, dtype=np.int32).repeat(len(columns))),
            np.append(entries.col, np.tile(columns.astype(np.int32), rows)),
        )
        # Adding zero to the stored entries leaves them as they are.
        values = scipy.sparse.csr_array((data, coords), values.shape)
    present = ~np.isnan(values.data)
    return sparse.select(values, present, values.shape[1], values.indices, values.data)
