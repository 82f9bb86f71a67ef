"""Reads the sparse containers of SciPy, pydata and pandas as CSR, without densifying them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dask_boost._blocks import gpu
from dask_boost._blocks.block import Values

MOST_COLUMNS = 2**31 - 1
"""XGBoost has 31 bits for a split's column."""


def is_sparse_array(array: Any) -> bool:
    # Importing pydata's package takes seconds, and it need not be installed.
    return scipy.sparse.issparse(array) or gpu.package_of(array) == "sparse" or gpu.is_sparse(array)


def is_sparse_dtype(dtype: Any) -> bool:
    return isinstance(dtype, pd.SparseDtype)


def sliceable(partition: Any) -> Any:
    """Some of SciPy's formats cannot be sliced."""
    return (
        partition.tocsr()
        if scipy.sparse.issparse(partition) or gpu.is_sparse(partition)
        else partition
    )


def joinable(partition: Any, declared_fill: Any) -> Any:
    """Dask resets the fill value of the COOs that it moves, and pydata joins only equal ones."""
    loses_fill = declared_fill != 0 and is_sparse_array(partition)
    return from_array(partition) if loses_fill else sliceable(partition)


def from_array(array: Any) -> Values:
    """A copy of the stored entries. Duplicates add up, as they do in ``toarray``."""
    if scipy.sparse.issparse(array):
        csr = scipy.sparse.csr_array(array.tocsr(copy=True))
    else:
        coo = array.asformat("coo")
        csr = scipy.sparse.csr_array((coo.data.astype(np.float32), coo.coords), coo.shape)
    csr.sum_duplicates()
    return _compact(csr)


def from_columns(columns: Sequence[tuple[np.ndarray, np.ndarray]], rows: int) -> Values:
    """Each column is its row numbers, in order, and their values."""
    numbers, values = zip(*columns, strict=True)
    starts = np.cumsum([0, *map(len, numbers)])
    index = scipy.sparse.get_index_dtype(maxval=max(rows, starts[-1]))
    arrays = (
        np.concatenate(values, dtype=np.float32),
        np.concatenate(numbers, dtype=index),
        starts.astype(index),
    )
    return scipy.sparse.csc_array(arrays, (rows, len(columns))).tocsr()


def from_dense(values: np.ndarray) -> Values:
    """Zeros are stored, and NaNs are not."""
    present = ~np.isnan(values)
    starts = np.append(0, present.sum(axis=1).cumsum())
    columns = np.broadcast_to(np.arange(values.shape[1], dtype=np.int32), values.shape)[present]
    return _compact(scipy.sparse.csr_array((values[present], columns, starts), values.shape))


def to_dense(values: Values, zero_columns: np.ndarray) -> np.ndarray:
    """Absent entries become zero in some columns, and NaN in the rest."""
    dense, entries = np.full(values.shape, np.nan, np.float32), values.tocoo()
    dense[:, zero_columns] = 0
    dense[entries.coords] = entries.data
    return dense


def select(values: Values, keep: np.ndarray, width: int, columns: np.ndarray, data: Any) -> Values:
    """The same rows, with new columns and data for the entries, of which some are kept."""
    starts = values.indptr
    if not keep.all():
        starts = np.append(0, keep.cumsum())[starts]
        columns, data = columns[keep], data[keep]
    return _compact(scipy.sparse.csr_array((data, columns, starts), (values.shape[0], width)))


def _compact(csr: Values) -> Values:
    index = scipy.sparse.get_index_dtype(maxval=max(csr.nnz, *csr.shape))
    csr.data = csr.data.astype(np.float32, copy=False)
    csr.indices = csr.indices.astype(index, copy=False)
    csr.indptr = csr.indptr.astype(index, copy=False)
    return csr
