"""What a column is read as follows from its values alone, and no value is misread."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dask_boost import DataError
from dask_boost._blocks.block import FEATURES
from dask_boost._input.convert import Converter
from dask_boost._input.kinds import ColumnKinds, survey

N = np.arange(300)
DAYS = pd.Series(pd.date_range("2001-01-01", periods=300))
PRICES = [f"{n}.25" for n in N]
WORDS = [f"shop {n}" for n in N]


def surveyed(column, cuts=()):
    converter, parts = Converter(FEATURES, ("c",), width=1), []
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        table = converter.table(pd.DataFrame({"c": column})[start:stop], "a partition")
        block = converter.convert(table, "a partition")
        parts.append(survey(converter, table, block, block.value_counts()[0])[1])
    return ColumnKinds.union(parts)


def outcome(texts, cuts):
    kinds = surveyed(pd.Series(list(texts), dtype="string"), cuts)
    decision = kinds.decide(set())
    if 0 not in decision.categories:
        kind = decision.times.get(0, "numbers")
        return kind
    try:
        kinds.contents[0].check_is_words()
    except DataError as error:
        return str(error)
    assert set(kinds.contents[0].names) == set(texts)
    return "categories"


CASES = {
    "fractions": ([*PRICES, "", "NA", "7"], "numbers"),
    "two decimals": ([f"{n / 10:.2f}" for n in N], "numbers"),
    "flags": (["True", "false", ""], "numbers"),
    "ISO dates": (DAYS.astype(str), "dates"),
    "durations": (pd.to_timedelta(N, "h").astype(str), "durations"),
    "words": (WORDS, "categories"),
    "words and a few numbers": ([*WORDS, *PRICES[:100]], "categories"),
    "flags and a word": (["True", "False", "unknown"], "categories"),
    "bands": (["18-25", "26-35", "(0.5, 1.0]", "(1.0, 2.0]"], "categories"),
    "ordinals": (["1st", "2nd", "3rd"], "categories"),
    "drives": (["2WD", "4WD"], "categories"),
    "months": (["January", "May", "Mar"], "categories"),
    "addresses": ([f"{n} Main Street" for n in N], "categories"),
    "hosts": (["v1.2.3", "Mayfair 2", "Marker 12"], "categories"),
    "whole numbers": (N.astype(str), "like numbers, such as '0'"),
    "postcodes": ([f"{n * 300:05}" for n in N], "such as '00000'"),
    "versions": (["1.1", *PRICES, "1.10"], "like numbers"),
    "thousands": ([f"{n * 10.5:,.2f}" for n in N], "such as '1,008.00'"),
    "decimal commas": ([f"{n},5" for n in N], "like numbers"),
    "units": (["12 kg", "7 kg", "3.5kg"], "such as '12 kg'"),
    "money": (["$5", "€ 1.200,50", "12 %", "USD 7", "(1,200)"], "to_numeric"),
    "an error cell": ([*PRICES, "#DIV/0!"], "'#DIV/0!'"),
    "words and many numbers": ([*WORDS, *PRICES[:101]], "like numbers"),
    "a day that is none": ([*DAYS.astype(str), "2001-02-30"], "like dates"),
    "ragged lists": ([str([0.5] * n) for n in range(1, 9)], "like lists"),
    **{
        pattern: (DAYS.dt.strftime(pattern), "to_datetime")
        for pattern in (
            *("%d %b %Y", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%b %d %Y", "%d-%b-%y"),
            *("%B %d, %Y", "%a, %d %b %Y %H:%M", "%m/%d/%y %H:%M", "%Y-%m", "%b-%y", "%d%b%Y"),
        )
    },
}


@pytest.mark.parametrize("case", CASES)
def test_text_has_one_outcome_however_it_is_partitioned(case):
    texts, expected = CASES[case]
    rng, texts = np.random.default_rng(0), list(texts)
    whole = outcome(texts, ())
    assert expected == whole or (expected in whole and "Column 'c'" in whole)
    assert expected not in ("numbers", "dates", "durations", "categories") or expected == whole
    for count in (1, 2, 8):
        cuts = np.unique(rng.integers(1, len(texts), count)).tolist()
        assert outcome(texts, cuts) == whole


START = pd.Timestamp("2024-03-01")


@pytest.mark.parametrize(
    ("seconds", "has_origin"),
    [
        (np.arange(9000) * 86_400, False),
        (np.arange(9000) * 3600, False),
        (np.random.default_rng(0).integers(0, 365 * 86_400, 9000), False),
        (np.random.default_rng(0).integers(0, 4 * 3600, 9000), True),
        (np.append(np.arange(9000), [-17 * 10**8, 10**9]), True),
        (np.arange(9000) / 1000, True),
    ],
    ids=["days", "hours", "a year", "four hours", "far outliers", "milliseconds"],
)
def test_dates_count_from_1970_unless_that_loses_bins(seconds, has_origin):
    dates = pd.Series(START + pd.to_timedelta(seconds, "s"))
    origins = surveyed(dates).decide(set()).origins
    assert bool(origins) == has_origin
    assert surveyed(dates, [50, 4000]).decide(set()).origins == origins
    assert surveyed(dates.astype(str), [50, 4000]).decide(set()).origins == origins
    counted = np.float32(START.timestamp() + seconds - origins.get(0, 0))
    assert len(np.unique(counted)) > 0.95 * len(np.unique(seconds))


@pytest.mark.parametrize(
    "kind",
    [
        pa.dictionary(pa.uint32(), pa.string()),
        pa.dictionary(pa.int8(), pa.binary()),
        pa.binary(),
        pa.string_view(),
        None,
    ],
    ids=str,
)
def test_text_in_any_type(kind):
    values = pa.array(["Köln", None, "Oslo"])
    if kind and pa.types.is_dictionary(kind):
        values = values.cast(kind.value_type).dictionary_encode()
    column = values.cast(kind or pa.binary()).to_pandas(types_mapper=kind and pd.ArrowDtype)
    assert surveyed(column).contents[0].names == ("Köln", "Oslo")


def test_bytes_that_are_no_text_are_refused():
    with pytest.raises(DataError, match=r"'c' .* not UTF-8"):
        surveyed(pa.array([b"\xff"]).to_pandas(types_mapper=pd.ArrowDtype))
