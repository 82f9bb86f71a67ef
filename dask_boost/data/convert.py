"""Turns rows of a partition into a block. Only this module reads NumPy and pandas input."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from dask_boost.data.blocks import FEATURES, Block
from dask_boost.errors import DataError

_NUMERIC_OBJECTS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}


def label_text(label: Any) -> str:
    """One spelling for a category, whether a partition holds it as 3, 3.0 or "3"."""
    return str(int(label)) if is_whole_number(label) else str(label)


def is_whole_number(label: Any) -> bool:
    return types.is_integer(label) or (types.is_float(label) and float(label).is_integer())


def is_categorical(dtype: Any) -> bool:
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(dtype.pyarrow_dtype):
        return True
    return isinstance(dtype, pd.CategoricalDtype) or (
        types.is_string_dtype(dtype) and not types.is_object_dtype(dtype)
    )


def is_numeric(dtype: Any) -> bool:
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_null(dtype.pyarrow_dtype):
        return True
    return types.is_bool_dtype(dtype) or (
        types.is_numeric_dtype(dtype) and not types.is_complex_dtype(dtype)
    )


def check_dtype(dtype: Any, subject: str) -> None:
    """Refuse a dtype that no values could make usable. Object columns are judged by content."""
    if not (is_numeric(dtype) or is_categorical(dtype) or types.is_object_dtype(dtype)):
        raise DataError(
            f"{subject} has the unsupported dtype {dtype}. Convert it to numbers, "
            "booleans, strings or a categorical, or drop it."
        )


def column_name(column: Hashable) -> str:
    """The name XGBoost gives a frame's column."""
    return " ".join(map(str, column)) if isinstance(column, tuple) else str(column)


def row_slice(partition: Any, start: int, stop: int) -> Any:
    return partition.iloc[start:stop] if hasattr(partition, "iloc") else partition[start:stop]


def is_view_of(block: Block, table: pd.DataFrame | np.ndarray) -> bool:
    if isinstance(table, pd.DataFrame):
        if table.dtypes.iloc[0] != np.float32:
            return False
        table = table.iloc[:, 0].to_numpy()
    return np.may_share_memory(block.values, table)


@dataclass(frozen=True)
class Converter:
    """Converts the partitions of one field of a data set."""

    field: str
    columns: tuple[Hashable, ...] | None = None
    """A frame's columns, in the order its metadata gives. Partitions are read by these names."""
    missing: float = np.nan
    enable_categorical: bool = True

    def table(self, partition: Any, where: str) -> pd.DataFrame | np.ndarray:
        """The partition as a frame or a 2-d array."""
        if isinstance(partition, pd.Series):
            return partition.to_frame()
        if isinstance(partition, pd.DataFrame):
            return self._select(partition, where)
        if isinstance(partition, pd.api.extensions.ExtensionArray):
            return pd.DataFrame({0: partition})
        if isinstance(partition, np.ndarray):
            array = partition if np.ma.isMaskedArray(partition) else np.asarray(partition)
            return array[:, None] if array.ndim == 1 else array
        raise DataError(
            f"{where} of {self.field} is a {type(partition).__name__}, which is not supported. "
            "Use NumPy arrays or pandas frames."
        )

    def convert(self, table: pd.DataFrame | np.ndarray, where: str) -> Block:
        """The block may be a view of the table."""
        with np.errstate(over="ignore"):  # An overflow is reported as an infinite value.
            if isinstance(table, pd.DataFrame):
                block = self._from_frame(table, where)
            elif table.dtype.kind in "biuf":
                block = Block(self._blank_missing(_float32(table)))
            else:
                block = self._from_objects(table, where)
        self._check_values(block.values, where)
        return block

    def _select(self, frame: pd.DataFrame, where: str) -> pd.DataFrame:
        if self.columns is None or tuple(frame.columns) == self.columns:
            return frame
        if absent := [column for column in self.columns if column not in frame.columns]:
            raise DataError(
                f"{where} of {self.field} lacks the column {absent[0]!r}, which the frame's "
                "metadata lists. Give every partition the same columns."
            )
        return frame[list(self.columns)]

    def _from_objects(self, array: np.ndarray, where: str) -> Block:
        # `frame.values` gives object arrays when dtypes are mixed or nullable.
        block = self._from_frame(pd.DataFrame(array), where)
        if block.labels:
            raise DataError(
                f"{self._subject(min(block.labels), where)} holds text. "
                "Pass a Dask DataFrame, whose text columns are read as categories."
            )
        return block

    def _from_frame(self, frame: pd.DataFrame, where: str) -> Block:
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes)):
            return Block(self._blank_missing(frame.to_numpy(np.float32)))
        values = np.empty(frame.shape, np.float32, order="F")
        labels = {}
        for position, (_, column) in enumerate(frame.items()):
            if self._holds_categories(column, self._subject(position, where)):
                codes, used = pd.factorize(column)
                values[:, position] = np.where(codes < 0, np.nan, codes)
                labels[position] = label_texts(used)
            else:
                numbers = column.to_numpy(np.float32, na_value=np.nan)
                values[:, position] = self._blank_missing(numbers)
        return Block(values, labels)

    def _holds_categories(self, column: pd.Series, subject: str) -> bool:
        check_dtype(column.dtype, subject)
        if is_numeric(column.dtype):
            return False
        if types.is_object_dtype(column.dtype):
            content = types.infer_dtype(column.dropna())
            if content in _NUMERIC_OBJECTS:
                return False
            if content != "string":
                raise DataError(
                    f"{subject} holds Python objects ({content}). "
                    "Convert it to numbers or to strings, or drop it."
                )
        if self.field != FEATURES:
            raise DataError(f"{subject} holds text or categories. Encode it as numbers.")
        if not self.enable_categorical:
            raise DataError(
                f"{subject} holds text or categories, but enable_categorical is False. "
                "Set it to True, or encode the column as numbers."
            )
        return True

    def _blank_missing(self, values: np.ndarray) -> np.ndarray:
        if np.isnan(self.missing):
            return values
        return np.where(values == np.float32(self.missing), np.float32(np.nan), values)

    def _check_values(self, values: np.ndarray, where: str) -> None:
        if self.field == FEATURES:
            bad = np.isinf(values)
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
            raise DataError(f"{self._subject(int(bad.any(axis=0).argmax()), where)} has {problem}.")

    def _subject(self, position: int, where: str) -> str:
        if self.columns is not None:
            return f"Column {self.columns[position]!r} of {self.field} ({where})"
        if self.field == FEATURES:
            return f"Column {position} of {self.field} ({where})"
        return f"{self.field} ({where})"


def label_texts(labels: Iterable[Any]) -> list[str]:
    return [label if type(label) is str else label_text(label) for label in list(labels)]


def _float32(array: np.ndarray) -> np.ndarray:
    return np.ma.filled(array.astype(np.float32, copy=False), np.nan)
