"""The columns of ``by=``, whose distinct values divide the rows into groups to score."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa

from dask_boost._blocks import gpu
from dask_boost._blocks.block import BY, Block
from dask_boost._input.columns import is_categorical, with_usual_dtypes
from dask_boost._input.convert import Table
from dask_boost._input.keep import KeepConverter
from dask_boost._input.row_column import RowColumn, collection_of
from dask_boost._input.source import Field
from dask_boost.errors import DataError

MOST_GROUPS = 100_000
Group = tuple[Hashable, ...]
"""A group's value in each column, with None for a missing one."""


@dataclass(frozen=True)
class _GroupConverter(KeepConverter):
    """Stores each column as categorical, which keeps its values exact in a few bytes a row."""

    def table(self, partition: Any, where: str) -> Table:
        return with_usual_dtypes(pd.DataFrame(self._as_table(partition, where)), f"by ({where})")

    def convert(self, table: Table, where: str) -> Block:
        columns = (_as_categorical(column) for _, column in table.items())
        return Block.of_frame(pd.DataFrame(dict(enumerate(columns))))


def _as_categorical(column: pd.Series) -> Any:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    if is_categorical(column.dtype):
        labels = pa.array(column).cast(column.dtype.pyarrow_dtype.value_type)  # type: ignore[union-attr]
        column = pd.Series(pd.arrays.ArrowExtensionArray(labels))
    try:
        codes, values = pd.factorize(column)
    except (TypeError, pa.ArrowNotImplementedError):
        raise DataError("by holds lists or the like. Give one value for each row.") from None
    # Arrow tells NaN from null, and pandas takes neither for a category.
    is_value = np.asarray(values == values, bool)
    renumbered = np.append(np.where(is_value, is_value.cumsum() - 1, -1), -1)
    return pd.Categorical.from_codes(renumbered[codes], values[is_value])


def group_column(given: Any) -> RowColumn:
    """Check the argument ``by``, which is one column or a frame of several, and wrap it."""
    # NumPy would make text of a NaN among text.
    collection = collection_of(BY, pd.Series(given) if isinstance(given, list) else given)
    if not isinstance(collection, dd.DataFrame):
        source = Field.from_collection(BY, collection)
        return RowColumn(replace(source, converter=_GroupConverter(BY, width=1)), None)
    columns = tuple(collection.columns)
    if not 0 < len(columns) == len(set(columns)):
        raise DataError(f"by has the columns {list(columns)}. Select at least one, and each once.")
    return RowColumn(Field(collection, _GroupConverter(BY, columns, width=len(columns))), None)


def number_groups(blocks: Iterable[Block]) -> tuple[list[Group], np.ndarray]:
    """Return the groups in some blocks, and the place of each row's group in that list."""
    places: dict[Group, int] = {}
    parts = []
    for block in blocks:
        assert block.frame is not None
        groups, codes = _groups_in(block.frame)
        in_list = [places.setdefault(group, len(places)) for group in groups]
        check_group_count(len(places))
        parts.append(np.array(in_list, np.int32)[codes])
    return list(places), np.concatenate(parts)


def _groups_in(frame: pd.DataFrame) -> tuple[list[Group], np.ndarray]:
    columns = [(column.cat.categories, column.cat.codes.to_numpy()) for _, column in frame.items()]
    combined = np.zeros(len(frame), np.intp)
    for labels, codes in columns:
        combined, distinct = pd.factorize(combined * (len(labels) + 1) + codes)
    check_group_count(len(distinct))
    examples = np.empty(len(distinct), np.intp)
    examples[combined] = np.arange(len(frame))
    values = []
    for labels, codes in columns:
        by_code = [*labels.tolist(), None]
        values.append([by_code[code] for code in codes[examples].tolist()])
    return list(zip(*values, strict=True)), combined


def check_group_count(count: int) -> None:
    if count > MOST_GROUPS:
        raise DataError(
            f"by has over {MOST_GROUPS:,} distinct values, and each gets scores of its own. Round "
            "or bin it, or score a subset."
        )


def group_index(source: Field, groups: Sequence[Group]) -> pd.Index:
    """Return an index of groups, which has the names and declared categories of their columns."""
    meta = pd.DataFrame(gpu.to_host(source.meta)) if source.is_frame else pd.DataFrame({0: []})
    names = source.converter.columns or [source.meta.name if source.is_frame else None]
    levels = []
    for (_, declared), values in zip(meta.items(), zip(*groups, strict=True), strict=True):
        level = pd.Index(values, object, tupleize_cols=False)
        # Beside a gap, integers would become floats and lose digits.
        is_nullable = level.hasnans and pd.api.types.infer_dtype(level) == "integer"
        level = pd.Index(pd.array(list(values))) if is_nullable else level.infer_objects()
        is_categorical = isinstance(declared.dtype, pd.CategoricalDtype)
        if is_categorical and level.dropna().isin(declared.cat.categories).all():
            level = level.astype(declared.dtype)
        levels.append(level)
    return pd.MultiIndex.from_arrays(levels, names=names) if levels[1:] else level.rename(names[0])
