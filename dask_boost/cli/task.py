"""Tells from the target whether it holds classes or quantities."""

from __future__ import annotations

import dask
import dask.dataframe as dd
import pandas as pd
from click import ClickException
from pandas.api import types

_MOST_NUMBERED_CLASSES = 20


def inferred(target: dd.Series, objective: str | None) -> tuple[str, str]:
    """The task, and the reason for it."""
    if objective:
        is_classes = objective.startswith(("binary:", "multi:"))
        return "classification" if is_classes else "regression", f"the objective is {objective}"
    name = repr(target.name)
    found = dask.compute(*map(dask.delayed(_distinct), target.to_delayed()))
    values = _distinct(pd.concat(found))
    kind, is_few = types.infer_dtype(values), len(values) <= _MOST_NUMBERED_CLASSES
    if kind == "boolean":
        return "classification", f"{name} is true or false"
    if kind == "string":
        if not is_few and pd.to_numeric(values, errors="coerce").notna().all():
            raise ClickException(
                f"{name} holds numbers as text. Store it as numbers, or if they are classes, give "
                "--task classification."
            )
        return "classification", f"{name} holds text"
    is_number = kind in ("integer", "floating", "mixed-integer-float", "decimal")
    if is_number and is_few and all(float(value).is_integer() for value in values):
        return "classification", f"{name} holds only {len(values)} whole numbers"
    return "regression", f"{name} holds quantities"


def _distinct(column: pd.Series) -> pd.Series:
    values = column.dropna().drop_duplicates().iloc[: _MOST_NUMBERED_CLASSES + 1]
    return pd.Series(values.tolist(), dtype=object)
