"""Blocks come back from their files as they were."""

import datetime
import decimal

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from dask_boost._blocks.arrow import to_arrow
from dask_boost._blocks.block import Block
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._files import Location
from dask_boost._table.saved_file import SavedFile, as_file, check_dtypes_return
from dask_boost.errors import DataError

MOMENTS = pd.to_datetime(["2026-03-01 12:00:00.000000001", None, "1999-01-01 00:00:00.000000000"])
COLUMNS = {
    "long ids": pd.array([2**63 - 1, None, 2**60 + 1], "Int64"),
    "unsigned": np.array([2**64 - 1, 0, 1], np.uint64),
    "small": np.array([1, 2, 3], np.int8),
    "floats": [0.1, np.nan, np.inf],
    "flags": pd.array([True, None, False], "boolean"),
    "text": pd.Series(["é", None, ""]),
    "arrow text": pd.array(["é", None, "01"], "string[pyarrow]"),
    "python text": pd.array(["é", None, "01"], "string[python]"),
    "moments": MOMENTS,
    "zoned": MOMENTS.tz_localize("Europe/Oslo"),
    "seconds": MOMENTS.as_unit("s"),
    "durations": MOMENTS - MOMENTS[0],
    "months": MOMENTS.to_period("M"),
    "intervals": pd.interval_range(0, 3),
    "cut": pd.cut([1, np.nan, 3], 2),
    "coded months": MOMENTS.to_period("M").astype("category"),
    "sparse": pd.arrays.SparseArray([0, 1, 2]),
    "ordered": pd.Categorical(["low", None, "high"], ["low", "unused", "high"], ordered=True),
    "coded ids": pd.Categorical([2**60 + 1, None, 3], [2**60 + 1, 3]),
    "coded text": pd.array(["a", None, "b"], "string[pyarrow]").astype("category"),
    "arrow lists": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "arrow dates": pd.array([1, None, 3], pd.ArrowDtype(pa.date32())),
    "arrow dictionary": pd.arrays.ArrowExtensionArray(
        pa.array(["a", None, "a"]).dictionary_encode()
    ),
    "ids as objects": pd.Series([2**60 + 1, None, 3], dtype=object),
    "decimals": [decimal.Decimal("1.10"), None, decimal.Decimal("2.25")],
    "days": [datetime.date(2026, 1, 1), None, datetime.date.max],
    "bytes": [b"\xff", None, b""],
    "lists": [[1, 2], None, []],
    7: [1, 2, 3],
}


def through_a_file(block, folder):
    return SavedFile.write(Location.of(folder), "block", as_file(to_arrow(block))).block()


@pytest.mark.parametrize("rows", [slice(None), slice(1, 2), slice(0)], ids=["all", "gap", "none"])
def test_kept_columns(tmp_path, rows):
    block = Block.of_frame(pd.DataFrame(COLUMNS).iloc[rows])
    pd.testing.assert_frame_equal(
        through_a_file(block, tmp_path).frame, block.frame, check_exact=True
    )


def test_a_zone_of_dateutil(tmp_path):
    frame = pd.DataFrame({"when": MOMENTS.tz_localize(dateutil.tz.tzoffset(None, 3600))})
    back = through_a_file(Block.of_frame(frame), tmp_path).frame
    assert list(map(str, back.when)) == list(map(str, frame.when))


def test_a_dtype_that_would_not_come_back_is_refused():
    check_dtypes_return(pd.DataFrame(COLUMNS)[:0])
    with pytest.raises(DataError, match="'ones' of keep has the dtype Sparse"):
        check_dtypes_return(pd.DataFrame({"ones": pd.arrays.SparseArray([1], fill_value=1)})[:0])
    with pytest.raises(DataError, match="would all become struct"):
        to_arrow(Block.of_frame(pd.DataFrame({"dicts": [{"a": 1}, {"b": 2}]})))


@pytest.mark.parametrize("name", COLUMNS)
def test_any_kept_column_has_a_checksum_that_tells_its_order(name):
    frame = pd.DataFrame({name: COLUMNS[name]})
    whole, turned, first, rest = (
        Checksum.from_block(Block.of_frame(frame.iloc[rows]))
        for rows in (slice(None), [1, 2, 0], [0], [1, 2])
    )
    assert whole != turned
    assert whole.has_rows_of(turned)
    assert first + rest == whole


@pytest.mark.parametrize(
    "values",
    [
        [1, "a"],
        [datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 1, 12)],
        [2**70],
        ["a", b"b"],
    ],
)
def test_objects_that_would_change_are_refused(values):
    with pytest.raises(DataError, match="'x' of keep cannot be saved"):
        to_arrow(Block.of_frame(pd.DataFrame({"x": pd.Series(values, dtype=object)})))


@pytest.mark.parametrize(
    "layout", [np.ascontiguousarray, np.asfortranarray, scipy.sparse.csr_array]
)
@pytest.mark.parametrize("seed", range(5))
def test_values(tmp_path, layout, seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 0, 1, np.nan], rng.integers(1, 9, 2)).astype(np.float32)
    block = Block(
        layout(values),
        {0: ["\udc80", ""]},
        ColumnSet((0, 1)),
        ColumnSet((0, 1)),
        times={1: "dates"},
        exact={1: rng.random(len(values))},
    )
    found = through_a_file(block, tmp_path)
    assert Checksum.from_block(found) == Checksum.from_block(block)
    assert found.is_sparse == block.is_sparse
    np.testing.assert_array_equal(found.exact[1], block.exact[1])
    for name in ("category_names", "sparse_columns", "absent_zeros", "times"):
        assert getattr(found, name) == getattr(block, name)
