"""Reads text that spells numbers, flags, dates or durations.

Dask turns every object column into text, and a CSV reader leaves as text what it does not know. So
a column's dtype does not tell whether it holds categories.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dask_boost._blocks.block import Block, Kind, as_indices
from dask_boost.errors import DataError

BLANKS = frozenset({"", " ", "nan", "NaN", "None", "<NA>", "NaT", "NA", "N/A", "null", "NULL"})
"""What stands for a missing value among numbers. Among categories, each is one more of them."""
_FLAGS = {"true": 1, "True": 1, "TRUE": 1, "false": 0, "False": 0, "FALSE": 0}
_CLOCK = r"\d\d?:\d\d:\d\d(\.\d+)?"
NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf)"
_PATTERNS: dict[Kind, re.Pattern[str]] = {
    "numbers": re.compile(rf" *{NUMBER} *", re.ASCII),
    "dates": re.compile(
        r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z| UTC|[-+]\d\d(:?\d\d)?)?)?", re.ASCII
    ),
    "durations": re.compile(rf"-?\d+ days(,? \+?{_CLOCK})?|(-?1 day, )?{_CLOCK}", re.ASCII),
}
_LEADING_ZERO = re.compile(r" *[-+]?0\d")
_FRACTION = re.compile(r"\.|[eE][-+]")


class NotSpelt(DataError):
    """A text does not spell a value of the kind that is needed."""

    def __init__(self, text: str, position: int = 0) -> None:
        super().__init__(text, position)
        self.text, self.position = text, position

    def __str__(self) -> str:
        return f"Column {self.position} has the value {self.text!r}, which is no finite number."


def plain_kind(texts: Collection[str]) -> Kind | None:
    """Return what a column's distinct texts plainly are, or None if they may be categories.

    Whole numbers alone are not plain, as they may be codes.
    """
    if (first := next((text for text in texts if text not in BLANKS), None)) is None:
        return None
    if first in _FLAGS or _PATTERNS["numbers"].fullmatch(first):
        is_plain = first in _FLAGS or any(map(_FRACTION.search, texts))
        return "numbers" if is_plain and spell(texts, "numbers") else None
    kinds: tuple[Kind, ...] = ("dates", "durations")
    return next((kind for kind in kinds if spell(texts, kind)), None)


def spell(texts: Collection[str], kind: Kind) -> bool:
    """Return whether distinct texts all spell values of a kind, with no sign of being codes.

    Such signs are a leading zero, and two spellings of one fraction, like versions 1.1 and 1.10.
    """
    try:
        parse(texts := list(texts), kind)
    except NotSpelt:
        return False
    if kind != "numbers":
        return True
    fractions = [text.strip() for text in texts if "." in text]
    is_distinct = len(set(fractions)) <= len(set(map(float, fractions))) + ("-0.0" in fractions)
    return is_distinct and not any(map(_LEADING_ZERO.match, texts))


def parse(texts: Sequence[str], kind: Kind) -> np.ndarray:
    """Return the values that texts spell, as float64 with NaN for blanks, or raise ``NotSpelt``.

    Dates become seconds since 1970 in UTC, and durations become seconds.
    """
    matches = _PATTERNS[kind].fullmatch
    for text in texts:
        if not (matches(text) or text in BLANKS or (kind == "numbers" and text in _FLAGS)):
            raise NotSpelt(text)
    given = [None if text in BLANKS else _FLAGS.get(text, text) for text in texts]
    if kind == "numbers":
        return np.array([np.nan if text is None else float(text) for text in given])
    if kind == "dates":
        given = [text and str(text).replace(" UTC", "Z") for text in given]
        dates = pd.to_datetime(given, format="ISO8601", utc=True, errors="coerce")
        times = dates.tz_localize(None).to_numpy() - np.datetime64(0, "s")
    else:
        times = pd.to_timedelta(given, errors="coerce").to_numpy()
    for row in np.flatnonzero(np.isnat(times)).tolist():
        if given[row] is not None:
            raise NotSpelt(texts[row])
    return times / np.timedelta64(1, "s")


def parse_columns(block: Block, kinds: Mapping[int, Kind], missing: float) -> Block:
    """Return a block that holds numbers in those of these columns in which it holds text.

    Raises ``NotSpelt`` for a text that spells no finite value of its column's kind.
    """
    if not (positions := sorted(kinds.keys() & block.category_names.keys())):
        return block
    values = block.values.copy() if block.is_sparse else block.values.copy(order="K")
    names, times = dict(block.category_names), dict(block.times)
    for position in positions:
        texts, kind = names.pop(position), kinds[position]
        try:
            with np.errstate(over="ignore"):
                numbers = np.append(parse(texts, kind), np.nan).astype(np.float32)
        except NotSpelt as error:
            raise NotSpelt(error.text, position) from None
        numbers[numbers == np.float32(missing)] = np.nan
        if (infinite := np.isinf(numbers)).any():
            raise NotSpelt(texts[infinite.argmax()], position)
        data = values.data if block.is_sparse else values[:, position]
        entries = values.indices == position if block.is_sparse else slice(None)
        data[entries] = numbers[as_indices(data[entries])]
        times |= {} if kind == "numbers" else {position: kind}
    return replace(block, values=values, category_names=names, times=times)
