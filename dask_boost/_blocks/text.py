"""Reads text that spells numbers, flags, dates or durations.

Dask turns every object column into text, and a CSV reader leaves as text what it does not know. So
a column's dtype does not tell whether it holds categories. The *forms* of its distinct texts do.
"""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from dask_boost._blocks.block import Block, Kind, as_indices, rounded
from dask_boost.errors import DataError

BLANKS = frozenset({"", " ", "nan", "NaN", "None", "<NA>", "NaT", "NA", "N/A", "null", "NULL"})
"""What stands for a missing value among numbers."""
MOST_CATEGORIES_LIKE_VALUES = 100
"""A column in which more distinct texts look like values is never taken for categories."""
TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FLAGS = {"true": 1, "True": 1, "TRUE": 1, "false": 0, "False": 0, "FALSE": 0}
_CLOCK = r"\d\d?:\d\d:\d\d(\.\d+)?"
_MONTH = (
    r"(?i:jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_SPACE = r"[ \u00a0\u202f]"
_CURRENCY = r"([A-Z]{0,2}\$|[£¥\u20a0-\u20bf])"
_AMOUNT = rf"[-+(]?({_CURRENCY}{_SPACE}?|[A-Z]{{3}} )?-?\d(([\d.,']|{_SPACE})*\d)?\)?"
_UNIT = (
    rf"{_SPACE}?(%|°[CF]?|{_CURRENCY})|{_SPACE}(sq )?[^\s\d]{{1,12}}[23]?|[KMGT]i?B|[KM]"
    r"|(?!st|nd|rd|th)[a-z]{1,3}( ?\d+[a-z]{1,3})*"
)
NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf)"
_FORMS = {
    "flag": "|".join(_FLAGS),
    "code": r" *(?=[-+]?0\d)" + NUMBER + " *",
    "whole": r" *[-+]?(\d+([eE]\d+)?|inf) *",
    # Versions 1.1 and 1.10 are not one number. A program that prints numbers does not write both.
    "tenths": r" *[-+]?\d+\.[1-9] *",
    "padded": r" *[-+]?\d+\.[1-9]0 *",
    "fraction": rf" *{NUMBER} *",
    "date": r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z| UTC|[-+]\d\d(:?\d\d)?)?)?",
    "duration": rf"-?\d+ days(,? \+?{_CLOCK})?|(-?1 day, )?{_CLOCK}",
    "other_date": (
        r" *\[?(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d"
        r"|(19|20)\d\d[-/][01]\d|\d{8}T\d{4,6}Z?|\d\d?:\d\d"
        rf"|([A-Z][a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[-/ ]?)?{_MONTH}[-/ ]?\d\d?\w*([-/, ]+\d+)?"
        r")([ T:,].*)?"
    ),
    "quantity": rf" *{_AMOUNT}({_UNIT})? *",
    "list": r"[\[(][-+\d\s.,e]*\d[-+\d\s.,e]*\]|\(([-+\d\s.e]+,)+[-+\d\s.e]*\)",
}
"""The patterns by name. A text has the form of the first that it matches, or else is a word."""
_ANY_FORM = re.compile(
    "|".join(f"(?P<{form}>{pattern})" for form, pattern in _FORMS.items()), re.ASCII
)
_FRACTIONS = {"tenths", "padded", "fraction"}
_FORMS_OF_KINDS: dict[Kind, set[str]] = {
    "numbers": {"flag", "code", "whole", *_FRACTIONS},
    "dates": {"date"},
    "durations": {"duration"},
}
_DURATION_IN_JSON = r"P-?\d+DT\d+H\d+M\d+(\.\d+)?S"
"""What pandas writes. It is read where a model has durations, but makes no column one of those."""
_VALUES = {
    "numbers": re.compile(f"{_FORMS['fraction']}|{_FORMS['flag']}", re.ASCII),
    "dates": re.compile(_FORMS["date"], re.ASCII),
    "durations": re.compile(f"{_FORMS['duration']}|{_DURATION_IN_JSON}", re.ASCII),
}
_NANOSECONDS = re.compile(r"\.\d{7}")
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_INTERVAL = re.compile(rf"\({NUMBER}, {NUMBER}\]")


class NotSpelt(DataError):
    """A text does not spell a value of the kind that is needed."""

    def __init__(self, text: str, position: int = 0) -> None:
        super().__init__(text, position)
        self.text, self.position = text, position

    def __str__(self) -> str:
        return f"Column {self.position} has the value {self.text!r}, which is no finite number."


def form_of(text: str) -> str:
    """Return ``"blank"``, ``"word"``, or the name of one of ``_FORMS``."""
    if text in BLANKS:
        return "blank"
    match = _ANY_FORM.fullmatch(text)
    if not match or (match.lastgroup == "list" and _INTERVAL.fullmatch(text)):
        return "word"
    return str(match.lastgroup)


def by_form(texts: Iterable[str]) -> dict[str, list[str]]:
    """Group the texts that are not blank by their form."""
    groups = defaultdict(list)
    for text in texts:
        groups[form_of(text)].append(text)
    return {form: group for form, group in groups.items() if form != "blank"}


def sample(texts: Iterable[str]) -> list[str]:
    """Return a few of each form. With very many values among the texts, these decide as all do."""
    most = MOST_CATEGORIES_LIKE_VALUES + 1
    return [text for group in by_form(texts).values() for text in heapq.nsmallest(most, group)]


def plain_kind(texts: Collection[str]) -> Kind | None:
    """Return what a column's distinct texts plainly are, or None if they may be categories.

    Whole numbers alone are not plain, as they may be codes.
    """
    first = next((form for form in map(form_of, texts) if form != "blank"), None)
    kind = next((kind for kind, forms in _FORMS_OF_KINDS.items() if first in forms), None)
    if kind is None:
        return None
    forms = set(map(form_of, texts))
    if forms <= {"blank", "whole"}:
        return None
    return kind if _forms_spell(forms, texts, kind) else None


def spell(texts: Collection[str], kind: Kind) -> bool:
    """Return whether distinct texts all spell values of a kind, with no sign of being codes."""
    return _forms_spell(set(map(form_of, texts)), texts, kind)


def _forms_spell(forms: set[str], texts: Collection[str], kind: Kind) -> bool:
    if "code" in forms or {"tenths", "padded"} <= forms:
        return False
    if not forms <= {"blank", *_FORMS_OF_KINDS[kind]}:
        return False
    # A number that has the form is one, but a date may be the 30th of February.
    filled = [text for text in texts if text not in BLANKS] if kind != "numbers" else []
    return not np.isnan(_values(filled, kind)).any()


def parse(texts: Sequence[str], kind: Kind) -> np.ndarray:
    """Return the values that texts spell, as float64 with NaN for blanks, or raise ``NotSpelt``.

    Dates become seconds since 1970 in UTC, and durations become seconds.
    """
    values = parse_or_nan(texts, kind)
    for row in np.flatnonzero(np.isnan(values)).tolist():
        if texts[row] not in BLANKS:
            raise NotSpelt(texts[row])
    return values


def parse_one(text: str, kind: Kind) -> float:
    """Do as ``parse`` for one text, without the cost of arrays. May raise any ``ValueError``."""
    if text in BLANKS:
        return np.nan
    if not _VALUES[kind].fullmatch(text):
        raise NotSpelt(text)
    if kind == "numbers":
        return float(_FLAGS.get(text, text))
    if kind == "durations" or _NANOSECONDS.search(text):
        return seconds_of(text.replace(" UTC", "Z"), kind)
    date = datetime.fromisoformat(text.replace(" UTC", "Z"))  # Several times as fast as pandas.
    return (date - (_EPOCH_IN_UTC if date.tzinfo else _EPOCH)).total_seconds()


def seconds_of(time: Any, kind: Kind) -> float:
    """Return one date as seconds since 1970 in UTC, or one duration as seconds."""
    moment = pd.Timestamp(time) if kind == "dates" else pd.Timedelta(time)
    return float(moment.asm8.astype(np.int64)) / TICKS_A_SECOND[moment.unit]


def parse_or_nan(texts: Sequence[str], kind: Kind) -> np.ndarray:
    """Do as ``parse``, with NaN for any text that spells no value of the kind."""
    matches = _VALUES[kind].fullmatch
    return _values([text if matches(text) else None for text in texts], kind)


def _values(texts: Sequence[str | None], kind: Kind) -> np.ndarray:
    if kind == "numbers":
        return np.array(
            [np.nan if text is None else float(_FLAGS.get(text, text)) for text in texts]
        )
    if kind == "dates":
        zoned = [text and text.replace(" UTC", "Z") for text in texts]
        dates = pd.to_datetime(zoned, format="ISO8601", utc=True, errors="coerce")
        times = dates.tz_localize(None).to_numpy() - np.datetime64(0, "s")
    else:
        times = pd.to_timedelta(list(texts), errors="coerce").to_numpy()
    return times / np.timedelta64(1, "s")


def label_values(texts: Sequence[str], kind: Kind) -> list[int | float | None]:
    """Return a value for each text that is equal for all spellings of one category's label.

    Whole numbers are exact at any length, and fractions count as float32, which some readers give.
    A code with a leading zero has no value, nor has a text of another kind.
    """

    def value(text: str, number: float) -> int | float | None:
        if not np.isfinite(number) or form_of(text) == "code":
            return None
        if kind != "numbers" or text in _FLAGS:
            return number
        return int(Decimal(text)) if number.is_integer() else float(np.float32(number))

    return list(map(value, texts, parse_or_nan(texts, kind).tolist()))


def parse_columns(block: Block, kinds: Mapping[int, Kind], missing: float) -> Block:
    """Return a block that holds numbers in those of these columns in which it holds text.

    Raises ``NotSpelt`` for a text that spells no finite value of its column's kind.
    """
    positions = sorted(kinds.keys() & block.category_names.keys())
    if not positions:
        return block
    parsed = replace(
        block.copy(),
        category_names=dict(block.category_names),
        times=dict(block.times),
        exact=dict(block.exact),
    )
    for position in positions:
        texts, kind = parsed.category_names.pop(position), kinds[position]
        try:
            by_code = np.append(parse(texts, kind), np.nan)
        except NotSpelt as error:
            raise NotSpelt(error.text, position) from None
        numbers, exact = rounded(by_code)
        numbers[numbers == np.float32(missing)] = np.nan
        infinite = np.isinf(numbers)
        if infinite.any():
            raise NotSpelt(texts[infinite.argmax()], position)
        codes = as_indices(block.column(position))
        parsed.set_column(position, numbers[codes])
        if kind != "numbers":
            parsed.times[position] = kind
        if kind == "dates" and exact is not None:
            parsed.exact[position] = exact[codes]
    return parsed
