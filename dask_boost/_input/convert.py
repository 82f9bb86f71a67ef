"""Converts a partition to blocks, whichever container it comes in, and checks dtypes and values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any

import numpy as np
import pandas as pd

from dask_boost._blocks import gpu, queries, sparse, text
from dask_boost._blocks.block import (
    BLOCK_WORDS,
    FEATURES,
    Block,
    Values,
    as_indices,
    even_slices,
    rows_that_fit,
    sparse_slices,
)
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._input.columns import (
    Column,
    check_dtype,
    from_float64,
    is_categorical,
    is_numeric,
    list_length,
    may_hold_lists,
    read_categories,
    read_column,
    read_lists,
    with_usual_dtypes,
)
from dask_boost._model.categories import LabelValues, to_category_names
from dask_boost._model.classes import class_block
from dask_boost.errors import DataError

Table = Any
"""A pandas DataFrame, or a 2-d array of NumPy, SciPy or pydata's ``sparse``."""


def column_name(column: Hashable) -> str:
    """Return the name that XGBoost gives a frame's column."""
    return " ".join(map(str, column)) if isinstance(column, tuple) else str(column)


def row_slice(partition: Any, start: int, stop: int) -> Any:
    """Return the rows from ``start`` up to ``stop`` of a frame, a series or an array."""
    rows = partition.iloc if hasattr(partition, "iloc") else sparse.sliceable(partition)
    return rows[start:stop]


def is_view_of(block: Block, table: Table) -> bool:
    """Return whether a block may share memory with the table that it was converted from."""
    if block.is_sparse:
        return False
    if isinstance(table, pd.DataFrame):
        if table.dtypes.iloc[0] != np.float32:
            return False
        table = table.iloc[:, 0].to_numpy()
    return np.may_share_memory(block.values, table)


@dataclass(frozen=True)
class Converter:
    """Converts the partitions of one field of a data set to blocks.

    Call ``table`` on a partition, then ``pieces`` on the result. The ``where`` argument of the
    methods names the partition in errors, as in "partition 3".
    """

    field: str
    columns: tuple[Hashable, ...] | None = None
    """A frame's columns, in the order its metadata gives. Partitions are read by these names."""
    missing: float = np.nan
    """The value that stands for missing, besides NaN."""
    enable_categorical: bool = True
    width: int | None = None
    """The number of columns that the collection declares, or None not to check it."""
    fill: Any = 0
    """The fill value that the collection declares.

    A partition's own is not enough: Dask resets a pydata COO's to zero when it moves or spills it.
    """
    as_classes: bool = False
    """Whether the field holds class labels, which are stored as categories."""
    lists: Mapping[int, int] = dataclass_field(default_factory=dict)
    """The length of the lists in each column that has them. Each position is a feature."""
    categorical: frozenset[int] = frozenset()
    """The columns whose text is categories, whatever it spells."""
    labelled: Mapping[int, LabelValues] = dataclass_field(default_factory=dict)
    """The columns in which plain values stand for the labels of a model's categories."""
    checks_values: bool = True
    """False if only the rows that are used need be valid, which are then checked as they are."""

    @property
    def feature_count(self) -> int:
        """The width of the blocks, in which lists are spread out."""
        return (self.width or 0) + sum(length - 1 for length in self.lists.values())

    @functools.cached_property
    def origins(self) -> Sequence[int]:
        """The table's column behind each column of the blocks."""
        columns = range(len(self.columns) if self.columns else self.width or 1)
        return [c for c in columns for _ in range(self.lists.get(c, 1))] if self.lists else columns

    def list_lengths(self, table: Table, where: str) -> dict[int, int]:
        """Return the ``list_length`` of each of a partition's columns that may hold lists."""
        if self.field != FEATURES or self.columns is None:
            return {}
        known = self.categorical | self.lists.keys()
        lengths = {
            column: list_length(table.iloc[:, column], self._subject(column, where))
            for column, dtype in enumerate(table.dtypes)
            if column not in known and may_hold_lists(dtype)
        }
        return {column: length for column, length in lengths.items() if length is not None}

    def with_lists(self, lengths: Mapping[int, int]) -> Converter:
        """Return a converter that also spreads out the columns whose length here is not 0."""
        lists = {**self.lists, **{column: length for column, length in lengths.items() if length}}
        return replace(self, lists=dict(sorted(lists.items())))

    @property
    def holds_ids(self) -> bool:
        """Whether the values are class labels or query ids, which need not be numbers."""
        return self.as_classes or self.field == queries.QID

    def table(self, partition: Any, where: str) -> Table:
        """Return a partition as a 2-d table in host memory, after checking its columns."""
        table = self._checked_width(self._as_table(partition, where), where)
        is_frame = isinstance(table, pd.DataFrame)
        return with_usual_dtypes(table, f"{self.field} ({where})") if is_frame else table

    def _checked_width(self, table: Table, where: str) -> Table:
        if self.width not in (None, table.shape[1]) and table.shape[0]:
            raise DataError(
                f"{where} of {self.field} has {table.shape[1]:,} columns, and the collection "
                f"declares {self.width:,}. Give every partition the same columns."
            )
        return table

    def pieces(self, table: Table, where: str, row_words: int = 0) -> list[Callable[[], Block]]:
        """Return a function for each block of a table, which makes that block when called.

        ``row_words`` makes the blocks shorter, to leave room for a result of that many words a row.
        """
        if not table.shape[0]:
            return []

        if self.is_sparse(table):
            # Each slice of a frame takes time for every column, and each slice of a COO for every
            # value. So the table is converted whole, and the CSR result is sliced.
            whole = self.block(table, where)
            slices = sparse_slices(whole.values, BLOCK_WORDS, row_words)
            return [functools.partial(whole.slice, *rows) for rows in slices]

        def piece(start: int, stop: int) -> Block:
            return self.block(row_slice(table, start, stop), where)

        most = rows_that_fit(BLOCK_WORDS, max(table.shape[1], self.feature_count, row_words))
        return [functools.partial(piece, *rows) for rows in even_slices(table.shape[0], most)]

    def block(self, table: Table, where: str) -> Block:
        """Do as ``convert``, and give the features of a frame their index."""
        has_index = self.field == FEATURES and isinstance(table, pd.DataFrame)
        return replace(self.convert(table, where), index=table.index if has_index else None)

    def convert(self, table: Table, where: str) -> Block:
        """Convert a whole table to one block, and check its values. The block may be a view."""
        if self.holds_ids:
            column, subject = only_column(table), self._subject(0, where)
            if self.as_classes:
                return class_block(column, subject)
            return Block(queries.hash_query_ids(column, subject))
        with np.errstate(over="ignore"):  # An overflow is reported as an infinite value.
            if self.is_sparse(table):
                is_frame = isinstance(table, pd.DataFrame)
                block = (self._from_sparse_frame if is_frame else self._from_sparse)(table, where)
            elif isinstance(table, pd.DataFrame):
                block = self._from_frame(table, where)
            elif sparse.is_sparse_array(table):
                block = Block(_float32(np.asarray(table.todense())))
            elif table.dtype.kind in "biuf":
                block = Block(self._missing_to_nan(_float32(table)))
            else:
                block = self._from_objects(table, where)
        if self.checks_values:
            self.check_values(block.values, where)
        if self.field == "label" and table.shape[1] == 1:
            return replace(block, exact=_long_integers(block, table))
        return block

    def on_gpu(self, partition: Any, where: str) -> Block:
        """Convert a GPU partition of dense numbers to a block whose values stay on the GPU."""
        values = gpu.as_float32(self._checked_width(self._select_columns(partition, where), where))
        values = self._missing_to_nan(values)
        self.check_values(values, where)
        return Block(values)

    def _as_table(self, partition: Any, where: str) -> Table:
        partition = gpu.to_host(partition)
        if isinstance(partition, pd.Series):
            return partition.to_frame()
        if isinstance(partition, pd.DataFrame):
            return self._select_columns(partition, where)
        if isinstance(partition, pd.api.extensions.ExtensionArray):
            return pd.DataFrame({0: partition})
        if isinstance(partition, np.ndarray) and not np.ma.isMaskedArray(partition):
            partition = np.asarray(partition)
        if isinstance(partition, np.ndarray) or sparse.is_sparse_array(partition):
            return partition.reshape((partition.shape[0], 1)) if partition.ndim == 1 else partition
        raise DataError(
            f"{where} of {self.field} is a {type(partition).__name__}, which is not supported. "
            "Use frames of pandas or cuDF, or arrays of NumPy, CuPy, SciPy or pydata's sparse."
        )

    def is_sparse(self, table: Table) -> bool:
        """Return whether a table converts to CSR blocks.

        Only features do, because XGBoost needs labels, weights and margins dense.
        """
        if self.field != FEATURES:
            return False
        if isinstance(table, pd.DataFrame):
            return any(map(sparse.is_sparse_dtype, table.dtypes))
        return sparse.is_sparse_array(table)

    def _select_columns(self, frame: pd.DataFrame, where: str) -> pd.DataFrame:
        """Return a frame with the columns that the metadata lists, in that order."""
        if self.columns is None or tuple(frame.columns) == self.columns:
            return frame
        absent = [column for column in self.columns if column not in frame.columns]
        if absent:
            raise DataError(
                f"{where} of {self.field} lacks the column {absent[0]!r}, which the frame's "
                "metadata lists. Give every partition the same columns."
            )
        return frame[list(self.columns)]

    def _from_objects(self, array: np.ndarray, where: str) -> Block:
        # `frame.values` gives object arrays when dtypes are mixed or nullable.
        block = self._from_frame(pd.DataFrame(array), where)
        if block.category_names:
            raise DataError(
                f"{self._subject(min(block.category_names), where)} holds text. "
                "Pass a Dask DataFrame, whose text columns are read as categories."
            )
        return block

    def _from_frame(self, frame: pd.DataFrame, where: str) -> Block:
        dtypes = set(frame.dtypes)
        is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
        if is_plain and not (self.lists or self.labelled):
            return Block(self._missing_to_nan(frame.to_numpy(np.float32)))
        width = self.feature_count if self.lists else frame.shape[1]
        block, position = Block(np.empty((len(frame), width), np.float32, order="F")), 0
        for origin, (_, column) in enumerate(frame.items()):
            for feature in self._dense_columns(column, origin, where):
                block.values[:, position] = feature.values
                _note_column(feature, position, block)
                position += 1
        return block

    def _from_sparse(self, array: Any, where: str) -> Block:
        subject = f"{where} of {self.field}"
        check_dtype(array.dtype, subject)
        values, all_columns = sparse.from_array(array), ColumnSet.first(array.shape[1])
        values.data = self._missing_to_nan(values.data)
        has_zeros = self._fills_with_zero(getattr(array, "fill_value", 0) or self.fill, subject)
        return Block(values, {}, all_columns, all_columns if has_zeros else ColumnSet())

    def _from_sparse_frame(self, frame: pd.DataFrame, where: str) -> Block:
        noted = Block(None)
        columns: list[tuple[np.ndarray, np.ndarray]] = []
        has_zeros = {}
        for origin, (_, column) in enumerate(frame.items()):
            if sparse.is_sparse_dtype(column.dtype) and origin not in self.lists:
                array, subject = column.array, self._subject(origin, where)
                check_dtype(array.dtype, subject)
                has_zeros[len(columns)] = self._fills_with_zero(array.fill_value, subject)
                values = self._missing_to_nan(array.sp_values.astype(np.float32))
                columns.append((array.sp_index.to_int_index().indices, values))
                continue
            for feature in self._dense_columns(column, origin, where):
                _note_column(feature, len(columns), noted)
                rows = np.flatnonzero(~np.isnan(feature.values)).astype(np.int32)
                columns.append((rows, feature.values[rows]))
        zeros = ColumnSet.from_positions(position for position, has in has_zeros.items() if has)
        values, held_sparsely = sparse.from_columns(columns, len(frame)), has_zeros.keys()
        sparse_columns = ColumnSet.from_positions(held_sparsely)
        return replace(noted, values=values, sparse_columns=sparse_columns, absent_zeros=zeros)

    def _fills_with_zero(self, fill: Any, subject: str) -> bool:
        """Return True if a sparse container's absent entries are zero, and False if missing.

        Any other fill value raises ``DataError``.
        """
        if pd.isna(fill) or np.float32(fill) == np.float32(self.missing):
            return False
        if fill != 0:
            raise DataError(
                f"{subject} is sparse with the fill value {fill}. Use 0 or NaN instead, pass "
                f"missing={fill} if it stands for missing, or make the data dense."
            )
        return True

    def _dense_columns(self, column: pd.Series, origin: int, where: str) -> Iterator[Column]:
        """Yield the columns of a block that a frame's column gives: one, unless it holds lists."""
        subject = self._subject(origin, where)
        if origin in self.lists:
            values = self._missing_to_nan(read_lists(column, self.lists[origin], subject))
            yield from map(Column, values.T)
            return
        read = read_column(column, subject)
        if read.names is not None and not (self.field == FEATURES and self.enable_categorical):
            read = self._spelt_values(read, is_categorical(column.dtype), subject)
        if read.kind == "dates" and self.field != FEATURES:
            raise DataError(f"{subject} holds dates. Subtract a date, which gives durations.")
        labels = self.labelled.get(origin)
        if labels and read.names is None and read.kind == labels.kind:
            read = self._as_labels(column, labels, subject)
        if read.names is None:
            read = read._replace(values=self._missing_to_nan(read.values))
        yield read

    def _as_labels(self, column: pd.Series, labels: LabelValues, subject: str) -> Column:
        """Read plain values as the labels of a model's categories, unless they may be others."""
        read = read_categories(column)
        (missing,) = to_category_names([self.missing])
        objection = labels.objection([n for n in read.names or () if n != missing], column.dtype)
        if objection:
            raise DataError(
                f"{subject} holds {labels.kind}, and the model is trained on categories there. "
                f"They may not be labels, as {objection}. If they are, say so with "
                "`astype('category')`."
            )
        if column.dtype == object:  # As rows from JSON are, whose integers are exact.
            column = pd.Series([value for value in column if isinstance(value, float)], dtype=float)
        if column.dtype.kind == "f":
            largest = column.abs().max()
            digits = np.finfo(getattr(column.dtype, "numpy_dtype", column.dtype)).nmant + 1
            if pd.notna(largest) and largest >= 2**digits and labels.forms == {"whole"}:
                raise DataError(
                    f"{subject} holds floats as large as {largest:.0f}, which have lost digits, "
                    "and the model is trained on categories there. Read it with the dtype Int64."
                )
        return read

    def _spelt_values(self, column: Column, is_declared: bool, subject: str) -> Column:
        """Return the values that text spells, where there can be no categories."""
        names = column.names or []
        kind = text.plain_kind(names) or "numbers"
        # Only a feature could be codes.
        if not is_declared and (self.field != FEATURES or text.spell(names, kind)):
            with contextlib.suppress(text.NotSpelt):
                values = np.append(text.parse(names, kind), np.nan)[as_indices(column.values)]
                return from_float64(values, kind)
        if self.field != FEATURES:
            raise DataError(f"{subject} holds text or categories. Encode it as numbers.")
        raise DataError(
            f"{subject} holds text or categories, but enable_categorical is False. "
            "Set it to True, or encode the column as numbers."
        )

    def _missing_to_nan(self, values: np.ndarray) -> np.ndarray:
        if np.isnan(self.missing):
            return values
        return np.where(values == np.float32(self.missing), np.float32(np.nan), values)

    def check_values(self, values: Values, where: str) -> None:
        """Raise ``DataError`` if a value is not allowed in this field, such as a NaN label."""
        is_sparse = sparse.is_sparse_array(values)
        if self.field == FEATURES:
            bad = np.isinf(values.data if is_sparse else values)
            problem = "an infinite value, or one too large for float32. Clip it or make it NaN"
        elif self.field.endswith("_bound"):
            bad = np.isnan(values)
            problem = "a NaN. Give every row a bound; an open upper bound is inf"
        elif self.field == "weight":
            bad = ~np.isfinite(values) | (values < 0)
            problem = "a negative, NaN or infinite value. Drop those rows or give them weight 0"
        else:
            bad = ~np.isfinite(values)
            problem = "a NaN or infinite value. Drop those rows or fill them in"
        if bad.any():
            position = values.indices[bad].min() if is_sparse else bad.any(axis=0).argmax()
            origin = self.origins[int(position)] if self.lists else int(position)
            raise DataError(f"{self._subject(origin, where)} has {problem}.")

    def _subject(self, position: int, where: str) -> str:
        """Return how an error message refers to a column of a partition."""
        if self.columns is not None:
            return f"Column {self.columns[position]!r} of {self.field} ({where})"
        if self.field == FEATURES:
            return f"Column {position} of {self.field} ({where})"
        return f"{self.field} ({where})"


def _note_column(column: Column, position: int, block: Block) -> None:
    """Enter in a block what it must know of a column, besides its values."""
    if column.names is not None:
        block.category_names[position] = column.names
    elif column.kind != "numbers":
        block.times[position] = column.kind
    if column.exact is not None:
        block.exact[position] = column.exact


def _long_integers(block: Block, table: Table) -> dict[int, np.ndarray]:
    """Return ``Block.exact`` for one column of labels, which may be the ids of classes."""
    if not (np.abs(block.values) >= 2**24).any():
        return {}
    labels = only_column(table)
    if not (is_numeric(labels.dtype) or block.times):
        labels = pd.to_numeric(labels.astype(object), errors="coerce")
    if labels.hasnans:  # Only in rows of a view that are not used, or else they are refused.
        labels = labels.fillna(labels.dropna().iloc[0])
    labels = labels.to_numpy(getattr(labels.dtype, "numpy_dtype", None))
    is_whole = labels.dtype.kind in "iu" or (labels.dtype == float and not (labels % 1).any())
    return {0: labels} if is_whole else {}


def only_column(table: Table) -> pd.Series:
    """Return the column of a table that has one."""
    dense = np.asarray(table.todense()) if sparse.is_sparse_array(table) else table
    return pd.DataFrame(dense, copy=False).iloc[:, 0]


def _float32(array: np.ndarray) -> np.ndarray:
    """Cast an array to float32, with NaN for any masked entries."""
    return np.ma.filled(array.astype(np.float32, copy=False), np.nan)
