"""Reads one column of a pandas frame: as numbers, seconds, categories or lists of numbers.

Text is read as categories here. Whether it spells values can be decided only from all partitions,
which ``ColumnKinds`` does.
"""

from __future__ import annotations

import datetime
import re
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from dask_boost._blocks import sparse, text
from dask_boost._blocks.block import Kind, rounded
from dask_boost._model.categories import to_category_names
from dask_boost.errors import DataError

_NUMERIC_OBJECTS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}
"""The results of pandas' ``infer_dtype`` for which an object column is read as numbers."""
_SPELT_BY_STR = str, Real, np.bool_, datetime.date, datetime.timedelta
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_UNUSUAL_TEXT = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.string_view())
_LIST_PUNCTUATION = re.compile(r"np\.[a-z]+\d*\(|[,)]")
_LIST_ITEM = re.compile(rf"{text.NUMBER}|nan|None", re.ASCII)


class Column(NamedTuple):
    """A column's values as float32, with NaN for missing."""

    values: np.ndarray
    names: list[str] | None = None
    """The names of its categories, if it has any. The values are then indices into these."""
    kind: Kind = "numbers"
    exact: np.ndarray | None = None
    """Its dates, if float32 has rounded them."""


def read_column(column: pd.Series, subject: str) -> Column:
    """Read a column of single values. ``subject`` names it in errors."""
    dtype = column.dtype
    check_dtype(dtype, subject)
    content = types.infer_dtype(column.dropna()) if types.is_object_dtype(dtype) else None
    if is_numeric(dtype) or content in _NUMERIC_OBJECTS:
        return Column(column.to_numpy(np.float32, na_value=np.nan))
    if is_categorical(dtype) or is_text(dtype) or content == "string":
        return read_categories(column)
    if content == "bytes":
        return read_categories(column.str.decode("utf-8", "backslashreplace"))
    if _is_list(dtype) and column.isna().all():
        return Column(np.full(len(column), np.nan, np.float32))
    if _is_list(dtype) or (content and _starts_with_list(column)):
        raise DataError(
            f"{subject} holds lists, where single values are needed. Lists become features only "
            "in a DataFrame, and a model must be given them where it was trained on them."
        )
    if content in ("date", "datetime", "datetime64"):
        return _read_times(pd.to_datetime(column, utc=True))
    if content in ("timedelta", "timedelta64"):
        return _read_times(pd.to_timedelta(column))
    if content in (None, "time"):
        return _read_times(column.dt.start_time if isinstance(dtype, pd.PeriodDtype) else column)
    if all(isinstance(value, _SPELT_BY_STR) for value in column.dropna()):
        # Such as text among numbers, which Dask too would make all text.
        texts = column.map(lambda value: to_category_names([value])[0], na_action="ignore")
        return read_categories(texts)
    raise DataError(
        f"{subject} holds Python objects ({content}). Convert it to numbers or to strings, or "
        "drop it."
    )


def read_categories(column: pd.Series) -> Column:
    """Read a column's distinct values as categories, whatever they are."""
    codes, used = pd.factorize(column)
    return Column(np.where(codes < 0, np.nan, codes).astype(np.float32), to_category_names(used))


def _read_times(column: pd.Series) -> Column:
    """Read dates as seconds since 1970 in UTC, and durations and times of day as seconds."""
    array = pa.array(column, from_pandas=True)
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    ticks = array.cast(f"int{array.type.bit_width}").to_numpy(zero_copy_only=False)
    kind: Kind = "dates" if pa.types.is_timestamp(array.type) else "durations"
    return from_float64(ticks / text.TICKS_A_SECOND[array.type.unit], kind)


def from_float64(numbers: np.ndarray, kind: Kind) -> Column:
    """Return a column of values in float64, which keeps any dates exactly."""
    values, exact = rounded(numbers)
    return Column(values, None, kind, exact if kind == "dates" else None)


def usual_dtype(dtype: Any) -> Any:
    """Return the dtype to read a column as, which differs for Arrow types that pandas trips over.

    Those are text as bytes or views, and dictionaries with unsigned indices, which Polars writes.
    """
    if not isinstance(dtype, pd.ArrowDtype):
        return dtype
    arrow = dtype.pyarrow_dtype
    if pa.types.is_dictionary(arrow):
        labels = usual_dtype(pd.ArrowDtype(arrow.value_type)).pyarrow_dtype
        is_usual = pa.types.is_signed_integer(arrow.index_type) and labels == arrow.value_type
        return dtype if is_usual else pd.ArrowDtype(pa.dictionary(pa.int32(), labels))
    return pd.ArrowDtype(pa.large_string()) if arrow in _UNUSUAL_TEXT else dtype


def with_usual_dtypes(frame: pd.DataFrame, subject: str) -> pd.DataFrame:
    """Return a frame whose columns have their ``usual_dtype``. ``subject`` names it in errors."""
    for position, dtype in enumerate(frame.dtypes):
        usual = usual_dtype(dtype)
        if usual is not dtype:
            try:
                column = pa.array(frame.iloc[:, position]).cast(usual.pyarrow_dtype)
            except pa.ArrowInvalid:
                raise DataError(
                    f"Column {frame.columns[position]!r} of {subject} holds bytes that are not "
                    "UTF-8 text. Decode it, or drop it."
                ) from None
            frame = frame.copy(deep=False)
            frame.isetitem(position, pd.arrays.ArrowExtensionArray(column))
    return frame


def list_length(column: pd.Series, subject: str) -> int | None:
    """Return the length of a column's lists, 0 if it holds other values, or None if it has none.

    Text counts as lists only if all of it spells equally long lists of numbers, as Dask writes
    them. Real lists that are anything else raise ``DataError``.
    """
    present = column.dropna()
    if not len(present):
        return None
    is_real = _is_list(column.dtype) or _starts_with_list(present)
    is_spelt = isinstance(present.iloc[0], str) and present.iloc[0].startswith("[")
    if not (is_real or is_spelt):
        return 0
    try:
        return _as_rows(present, subject).shape[1]
    except DataError:
        if is_real:
            raise
        return 0


def read_lists(column: pd.Series, length: int, subject: str) -> np.ndarray:
    """Read a column of lists as ``length`` columns of float32. A missing list is all NaN."""
    values, is_present = np.full((len(column), length), np.nan, np.float32), column.notna()
    if is_present.any():
        rows = _as_rows(column[is_present], subject)
        if rows.shape[1] != length:
            raise unequal_lists(subject, length, rows.shape[1])
        values[is_present.to_numpy()] = rows
    return values


def _as_rows(column: pd.Series, subject: str) -> np.ndarray:
    """Convert lists, of which none is missing, to a 2-d array."""
    try:
        is_spelt = isinstance(column.iloc[0], str)
        lists = pa.array(list(map(_parse_list, column)) if is_spelt else column, from_pandas=True)
        if not (isinstance(lists.type, _LISTS) and _is_list(pd.ArrowDtype(lists.type))):
            raise TypeError(lists.type)
    except (TypeError, ValueError):
        raise DataError(
            f"{subject} must hold a list of numbers in each row, and holds something else. "
            "Convert it, or drop it."
        ) from None
    lengths = pc.list_value_length(lists).to_numpy()
    if lengths.min() != lengths.max() or not lengths.max():
        raise unequal_lists(subject, lengths.min(), lengths.max())
    items = pc.list_flatten(lists).cast(pa.float64(), safe=False)
    return items.to_numpy(zero_copy_only=False).reshape(len(column), -1)


def _parse_list(spelt: str) -> list[float]:
    """Return the numbers in the ``str`` of a list or of a NumPy array, or raise ``ValueError``."""
    if not (isinstance(spelt, str) and spelt.startswith("[") and spelt.endswith("]")):
        raise ValueError(spelt)
    items = _LIST_PUNCTUATION.sub(" ", spelt[1:-1]).split()
    if not all(map(_LIST_ITEM.fullmatch, items)):
        raise ValueError(spelt)
    return [np.nan if item == "None" else float(item) for item in items]


def unequal_lists(subject: str, one: int, other: int) -> DataError:
    """Return the error for lists of these two lengths, or for lists that are all empty."""
    found = f"lists of {one} and of {other} numbers" if one != other else "only empty lists"
    return DataError(
        f"{subject} has {found}. Each position becomes a feature, so pad the lists to one length, "
        "or drop the column."
    )


def _starts_with_list(column: pd.Series) -> bool:
    return isinstance(column.dropna().iloc[0], list | tuple | np.ndarray)


def _arrow_type(dtype: Any) -> pa.DataType:
    """Return the type behind an ``ArrowDtype``, and for any other dtype one that nothing reads."""
    return dtype.pyarrow_dtype if isinstance(dtype, pd.ArrowDtype) else pa.struct([])


def is_categorical(dtype: Any) -> bool:
    """Return whether a dtype declares categories, as pandas' and Arrow's dictionaries do."""
    return isinstance(dtype, pd.CategoricalDtype) or pa.types.is_dictionary(_arrow_type(dtype))


def is_text(dtype: Any) -> bool:
    """Return whether a dtype is one of those for strings. The object dtype is not."""
    return types.is_string_dtype(dtype) and not (
        types.is_object_dtype(dtype) or is_categorical(dtype)
    )


def is_numeric(dtype: Any) -> bool:
    """Return whether a dtype is read as numbers: real, boolean, or Arrow's all-null type."""
    if is_categorical(dtype):
        return False
    return (
        pa.types.is_null(_arrow_type(dtype))
        or types.is_bool_dtype(dtype)
        or (types.is_numeric_dtype(dtype) and not types.is_complex_dtype(dtype))
    )


def _is_time(dtype: Any) -> bool:
    arrow = _arrow_type(dtype)
    return dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype) or pa.types.is_time(arrow)


def _is_list(dtype: Any) -> bool:
    arrow = _arrow_type(dtype)
    return isinstance(arrow, _LISTS) and is_numeric(pd.ArrowDtype(arrow.value_type))


def may_hold_lists(dtype: Any) -> bool:
    """Return whether only a column's values can tell if it holds lists, or how long they are."""
    return _is_list(dtype) or types.is_object_dtype(dtype) or is_text(dtype)


def check_dtype(dtype: Any, subject: str) -> None:
    """Raise ``DataError`` for a dtype that no values could make usable."""
    others = is_categorical(dtype) or _is_time(dtype) or may_hold_lists(dtype)
    if not (is_numeric(dtype) or (others and not sparse.is_sparse_dtype(dtype))):
        raise DataError(
            f"{subject} has the unsupported dtype {dtype}. Convert it to numbers, booleans, "
            "dates, strings or a categorical, or drop it."
        )
