"""Turns the conditions of ``--where`` and ``--valid-where`` into masks of rows."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from click import ClickException

from dask_boost._blocks import text
from dask_boost._blocks.block import Kind

_FUNCTIONS = {
    "=": "equal",
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
"""The name of Arrow's function for each comparison."""
# A column's name may have < or > in it, so those come last.
_PATTERNS = r"([^=]+?)([!<=>]?=)(.*)", r"(.+)([<>])(.+)"
_ORDERED_KINDS: tuple[Kind, ...] = ("numbers", "dates", "durations")


class _Condition(NamedTuple):
    column: str
    function: str
    value: str


class Conditions:
    """What an option was given. A row must meet all, except that = lists a column's choices."""

    def __init__(self, option: str, given: Sequence[str]) -> None:
        self.option = option
        self._conditions = list(map(self._parsed, given))
        self.columns = [condition.column for condition in self._conditions]

    def __bool__(self) -> bool:
        return bool(self._conditions)

    def mask(self, table: dd.DataFrame) -> dd.Series:
        """Return whether each row meets the conditions. A missing value meets none."""
        masks: list[dd.Series] = []
        choices: dict[str, list[dd.Series]] = {}
        for condition in self._conditions:
            is_choice = condition.function == "equal"
            among = choices.setdefault(condition.column, []) if is_choice else masks
            among.append(self._mask(table, condition))
        masks += [functools.reduce(operator.or_, of_column) for of_column in choices.values()]
        return functools.reduce(operator.and_, masks)

    def _parsed(self, given: str) -> _Condition:
        match = next(filter(None, (re.fullmatch(form, given, re.S) for form in _PATTERNS)), None)
        if not match or match[1] in _FUNCTIONS:
            raise ClickException(
                f"{self.option} is {given!r}. Give COLUMN=VALUE, such as year=2026, or a "
                "comparison in quotes, such as 'date>=2026-06-01'."
            )
        column, comparison, value = match.groups()
        if column.endswith(" ") or comparison != "=":
            column, value = column.rstrip(), value.lstrip()
        return _Condition(column, _FUNCTIONS[comparison], value)

    def _mask(self, table: dd.DataFrame, condition: _Condition) -> dd.Series:
        name, function, value = condition
        arrow_type = _arrow_type(table[name])
        try:
            wanted = _scalar(value, arrow_type)
        except pa.ArrowException:
            raise ClickException(
                f"{self.option} has the value {value!r}, and the column {name!r} holds "
                f"{arrow_type}."
            ) from None
        # Under the name of Dask's own comparison, this is known to work on batches of rows.
        return table[name].map_partitions(_compare, function, wanted, meta=(name, bool), token="eq")


def _arrow_type(column: dd.Series) -> pa.DataType:
    """Return the type of a column's values, which in a saved matrix may be any of pandas'."""
    if isinstance(column.dtype, pd.ArrowDtype):
        found = column.dtype.pyarrow_dtype
    else:
        found = pa.array(dd.utils.meta_nonempty(dd.utils.make_meta(column))).type
    return found.value_type if pa.types.is_dictionary(found) else found


def _scalar(value: str, arrow_type: pa.DataType) -> pa.Scalar:
    """Return the value that a text spells. A time without an offset is in the column's zone."""
    try:
        return pa.scalar(value).cast(arrow_type)
    except pa.ArrowInvalid:
        if pa.types.is_integer(arrow_type):
            return pa.scalar(value).cast(pa.float64())
        if not getattr(arrow_type, "tz", None):
            raise
    return pc.assume_timezone(pa.scalar(value).cast(pa.timestamp(arrow_type.unit)), arrow_type.tz)


# On the workers


def _compare(column: pd.Series, function: str, value: pa.Scalar) -> pd.Series:
    values = pa.array(column).cast(value.type, safe=not pa.types.is_floating(value.type))
    if isinstance(value.as_py(), str) and function not in ("equal", "not_equal"):
        values, value = _in_true_order(str(column.name), values, value)
    found = pc.call_function(function, [values, value])
    found = pc.and_kleene(found, pc.invert(pc.is_null(values, nan_is_null=True)))
    return pd.Series(found.to_numpy(zero_copy_only=False), column.index, name=column.name)


def _in_true_order(name: str, values: pa.Array, value: pa.Scalar) -> tuple[pa.Array, pa.Scalar]:
    """Return text as the numbers or times that it spells, if it does: "10" comes before "9"."""
    codes, distinct = pd.factorize(values.to_pandas())
    texts, given = distinct.tolist(), value.as_py()
    for kind in _ORDERED_KINDS:
        (wanted,) = text.parse_or_nan([given], kind)
        if np.isfinite(wanted):
            try:
                return pa.array(np.append(text.parse(texts, kind), np.nan)[codes]), pa.scalar(
                    wanted
                )
            except text.NotSpelt as error:
                raise ClickException(
                    f"The column {name!r} has the text {error.text!r}, which cannot be compared "
                    f"with {given}. Store it as {kind}."
                ) from None
    filled = sorted(set(texts) - text.BLANKS)
    for kind in _ORDERED_KINDS if filled else ():
        if np.isfinite(text.parse_or_nan(filled, kind)).all():
            raise ClickException(
                f"The column {name!r} holds {kind} as text, and {given!r} is none. Spell it as "
                f"{filled[0]!r} is spelt."
            )
    return values, value
