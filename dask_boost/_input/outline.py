"""What is remembered of a field whose collection is gone, as in a saved or an appended matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from pandas.api import types

from dask_boost._blocks import sparse
from dask_boost._blocks.block import FEATURES
from dask_boost._input import in_memory
from dask_boost._input.columns import may_hold_lists
from dask_boost._input.convert import column_name
from dask_boost._input.source import Field


@dataclass(frozen=True)
class Outline:
    """A field's columns and how they were read, as data that JSON can hold."""

    container: str
    """``"array"``, ``"series"`` or ``"frame"``."""
    width: int
    columns: list[str] | None
    """The labels that the collection had."""
    dtypes: list[str] | None
    """For each column of a frame or series, one that is read as its own was."""
    names: list[str] | None
    """XGBoost's names, which are the labels unless ``feature_names`` was given."""
    lists: list[tuple[int, int]]
    """The number of each column that holds lists, and their length."""
    categorical: list[int]
    missing: str
    """The value that stands for missing, as text because JSON has no NaN."""
    enable_categorical: bool
    as_classes: bool

    @classmethod
    def of(cls, field: Field) -> Outline:
        converter, collection = field.converter, field.collection
        container, labels = "array", converter.columns
        if isinstance(collection, dd.DataFrame):
            container = "frame"
        elif isinstance(collection, dd.Series):
            container, labels = "series", None if collection.name is None else (collection.name,)
        dtypes = None
        if field.is_frame:
            is_features = converter.field == FEATURES
            dtypes = [_like(dtype) if is_features else "float32" for dtype in field.dtypes]
        return cls(
            container,
            converter.width or 1,
            list(map(column_name, labels)) if labels else None,
            dtypes,
            list(field.column_names) if field.column_names else None,
            [(column, int(length)) for column, length in converter.lists.items()],
            sorted(converter.categorical),
            str(converter.missing),
            bool(converter.enable_categorical),
            converter.as_classes,
        )

    def followed_by(self, later: Outline) -> Outline:
        """Return the outline of both fields' rows. As in ``concat``, mixed numbers are floats."""
        if not (self.dtypes and later.dtypes):
            return self
        pairs = zip(self.dtypes, later.dtypes, strict=True)
        dtypes = [ours if ours in (theirs, "object") else "float32" for ours, theirs in pairs]
        return replace(self, dtypes=dtypes)

    def field(self, name: str) -> Field:
        """Return a field with these columns, whose collection has no rows and is never computed."""
        empty: Any = np.empty((0, self.width), np.float32)
        if self.dtypes:
            empty = pd.DataFrame({i: pd.Series(dtype=dtype) for i, dtype in enumerate(self.dtypes)})
            empty = empty.set_axis(self.columns, axis=1) if self.columns else empty
            if self.container == "series":
                empty = empty.iloc[:, 0].rename(self.columns and self.columns[0])
        field = Field.from_collection(
            name,
            in_memory.empty_collection(empty),
            lists=dict(self.lists),
            categorical=frozenset(self.categorical),
            missing=float(self.missing),
            enable_categorical=self.enable_categorical,
            as_classes=self.as_classes,
        )
        return replace(field, column_names=tuple(self.names) if self.names else None)


def _like(dtype: Any) -> str:
    if dtype == np.bool_:
        return "bool"
    if may_hold_lists(dtype):
        return "object"
    number = "int64" if types.is_integer_dtype(dtype) else "float32"
    return f"Sparse[{number}]" if sparse.is_sparse_dtype(dtype) else number
