"""Encodes blocks for a model: selects its columns, recodes categories, and handles zeros."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dask_boost._blocks import gpu, sparse, text
from dask_boost._blocks.block import BLOCK_WORDS, Block, Values, sparse_slices
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._model.categories import to_category_names
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.unseen import Unseen
from dask_boost.errors import DataError


@dataclass(frozen=True)
class Encoder:
    """Converts a table's blocks to the rows that XGBoost is given for a model.

    The result has the columns of ``column_map`` and the model's category codes. It means to XGBoost
    what the block meant: only missing values are NaN or absent.
    """

    column_map: ColumnMap
    positions: list[int] | None = None
    """The position in the table of each of the schema's columns, or None if they are the same."""
    from_frame: bool = False
    """Whether the table is a frame.

    An array can hold a category only as its code, so numbers in a categorical column are taken as
    codes. In a frame they are ambiguous, and are refused.
    """
    missing: float = np.nan
    """The value that stands for missing, for numbers that a block holds as text."""

    def encode(self, block: Block, unseen: Unseen, *, as_sparse: bool) -> Iterator[Values]:
        """Yield a block's rows encoded, as CSR if ``as_sparse`` and otherwise dense.

        A sparse block comes in several parts if encoding makes it larger than a full block. The
        rows are added to the tally ``unseen``.
        """
        unseen.add_rows(block.rows)
        block = self._counted_from_origins(self._with_values_of_text(block))
        if not block.is_sparse:
            values = self._encode_dense(block, unseen)
            yield sparse.from_dense(values) if as_sparse else values
            return
        zeros = self.written_zeros(block.absent_zeros)
        extra_row_words = 4 * len(zeros) if as_sparse else self.column_map.width
        for start, stop in sparse_slices(block.values, BLOCK_WORDS, extra_row_words):
            values = self._encode_sparse(block.slice(start, stop), unseen)
            if as_sparse:
                yield _with_zeros(values, zeros)
            else:
                yield sparse.to_dense(values, zeros)

    def without_missing(self, values: np.ndarray) -> np.ndarray:
        """Put NaN for the values that the model reads as missing, in place in dense rows."""
        for value, in_columns in self._missing_values:
            values[(values == value) & gpu.to_device_of(values, in_columns)] = np.nan
        return values

    def valued_zeros(self, absent_zeros: ColumnSet) -> ColumnSet:
        """Return the schema positions whose absent zeros the model reads as values, not missing."""
        missing = self.column_map.schema.missing_zeros
        # A model with no record of its zeros follows XGBoost, which densifies sparse frames but
        # reads the absent entries of sparse arrays as missing.
        if not absent_zeros or (missing is None and not self.from_frame):
            return ColumnSet()
        if self.positions is not None:
            absent_zeros = ColumnSet.from_positions(
                np.flatnonzero(absent_zeros.holds(self.positions))
            )
        return absent_zeros - (missing or ColumnSet())

    def written_zeros(self, absent_zeros: ColumnSet) -> np.ndarray:
        """Return XGBoost's columns among ``valued_zeros``, whose zeros encoding must write out."""
        return np.flatnonzero(self.valued_zeros(absent_zeros).holds(self.column_map.columns))

    @cached_property
    def sources(self) -> np.ndarray:
        """The position in the table of each column that XGBoost sees."""
        columns = self.column_map.columns
        return columns if self.positions is None else np.array(self.positions)[columns]

    @cached_property
    def _missing_values(self) -> list[tuple[np.float32, np.ndarray]]:
        """Each value that the model reads as missing, with a mask of the columns in which it does.

        A category's code and a date's distance from its origin are not the user's values.
        """
        schema, columns = self.column_map.schema, self.column_map.columns
        derived = ColumnSet.from_positions(schema.categories.keys() | schema.origins.keys())
        in_columns = {0.0: schema.missing_zeros or ColumnSet()}
        if schema.missing is not None:
            in_columns[schema.missing] = ColumnSet.first(schema.width)
        masks = {
            value: (positions - derived).holds(columns) for value, positions in in_columns.items()
        }
        return [(np.float32(value), mask) for value, mask in masks.items() if mask.any()]

    def _columns_for(self, table_positions: Any) -> np.ndarray:
        """Return XGBoost's column for each of these positions in the table, or -1 if unused."""
        return self._source_index.get_indexer(table_positions)

    @cached_property
    def _source_index(self) -> pd.Index:
        index = pd.Index(self.sources, dtype=np.int32)
        # The first look-up builds the index's hash table, which two threads must not do at once.
        index.get_indexer(index[:1].to_numpy())
        return index

    def _with_values_of_text(self, block: Block) -> Block:
        """Return a block with its text parsed, in the columns where the model has no categories."""
        schema, positions = self.column_map.schema, self._positions_of(block.category_names)
        categorical = {*schema.categories, *schema.categorical_positions} if positions else ()
        kinds = {
            in_table: schema.times.get(position, "numbers")
            for in_table, position in positions.items()
            if position not in categorical
        }
        try:
            return text.parse_columns(block, kinds, self.missing)
        except text.NotSpelt as error:
            if text.spell([error.text], "numbers") and kinds[error.position] == "numbers":
                raise DataError(
                    f"{schema.describe(positions[error.position])} has the value {error.text}, "
                    "which is infinite or too large for float32. Clip it or make it NaN."
                ) from None
            found = f"text or categories, such as {error.text!r}"
            raise self._mismatch(positions[error.position], found) from None

    def _counted_from_origins(self, block: Block) -> Block:
        """Return a block whose dates are in seconds since the model's origins, where it has any."""
        origins = self.column_map.schema.origins
        positions = self._positions_of(block.times) if origins else {}
        shifted = {in_table: origins[at] for in_table, at in positions.items() if at in origins}
        block = block.copy() if shifted else block
        for in_table, origin in shifted.items():
            block.set_column(in_table, block.exact_column(in_table) - origin)
        return block

    def _positions_of(self, table_positions: Collection[int]) -> dict[int, int]:
        """Return the schema's position for each of these in the table that XGBoost sees."""
        if not table_positions:
            return {}
        columns = self._columns_for(np.array(list(table_positions), np.int32))
        pairs = zip(table_positions, columns, strict=True)
        return {
            in_table: int(self.column_map.columns[column])
            for in_table, column in pairs
            if column >= 0
        }

    def _encode_dense(self, block: Block, unseen: Unseen) -> np.ndarray:
        values = block.values
        if self.positions is not None or self.column_map.kept is not None:
            values = values[:, self.sources]
        elif block.category_names or self._missing_values:
            values = values.copy(order="K")
        self._recode(values, lambda column: (slice(None), column), block, unseen)
        return self.without_missing(values)

    def _encode_sparse(self, block: Block, unseen: Unseen) -> Values:
        """Encode a sparse block, except for writing out its absent zeros.

        NaNs stay stored for now, because an absent entry may yet be written as zero.
        """
        data, columns = block.values.data.copy(), self._columns_for(block.values.indices)
        self._recode(data, lambda column: columns == column, block, unseen)
        for value, in_columns in self._missing_values:
            entries = np.flatnonzero(data == value)
            data[entries[in_columns[columns[entries]]]] = np.nan
        values = sparse.select(block.values, columns >= 0, self.column_map.width, columns, data)
        if self.positions is not None:
            values.sort_indices()
        return values

    def _recode(
        self, data: np.ndarray, entries: Callable[[int], Any], block: Block, unseen: Unseen
    ) -> None:
        """Replace a block's category codes with the model's, in place in ``data``.

        ``entries(column)`` gives the index of a column's values in ``data``. Raises ``DataError``
        if a column holds another kind of value in the block than in the model.
        """
        schema, column_of = self.column_map.schema, self.column_map.column_of
        named = self._positions_of(block.category_names)
        for in_table, position in named.items():
            if position in schema.categories:
                index, names = entries(column_of(position)), block.category_names[in_table]
                try:
                    data[index], unknown = schema.categories[position].recode(data[index], names)
                except text.NotSpelt as error:
                    raise schema.ambiguous_date(position, error.text) from None
                self._note_unseen(position, unknown, unseen)
            elif block.category_names[in_table]:
                raise self._mismatch(position, "text or categories")
        times = {
            p: block.times[in_table] for in_table, p in self._positions_of(block.times).items()
        }
        # An array may hold codes and seconds, but does not say from when it counts those.
        expected = {*schema.categories, *schema.times} if self.from_frame else set(schema.origins)
        for position in (expected | times.keys()) - set(named.values()):
            found, column = times.get(position, "numbers"), column_of(position)
            is_seen = column < self.column_map.width and self.column_map.columns[column] == position
            is_other = is_seen and found != schema.times.get(position)
            if is_other and not np.isnan(data[entries(column)]).all():
                raise self._mismatch(position, found)

    def _note_unseen(self, position: int, unknown: dict[str, int], unseen: Unseen) -> None:
        """Count the names that a column has besides its categories, unless they mean missing."""
        schema = self.column_map.schema
        gaps = {*text.BLANKS, *to_category_names([schema.missing_or(self.missing)])}
        counts = {name: count for name, count in unknown.items() if name not in gaps}
        if counts:
            unseen.add_values(schema, position, counts)

    def _mismatch(self, position: int, found: str) -> DataError:
        schema = self.column_map.schema
        expected = schema.times.get(position, "numbers")
        return DataError(
            f"{schema.describe(position)} holds {found}, but the model is trained on "
            f"{'categories' if position in schema.categories else expected} there. Give it the "
            "dtype it has in training, with `astype`."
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
