"""Wraps data in the client's memory as Dask collections, which the rest of the package expects."""

from __future__ import annotations

import uuid
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.sizeof import sizeof
from dask.task_spec import DataNode

from dask_boost._blocks import gpu, sparse
from dask_boost._blocks.block import BLOCK_WORDS, even_slices
from dask_boost._input.convert import row_slice
from dask_boost._input.lineage import IN_MEMORY
from dask_boost._input.source import Collection

_PARTITION_BYTES = 4 * BLOCK_WORDS
_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
"""With a null among them, Arrow would give floats, which lose the last digits of ids."""


def table(data: Any, argument: str) -> Any:
    """Return in-memory data as a pandas object, or as an array whose rows can be sliced.

    ``argument`` names the data in errors.
    """
    if type(data).__module__.startswith(("pyarrow", "polars")):
        data = data.to_pandas(types_mapper=_LONG_INTEGERS.get)
    data = data.to_pandas() if hasattr(data, "to_pandas") else gpu.to_host(data)
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(data)
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    array = sparse.sliceable(data) if sparse.is_sparse_array(data) else np.asanyarray(data)
    if not array.ndim:
        raise TypeError(
            f"{argument} is a {type(data).__name__}. Pass an array or a frame of Dask, NumPy, "
            "pandas or SciPy."
        )
    return array


def collection(data: Any, argument: str, *, keep_index: bool = False) -> Collection | None:
    """Wrap in-memory data in a Dask collection. Return None or a Dask collection as it is.

    The rows travel in the graph, so that those of a lost worker can be sent again.
    """
    if data is None or dask.is_dask_collection(data):
        return data
    data = table(data, argument)
    rows = max(1, data.shape[0] * _PARTITION_BYTES // max(1, sizeof(data)))
    name, slices = f"{IN_MEMORY}-{uuid.uuid4().hex}", even_slices(data.shape[0], rows) or [(0, 0)]
    is_frame = isinstance(data, pd.DataFrame | pd.Series)
    if is_frame and (not keep_index or isinstance(data.index, pd.MultiIndex)):
        data = data.reset_index(drop=True)
    keys = [(name, i, *(0 for _ in data.shape[1:] if not is_frame)) for i in range(len(slices))]
    graph = {k: DataNode(k, row_slice(data, *rows)) for k, rows in zip(keys, slices, strict=True)}
    if is_frame:
        return dd.from_graph(graph, data.iloc[:0], [None] * (len(keys) + 1), keys, IN_MEMORY)
    chunks = [tuple(stop - start for start, stop in slices), *((n,) for n in data.shape[1:])]
    return da.Array(graph, name, chunks, meta=row_slice(data, 0, 0))


def empty_collection(data: Any) -> Collection | None:
    """Return a Dask collection with the columns of a table, and none of its rows."""
    return collection(row_slice(data, 0, 0), "X")
