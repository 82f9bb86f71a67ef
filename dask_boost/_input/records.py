"""Encodes a few rows value by value, which takes microseconds where pandas takes milliseconds.

This is a shortcut, and decides nothing. It reads only values whose meaning is plain, and gives up
on any other. ``Converter`` and ``Encoder`` then give the result, or say what is wrong.
"""

from __future__ import annotations

import datetime
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd

from dask_boost._blocks import text
from dask_boost._blocks.block import Kind
from dask_boost._model.categories import Categories, to_category_names
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.encoder import Encoder
from dask_boost._model.schema import Schema
from dask_boost._model.unseen import Unseen
from dask_boost.errors import DataError

Record = Mapping[str, Any]
"""One row, with its values by the names of their columns."""
_Unknown = dict[int, Counter[str]]
"""How often each name occurs that is none of a column's categories, by its position."""
_MOST_FRAME_VALUES = 10_000
"""From about here on, reading a frame column by column is quicker."""
_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_WHOLE_FLOAT = 2**24
_PLAIN_NUMBERS = {bool, float, int, np.bool_, np.float32, np.float64, np.int32, np.int64}
_FLOATS = float, np.float32
_RECORDS = dict, Mapping
"""Checking for a dict is far quicker than for any mapping."""
_GAPS = (None, pd.NA, pd.NaT)
_TIME_TYPES = {"dates": datetime.date, "durations": datetime.timedelta}


class _NotPlain(Exception):
    """Some value is for the general way of reading to judge."""


def as_records(rows: Any) -> Sequence[Record] | None:
    """Return a dict or a list of dicts as a list, and None for any other data."""
    if isinstance(rows, _RECORDS):
        return [rows]
    is_list = isinstance(rows, list | tuple) and all(isinstance(row, _RECORDS) for row in rows)
    return rows if is_list else None


def frame_of(records: Sequence[Record], schema: Schema) -> pd.DataFrame:
    """Return records as a frame of the very same values, so that no long id becomes a float."""
    if not records:
        return pd.DataFrame(columns=list(schema.names or range(schema.width)), dtype=float)
    if not schema.names:
        raise DataError(
            "The model's columns have no names to look up in a dict. Pass an array, with the "
            "columns in the order of training."
        )
    frame = pd.DataFrame(list(map(dict, records)), dtype=object)
    # pandas would fill in a key that only some lack, and so hide a misspelt one.
    needed = {*schema.names, *_lists_in(schema.names)} & set(frame.columns)
    for number, record in enumerate(records):
        if not needed <= record.keys():
            raise DataError(
                f"Row {number} lacks the key {min(needed - record.keys())!r}. Give every row all "
                "of the model's columns, with None for a missing value."
            )
    return frame


class RecordEncoder:
    """Gives the rows that a model sees for records, a small frame or an array. Threads share it."""

    def __init__(self, schema: Schema, missing: float) -> None:
        self._schema, self._missing = schema, np.float32(missing)
        self._encoder = Encoder(ColumnMap(schema))
        self._names = schema.names or ()
        self._lists = _lists_in(self._names)
        positions = range(len(self._names))
        self._readers = list(map(self._reader, positions))
        self._is_value = np.array([p not in schema.categories for p in positions], bool)
        self._origins = np.array([schema.origins.get(p, 0) for p in positions], float)
        self._has_labels_like_codes = any(
            known.as_values and known.as_values.may_be_codes for known in schema.categories.values()
        )
        self._knows_its_categories = schema.categories.keys() >= set(schema.categorical_positions)

    def encode(self, rows: Any, unseen: Unseen) -> np.ndarray | None:
        """Return the encoded rows and add them to the tally, or return None to give up."""
        if type(rows) is np.ndarray:
            return self._encode_array(rows)
        records = self._records_in(rows) if type(rows) is pd.DataFrame else as_records(rows)
        if not (records and self._names and self._knows_its_categories):
            return None
        unknown: _Unknown = {}
        try:
            columns = zip(*map(self._in_order, records), strict=True)
            pairs = zip(self._readers, columns, strict=True)
            values = np.array([read(column, unknown) for read, column in pairs], float).T
        except (_NotPlain, KeyError, OverflowError, ValueError):
            return None
        encoded = self._finished(values, self._is_value)
        if encoded is not None:
            unseen.add_rows(len(records))
            for position, counts in unknown.items():
                unseen.add_values(self._schema, position, counts)
        return encoded

    def _encode_array(self, rows: np.ndarray) -> np.ndarray | None:
        fits = rows.ndim == 2 and rows.shape[1] == self._schema.width and not self._schema.origins
        if not (fits and rows.dtype.kind == "f" and 0 < rows.size <= _MOST_FRAME_VALUES):
            return None
        return self._finished(rows.astype(float), True)

    def _finished(self, values: np.ndarray, is_value: np.ndarray | bool) -> np.ndarray | None:
        """Apply the missing values and the origins of dates, and round to float32."""
        if np.count_nonzero(abs(values) > _LARGEST):
            return None
        if not math.isnan(self._missing):
            values[(values.astype(np.float32) == self._missing) & is_value] = np.nan
        if self._schema.origins:
            values -= self._origins
        return self._encoder.without_missing(values.astype(np.float32, order="C"))

    def _records_in(self, frame: pd.DataFrame) -> list[Record] | None:
        count, width = frame.shape
        if count * width > _MOST_FRAME_VALUES:
            return None
        if self._has_labels_like_codes and any(d in (np.int8, np.int16) for d in frame.dtypes):
            return None
        names = frame.columns.tolist()
        rows = [frame.iloc[0].tolist()] if count == 1 else frame.to_numpy(object).tolist()
        are_unique = len(set(names)) == width
        return [dict(zip(names, row, strict=True)) for row in rows] if are_unique else None

    def _in_order(self, record: Record) -> list[Any]:
        for name, features in self._lists.items():
            if name in record:
                items = [None] * len(features) if record[name] is None else record[name]
                if type(items) is not list or features[0] in record or str in map(type, items):
                    raise _NotPlain
                record = {**record, **dict(zip(features, items, strict=True))}
        # A defaultdict would make up a value for a key that it lacks.
        record = record if type(record) is dict else dict(record)
        return list(map(record.__getitem__, self._names))

    def _reader(self, position: int) -> Callable[[Sequence[Any], _Unknown], Sequence[float]]:
        """Return the function that encodes the values of one column."""
        if position in self._schema.categories:
            gaps = text.BLANKS.union(to_category_names([self._missing]))
            return functools.partial(_codes, self._schema.categories[position], position, gaps)
        kind = self._schema.times.get(position)
        return functools.partial(_times, kind) if kind else _numbers


def _lists_in(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns that may hold lists, each with the features that it gives."""
    known = set(names)
    columns = (name.removesuffix("_0") for name in names if name.endswith("_0"))
    return {
        column: list(
            itertools.takewhile(known.__contains__, (f"{column}_{i}" for i in itertools.count()))
        )
        for column in columns
        if column not in known
    }


def _gap(value: Any) -> float:
    """Return NaN for any form of a missing value, and give up on anything else."""
    if any(value is gap for gap in _GAPS) or (isinstance(value, _FLOATS) and value != value):
        return np.nan
    raise _NotPlain


def _numbers(values: Sequence[Any], unknown: _Unknown) -> Sequence[float]:
    are_plain = _PLAIN_NUMBERS.issuperset(map(type, values))
    return values if are_plain else list(map(_number, values))


def _number(value: Any) -> float:
    if type(value) is str:
        return text.parse_one(value, "numbers")
    is_number = type(value) in _PLAIN_NUMBERS or isinstance(value, np.integer)
    return value if is_number else _gap(value)


def _times(kind: Kind, values: Sequence[Any], unknown: _Unknown) -> Sequence[float]:
    return [text.parse_one(v, kind) if type(v) is str else _seconds(v, kind) for v in values]


def _seconds(value: Any, kind: Kind) -> float:
    is_time = isinstance(value, _TIME_TYPES[kind]) and value is not pd.NaT
    return text.seconds_of(value, kind) if is_time else _gap(value)


def _codes(
    categories: Categories, position: int, gaps: Set[str], values: Sequence[Any], unknown: _Unknown
) -> Sequence[float]:
    try:
        return list(map(categories.codes.__getitem__, values))
    except (KeyError, TypeError):
        names = [_name(value, categories) for value in values]
    codes = [np.nan if name is None else categories.code_of(name) for name in names]
    for name, code in zip(names, codes, strict=True):
        if math.isnan(code) and name is not None and name not in gaps:
            unknown.setdefault(position, Counter())[name] += 1
    return codes


def _name(value: Any, categories: Categories) -> str | None:
    """Return the name of the category that a value stands for, or None if it is missing."""
    if type(value) is str:
        return value
    if type(value) not in _PLAIN_NUMBERS or value != value:
        _gap(value)
        return None
    (name,), labels = to_category_names([value]), categories.as_values
    may_be_rounded = isinstance(value, _FLOATS) and abs(float(value)) >= _LARGEST_WHOLE_FLOAT
    if not labels or labels.kind != "numbers" or may_be_rounded:
        raise _NotPlain
    if name not in categories.codes and labels.objection([name], None):
        raise _NotPlain
    return name
