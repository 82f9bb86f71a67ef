"""Converts between CSR and other containers, sparse (SciPy, pydata, pandas) or dense.

Sparse containers are read without densifying them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dask_boost._blocks import gpu
from dask_boost._blocks.block import Values

MOST_COLUMNS = 2**31 - 1
"""The most columns that XGBoost supports: it stores a split's column in 31 bits."""


def is_sparse_array(array: Any) -> bool:
    """Return whether ``array`` is a sparse array of SciPy, CuPy or pydata's ``sparse``."""
    # pydata's package is recognised by name: it is optional, and takes seconds to import.
    return scipy.sparse.issparse(array) or gpu.package_of(array) == "sparse" or gpu.is_sparse(array)


def is_sparse_dtype(dtype: Any) -> bool:
    """Return whether ``dtype`` is that of a sparse pandas column."""
    return isinstance(dtype, pd.SparseDtype)


def sliceable(partition: Any) -> Any:
    """Return a partition in a form whose rows can be sliced.

    SciPy's and CuPy's sparse arrays become CSR, because some of their formats cannot be sliced.
    """
    return (
        partition.tocsr()
        if scipy.sparse.issparse(partition) or gpu.is_sparse(partition)
        else partition
    )


def joinable(partition: Any, declared_fill: Any) -> Any:
    """Return a chunk of an array in a form that Dask can concatenate with other chunks.

    Dask resets the fill value of the pydata COOs that it moves, and pydata concatenates only arrays
    with equal fill values. So sparse chunks become CSR if the declared fill value is not zero.
    """
    loses_fill = declared_fill != 0 and is_sparse_array(partition)
    return from_array(partition) if loses_fill else sliceable(partition)


def from_array(array: Any) -> Values:
    """Copy the stored entries of a SciPy or pydata array to CSR.

    Duplicate entries add up, as they do in ``toarray``.
    """
    if scipy.sparse.issparse(array):
        csr = scipy.sparse.csr_array(array.tocsr(copy=True))
    else:
        coo = array.asformat("coo")
        csr = scipy.sparse.csr_array((coo.data.astype(np.float32), coo.coords), coo.shape)
    csr.sum_duplicates()
    return _compact(csr)


def from_columns(columns: Sequence[tuple[np.ndarray, np.ndarray]], rows: int) -> Values:
    """Build CSR rows from columns, each given as its increasing row numbers and their values."""
    row_numbers, values = zip(*columns, strict=True)
    starts = np.cumsum([0, *map(len, row_numbers)])
    index_dtype = scipy.sparse.get_index_dtype(maxval=max(rows, starts[-1]))
    arrays = (
        np.concatenate(values, dtype=np.float32),
        np.concatenate(row_numbers, dtype=index_dtype),
        starts.astype(index_dtype),
    )
    return scipy.sparse.csc_array(arrays, (rows, len(columns))).tocsr()


def from_dense(values: np.ndarray) -> Values:
    """Convert dense rows to CSR, storing the zeros and leaving out the NaNs."""
    present = ~np.isnan(values)
    starts = np.append(0, present.sum(axis=1).cumsum())
    columns = np.broadcast_to(np.arange(values.shape[1], dtype=np.int32), values.shape)[present]
    return _compact(scipy.sparse.csr_array((values[present], columns, starts), values.shape))


def to_dense(values: Values, zero_columns: np.ndarray) -> np.ndarray:
    """Convert CSR rows to dense. Absent entries become 0 in ``zero_columns``, and NaN elsewhere."""
    dense, entries = np.full(values.shape, np.nan, np.float32), values.tocoo()
    dense[:, zero_columns] = 0
    dense[entries.coords] = entries.data
    return dense


def select(values: Values, keep: np.ndarray, width: int, columns: np.ndarray, data: Any) -> Values:
    """Rebuild CSR rows, ``width`` columns wide, from the entries for which ``keep`` is true.

    ``keep``, ``columns`` and ``data`` have an element for each stored entry of ``values``. The last
    two give its new column and its new value.
    """
    starts = values.indptr
    if not keep.all():
        starts = np.append(0, keep.cumsum())[starts]
        columns, data = columns[keep], data[keep]
    return _compact(scipy.sparse.csr_array((data, columns, starts), (values.shape[0], width)))


def stacked(parts: Sequence[Values]) -> Values:
    """Return some rows one after another, which are all dense or all CSR."""
    is_sparse = scipy.sparse.issparse(parts[0])
    return scipy.sparse.vstack(parts, "csr") if is_sparse else np.concatenate(parts)


def with_columns(values: Values, columns: np.ndarray, replacement: Values) -> Values:
    """Return CSR rows in which some columns have the entries of ``replacement``, zeros included."""
    old, new = values.tocoo(), replacement.tocoo()
    keep = ~np.isin(old.col, columns)
    coords = np.append(old.row[keep], new.row), np.append(old.col[keep], columns[new.col])
    data = np.append(old.data[keep], new.data)
    return _compact(scipy.sparse.csr_array((data, coords), values.shape))


def _compact(csr: Values) -> Values:
    """Convert a CSR array in place to float32 values and the smallest index dtype that fits."""
    index_dtype = scipy.sparse.get_index_dtype(maxval=max(csr.nnz, *csr.shape))
    csr.data = csr.data.astype(np.float32, copy=False)
    csr.indices = csr.indices.astype(index_dtype, copy=False)
    csr.indptr = csr.indptr.astype(index_dtype, copy=False)
    return csr
