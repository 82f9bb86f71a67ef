"""The columns of ``keep=``, which are read along with the features and stored as they are."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.sizeof import sizeof

from dask_boost._blocks import gpu
from dask_boost._blocks.block import BLOCK_WORDS, KEEP, Block, even_slices, rows_that_fit
from dask_boost._input import in_memory
from dask_boost._input.convert import Converter, Table
from dask_boost._input.source import Collection, Field
from dask_boost.errors import DataError


@dataclass(frozen=True)
class KeepConverter(Converter):
    """Divides partitions into blocks, and changes no value or dtype."""

    def table(self, partition: Any, where: str) -> Table:
        return self._as_table(partition, where)

    def pieces(self, table: Table, where: str, row_words: int = 0) -> list[Callable[[], Block]]:
        if not len(table):
            return []

        def piece(start: int, stop: int) -> Block:
            # A slice would keep all of its partition alive.
            return self.block(table.take(np.arange(start, stop)), where)

        most = rows_that_fit(BLOCK_WORDS, sizeof(table) / 4 / len(table))
        return [functools.partial(piece, *rows) for rows in even_slices(len(table), most)]

    def convert(self, table: Table, where: str) -> Block:
        return Block.of_frame(table)


def keep_field(given: Any) -> Field:
    """Check the argument ``keep``, and wrap it as a field."""
    frame = given.to_frame() if isinstance(given, dd.Series) else given
    if not isinstance(frame, dd.DataFrame):
        raise TypeError(
            f"keep must be a Dask DataFrame or Series, not {type(given).__name__}. Select the "
            "columns from the frame that has the features, as in keep=df[['id', 'date']]."
        )
    if not len(frame.columns):
        raise DataError("keep has no columns. Select at least one, or leave it unset.")
    for label, count in Counter(frame.columns.tolist()).items():
        if count > 1 or not isinstance(label, str | int):
            raise DataError(
                f"keep has the column {label!r}, and each needs a name of its own that is text or "
                "a whole number. Rename it."
            )
    columns = tuple(frame.columns)
    return Field(frame, KeepConverter(KEEP, columns, width=len(columns)))


def empty_keep_field(meta: pd.DataFrame) -> Field:
    """Return a field that has these kept columns, and no source."""
    return keep_field(in_memory.empty_collection(meta))


def stored_like(earlier: Field, later: Field) -> Collection:
    """Return later kept columns with the earlier dtypes, where only their storage differs.

    The same Parquet column is ``int64`` or ``int64[pyarrow]``, depending on how it is read.
    """
    if earlier.is_on_gpu or later.is_on_gpu:
        return later.collection
    ours, theirs = earlier.meta.dtypes, later.meta.dtypes
    casts = {
        name: dtype
        for name, dtype in ours.items()
        if dtype != theirs[name] and _arrow_type(dtype) == _arrow_type(theirs[name]) != pa.null()
    }
    return later.collection.astype(casts) if casts else later.collection


def _arrow_type(dtype: Any) -> pa.DataType:
    """Return the type of a dtype's values, or the null type if the dtype alone does not tell."""
    if isinstance(dtype, pd.CategoricalDtype | pd.SparseDtype):
        return pa.null()
    arrow_type = pa.array(pd.Series(dtype=dtype)).type
    return pa.string() if arrow_type == pa.large_string() else arrow_type


def joined_meta(earlier: Field, later: Field) -> pd.DataFrame:
    """Return the columns that two fields have together, or raise if their dtypes differ."""
    meta, other = (gpu.to_host(field.meta) for field in (earlier, later))
    for name in meta.columns:
        ours, theirs = meta[name].dtype, other[name].dtype
        if ours == theirs:
            continue
        are_categorical = all(isinstance(dtype, pd.CategoricalDtype) for dtype in (ours, theirs))
        if not are_categorical or ours.ordered or theirs.ordered:
            raise DataError(
                f"Column {name!r} of keep has the dtype {theirs!r} in the new rows, and {ours!r} "
                "in the matrix. Give it the matrix's, with `astype`."
            )
        meta = dd.utils.clear_known_categories(meta, [name])
    return meta
