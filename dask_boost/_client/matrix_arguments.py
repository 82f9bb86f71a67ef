"""Checks the arguments of the matrices and of their methods."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from dask_boost._blocks.block import FEATURES
from dask_boost._input.convert import column_name
from dask_boost._input.keep import keep_field
from dask_boost._input.source import Collection, Field, check_equal_rows, check_one_per_column
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost.errors import DataError

Workers = str | int | Iterable[str | int]
_STORAGES = ("auto", "memory", "disk")
_FEATURE_TYPES = ("c", "q", "i", "int", "float")


def table_of(
    features: Field, types: tuple[str, ...] | None, keep: Any, **others: Collection | None
) -> Table:
    """Return the unread table of these arguments, or raise if their lengths are known to differ."""
    fields = {FEATURES: features} | {
        name: Field.from_collection(name, given)
        for name, given in others.items()
        if given is not None
    }
    lengths = {name: field.partition_rows for name, field in fields.items()}
    check_equal_rows({name: sum(rows) for name, rows in lengths.items() if rows})
    return Table(fields, types, None if keep is None else keep_field(keep))


def column_numbers(view: View, given: Sequence[Hashable]) -> tuple[int, ...]:
    """Return the number in the user's table of each of some of a view's columns."""
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(f"columns is {given!r}. Give a list of columns.")
    source = view.dataset.source
    available, names = view.columns or range(source.width), source.column_names
    by_name = {names[number]: number for number in available} if names else {}
    numbers = []
    for column in given:
        is_number = isinstance(column, int | np.integer) and not isinstance(column, bool)
        if column_name(column) in by_name:
            numbers.append(by_name[column_name(column)])
        elif not names and is_number and 0 <= column < len(available):  # type: ignore[operator]
            numbers.append(available[column])  # type: ignore[call-overload]
        else:
            choices = f"names such as {next(iter(by_name))!r}" if names else "numbers from 0"
            raise DataError(
                f"columns has {column!r}, which is none of the matrix's {len(available):,} "
                f"features. They go by {choices}."
            )
    if not numbers or len(set(numbers)) < len(numbers):
        raise DataError("columns must have at least one column, and none twice.")
    return tuple(numbers)


def described_columns(view: View, names: Any, types: Any) -> dict[str, Any]:
    """Return a view's ``feature_names`` and ``feature_types``, where its parent has any."""
    dataset = view.dataset
    found = {
        "feature_names": dataset.source.column_names if names is not None else None,
        "feature_types": dataset.table.feature_types if types is not None else None,
    }
    return {
        attribute: values and [values[column] for column in view.columns or ()]
        for attribute, values in found.items()
    }


def check_storage(storage: str) -> None:
    if storage not in _STORAGES:
        raise ValueError(f"storage is {storage!r}. Choose one of {_STORAGES}.")


def checked_names(given: Sequence[str], width: int) -> tuple[str, ...]:
    """Return the given feature names, after checking them."""
    names = tuple(map(str, given))
    check_one_per_column("feature_names", names, width)
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"feature_names has {name!r} {count} times. Make the names unique.")
    return names


def checked_types(given: Sequence[str] | None, width: int) -> tuple[str, ...] | None:
    """Return the given feature types, checked and one for each column, or None."""
    # XGBoost's idiom for continued training passes the model's categories, which we apply anyway.
    if given is None or hasattr(given, "to_arrow"):
        return None
    types = (given,) * width if isinstance(given, str) else tuple(given)
    check_one_per_column("feature_types", types, width)
    unknown = set(types) - set(_FEATURE_TYPES)
    if unknown:
        raise DataError(f"feature_types has {unknown.pop()!r}. Choose from {_FEATURE_TYPES}.")
    return types


def checked_workers(given: Workers | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    workers = (given,) if isinstance(given, str | int) else tuple(given)
    if not workers:
        raise ValueError("workers is empty. Name at least one, or leave it unset for all.")
    return tuple(map(str, workers))
