"""Columns that come after a matrix is made: masks, the folds of ``cv``, and a view's labels.

They are loaded with the matrix where possible, so that a source they share is read once. A worker
reduces each partition of a mask or of folds to a bit or two bytes a row, and the client keeps that.
The labels and other fields of a view stay on the workers, as blocks.
"""

from __future__ import annotations

import copy
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dask
import pandas as pd
from pandas.api import types

from dask_boost._blocks.block import OF_A_VIEW
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.row_set import RowSet
from dask_boost._input import in_memory
from dask_boost._input.catalog import FieldBlocks, LoadResult
from dask_boost._input.convert import Converter, only_column
from dask_boost._input.row_order import RowOrder
from dask_boost._input.source import Collection, Field
from dask_boost._input.source_run import SourceRun
from dask_boost.errors import DataError

Reducer = Callable[[pd.Series], Any]
"""Turns a partition without missing values into a small piece. It may raise ``DataError``."""


@dataclass(frozen=True)
class Reading:
    """What loading a column produced."""

    result: LoadResult
    """Its ``pieces`` have one for each partition with rows, or the ``DataError`` that it gave."""
    order: RowOrder
    is_tied: bool
    """Whether it has the order of the matrix's features only if it is computed with them."""
    features: Checksum
    """The checksum that the matrix's features had at the time."""
    matrix: str
    """The id that the workers held the matrix under."""
    run: SourceRun

    @functools.cached_property
    def blocks(self) -> FieldBlocks:
        return FieldBlocks(self.result.blocks)


@dataclass(eq=False)
class RowColumn:
    """A Dask collection with one value for each row of a matrix, and what was read of it."""

    source: Field
    reducer: Reducer | None
    """None if the column is stored as blocks."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    reading: Reading | None = None
    has_failed: bool = False
    """Whether a load that included it has failed, perhaps through its fault."""

    @classmethod
    def from_argument(cls, name: str, given: Any, reducer: Reducer) -> RowColumn:
        """Wrap a column that is a Dask collection or in memory. ``name`` is for errors."""
        is_table = dask.is_dask_collection(given) or hasattr(given, "__len__")
        dimensions = getattr(given, "ndim", 1) if is_table and not isinstance(given, str) else 0
        if dimensions != 1:
            raise DataError(
                f"{name} has the type {type(given).__name__} and {dimensions} dimensions. Give a "
                "Series or an array with one value for each row."
            )
        return cls(_field(name, given), reducer)

    @classmethod
    def of_view(cls, name: str, given: Any) -> RowColumn:
        """Wrap what replaces the field ``name``. Rows that a subset leaves out may be invalid."""
        source = _field(name, given, checks_values=False)
        source.check_columns()
        return cls(source, None)

    @classmethod
    def mask(cls, name: str, given: Any) -> RowColumn:
        """Wrap a boolean column, whose pieces are of the class ``RowSet``."""
        column = cls.from_argument(name, given, functools.partial(_as_row_set, name))
        dtype = column.source.collection.dtype
        if not types.is_object_dtype(dtype):
            _check_boolean(name, dtype)
        return column

    @property
    def name(self) -> str:
        return self.source.converter.field

    @property
    def stored_name(self) -> str:
        """The name of its field in the keys of its blocks."""
        return f"{self.name}{OF_A_VIEW}{self.id}"

    def start_loading(self) -> None:
        """Count the load that begins as failed, until ``keep`` says otherwise."""
        self.has_failed = True

    def keep(self, reading: Reading) -> None:
        self.reading, self.has_failed = reading, False

    def read_as(self, source: Field) -> None:
        """Have the column read in another way, even if it has been read."""
        if source.converter != self.source.converter:
            self.source, self.reading = source, None

    def forget(self) -> None:
        self.reading = None

    def pieces(self, data: RowOrder) -> list[Any]:
        """Return the pieces in row order, or raise what is wrong with the column.

        ``data`` is the order of the matrix's features. An error is raised only here, because a
        column may be loaded by a fit that does not use it.
        """
        assert self.reading is not None
        for piece in self.reading.result.pieces:
            if isinstance(piece, DataError):
                raise DataError(str(piece))
        self.reading.order.check_against(data, self.name)
        return self.reading.result.pieces


def _field(name: str, given: Any, **options: Any) -> Field:
    return Field.from_collection(name, collection_of(name, given), **options)


def collection_of(name: str, given: Any) -> Collection | None:
    """Return a column as a Dask collection, which it may be already."""
    if not dask.is_dask_collection(given):
        given = copy.deepcopy(given)  # It is read later, and a loop may refill it before then.
    return in_memory.collection(given, name, keep_index=True)


def reduced(converter: Converter, reducer: Reducer, partition: Any, where: str) -> list[Any]:
    """Return a partition's entries in ``LoadResult.pieces``. This runs on a worker."""
    column = only_column(converter.table(partition, where))
    if not len(column):
        return []
    if column.isna().any():
        raise DataError(
            f"{converter.field} ({where}) has a missing value. Fill it in, with `fillna`."
        )
    return [reducer(column)]


def _as_row_set(name: str, column: pd.Series) -> RowSet:
    _check_boolean(name, column.infer_objects().dtype)
    return RowSet.from_mask(column.to_numpy(bool))


def _check_boolean(name: str, dtype: Any) -> None:
    if not types.is_bool_dtype(dtype):
        raise DataError(
            f"{name} has the dtype {dtype}. Give True or False for each row, as a comparison does."
        )
