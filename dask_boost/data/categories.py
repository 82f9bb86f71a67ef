"""What partitions know about their categorical columns, and how that is unified."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dask_boost.data.arrays import as_indices
from dask_boost.data.convert import Table
from dask_boost.data.dtypes import is_whole_number, label_texts


@dataclass(frozen=True)
class Categories:
    """A column's labels, in the order of their codes."""

    labels: tuple[str, ...]
    integer: bool = False
    """The labels spell integers: they sort as such, and the model stores them as such."""

    @classmethod
    def declared(cls, categories: pd.Index) -> Categories:
        integer = len(categories) > 0 and all(map(is_whole_number, categories))
        return cls(tuple(dict.fromkeys(label_texts(categories))), integer)

    @classmethod
    def of(cls, column: pd.Series, blocks: Sequence[list[str]]) -> Categories:
        """A partition's categories: those its dtype declares, or else those its blocks hold."""
        if isinstance(column.dtype, pd.CategoricalDtype):
            return cls.declared(column.cat.categories)
        return cls(tuple(sorted(set().union(*blocks))))

    @classmethod
    def union(cls, parts: Sequence[Categories]) -> Categories:
        """The order that all agree on, or else sorted: neither depends on the partitioning."""
        distinct = list({part for part in parts if part.labels})
        if len(distinct) <= 1:
            return (distinct or parts)[0]
        integer = all(part.integer for part in distinct)
        labels = set().union(*(part.labels for part in distinct))
        return cls(tuple(sorted(labels, key=int) if integer else sorted(labels)), integer)

    def recode(self, codes: np.ndarray, labels: list[str]) -> np.ndarray:
        """Turn positions in ``labels`` into our codes. A label we lack becomes missing."""
        table = np.array([*(self._codes.get(label, np.nan) for label in labels), np.nan], "f4")
        return table[as_indices(codes)]

    def as_pandas(self, codes: np.ndarray) -> pd.Categorical:
        return pd.Categorical.from_codes(as_indices(codes), dtype=self._dtype)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        if self.integer:
            return pd.CategoricalDtype([int(label) for label in self.labels])
        # XGBoost refuses a categorical column with no categories.
        return pd.CategoricalDtype(pd.Index(self.labels or ("",), dtype=object))


@dataclass(frozen=True)
class ColumnKinds:
    """Which of a frame's columns held categories, and which held numbers, in some partitions."""

    categories: dict[int, Categories]
    numeric: frozenset[int]

    @classmethod
    def of(cls, table: Table, blocks: Sequence[tuple[dict, np.ndarray]]) -> ColumnKinds:
        """``blocks`` gives each block's labels, and the columns in which it has any value."""
        if not isinstance(table, pd.DataFrame):
            return cls({}, frozenset())
        found: dict[int, list[list[str]]] = {}
        numeric: set[int] = set()
        for labels, filled in blocks:
            numeric |= set(filled.tolist()) - labels.keys()
            for position, used in labels.items():
                found.setdefault(position, []).append(used)
        categories = {p: Categories.of(table.iloc[:, p], used) for p, used in found.items()}
        return cls(categories, frozenset(numeric))

    @classmethod
    def union(cls, parts: Sequence[ColumnKinds]) -> ColumnKinds:
        positions = sorted(set().union(*(part.categories for part in parts)))
        return cls(
            {
                p: Categories.union([part.categories[p] for part in parts if p in part.categories])
                for p in positions
            },
            frozenset().union(*(part.numeric for part in parts)),
        )
