"""The columns that a model is trained on, and how the model stores a record of them."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xgboost

from dask_boost._blocks import text
from dask_boost._blocks.block import Kind, Values
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._model.categories import Categories
from dask_boost.errors import DataError

CATEGORICAL = "c"
"""XGBoost's feature type for a categorical column."""
RECORD_ATTRIBUTE = "dask_boost"
"""The Booster attribute in which ``Schema.record_on`` stores its JSON."""
RECORD_VERSION = 3
"""Version 2 adds dates, durations and renamed columns, and 3 adds ``missing`` and the origins of
dates. A model has the lowest version that holds its record, so that earlier releases open it."""
_TIMES: tuple[Kind, ...] = ("dates", "durations")
_FORBIDDEN = str.maketrans({"[": "(", "]": ")", "<": "_lt_"})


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
    times: dict[int, Kind] = field(default_factory=dict)
    """The columns that are dates or durations in seconds, by position."""
    origins: dict[int, int] = field(default_factory=dict)
    """The second that each column of dates counts from, by position, if that is not 1970."""
    missing: float | None = None
    """The value that stands for missing, if there is one besides NaN and zero."""

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Schema:
        """Read the schema of a model, whether dask_boost or plain XGBoost trained it."""
        names = booster.feature_names
        types = booster.feature_types
        record = _read_record(booster.attributes())
        runs = record.get("missing_zeros")
        originals = {allowed: name for name, allowed in record.get("renamed", {}).items()}
        return cls(
            booster.num_features(),
            tuple(originals.get(name, name) for name in names) if names else None,
            tuple(types) if types else None,
            _read_categories(booster, record),
            None if runs is None else ColumnSet(tuple(itertools.chain(*runs))),
            _times_in(record),
            dict(record.get("origins", ())),
            float(record["missing"]) if "missing" in record else None,
        )

    def as_recorded(self, attributes: Mapping[str, str]) -> Schema:
        """Return these columns, read as they were for the model that has these attributes."""
        record = _read_record(attributes)
        categories, types = _categories_in(record), self.types and list(self.types)
        if max([*categories, *_times_in(record)], default=0) >= self.width:
            return self  # The record is of other data, which the checkpoint goes on to report.
        for position in categories if types else ():
            types[position] = CATEGORICAL  # type: ignore[index]
        return replace(
            self,
            types=tuple(types) if types else None,
            categories=categories,
            missing_zeros=self.missing_zeros
            and self.missing_zeros - ColumnSet.from_positions(categories),
            times=_times_in(record),
            origins=dict(record.get("origins", ())),
        )

    def record_on(self, booster: xgboost.Booster) -> None:
        """Store in an attribute of the model what XGBoost does not know of its columns.

        XGBoost keeps category names too, but version 3.2 garbles those that are not ASCII.
        """
        record: dict[str, Any] = {
            "version": 2 if self.times or self.renamed else 1,
            "missing_zeros": None if self.missing_zeros is None else self.missing_zeros.runs,
            "categories": [
                {"column": position, "labels": column.names, "integer": column.integer}
                | ({"dtype": column.dtype} if column.integer else {})
                for position, column in self.categories.items()
            ],
        }
        record |= {"renamed": self.renamed} if self.renamed else {}
        for position, kind in sorted(self.times.items()):
            record.setdefault(kind, []).append(position)
        if self.origins:
            record |= {"version": RECORD_VERSION, "origins": sorted(self.origins.items())}
        missing = self.missing
        if missing:  # Zero is in `missing_zeros`, and JSON has no infinity.
            record |= {
                "version": RECORD_VERSION,
                "missing": missing if math.isfinite(missing) else str(missing),
            }
        booster.set_attr(**{RECORD_ATTRIBUTE: json.dumps(record)})

    def select(self, positions: Sequence[int]) -> Schema:
        """Return the schema of only these columns, in this order."""

        def renumbered(by_position: Mapping[int, Any]) -> dict[int, Any]:
            return {
                new: by_position[old] for new, old in enumerate(positions) if old in by_position
            }

        zeros = self.missing_zeros
        return replace(
            self,
            width=len(positions),
            names=self.names and tuple(self.names[position] for position in positions),
            types=self.types and tuple(self.types[position] for position in positions),
            categories=renumbered(self.categories),
            missing_zeros=zeros
            and ColumnSet.from_positions(np.flatnonzero(zeros.holds(positions))),
            times=renumbered(self.times),
            origins=renumbered(self.origins),
        )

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
        return replace(self, names=self.names or data.names, types=types, categories=categories)

    def with_new_categories(self, data: Schema, labels: Mapping[int, Categories]) -> Schema:
        """Return this with the categories added that only the ``labels`` of ``data`` have."""
        positions = self.positions_in(data.names, data.width) or range(self.width)
        categories = dict(self.categories)
        for position, known in self.categories.items():
            found = labels.get(positions[position])
            if found:
                try:
                    categories[position] = known.followed_by(found)
                except text.NotSpelt as error:
                    raise self.ambiguous_date(position, error.text) from None
        return replace(self, categories=categories)

    def ambiguous_date(self, position: int, spelling: str) -> DataError:
        """Return the error for a text that may be any of a column's categories, which are dates."""
        return DataError(
            f"{self.describe(position)} has the text {spelling!r}, and the model's categories are "
            "dates there. Convert it with `to_datetime`."
        )

    def trained_with_missing(self, missing: float) -> Schema:
        """Return this for a model that learns from rows in which a value stands for missing."""
        if math.isnan(missing) or missing == self.missing:
            return self
        if self.missing is not None:
            raise DataError(
                f"The matrix has missing={missing:g}, and xgb_model or ref has "
                f"missing={self.missing:g}. Replace the matrix's gaps by that value, or by NaN."
            )
        if missing:
            return replace(self, missing=missing)
        zeros = ColumnSet.first(self.width) - ColumnSet.from_positions(self.categories)
        return replace(self, missing_zeros=zeros)

    def missing_or(self, given: float | None) -> float:
        """Return the value to read as missing in rows to predict: a given one, or the model's."""
        return (self.missing or math.nan) if given is None or math.isnan(given) else given

    @property
    def categorical_positions(self) -> list[int]:
        return [position for position, kind in enumerate(self.types or ()) if kind == CATEGORICAL]

    @cached_property
    def renamed(self) -> dict[str, str]:
        """XGBoost's name for each column whose own it forbids."""
        taken, renamed = set(self.names or ()), {}
        for name in self.names or ():
            allowed = name.translate(_FORBIDDEN)
            if allowed != name:
                while allowed in taken:
                    allowed += "_"
                taken.add(allowed)
                renamed[name] = allowed
        return renamed

    @property
    def feature_names(self) -> list[str] | None:
        """The names as XGBoost is given them."""
        return [self.renamed.get(name, name) for name in self.names] if self.names else None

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
        absent = [name for name in self.names if name not in found]
        if absent:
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
        if isinstance(values, np.ndarray) and with_names:
            data = frame = pd.DataFrame(values, copy=False)
            for position in with_names:
                frame[position] = self.categories[position].as_pandas(values[:, position])
        return {
            "data": data,
            "feature_names": self.feature_names,
            "feature_types": self.types and list(self.types),
        }


def _read_record(attributes: Mapping[str, str | None]) -> dict[str, Any]:
    """Return what ``Schema.record_on`` stored in a model's attributes, or an empty dict."""
    record = json.loads(attributes.get(RECORD_ATTRIBUTE) or "{}")
    if record.get("version", 0) > RECORD_VERSION:
        raise DataError("The model was written by a newer dask_boost. Upgrade to read it.")
    return record


def _times_in(record: dict[str, Any]) -> dict[int, Kind]:
    return {position: kind for kind in _TIMES for position in record.get(kind, ())}


def _categories_in(record: dict[str, Any]) -> dict[int, Categories]:
    return {
        column["column"]: Categories(
            tuple(column["labels"]), column["integer"], column.get("dtype", Categories.dtype)
        )
        for column in record.get("categories", ())
    }


def _read_categories(booster: xgboost.Booster, record: dict[str, Any]) -> dict[int, Categories]:
    """Return a model's categories by position: from our record, or else from XGBoost's own."""
    recorded = _categories_in(record)
    if recorded:
        return recorded
    if CATEGORICAL not in (booster.feature_types or ()):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    if stored.empty():
        return {}
    return {
        position: Categories.declared(pd.Index(names.to_pandas()))
        for position, (_, names) in enumerate(stored.to_arrow())
        if names is not None
    }
