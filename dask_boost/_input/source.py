"""The user's collections, checked as far as they can be without computing anything."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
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
from dask_boost._input.columns import (
    check_dtype,
    is_numeric,
    may_hold_lists,
    usual_dtype,
)
from dask_boost._input.convert import Converter, column_name
from dask_boost._model.schema import Schema
from dask_boost.errors import DataError

Collection = da.Array | dd.DataFrame | dd.Series
_MULTI_COLUMN_FIELDS = {FEATURES, "label", "y", "base_margin"}
_MAYBE_SPARSE_WIDTH = 1000
"""The width from which an array is treated as possibly sparse, whatever its ``meta`` says."""


@dataclass(frozen=True)
class Field:
    """The Dask collection for one field of a data set, in partitions of whole rows."""

    collection: Collection
    converter: Converter
    column_names: tuple[str, ...] | None = None
    """XGBoost's name for each of the collection's columns, if they have names."""
    selected: tuple[int, ...] | None = None
    """The number of each column in the user's frame, or None if the collection is all of that."""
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
        names = None if columns is None else tuple(map(column_name, columns))
        return cls(collection, Converter(name, columns, width=width, **options), names)

    @property
    def width(self) -> int:
        """The number of features. A column of lists has one for each position, once it is known."""
        return self.converter.feature_count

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
        return any(map(sparse.is_sparse_dtype, self.dtypes))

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
        return all(map(is_numeric, self.dtypes))

    @property
    def may_have_lists(self) -> bool:
        """Whether loading may show that there are more features than columns."""
        return self.is_frame and any(map(may_hold_lists, self.dtypes))

    @cached_property
    def dtypes(self) -> list[Any]:
        """The dtypes of the columns, as pandas has them: cuDF has its own for categories."""
        meta: Any = gpu.to_host(self.meta) if self.is_frame else self.collection
        dtypes = meta.dtypes if isinstance(self.collection, dd.DataFrame) else [meta.dtype]
        return list(map(usual_dtype, dtypes))

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        """XGBoost's feature names, or None if the columns have no names."""
        lists = self.converter.lists
        if not (self.column_names and lists):
            return self.column_names
        names = []
        for column, name in enumerate(self.column_names):
            names += [f"{name}_{i}" for i in range(lists[column])] if column in lists else [name]
        return tuple(names)

    def per_feature(self, values: Any) -> Any:
        """Turn a value for each of the user's columns into one for each feature."""
        if self.selected is None and not self.converter.lists:
            return values
        return [values[column] for column in self.origins_in_source]

    @property
    def origins_in_source(self) -> list[int]:
        """The number of the user's column behind each feature."""
        columns = self._user_columns
        return [columns[origin] for origin in self.converter.origins]

    @property
    def _user_columns(self) -> Sequence[int]:
        return self.selected or range(self.converter.width or 0)

    @cached_property
    def numeric_types(self) -> list[str] | None:
        """XGBoost's type for each of a frame's columns, should it turn out to hold numbers."""
        if isinstance(self.collection, da.Array):
            return None
        kinds = [
            "i" if dtype == np.bool_ else "int" if types.is_integer_dtype(dtype) else "float"
            for dtype in self.dtypes
        ]
        return [kinds[origin] for origin in self.converter.origins]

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

    def check_columns(self) -> None:
        """Raise ``DataError`` if the metadata shows a dtype or names that cannot be used."""
        name, labels = self.converter.field, self.converter.columns
        if self.converter.holds_ids:
            return
        for column, dtype in enumerate(self.dtypes):
            check_dtype(dtype, f"Column {labels[column]!r} of {name}" if labels else name)
        for feature, count in Counter(self.names or ()).items():
            if count > 1:
                spread = " A list x becomes x_0, x_1 and so on." if self.converter.lists else ""
                raise DataError(
                    f"{name} has {count} columns named {feature!r}.{spread} Rename or drop them."
                )

    def select(self, columns: Sequence[int]) -> Field:
        """Return the field with only these columns of its frame. Others are not read or checked."""
        assert isinstance(self.collection, dd.DataFrame)
        if list(columns) == list(range(len(self.collection.columns))):
            return self
        labels, old = tuple(self.collection.columns[list(columns)]), self.converter
        converter = replace(
            old,
            columns=labels,
            width=len(labels),
            lists={new: old.lists[c] for new, c in enumerate(columns) if c in old.lists},
            categorical=frozenset(new for new, c in enumerate(columns) if c in old.categorical),
            labelled={new: old.labelled[c] for new, c in enumerate(columns) if c in old.labelled},
        )
        return replace(
            self,
            collection=self.collection[list(dict.fromkeys(labels))],
            converter=converter,
            column_names=self.column_names and tuple(self.column_names[c] for c in columns),
            selected=tuple(self._user_columns[c] for c in columns),
        )

    def without_lists(self) -> Field:
        """Return the field as the user gives it, before any lists are known."""
        return replace(self, converter=replace(self.converter, lists={}))

    def keeping_text(self, columns: Iterable[int]) -> Field:
        """Return the field with the text in these columns kept as categories."""
        categorical = self.converter.categorical | set(columns)
        return replace(self, converter=replace(self.converter, categorical=categorical))

    def for_model(self, schema: Schema, *, by_name: bool = True) -> Field:
        """Return the features as a model needs them read, or raise if it cannot take them.

        That is only its columns, with lists spread out and its categories kept as categories.
        Without ``by_name``, a frame that lacks the model's names is read by position.
        """
        field = self
        if isinstance(self.collection, dd.DataFrame) and schema.names:
            field = self._with_features(schema.names)
        if not (by_name or set(schema.names or ()) <= set(field.names or ())):
            field = replace(self, column_names=None)
        positions = schema.positions_in(field.names, field.width) or range(schema.width)
        if not field.is_frame:
            return field
        origins = field.converter.origins
        categories = {origins[positions[p]]: known for p, known in schema.categories.items()}
        labelled = {c: known.as_values for c, known in categories.items() if known.as_values}
        field = replace(field, converter=replace(field.converter, labelled=labelled))
        return field.keeping_text(categories)

    def _with_features(self, features: Sequence[str]) -> Field:
        """Return the columns that give these features, or all if they give none.

        A column x that is no feature itself holds lists, if x_0, x_1 and so on are features.
        """
        names, places = self.column_names or (), {name: i for i, name in enumerate(features)}
        spread, lists, order = places.keys() - set(names), {}, {}
        for column, name in enumerate(names):
            if name in places:
                order[column] = places[name]
            elif f"{name}_0" in spread and may_hold_lists(self.dtypes[column]):
                lists[column] = next(i for i in itertools.count() if f"{name}_{i}" not in spread)
                order[column] = places[f"{name}_0"]
        field = replace(self, converter=replace(self.converter, lists=lists))
        return field.select(sorted(order, key=order.__getitem__)) if order else field

    def gives(self, wanted: Field, numeric: Iterable[int]) -> bool:
        """Return whether blocks of this field will do for ``wanted``, a view of the same frame.

        ``numeric`` are the positions that the blocks may hold as numbers.
        """
        ours, theirs = self.converter, wanted.converter
        our_columns = {in_source: column for column, in_source in enumerate(self._user_columns)}
        as_numbers = {ours.origins[position] for position in numeric}
        for their_column, in_source in enumerate(wanted._user_columns):
            our_column = our_columns.get(in_source)
            if our_column is None:
                return False
            length = theirs.lists.get(their_column)
            if length and length != ours.lists.get(our_column):
                return False
            # If we have kept the names as far as we can, reading again would not help.
            kept = ours.labelled if their_column in theirs.labelled else ours.categorical
            lacks_names = our_column in as_numbers and our_column not in kept
            if their_column in theirs.categorical and lacks_names:
                return False
        return True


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
            "A matrix has no rows, or is given none to append. Check the filters that produce it."
        )


def check_one_per_column(argument: str, values: Sized, width: int) -> None:
    """Raise ``DataError`` unless ``values`` has one entry for each of ``width`` columns."""
    if len(values) != width:
        raise DataError(
            f"{argument} has {len(values)} entries for {width} columns. Give one per column."
        )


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
