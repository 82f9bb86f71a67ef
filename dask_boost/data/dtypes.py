"""Which of pandas' dtypes hold numbers, which hold categories, and how a category is spelled."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
from pandas.api import types

from dask_boost.data import sparse
from dask_boost.errors import DataError


def label_texts(labels: Iterable[Any]) -> list[str]:
    """One spelling for a category, whether a partition holds it as 3, 3.0 or "3"."""
    return [
        label if type(label) is str else str(int(label) if is_whole_number(label) else label)
        for label in list(labels)
    ]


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
    others = is_categorical(dtype) or types.is_object_dtype(dtype)
    if not (is_numeric(dtype) or (others and not sparse.is_sparse_dtype(dtype))):
        raise DataError(
            f"{subject} has the unsupported dtype {dtype}. Convert it to numbers, "
            "booleans, strings or a categorical, or drop it."
        )
