import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dask_boost import DataError
from dask_boost._input.convert import Converter
from dask_boost._input.row_order import RowOrder
from dask_boost._model.categories import Categories


def convert(partition, field="data", **options):
    columns = tuple(partition.columns) if isinstance(partition, pd.DataFrame) else None
    converter = Converter(field, columns, **options)
    return converter.convert(converter.table(partition, "partition 3"), "partition 3")


@pytest.mark.parametrize(
    "dtype",
    [
        *("float16", "float64", "Float32", "Int8", "UInt64", "boolean", "object"),
        *("double[pyarrow]", "int16[pyarrow]", "bool[pyarrow]"),
        pd.ArrowDtype(pa.decimal128(5, 2)),
    ],
    ids=str,
)
def test_numeric_dtypes_with_nulls(dtype):
    block = convert(pd.DataFrame({"x": pd.Series([1, None, 0], dtype=object).astype(dtype)}))
    np.testing.assert_array_equal(block.values[:, 0], [1, np.nan, 0])
    assert (block.values.dtype, block.category_names) == (np.float32, {})


@pytest.mark.parametrize(
    "dtype",
    [
        *("object", "str", "string[python]", "string[pyarrow]", "category"),
        pd.ArrowDtype(pa.string()),
        pd.ArrowDtype(pa.large_string()),
        pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())),
    ],
    ids=str,
)
def test_text_dtypes_with_nulls(dtype):
    block = convert(pd.DataFrame({"x": pd.Series(["é", None, "", "é"], dtype=dtype)}))
    codes, _ = Categories(("", "é")).recode(block.values[:, 0], block.category_names[0])
    np.testing.assert_array_equal(codes, [1, np.nan, 0, 1])


def test_arrays_of_objects_and_masked_arrays():
    objects = np.array([[decimal.Decimal("1.5"), True], [None, pd.NA]], dtype=object)
    np.testing.assert_array_equal(convert(objects).values, [[1.5, 1], [np.nan, np.nan]])
    masked = np.ma.masked_equal([[1, 2]], 2)
    np.testing.assert_array_equal(convert(masked).values, [[1, np.nan]])


def test_missing_spares_categories_and_the_users_array():
    frame = pd.DataFrame({"x": np.float32([0, 1]), "c": ["a", "b"]})
    np.testing.assert_array_equal(convert(frame, missing=0).values, [[np.nan, 0], [1, 1]])
    array = np.float32([[np.inf, 2]])
    np.testing.assert_array_equal(convert(array, missing=np.inf).values, [[np.nan, 2]])
    assert (frame.x[0], array[0, 0]) == (0, np.inf)


@pytest.mark.parametrize(
    ("values", "field", "message"),
    [
        ([1, np.inf], "data", "infinite"),
        ([1, 1e300], "data", "too large for float32"),
        ([1, {"a"}], "data", "Python objects"),
        ([[1], [2]], "label", "holds lists"),
        ([{}, {}], "data", "Python objects"),
        ([1j, 2], "data", "unsupported dtype"),
        ([1, np.nan], "label", "NaN"),
        (pd.to_datetime(["2020-01-01"]), "label", "holds dates"),
        (["a", "b"], "label", "text"),
        ([1, -1], "weight", "negative"),
    ],
)
def test_bad_values_name_their_column_and_partition(values, field, message):
    with pytest.raises(DataError, match=f"'bad' of {field} .partition 3.*{message}"):
        convert(pd.DataFrame({"good": 1, "bad": values}), field)


def test_categories_keep_an_agreed_order_and_are_otherwise_sorted():
    declared = Categories.declared(pd.Index([10, 9]))
    assert Categories.union([declared, Categories(()), declared]) == Categories(("10", "9"), True)
    floats = Categories.declared(pd.Index([2.0, 10.0]))
    assert Categories.union([declared, floats]) == Categories(("2", "9", "10"), True)


def test_row_order_ignores_partitioning_and_notices_permutation():
    def order(*indexes):
        return sum((RowOrder.from_partition(pd.Series(0, index)) for index in indexes), RowOrder())

    assert order([5, 6], [7]).index == order([5], [6, 7]).index
    with pytest.raises(DataError, match="data and label have the same index"):
        order([5, 6], [7]).check_against(order([7], [5, 6]), "label")
    order([5, 6], [7]).check_against(order([0, 1, 2]), "label")
    order([0, 1], [0]).check_against(order([0], [0, 1]), "label")
