"""The columns that a model is trained on, and how the model stores a record of them."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from pandas.api import types

from dask_boost._blocks.block import Values, as_indices
from dask_boost._blocks.column_set import ColumnSet
from dask_boost.errors import DataError

CATEGORICAL = "c"
"""XGBoost's feature type for a categorical column."""
RECORD_ATTRIBUTE = "dask_boost"
"""The Booster attribute in which ``Schema.record_on`` stores its JSON."""
RECORD_VERSION = 1


@dataclass(frozen=True)
class Categories:
    """The category names of one column, in the order of their codes."""

    names: tuple[str, ...]
    integer: bool = False
    """Whether the names spell integers. If so, they are sorted and given to XGBoost as such."""

    @classmethod
    def declared(cls, categories: pd.Index) -> Categories:
        """Return the categories that a categorical dtype declares, in its order."""
        integer = len(categories) > 0 and all(map(is_whole_number, categories))
        return cls(tuple(dict.fromkeys(to_category_names(categories))), integer)

    @classmethod
    def from_column(cls, column: pd.Series, names_by_block: Sequence[list[str]]) -> Categories:
        """Return the categories of one partition's column.

        They are those that its dtype declares, or else the names that its blocks hold, sorted.
        """
        if isinstance(column.dtype, pd.CategoricalDtype):
            return cls.declared(column.cat.categories)
        return cls(tuple(sorted(set().union(*names_by_block))))

    @classmethod
    def union(cls, parts: Sequence[Categories]) -> Categories:
        """Combine the categories that several partitions have for one column.

        If all that have any agree, their order is kept. Otherwise the names are sorted. Neither
        result depends on the partitioning.
        """
        distinct = list({part for part in parts if part.names})
        if len(distinct) <= 1:
            return (distinct or parts)[0]
        integer = all(part.integer for part in distinct)
        category_names = set().union(*(part.names for part in distinct))
        return cls(
            tuple(sorted(category_names, key=int) if integer else sorted(category_names)), integer
        )

    def recode(self, codes: np.ndarray, category_names: list[str]) -> np.ndarray:
        """Convert indices into ``category_names`` to our codes. Unknown names become NaN."""
        table = np.array(
            [*(self._codes.get(name, np.nan) for name in category_names), np.nan], "f4"
        )
        return table[as_indices(codes)]

    def as_pandas(self, codes: np.ndarray) -> pd.Categorical:
        """Convert float codes, with NaN for missing, to a pandas ``Categorical``."""
        return pd.Categorical.from_codes(as_indices(codes), dtype=self._dtype)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.names)}

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        if self.integer:
            return pd.CategoricalDtype([int(name) for name in self.names])
        # XGBoost refuses a categorical column with no categories.
        return pd.CategoricalDtype(pd.Index(self.names or ("",), dtype=object))


@dataclass(frozen=True)
class Schema:
    """Describes the columns of a model or a data set: names, types, categories and zeros."""

    width: int
    names: tuple[str, ...] | None = None
    types: tuple[str, ...] | None = None
    """XGBoost's ``feature_types``."""
    categories: dict[int, Categories] = field(default_factory=dict)
    """The categories of each column whose category names are known, by position."""
    missing_zeros: ColumnSet | None = None
    """The columns in which zero counts as missing, or None for a model with no record of that."""

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Schema:
        """Read the schema of a model, whether dask_boost or plain XGBoost trained it."""
        names, types, record = booster.feature_names, booster.feature_types, _read_record(booster)
        runs = record.get("missing_zeros")
        return cls(
            booster.num_features(),
            tuple(names) if names else None,
            tuple(types) if types else None,
            _read_categories(booster, record),
            None if runs is None else ColumnSet(tuple(itertools.chain(*runs))),
        )

    def record_on(self, booster: xgboost.Booster) -> None:
        """Store ``missing_zeros`` and the categories in an attribute of the model.

        XGBoost keeps category names too, but version 3.2 garbles those that are not ASCII.
        """
        record = {
            "version": RECORD_VERSION,
            "missing_zeros": None if self.missing_zeros is None else self.missing_zeros.runs,
            "categories": [
                {"column": position, "labels": column.names, "integer": column.integer}
                for position, column in self.categories.items()
            ],
        }
        booster.set_attr(**{RECORD_ATTRIBUTE: json.dumps(record)})

    def continued_on(self, data: Schema) -> Schema:
        """Return this model's schema for further training on ``data``.

        Names, types and categories that the model lacks are taken from the data.
        """
        positions = self.positions_in(data.names, data.width) or range(self.width)
        types = self.types or (data.types and tuple(data.types[p] for p in positions))
        categories = self.categories or {
            ours: data.categories[positions[ours]]
            for ours in self.categorical_positions
            if positions[ours] in data.categories
        }
        return Schema(self.width, self.names or data.names, types, categories, self.missing_zeros)

    @property
    def categorical_positions(self) -> list[int]:
        return [position for position, kind in enumerate(self.types or ()) if kind == CATEGORICAL]

    def describe(self, position: int) -> str:
        """Return how an error message refers to a column: by name if it has one."""
        return f"Column {self.names[position]!r}" if self.names else f"Column {position}"

    def positions_in(self, names: Sequence[str] | None, width: int) -> list[int] | None:
        """Return the position of each of our columns in a table, or None if they are the same.

        Columns are matched by name if both sides have names, and otherwise by position. Raises
        ``DataError`` if they cannot be matched.
        """
        if names is None or self.names is None:
            if width != self.width:
                raise DataError(
                    f"The data has {width} columns, but the model has {self.width} features. "
                    "Pass the columns it is trained on, in the same order."
                )
            return None
        if tuple(names) == self.names:
            return None
        found = {name: position for position, name in enumerate(names)}
        if absent := [name for name in self.names if name not in found]:
            raise DataError(
                f"The data lacks {len(absent)} of the columns the model is trained on: "
                f"{', '.join(map(repr, absent[:10]))}. Add or rename them, or predict by "
                "position with validate_features=False."
            )
        return [found[name] for name in self.names]

    def for_xgboost(self, values: Values) -> dict[str, Any]:
        """Return the ``DMatrix`` keyword arguments that pass encoded rows to XGBoost.

        Dense rows with category names are passed as a frame, so that the model keeps the names.
        """
        data, with_names = values, [p for p in self.categorical_positions if p in self.categories]
        if isinstance(values, np.ndarray) and (
            with_names or (self.names and _is_faster_as_frame(values))
        ):
            data = frame = pd.DataFrame(values, copy=False)
            for position in with_names:
                frame[position] = self.categories[position].as_pandas(values[:, position])
        return {
            "data": data,
            "feature_names": self.names and list(self.names),
            "feature_types": self.types and list(self.types),
        }


def _is_faster_as_frame(values: np.ndarray) -> bool:
    """Return whether an array is column-major, and long enough to be worth wrapping in a frame.

    XGBoost bins long columns a sixth faster from a frame. Short ones do not repay making it.
    """
    return len(values) >= 2**14 and values.strides[0] == values.itemsize


def _read_record(booster: xgboost.Booster) -> dict[str, Any]:
    """Return what ``Schema.record_on`` stored on a model, or an empty dict."""
    record = json.loads(booster.attr(RECORD_ATTRIBUTE) or "{}")
    if record.get("version", 0) > RECORD_VERSION:
        raise DataError("The model was written by a newer dask_boost. Upgrade to read it.")
    return record


def _read_categories(booster: xgboost.Booster, record: dict[str, Any]) -> dict[int, Categories]:
    """Return a model's categories by position: from our record, or else from XGBoost's own."""
    if record.get("categories"):
        return {
            column["column"]: Categories(tuple(column["labels"]), column["integer"])
            for column in record["categories"]
        }
    if CATEGORICAL not in (booster.feature_types or ()):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    if stored.empty():
        return {}
    return {
        position: Categories.declared(pd.Index(names.to_pylist()))
        for position, (_, names) in enumerate(stored.to_arrow())
        if names is not None
    }


def to_category_names(values: Iterable[Any]) -> list[str]:
    """Convert categories to their names, with one spelling for 3, 3.0 and "3".

    Different partitions may hold the same category in any of those forms.
    """
    return [
        value if type(value) is str else str(int(value) if is_whole_number(value) else value)
        for value in list(values)
    ]


def is_whole_number(value: Any) -> bool:
    """Return whether ``value`` is an integer, or a float with no fractional part."""
    return types.is_integer(value) or (types.is_float(value) and float(value).is_integer())
