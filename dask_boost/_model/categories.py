"""The categories of one column, and how the values in a table are matched to them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from dask_boost import _xgboost_version
from dask_boost._blocks import text
from dask_boost._blocks.block import Kind, as_indices

_UNSAVABLE = () if _xgboost_version.SAVES_UNSIGNED_CATEGORIES else ("uint16", "uint32", "uint64")
"""XGBoost cannot read back a model whose categories have one of these types."""
_INTEGER = re.compile("0|-?[1-9][0-9]*")
_KINDS: tuple[Kind, ...] = ("numbers", "dates", "durations")


class LabelValues(NamedTuple):
    """What a column that is not categorical must be like, to be taken for a model's labels."""

    kind: Kind
    forms: frozenset[str] = frozenset()
    """The forms that the names of its values may have, if not any of that kind."""
    codes_only: frozenset[str] = frozenset()
    """The numbers that are a category's code, but the label of none."""
    may_be_codes: bool = False
    """Whether some number is the code of one category, and the label of another."""

    def objection(self, names: Sequence[str], dtype: Any) -> str | None:
        """Return why a column with these distinct values is not taken for labels, if it is not."""
        for name in names:
            if name in self.codes_only or (self.forms and text.form_of(name) not in self.forms):
                return f"{name} is none of their labels"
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

    def followed_by(self, other: Categories) -> Categories:
        """Return these categories, and after them those that only ``other`` has."""
        is_new = np.isnan(self.codes_of(other.names))
        new = tuple(np.array(other.names, object)[is_new])
        if not new:
            return self
        longer = replace(self, names=self.names + new)
        if not (self.integer and all(map(_INTEGER.fullmatch, new))):
            return Categories(longer.names)
        return longer if longer._fit_in(self.dtype) else replace(longer, dtype=Categories.dtype)

    @cached_property
    def as_values(self) -> LabelValues | None:
        """How a column of plain values can hold these labels, or None if it cannot."""
        if self._kind != "numbers":
            return self._kind and LabelValues(self._kind)
        forms = frozenset(map(text.form_of, self.names))
        if forms == {"flag"}:
            return LabelValues("numbers", forms)
        codes = range(len(self.names))
        labels_of_codes = [self._codes_by_value.get(code) for code in codes]
        return LabelValues(
            "numbers",
            forms if forms == {"whole"} else frozenset(),
            frozenset(str(code) for code in codes if labels_of_codes[code] is None),
            any(labels_of_codes[code] not in (None, code) for code in codes),
        )

    def codes_of(self, names: Sequence[str]) -> np.ndarray:
        """Return the code of each name, or NaN if it is no category's.

        If the labels are values, other spellings count too: 3.0 for 3, or a day for its midnight.
        Raises ``NotSpelt`` for a date whose spelling leaves it open which one it is.
        """
        codes = np.array([self.codes.get(name, np.nan) for name in names], np.float32)
        if np.isnan(codes).any() and self._kind:
            others = [name for name in names if name not in self.codes]
            odd_dates = text.by_form(others).get("other_date") if self._kind == "dates" else None
            if odd_dates:
                raise text.NotSpelt(odd_dates[0])
            values = text.label_values(others, self._kind)
            codes[np.isnan(codes)] = [self._codes_by_value.get(value, np.nan) for value in values]
        return codes

    def code_of(self, name: str) -> float:
        """Do as ``codes_of`` for one name."""
        return self.codes[name] if name in self.codes else float(self.codes_of([name])[0])

    def recode(
        self, codes: np.ndarray, category_names: list[str]
    ) -> tuple[np.ndarray, dict[str, int]]:
        """Convert indices into ``category_names`` to our codes. Unknown names become NaN.

        Also returns how often each of those occurs.
        """
        ours, indices, unknown = self.codes_of(category_names), as_indices(codes), {}
        if np.isnan(ours).any():
            counts = np.bincount(indices + 1, minlength=len(ours) + 1)[1:] * np.isnan(ours)
            unknown = {category_names[i]: int(counts[i]) for i in np.flatnonzero(counts).tolist()}
        return np.append(ours, np.float32(np.nan))[indices], unknown

    def as_pandas(self, codes: np.ndarray) -> pd.Categorical:
        """Convert float codes, with NaN for missing, to a pandas ``Categorical``."""
        return pd.Categorical.from_codes(as_indices(codes), dtype=self._dtype)

    @cached_property
    def codes(self) -> dict[str, int]:
        """The code of each name."""
        return {name: code for code, name in enumerate(self.names)}

    @cached_property
    def _first_kind(self) -> Kind | None:
        first = self.names[:1]
        return next((k for k in _KINDS if first and None not in text.label_values(first, k)), None)

    @cached_property
    def _codes_by_value(self) -> dict[int | float | None, int]:
        values = text.label_values(self.names, self._first_kind) if self._first_kind else []
        return {value: code for code, value in enumerate(values) if value is not None}

    @property
    def _kind(self) -> Kind | None:
        """What the labels are, if each spells a value of its own."""
        return self._first_kind if len(self._codes_by_value) == len(self.names) else None

    def _fit_in(self, dtype: str) -> bool:
        limits = np.iinfo(dtype)
        return all(limits.min <= int(name) <= limits.max for name in self.names)

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        # XGBoost takes no integers beyond int64, so it is given those as text.
        if self.integer and self._fit_in("int64"):
            dtype = "int64" if self.dtype in _UNSAVABLE else self.dtype
            return pd.CategoricalDtype(pd.Index(list(map(int, self.names)), dtype))
        # XGBoost refuses a categorical column with no categories.
        return pd.CategoricalDtype(pd.Index(self.names or ("",), dtype=object))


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
