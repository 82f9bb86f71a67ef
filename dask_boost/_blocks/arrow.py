"""Converts a block to and from an Arrow table with the same rows, as a saved matrix stores it.

What a block knows besides its values is JSON in the table's metadata. ``docs/saved-matrices.md``
describes the format, and a change to it needs a new version there.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dask_boost._blocks.block import Block, Values
from dask_boost._blocks.column_set import ColumnSet
from dask_boost.errors import DataError

_METADATA = b"dask_boost"


def to_arrow(block: Block) -> pa.Table:
    """Return a block's rows without their index. Raises ``DataError`` if Arrow cannot hold them."""
    if block.frame is not None:
        columns = {str(i): _kept_array(column) for i, (_, column) in enumerate(block.frame.items())}
        dtypes = block.frame.dtypes.items()
        record: dict[str, Any] = {"kept": [[name, describe_dtype(dtype)] for name, dtype in dtypes]}
    else:
        columns = _value_arrays(block.values)
        columns |= {f"exact {position}": values for position, values in block.exact.items()}
        record = {
            "width": block.values.shape[1],
            "categories": list(block.category_names.items()),
            "times": list(block.times.items()),
            "exact": list(block.exact),
            "sparse_columns": block.sparse_columns.edges,
            "absent_zeros": block.absent_zeros.edges,
        }
    return pa.table(columns, metadata={_METADATA: json.dumps(record, default=int)})


def from_arrow(table: pa.Table) -> Block:
    """Return the block that ``to_arrow`` has made a table of."""
    record = json.loads(table.schema.metadata[_METADATA])
    if "kept" in record:
        pairs = zip(record["kept"], table.columns, strict=True)
        columns = {name: _kept_series(array, dtype) for (name, dtype), array in pairs}
        return Block.of_frame(pd.DataFrame(columns, copy=False))
    return Block(
        _values(table, record["width"]),
        dict(record["categories"]),
        ColumnSet(tuple(record["sparse_columns"])),
        ColumnSet(tuple(record["absent_zeros"])),
        times=dict(record["times"]),
        exact={position: table[f"exact {position}"].to_numpy() for position in record["exact"]},
    )


def _value_arrays(values: Values) -> dict[str, Any]:
    if scipy.sparse.issparse(values):
        starts = values.indptr.astype(np.int32)
        return {
            "indices": pa.ListArray.from_arrays(
                starts, values.indices.astype(np.int32, copy=False)
            ),
            "values": pa.ListArray.from_arrays(starts, values.data),
        }
    # Each layout is stored as it is, because a copy in the other would take longer than the write.
    if values.flags.c_contiguous:
        return {"values": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])}
    return {str(position): column for position, column in enumerate(values.T)}


def _values(table: pa.Table, width: int) -> Values:
    if "values" not in table.column_names:
        return np.stack([column.to_numpy() for column in table.columns[:width]]).T
    rows = table["values"].combine_chunks()
    values = np.array(rows.flatten())
    if "indices" not in table.column_names:
        return values.reshape(len(table), width)
    indices = np.array(table["indices"].combine_chunks().flatten())
    return scipy.sparse.csr_array((values, indices, np.array(rows.offsets)), (len(table), width))


def _kept_array(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    try:
        array = pa.array(column, from_pandas=True)
        if column.dtype == object:
            _check_objects(column, array)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"Column {column.name!r} of keep cannot be saved as it is: {error}. Give all of its "
            "values one type, with `astype`."
        ) from None
    if isinstance(array, pa.DictionaryArray) and isinstance(array.dictionary, pa.ExtensionArray):
        # Arrow cannot read such a file back. The categories that `cut` makes are an example.
        labels = array.dictionary.storage
        return pa.DictionaryArray.from_arrays(array.indices, labels, ordered=array.type.ordered)
    return array


def _check_objects(column: pd.Series, array: pa.Array) -> None:
    """Raise if Arrow has changed some objects to the type of others, such as dates to times."""
    kinds = pa.types.is_primitive, pa.types.is_binary, pa.types.is_struct
    may_differ = any(is_kind(array.type) for is_kind in kinds)
    if may_differ and column.dropna().tolist() != array.drop_null().to_pylist():
        raise TypeError(f"Its values would all become {array.type}")


def describe_dtype(dtype: Any) -> Any:
    """Return what ``_kept_series`` needs besides the Arrow type.

    pandas' own metadata forgets how text is stored, and cannot name all of Arrow's types or zones.
    """
    if isinstance(dtype, pd.CategoricalDtype):
        return {"categories": describe_dtype(dtype.categories.dtype)}
    if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
        return f"string[{dtype.storage}]"
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned"
    return "arrow" if isinstance(dtype, pd.ArrowDtype) else str(dtype)


def _kept_series(array: pa.ChunkedArray, description: Any) -> pd.Series:
    if isinstance(description, dict):
        coded = array.combine_chunks()
        labels = _kept_series(pa.chunked_array([coded.dictionary]), description["categories"])
        dtype = pd.CategoricalDtype(pd.Index(labels, labels.dtype), coded.type.ordered)
        return pd.Series(pd.Categorical.from_codes(coded.indices.fill_null(-1), dtype=dtype))
    if description == "arrow":
        return pd.Series(pd.arrays.ArrowExtensionArray(array))
    if description == "zoned":
        return array.to_pandas()
    if description == "object":
        return pd.Series(array.to_pylist(), dtype=object)
    dtype = pd.Series(dtype=description).dtype
    if hasattr(dtype, "__from_arrow__"):
        return pd.Series(dtype.__from_arrow__(array))
    return array.to_pandas().astype(dtype)
