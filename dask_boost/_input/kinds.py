"""Decides what each column of a frame is, from what all of its partitions held.

A block keeps text as categories, so a worker need not know the decision when it loads a partition.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from dask_boost._blocks import text
from dask_boost._blocks.block import Block, Kind
from dask_boost._input import columns
from dask_boost._input.convert import Converter, Table
from dask_boost._model.schema import Categories
from dask_boost.errors import DataError

_MOST_PLAIN_NAMES = 100
"""A block with more distinct texts than this, which plainly spell values, keeps only the values."""
_NEARLY_ALL, _LEAST_IDS = 0.9, 100
_ID_NAME = re.compile(r"(^|[\W_])(id|Id|ID)$|[a-z]I[dD]$")
_LIKE_A_NUMBER = re.compile(rf" *({text.NUMBER}|[-+]?[$€£]?\d[\d.,']* ?%?) *")
_LIKE_A_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?")
_LIKE_A_LIST = re.compile(r"[\[(][-+\d\s.,e]+,[-+\d\s.,e]+,[-+\d\s.,e]+[\])]|\[[-+\d\s.e]+\]")
_LEAST_STEPS = 100
"""Dates are worth a warning if float32 has fewer values than this between the first and last."""


@dataclass(frozen=True)
class Contents:
    """What some partitions held in one column, other than plain numbers."""

    label: Hashable
    categories: Categories | None = None
    """The texts that the blocks have kept, or the categories that the dtype declares."""
    is_declared: bool = False
    parsed: frozenset[Kind] = frozenset()
    """What the texts spelt that the blocks have not kept."""
    times: frozenset[Kind] = frozenset()
    extremes: tuple[float, ...] = ()
    """The first and the last of any dates."""
    values: int = 0
    distinct: int = 0
    """The sum over the blocks of how many of those values are distinct, if they may be ids."""

    @classmethod
    def union(cls, parts: Sequence[Contents]) -> Contents:
        named = [part.categories for part in parts if part.categories]
        extremes = [value for part in parts for value in part.extremes]
        return cls(
            parts[0].label,
            Categories.union(named) if named else None,
            any(part.is_declared for part in parts),
            frozenset[Kind]().union(*(part.parsed for part in parts)),
            frozenset[Kind]().union(*(part.times for part in parts)),
            (min(extremes), max(extremes)) if extremes else (),
            sum(part.values for part in parts),
            sum(part.distinct for part in parts),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.categories.names if self.categories else ()

    def kind(self, has_numbers: bool) -> Kind | None:
        """Return what the column is read as, or None for categories."""
        typed = self.times | frozenset[Kind](["numbers"] if has_numbers else [])
        if not (kinds := sorted(typed | self.parsed)):
            if not self.categories:
                return "numbers"
            return None if self.is_declared else text.plain_kind(self.names)
        agrees = not self.names or (not self.is_declared and text.spell(self.names, kinds[0]))
        if len(kinds) == 1 and agrees:
            return kinds[0]
        if not typed:
            return None
        one, other = kinds[:2] if agrees else ("text or categories", min(typed))
        raise DataError(
            f"Column {self.label!r} holds {one} in some partitions and {other} in others. Give it "
            "one dtype, with `astype`."
        )

    def doubt(self, is_categorical: bool, is_believed: bool) -> str | None:
        """Return a warning if the column may not be read as the user means it."""
        names, column = [name for name in self.names if name not in text.BLANKS], repr(self.label)
        if is_categorical and names and not (self.is_declared or is_believed):
            others = list(itertools.filterfalse(_LIKE_A_NUMBER.fullmatch, names))
            if len(others) <= (1 - _NEARLY_ALL) * len(names):
                return (
                    f"Column {column} is read as {len(names):,} categories, though its text looks "
                    f"like numbers{f', apart from {others[0]!r}' if others else ''}. If they are "
                    "quantities, convert it with `astype(float)` or `to_numeric`. If they are "
                    "codes, say so with `astype('category')`."
                )
            if sum(map(bool, map(_LIKE_A_DATE.fullmatch, names))) >= _NEARLY_ALL * len(names):
                odd = next((name for name in names if not text.spell([name], "dates")), names[0])
                return (
                    f"Column {column} is read as {len(names):,} categories, though its text looks "
                    f"like dates, because {odd!r} is no ISO date. Convert it with `to_datetime`, "
                    "or if they are codes, say so with `astype('category')`."
                )
            if _LIKE_A_LIST.fullmatch(names[len(names) // 2]):
                return (
                    f"Column {column} is read as {len(names):,} categories, because its text does "
                    "not spell whole lists of one length. If Dask has turned lists into text, set "
                    "`dataframe.convert-string` to False. If they are codes, say so with "
                    "`astype('category')`."
                )
        distinct = min(self.distinct, len(self.names)) if self.names else self.distinct
        may_be_ids = is_categorical or not (self.categories or self.parsed)
        if may_be_ids and distinct >= max(_LEAST_IDS, _NEARLY_ALL * self.values):
            return (
                f"Column {column} has another value in nearly every row, as an id has. A model "
                "can learn nothing from that which holds for new rows. Drop the column."
            )
        if self.extremes:
            (first, last), step = self.extremes, np.spacing(np.float32(abs(self.extremes[1])))
            if 0 < last - first < _LEAST_STEPS * step:
                return (
                    f"The dates in column {column} span only {last - first:,.0f} seconds, and "
                    f"XGBoost's float32 rounds them to {step:g} seconds. Subtract a fixed date, "
                    "which makes them durations."
                )
        return None


@dataclass(frozen=True)
class ColumnKinds:
    """What the columns of a frame held in some partitions. Positions count spread lists."""

    contents: dict[int, Contents] = field(default_factory=dict)
    numeric: frozenset[int] = frozenset()
    """The positions that held plain numbers. Other partitions may have given them ``contents``."""
    list_lengths: frozenset[tuple[int, int]] = frozenset()
    """The number of each frame's column that may hold lists, with each ``list_length`` found."""
    layouts: frozenset[tuple[tuple[int, int], ...]] = frozenset()
    """Each ``Converter.lists`` that a partition was converted with."""

    @classmethod
    def union(cls, parts: Sequence[ColumnKinds]) -> ColumnKinds:
        positions = sorted(set[int]().union(*(part.contents for part in parts)))
        return cls(
            {
                p: Contents.union([k.contents[p] for k in parts if p in k.contents])
                for p in positions
            },
            frozenset().union(*(part.numeric for part in parts)),
            frozenset().union(*(part.list_lengths for part in parts)),
            frozenset().union(*(part.layouts for part in parts)),
        )

    def with_names(self, shared: Callable[[int, Sequence[str]], list[str]]) -> ColumnKinds:
        """Return this with each position's names replaced by the equal ones that ``shared`` has."""
        contents = {
            p: replace(own, categories=replace(own.categories, names=tuple(shared(p, own.names))))
            for p, own in self.contents.items()
            if own.categories
        }
        return replace(self, contents=self.contents | contents)

    @cached_property
    def decided(self) -> dict[int, Kind | None]:
        """What each of ``contents`` is read as, with None for categories."""
        return {p: own.kind(p in self.numeric) for p, own in self.contents.items()}

    @property
    def lacks_names(self) -> list[int]:
        """The positions of categories whose names some block has not kept."""
        return [p for p, kind in self.decided.items() if not kind and self.contents[p].parsed]

    @property
    def partly_text(self) -> dict[int, Kind]:
        """The kind of each position that only some blocks hold as text."""
        return {
            p: kind
            for p, own in self.contents.items()
            if (kind := self.decided[p]) and (p in self.numeric or own.parsed or own.times)
        }

    def doubts(self, categorical: Sequence[int], believed: Sequence[int]) -> Iterator[str]:
        """Yield the warnings about all columns. The user has said that ``believed`` are codes."""
        for position, own in self.contents.items():
            if doubt := own.doubt(position in categorical, position in believed):
                yield doubt


def survey(
    converter: Converter, table: Table, block: Block, filled: np.ndarray
) -> tuple[Block, ColumnKinds]:
    """Return what a block of features holds. ``filled`` are the positions that have any value.

    The block comes back with numbers in place of text that plainly spells many different ones,
    because their names would take memory in proportion to the rows.
    """
    if not isinstance(table, pd.DataFrame):
        times = {p: Contents(p, times=frozenset([kind])) for p, kind in block.times.items()}
        return block, ColumnKinds(times)
    dtypes, contents, plain = list(table.dtypes), {}, {}

    def values_at(position: int) -> np.ndarray:
        rows = block.values
        values = rows.data[rows.indices == position] if block.is_sparse else rows[:, position]
        return values[~np.isnan(values)]

    for position, names in block.category_names.items():
        origin = converter.origins[position]
        label, is_declared = table.columns[origin], columns.is_categorical(dtypes[origin])
        keeps_names = is_declared or origin in converter.categorical or block.is_sparse
        if len(names) > _MOST_PLAIN_NAMES and not keeps_names and (kind := text.plain_kind(names)):
            plain[position] = kind
        else:
            categories = Categories.of_column(dtypes[origin], names)
            contents[position] = Contents(
                label, categories, is_declared, values=len(values_at(position)), distinct=len(names)
            )
    numeric = frozenset(filled.tolist()) - block.category_names.keys() - block.times.keys()
    try:
        block = text.parse_columns(block, plain, converter.missing)
    except text.NotSpelt as error:
        label = table.columns[converter.origins[error.position]]
        raise DataError(
            f"Column {label!r} has the value {error.text!r}, which is infinite or too large for "
            "float32. Clip it or make it NaN."
        ) from None
    for position in plain.keys() | block.times.keys():
        if len(values := values_at(position)):
            own = frozenset([kind := plain.get(position) or block.times[position]])
            contents[position] = Contents(
                table.columns[converter.origins[position]],
                parsed=own if position in plain else frozenset(),
                times=frozenset() if position in plain else own,
                extremes=(float(values.min()), float(values.max())) if kind == "dates" else (),
            )
    return block, ColumnKinds(contents, numeric)


def survey_partition(converter: Converter, table: Table, lengths: Mapping[int, int]) -> ColumnKinds:
    """Return what only a whole partition shows: the ``lengths`` of its lists, and its numeric ids.

    An id is known by its name, because other numbers that never repeat may well be amounts.
    """
    contents = {}
    for origin, label in enumerate(converter.columns or ()):
        if _ID_NAME.search(str(label)) and columns.is_numeric(
            (column := table.iloc[:, origin]).dtype
        ):
            counts = {"values": int(column.count()), "distinct": column.nunique()}
            contents[converter.origins.index(origin)] = Contents(label, **counts)
    layout = tuple(converter.lists.items())
    return ColumnKinds(contents, frozenset(), frozenset(lengths.items()), frozenset([layout]))
