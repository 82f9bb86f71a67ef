"""Decides what each column of a frame is, from what all of its partitions held.

``survey`` notes what each block holds, and ``ColumnKinds.decide`` is the one place that decides.
The model's ``Schema`` records the result, and an ``Encoder`` applies it. A block keeps text as
categories, so a worker need not know the decision when it loads a partition.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_boost._blocks import text
from dask_boost._blocks.block import FEATURES, Block, Kind
from dask_boost._input import columns
from dask_boost._input.convert import Converter, Table
from dask_boost._input.moments import Moments
from dask_boost._input.source import Field
from dask_boost._model.categories import Categories
from dask_boost.errors import DataError, warn

_NEARLY_ALL, _LEAST_IDS = 0.9, 100
_ID_NAME = re.compile(r"(^|[\W_])(id|Id|ID)$|[a-z]I[dD]$")
_AS_NUMBERS = "numbers", "convert it with `to_numeric`, after removing any units or separators"
_AS_DATES = "dates or times", "convert it with `to_datetime` and their `format`"
_AS_LISTS = "lists", "give them one length, and set `dataframe.convert-string` to False"
_LOOKALIKES = {"date": _AS_DATES, "other_date": _AS_DATES, "duration": _AS_DATES, "list": _AS_LISTS}
"""What text of a form looks like, and how to have it read as that. The default is numbers."""


@dataclass(frozen=True)
class Contents:
    """What some partitions held in one column, other than plain numbers."""

    label: Hashable
    categories: Categories | None = None
    """The distinct texts, or the categories that the dtype declares."""
    is_declared: bool = False
    is_sample: bool = False
    """Whether some block holds values in place of its text, so that only some texts are known."""
    times: frozenset[Kind] = frozenset()
    """The kinds of time that partitions held as such, and not as text."""
    moments: Moments = field(default_factory=Moments)
    """A sample of the dates that blocks hold as values."""
    values: int = 0
    distinct: int = 0
    """The sum over the blocks of how many of those values are distinct, if they may be ids."""

    @classmethod
    def union(cls, parts: Sequence[Contents]) -> Contents:
        named = [part.categories for part in parts if part.categories]
        categories = Categories.union(named) if named else None
        is_sample = any(part.is_sample for part in parts)
        moments = [part.moments for part in parts]
        if categories and is_sample:
            moments.append(Moments(text.parse_or_nan(categories.names, "dates")))
            categories = _sample_of(categories.names)
        return cls(
            parts[0].label,
            categories,
            any(part.is_declared for part in parts),
            is_sample,
            frozenset[Kind]().union(*(part.times for part in parts)),
            Moments.union(moments),
            sum(part.values for part in parts),
            sum(part.distinct for part in parts),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.categories.names if self.categories else ()

    @property
    def has_empty_text(self) -> bool:
        return not self.is_declared and self.names[:1] == ("",)

    @cached_property
    def labels(self) -> Categories:
        """The categories for a model. Empty text is none, as only some CSV readers keep it."""
        assert self.categories is not None
        return Categories(self.names[1:]) if self.has_empty_text else self.categories

    def kind(self, has_numbers: bool) -> Kind | None:
        """Return what the column is read as, or None for categories."""
        typed = sorted(self.times | frozenset[Kind](["numbers"] if has_numbers else []))
        if not typed:
            if not self.categories:
                return "numbers"
            return None if self.is_declared else text.plain_kind(self.names)
        agrees = not self.names or (not self.is_declared and text.spell(self.names, typed[0]))
        if len(typed) == 1 and agrees:
            return typed[0]
        one, other = typed[:2] if agrees else ("text or categories", typed[0])
        raise DataError(
            f"Column {self.label!r} holds {one} in some partitions and {other} in others. Give it "
            "one dtype, with `astype`."
        )

    def check_is_words(self) -> None:
        """Raise if the text, which is to be read as categories, looks too much like values."""
        groups = text.by_form(() if self.is_declared else self.names)
        words = groups.pop("word", []) + groups.pop("flag", [])
        if sum(map(len, groups.values())) <= min(len(words), text.MOST_CATEGORIES_LIKE_VALUES):
            return
        # The cause is in the forms that cannot be read, if there are any.
        unreadable = groups.keys() & {"code", "list", "other_date", "quantity"}
        form = min(unreadable or groups)
        kind, conversion = _LOOKALIKES.get(form, _AS_NUMBERS)
        apart = f" (beside other text, such as {min(words)!r})" if words else ""
        raise DataError(
            f"Column {self.label!r} holds text that looks like {kind}, such as "
            f"{min(groups[form])!r}{apart}, and cannot be read as those without a guess. If it "
            f"holds {kind}, {conversion}. If it holds categories, say so with "
            "`astype('category')`, or on the command line with --categorical."
        )

    def is_like_ids(self, is_categorical: bool) -> bool:
        """Whether nearly every row has another value, and those are not quantities in text."""
        distinct = min(self.distinct, len(self.names)) if self.names else self.distinct
        may_be_ids = is_categorical or not self.categories
        return may_be_ids and distinct >= max(_LEAST_IDS, _NEARLY_ALL * self.values)

    def origin(self) -> int | None:
        """Return the second that this column of dates must count from, if not from 1970."""
        return Moments.union([self.moments, Moments(text.parse(self.names, "dates"))]).origin()


def _sample_of(names: Iterable[str]) -> Categories:
    return Categories(tuple(sorted(text.sample(names))))


class Decision(NamedTuple):
    """What the columns are that are not plain numbers, by position."""

    categories: dict[int, Categories]
    times: dict[int, Kind]
    origins: dict[int, int]
    """The second that each column of dates counts from, if 1970 would lose it bins."""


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
        contents = dict(self.contents)
        for position, found in self.contents.items():
            if found.categories and not found.is_sample:
                categories = replace(found.categories, names=tuple(shared(position, found.names)))
                contents[position] = replace(found, categories=categories)
        return replace(self, contents=contents)

    def decide(self, said_to_be_categorical: Set[int]) -> Decision:
        """Return what each column is. The user's ``feature_types`` overrule what text spells."""
        kinds, labels = dict(self._spelt), self.labels
        for position in labels.keys() & (said_to_be_categorical - self.numeric):
            kinds[position] = None
        origins = {p: self.contents[p].origin() for p, kind in kinds.items() if kind == "dates"}
        return Decision(
            {position: labels[position] for position, kind in kinds.items() if kind is None},
            {position: kind for position, kind in kinds.items() if kind and kind != "numbers"},
            {position: origin for position, origin in origins.items() if origin},
        )

    def check_for_a_new_model(
        self, decision: Decision, said_to_be_categorical: Set[int], positions: Iterable[int]
    ) -> None:
        """Raise if some text at these positions would be misread as categories, and warn of ids."""
        contents = {p: self.contents[p] for p in sorted(self.contents.keys() & positions)}
        for position, found in contents.items():
            if position in decision.categories and position not in said_to_be_categorical:
                found.check_is_words()
        for position, found in contents.items():
            if found.is_like_ids(position in decision.categories):
                warn(
                    f"Column {found.label!r} has another value in nearly every row, as an id has. "
                    "A model can learn nothing from that which holds for new rows. Drop the column."
                )

    def with_lists_as_found(self, features: Field) -> tuple[Field, bool]:
        """Return the features with their lists spread out, and whether the blocks agree with that.

        They do not if a partition had no list to tell the length by, or text looked like lists in
        only some partitions.
        """
        lengths: dict[int, list[int]] = {}
        for column, length in sorted(self.list_lengths):
            lengths.setdefault(column, []).append(length)
        mixed = [column for column in lengths if len(lengths[column]) > 1]
        for column in mixed:
            if not columns.is_text(features.dtypes[column]):
                assert features.converter.columns is not None
                subject = f"Column {features.converter.columns[column]!r} of {FEATURES}"
                one, other = (max(1, length) for length in lengths[column][-2:])
                raise columns.unequal_lists(subject, one, other)
        agreed = {column: lengths[column][0] for column in lengths if column not in mixed}
        spread = replace(features, converter=features.converter.with_lists(agreed))
        spread = spread.keeping_text(mixed)
        spread.check_columns()
        return spread, self.layouts <= {tuple(spread.converter.lists.items())}

    def are_unbiased(self, features: Field) -> bool:
        """Whether reading the features for no particular model would have found the same."""
        converter = features.converter
        for position, found in self.contents.items():
            column = converter.origins[position]
            is_named = found.is_declared or columns.is_text(features.dtypes[column])
            took_values_for_labels = column in converter.labelled and not is_named
            if took_values_for_labels or any(name.startswith("[") for name in found.names):
                return False
        return True

    @property
    def labels(self) -> dict[int, Categories]:
        """The categories that each column has if it is read as such."""
        return {p: found.labels for p, found in self.contents.items() if found.categories}

    @property
    def has_empty_text(self) -> bool:
        """Whether some values that the blocks hold are missing to a model."""
        return any(found.has_empty_text for found in self.contents.values())

    @property
    def held_as_values(self) -> set[int]:
        """The positions at which some block has numbers or times, and no names."""
        parsed = (p for p, found in self.contents.items() if found.is_sample or found.times)
        return {*self.numeric, *parsed}

    @property
    def partly_text(self) -> dict[int, Kind]:
        """The kind of each position that only some blocks hold as text."""
        positions = self.held_as_values
        return {p: kind for p, kind in self._spelt.items() if kind and p in positions}

    @cached_property
    def _spelt(self) -> dict[int, Kind | None]:
        """What each of ``contents`` plainly is, with None for categories."""
        return {p: found.kind(p in self.numeric) for p, found in self.contents.items()}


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

    for position, names in block.category_names.items():
        origin = converter.origins[position]
        label, is_declared = table.columns[origin], columns.is_categorical(dtypes[origin])
        keeps_names = is_declared or origin in converter.categorical or block.is_sparse
        are_many = len(set(names) - text.BLANKS) > text.MOST_CATEGORIES_LIKE_VALUES
        spelt = text.plain_kind(names) if are_many and not keeps_names else None
        if spelt:
            plain[position] = spelt
            contents[position] = Contents(label, _sample_of(names), is_sample=True)
        else:
            categories = Categories.of_column(dtypes[origin], names)
            values = int(np.count_nonzero(~np.isnan(block.column(position))))
            contents[position] = Contents(
                label, categories, is_declared, values=values, distinct=len(names)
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
    for position, kind in block.times.items():
        seconds = block.exact_column(position)
        if not np.isnan(seconds).all():
            label = table.columns[converter.origins[position]]
            contents.setdefault(position, Contents(label, times=frozenset([kind])))
            if kind == "dates":
                contents[position] = replace(contents[position], moments=Moments.sample(seconds))
    return block, ColumnKinds(contents, numeric)


def survey_partition(converter: Converter, table: Table, lengths: Mapping[int, int]) -> ColumnKinds:
    """Return what only a whole partition shows: the ``lengths`` of its lists, and its numeric ids.

    An id is known by its name, because other numbers that never repeat may well be amounts.
    """
    contents = {}
    for origin, label in enumerate(converter.columns or ()):
        if not _ID_NAME.search(str(label)):
            continue
        column = table.iloc[:, origin]
        if columns.is_numeric(column.dtype):
            counts = {"values": int(column.count()), "distinct": column.nunique()}
            contents[converter.origins.index(origin)] = Contents(label, **counts)
    layout = tuple(converter.lists.items())
    return ColumnKinds(contents, frozenset(), frozenset(lengths.items()), frozenset([layout]))
