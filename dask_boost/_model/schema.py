"""The columns that a model is trained on, and how the model stores a record of them."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import xgboost
from packaging.version import Version
from pandas.api import types

from dask_boost._blocks.block import Kind, Values, as_indices
from dask_boost._blocks.column_set import ColumnSet
from dask_boost.errors import DataError

CATEGORICAL = "c"
"""XGBoost's feature type for a categorical column."""
RECORD_ATTRIBUTE = "dask_boost"
"""The Booster attribute in which ``Schema.record_on`` stores its JSON."""
RECORD_VERSION = 2
"""Version 2 adds dates, durations and renamed columns. A model with none stays at version 1."""
_TIMES: tuple[Kind, ...] = ("dates", "durations")
_UNSAVABLE = ("uint16", "uint32", "uint64") if Version(xgboost.__version__) < Version("3.4") else ()
"""XGBoost cannot read back a model whose categories have one of these types."""
_FORBIDDEN = str.maketrans({"[": "(", "]": ")", "<": "_lt_"})
_WHOLE_NUMBER, _FLAG = re.compile("0|-?[1-9][0-9]*"), re.compile("False|True")
_DAY, _TIME = re.compile(r"\d{4}-\d\d-\d\d"), re.compile(r"\d{4}-\d\d-\d\d( 00:00:00)?")
_REDUNDANT_ENDING = re.compile(r"(\.0+| 00:00:00)$")


class LabelValues(NamedTuple):
    """What a column that is not categorical must be like, to be taken for a model's labels."""

    kind: Kind
    pattern: re.Pattern[str]
    """What the name of each of its values must match."""
    codes_only: frozenset[str] = frozenset()
    """The numbers that are a category's code, but the label of none."""
    may_be_codes: bool = False
    """Whether some number is the code of one category, and the label of another."""

    def objection(self, names: Sequence[str], dtype: Any) -> str | None:
        """Return why a column with these distinct values is not taken for labels, if it is not."""
        if odd := [n for n in names if n in self.codes_only or not self.pattern.fullmatch(n)]:
            return f"{odd[0]} is none of their labels"
        if self.may_be_codes and names and dtype in (np.int8, np.int16):
            return f"its dtype, {dtype}, is that of .cat.codes"
        return None


@dataclass(frozen=True)
class Categories:
    """The category names of one column, in the order of their codes."""

    names: tuple[str, ...]
    integer: bool = False
    """Whether the names spell integers. If so, they are sorted and given to XGBoost as such."""
    dtype: str = "int64"
    """The type of those integers. XGBoost refuses a frame whose categories have another."""

    @classmethod
    def declared(cls, categories: pd.Index) -> Categories:
        """Return the categories that a categorical dtype declares, in its order."""
        integer = len(categories) > 0 and all(map(is_whole_number, categories))
        names = tuple(dict.fromkeys(to_category_names(categories)))
        dtype = getattr(categories.dtype, "numpy_dtype", categories.dtype)
        return cls(names, integer, dtype.name if dtype.kind in "iu" else cls.dtype)

    @classmethod
    def of_column(cls, dtype: Any, names: Sequence[str]) -> Categories:
        """Return the categories that a column's dtype declares, or else its names, sorted."""
        if isinstance(dtype, pd.CategoricalDtype):
            return cls.declared(dtype.categories)
        labels = getattr(getattr(dtype, "pyarrow_dtype", None), "value_type", pa.null())
        if pa.types.is_integer(labels):
            return cls(tuple(sorted(names, key=int)), True, str(labels))
        return cls(tuple(sorted(set(names))))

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
        names = set().union(*(part.names for part in distinct))
        dtypes = {part.dtype for part in distinct}
        dtype = dtypes.pop() if len(dtypes) == 1 else cls.dtype
        return cls(tuple(sorted(names, key=int) if integer else sorted(names)), integer, dtype)

    @cached_property
    def as_values(self) -> LabelValues | None:
        """How a column of plain values can hold these labels, or None if it cannot."""
        if not self.names:
            return None
        if all(map(_FLAG.fullmatch, self.names)):
            return LabelValues("numbers", _FLAG)
        if all(map(_DAY.fullmatch, self.names)):
            return LabelValues("dates", _TIME)
        if not all(map(_WHOLE_NUMBER.fullmatch, self.names)):
            return None
        codes = tuple(map(str, range(len(self.names))))
        may_be_codes = self.names != codes and not set(codes).isdisjoint(self.names)
        return LabelValues(
            "numbers", _WHOLE_NUMBER, frozenset(codes) - set(self.names), may_be_codes
        )

    def recode(self, codes: np.ndarray, category_names: list[str]) -> np.ndarray:
        """Convert indices into ``category_names`` to our codes. Unknown names become NaN."""
        found = (self._codes.get(name, self._other_spelling(name)) for name in category_names)
        return np.array([*found, np.nan], "f4")[as_indices(codes)]

    def _other_spelling(self, name: str) -> float:
        """Return the code of a label that another reader spells 3.0, true, or with a midnight."""
        if name in self._codes or self.as_values is None:
            return np.nan
        return self._codes.get(_REDUNDANT_ENDING.sub("", name).capitalize(), np.nan)

    def as_pandas(self, codes: np.ndarray) -> pd.Categorical:
        """Convert float codes, with NaN for missing, to a pandas ``Categorical``."""
        return pd.Categorical.from_codes(as_indices(codes), dtype=self._dtype)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.names)}

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        if self.integer:
            dtype = "int64" if self.dtype in _UNSAVABLE else self.dtype
            return pd.CategoricalDtype(pd.Index(list(map(int, self.names)), dtype))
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
    times: dict[int, Kind] = field(default_factory=dict)
    """The columns that are dates or durations in seconds, by position."""

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Schema:
        """Read the schema of a model, whether dask_boost or plain XGBoost trained it."""
        names, types, record = booster.feature_names, booster.feature_types, _read_record(booster)
        runs = record.get("missing_zeros")
        originals = {allowed: name for name, allowed in record.get("renamed", {}).items()}
        return cls(
            booster.num_features(),
            tuple(originals.get(name, name) for name in names) if names else None,
            tuple(types) if types else None,
            _read_categories(booster, record),
            None if runs is None else ColumnSet(tuple(itertools.chain(*runs))),
            {position: kind for kind in _TIMES for position in record.get(kind, ())},
        )

    def record_on(self, booster: xgboost.Booster) -> None:
        """Store in an attribute of the model what XGBoost does not know of its columns.

        XGBoost keeps category names too, but version 3.2 garbles those that are not ASCII.
        """
        record: dict[str, Any] = {
            "version": RECORD_VERSION if self.times or self.renamed else 1,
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
        return replace(self, names=self.names or data.names, types=types, categories=categories)

    @property
    def categorical_positions(self) -> list[int]:
        return [position for position, kind in enumerate(self.types or ()) if kind == CATEGORICAL]

    @cached_property
    def renamed(self) -> dict[str, str]:
        """XGBoost's name for each column whose own it forbids."""
        taken, renamed = set(self.names or ()), {}
        for name in self.names or ():
            if (allowed := name.translate(_FORBIDDEN)) != name:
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
            "feature_names": self.feature_names,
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
            column["column"]: Categories(
                tuple(column["labels"]), column["integer"], column.get("dtype", Categories.dtype)
            )
            for column in record["categories"]
        }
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
