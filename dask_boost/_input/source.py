"""The user's collections, checked as far as they can be without computing anything."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.array.utils import meta_from_array
from pandas.api import types

from dask_boost._blocks import gpu, sparse
from dask_boost._blocks.block import BLOCK_WORDS, FEATURES
from dask_boost._input.convert import Converter, check_dtype, column_name, is_numeric
from dask_boost.errors import DataError

Collection = da.Array | dd.DataFrame | dd.Series
_MULTI_COLUMN_FIELDS = {FEATURES, "label", "base_margin"}
_MAYBE_SPARSE_WIDTH = 1000
"""The width from which an array is treated as possibly sparse, whatever its ``meta`` says."""


@dataclass(frozen=True)
class Field:
    """The Dask collection for one field of a data set, in partitions of whole rows."""

    collection: Collection
    converter: Converter
    width: int
    counted_rows: tuple[int, ...] | None = None
    """The length of each partition, if a pass over the data has counted them."""

    @classmethod
    def from_collection(cls, name: str, collection: Any, **options: Any) -> Field:
        """Check a collection's type and shape, and wrap it as the field ``name``.

        An array is rechunked into whole rows if need be. ``options`` go to the ``Converter``.
        """
        if isinstance(collection, da.Array):
            collection = _in_whole_rows(name, collection)
            options["fill"] = _declared_fill(collection)
            columns, width = None, int(math.prod(collection.shape[1:]))
        elif isinstance(collection, dd.DataFrame):
            columns, width = tuple(collection.columns), len(collection.columns)
            _check_names(name, collection)
        elif isinstance(collection, dd.Series):
            columns, width = None, 1
        else:
            raise TypeError(
                f"{name} must be a Dask array, DataFrame or Series, not "
                f"{type(collection).__name__}. Use dask.array.from_array or "
                "dask.dataframe.from_pandas."
            )
        if width == 0:
            raise DataError(f"{name} has no columns. Select at least one.")
        if width > 1 and name not in _MULTI_COLUMN_FIELDS:
            raise DataError(f"{name} has {width} columns. It must have one value per row.")
        if width > sparse.MOST_COLUMNS:
            raise DataError(
                f"{name} has {width:,} columns, but XGBoost supports at most "
                f"{sparse.MOST_COLUMNS:,}. Hash the features into fewer columns."
            )
        return cls(collection, Converter(name, columns, width=width, **options), width)

    @property
    def is_frame(self) -> bool:
        """Whether the collection is a DataFrame or a Series, and not an array."""
        return not isinstance(self.collection, da.Array)

    @cached_property
    def may_be_sparse(self) -> bool:
        """Whether the partitions could be sparse, judging by the metadata.

        Any wide array could be: Dask reports an array as dense if it was given no ``meta``, or if
        its chunks are ``coo_matrix``.
        """
        if isinstance(self.collection, da.Array):
            return self.width >= _MAYBE_SPARSE_WIDTH or _declared_sparse(self.collection)
        return any(map(sparse.is_sparse_dtype, self._dtypes))

    @cached_property
    def meta(self) -> Any:
        """An empty partition, of the type that the collection declares."""
        return (dd.utils.make_meta if self.is_frame else meta_from_array)(self.collection)

    @property
    def is_on_gpu(self) -> bool:
        return gpu.is_on_gpu(self.meta)

    @property
    def is_numeric(self) -> bool:
        """Whether all columns are declared to hold numbers."""
        return all(map(is_numeric, self._dtypes))

    @cached_property
    def _dtypes(self) -> Any:
        """The dtypes of the columns, as pandas has them: cuDF has its own for categories."""
        meta: Any = gpu.to_host(self.meta) if self.is_frame else self.collection
        return meta.dtypes if isinstance(self.collection, dd.DataFrame) else [meta.dtype]

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        """XGBoost's feature names for a DataFrame's columns, or None for an array or a Series."""
        columns = self.converter.columns
        return None if columns is None else tuple(map(column_name, columns))

    @cached_property
    def numeric_types(self) -> list[str] | None:
        """XGBoost's type for each of a frame's columns, should it turn out to hold numbers."""
        if isinstance(self.collection, da.Array):
            return None
        return [
            "i" if dtype == np.bool_ else "int" if types.is_integer_dtype(dtype) else "float"
            for dtype in self._dtypes
        ]

    @property
    def partition_rows(self) -> tuple[int, ...] | None:
        """Each partition's length, or None if Dask does not know it and it has not been counted."""
        if isinstance(self.collection, da.Array) and not math.isnan(self.collection.shape[0]):
            return tuple(map(int, self.collection.chunks[0]))
        return self.counted_rows

    @property
    def largest_partition(self) -> int:
        """The size of the largest partition in bytes, or 0 if that is unknown."""
        rows = None if self.may_be_sparse else self.partition_rows
        return max(rows) * self.width * self.collection.dtype.itemsize if rows else 0

    def check_dtypes(self) -> None:
        """Raise ``DataError`` if the metadata shows a dtype that cannot be converted."""
        name = self.converter.field
        if self.converter.holds_ids:
            return
        if isinstance(self.collection, dd.DataFrame):
            for column, dtype in self._dtypes.items():
                check_dtype(dtype, f"Column {column!r} of {name}")
        else:
            check_dtype(self._dtypes[0], name)

    def select(self, positions: Sequence[int]) -> Field:
        """Return the field with only these columns of its frame. Others are not read or checked."""
        assert isinstance(self.collection, dd.DataFrame)
        columns = tuple(self.collection.columns[list(positions)])
        converter = replace(self.converter, columns=columns, width=len(columns))
        return Field(self.collection[list(columns)], converter, len(columns), self.counted_rows)


def check_equal_rows(rows: dict[str, int]) -> None:
    """Raise ``DataError`` if a field's row count differs from the features', or they have none."""
    for name, count in rows.items():
        if count != rows.get(FEATURES, count):
            raise DataError(
                f"data has {rows[FEATURES]:,} rows, but {name} has {count:,}. "
                "Apply the same filters to both."
            )
    if rows.get(FEATURES) == 0:
        raise DataError(
            "The training data or an eval set has no rows. Check the filters that produce it."
        )


def check_one_per_column(argument: str, values: Sized, width: int) -> None:
    """Raise ``DataError`` unless ``values`` has one entry for each of ``width`` columns."""
    if len(values) != width:
        raise DataError(
            f"{argument} has {len(values)} entries for {width} columns. Give one per column."
        )


def _check_names(name: str, frame: dd.DataFrame) -> None:
    """Raise ``DataError`` if two columns would get the same name in XGBoost."""
    for column, count in Counter(map(column_name, frame.columns)).items():
        if count > 1:
            raise DataError(f"{name} has {count} columns named {column!r}. Rename or drop them.")


def _declared_sparse(array: da.Array) -> bool:
    return sparse.is_sparse_array(meta_from_array(array))


def _declared_fill(array: da.Array) -> Any:
    return getattr(meta_from_array(array), "fill_value", 0) if _declared_sparse(array) else 0


def _in_whole_rows(name: str, array: da.Array) -> da.Array:
    """Check an array's shape, and rechunk it so that every chunk spans all the columns."""
    if array.ndim not in (1, 2):
        raise DataError(f"{name} has {array.ndim} dimensions. Reshape it to rows by columns.")
    if array.ndim == 1:
        return array
    if math.isnan(array.shape[1]):
        raise DataError(f"{name} has an unknown number of columns. Call compute_chunk_sizes().")
    if array.numblocks[1] == 1:
        return array
    array = array.map_blocks(sparse.joinable, _declared_fill(array), meta=meta_from_array(array))
    if math.isnan(array.shape[0]) or _declared_sparse(array):
        return array.rechunk({1: -1}, method="tasks")
    # Joining the columns of tall chunks must not make partitions far larger than the user's.
    limit = max(math.prod(array.chunksize), BLOCK_WORDS) * array.itemsize
    rows = min(array.chunksize[0], limit // (array.shape[1] * array.itemsize))
    return array.rechunk(
        {1: -1} if rows == array.chunksize[0] else (max(1, rows), -1), method="tasks"
    )
