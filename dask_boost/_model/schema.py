"""The columns a model is trained on, and the record of them that it carries."""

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
RECORD_ATTRIBUTE = "dask_boost"
RECORD_VERSION = 1


@dataclass(frozen=True)
class Categories:
    """A column's labels, in the order of their codes."""

    names: tuple[str, ...]
    integer: bool = False
    """The labels spell integers: they sort as such, and the model stores them as such."""

    @classmethod
    def declared(cls, categories: pd.Index) -> Categories:
        integer = len(categories) > 0 and all(map(is_whole_number, categories))
        return cls(tuple(dict.fromkeys(category_texts(categories))), integer)

    @classmethod
    def from_column(cls, column: pd.Series, blocks: Sequence[list[str]]) -> Categories:
        """A partition's categories: those its dtype declares, or else those its blocks hold."""
        if isinstance(column.dtype, pd.CategoricalDtype):
            return cls.declared(column.cat.categories)
        return cls(tuple(sorted(set().union(*blocks))))

    @classmethod
    def union(cls, parts: Sequence[Categories]) -> Categories:
        """The order that all agree on, or else sorted: neither depends on the partitioning."""
        distinct = list({part for part in parts if part.names})
        if len(distinct) <= 1:
            return (distinct or parts)[0]
        integer = all(part.integer for part in distinct)
        labels = set().union(*(part.names for part in distinct))
        return cls(tuple(sorted(labels, key=int) if integer else sorted(labels)), integer)

    def recode(self, codes: np.ndarray, labels: list[str]) -> np.ndarray:
        """Turn positions in ``labels`` into our codes. A label we lack becomes missing."""
        table = np.array([*(self._codes.get(label, np.nan) for label in labels), np.nan], "f4")
        return table[as_indices(codes)]

    def as_pandas(self, codes: np.ndarray) -> pd.Categorical:
        return pd.Categorical.from_codes(as_indices(codes), dtype=self._dtype)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.names)}

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        if self.integer:
            return pd.CategoricalDtype([int(label) for label in self.names])
        # XGBoost refuses a categorical column with no categories.
        return pd.CategoricalDtype(pd.Index(self.names or ("",), dtype=object))


@dataclass(frozen=True)
class Schema:
    width: int
    names: tuple[str, ...] | None = None
    types: tuple[str, ...] | None = None
    categories: dict[int, Categories] = field(default_factory=dict)
    missing_zeros: ColumnSet | None = None
    """The columns in which zero counts as missing. None, for a model with no record of that."""

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Schema:
        names, types, record = booster.feature_names, booster.feature_types, _record(booster)
        runs = record.get("missing_zeros")
        return cls(
            booster.num_features(),
            tuple(names) if names else None,
            tuple(types) if types else None,
            _categories(booster, record),
            None if runs is None else ColumnSet(tuple(itertools.chain(*runs))),
        )

    def record_on(self, booster: xgboost.Booster) -> None:
        """The labels go in too, because XGBoost 3.2 garbles non-ASCII ones in its own copy."""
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
        """A model's columns for further training. The data fills in what the model lacks."""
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
        return f"Column {self.names[position]!r}" if self.names else f"Column {position}"

    def positions_in(self, names: Sequence[str] | None, width: int) -> list[int] | None:
        """Where our columns are among another table's, or None if they are in place."""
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
        """Arguments that hand encoded rows to XGBoost, with the labels its model should keep."""
        data, labelled = values, [p for p in self.categorical_positions if p in self.categories]
        if isinstance(values, np.ndarray) and (labelled or (self.names and _is_by_column(values))):
            data = frame = pd.DataFrame(values, copy=False)
            for position in labelled:
                frame[position] = self.categories[position].as_pandas(values[:, position])
        return {
            "data": data,
            "feature_names": self.names and list(self.names),
            "feature_types": self.types and list(self.types),
        }


def _is_by_column(values: np.ndarray) -> bool:
    """XGBoost bins long columns a sixth faster from a frame. Short ones do not repay making it."""
    return len(values) >= 2**14 and values.strides[0] == values.itemsize


def _record(booster: xgboost.Booster) -> dict[str, Any]:
    record = json.loads(booster.attr(RECORD_ATTRIBUTE) or "{}")
    if record.get("version", 0) > RECORD_VERSION:
        raise DataError("The model was written by a newer dask_boost. Upgrade to read it.")
    return record


def _categories(booster: xgboost.Booster, record: dict[str, Any]) -> dict[int, Categories]:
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
        position: Categories.declared(pd.Index(labels.to_pylist()))
        for position, (_, labels) in enumerate(stored.to_arrow())
        if labels is not None
    }


def category_texts(labels: Iterable[Any]) -> list[str]:
    """One spelling for a category, whether a partition holds it as 3, 3.0 or "3"."""
    return [
        label if type(label) is str else str(int(label) if is_whole_number(label) else label)
        for label in list(labels)
    ]


def is_whole_number(label: Any) -> bool:
    return types.is_integer(label) or (types.is_float(label) and float(label).is_integer())
