"""The same numbers, in each sparse container that users hold them in."""

import operator

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse


def untidy_csr(X):
    """Unsorted int64 indices, each value as two halves, and a stored zero in every row."""
    rng = np.random.default_rng(0)
    rows, columns = X.nonzero()
    data = np.concatenate([X[rows, columns] / 2, X[rows, columns] / 2, np.zeros(len(X))])
    columns = np.concatenate([columns, columns, rng.integers(0, X.shape[1], len(X))])
    rows = np.concatenate([rows, rows, np.arange(len(X))])
    order = np.lexsort([rng.random(len(rows)), rows])
    starts = np.searchsorted(rows[order], np.arange(len(X) + 1))
    csr = scipy.sparse.csr_array((data[order], columns[order], starts), X.shape)
    assert csr.indices.dtype == np.int64
    return csr


def nan_for_zero(X):
    return np.where(X == 0, np.nan, X)


def sparse_frame(X, fill=0):
    return pd.DataFrame(X).astype(pd.SparseDtype(X.dtype, fill))


CONTAINERS = {
    **{
        name: getattr(scipy.sparse, name)
        for name in (f"{f}_{kind}" for f in ("csr", "csc", "coo") for kind in ("matrix", "array"))
    },
    "untidy csr": untidy_csr,
    "untidy coo": lambda X: untidy_csr(X).tocoo(),
    "int16 csr": lambda X: scipy.sparse.csr_matrix(X.astype(np.int16)),
    "pydata COO": sparse.COO.from_numpy,
    "pydata COO, NaN": lambda X: sparse.COO.from_numpy(nan_for_zero(X), fill_value=np.nan),
    "GCXS by row": lambda X: sparse.GCXS.from_numpy(X, compressed_axes=[0]),
    "GCXS by column": lambda X: sparse.GCXS.from_numpy(X, compressed_axes=[1]),
    "frame": sparse_frame,
    "frame of integers": lambda X: sparse_frame(X.astype(int)),
    "frame, NaN": lambda X: sparse_frame(nan_for_zero(X), np.nan),
}


def on_gpu(module, function, prepare=lambda X: X):
    """The library is imported, or the test skipped, only once the container is used."""
    return lambda X: operator.attrgetter(function)(pytest.importorskip(module))(prepare(X))


def frame_with_nulls(X):
    """cuDF reads pandas' NaN as null."""
    return pd.DataFrame(nan_for_zero(X)).rename(columns=str)


GPU_CONTAINERS = {
    "CuPy": on_gpu("cupy", "asarray", nan_for_zero),
    "CuPy, float64 by columns": on_gpu(
        "cupy", "asarray", lambda X: np.asfortranarray(nan_for_zero(X), float)
    ),
    "cuDF": on_gpu("cudf", "from_pandas", frame_with_nulls),
    **{
        f"cupyx {form}": on_gpu("cupyx.scipy.sparse", f"{form}_matrix", scipy.sparse.csr_matrix)
        for form in ("csr", "csc", "coo")
    },
}


def sparse_data(rows=2400, columns=40, seed=0):
    """Small whole numbers, with empty rows, columns and runs of rows. Zero decides the label."""
    rng = np.random.default_rng(seed)
    X = rng.choice([-2, -1, 1, 2, 3], (rows, columns)) * (rng.random((rows, columns)) < 0.2)
    X[:, :3] = X[:, 10:20] = X[:, -1] = X[::7] = X[600:1200] = 0
    y = 2 * (X[:, 4] == 0) + X[:, 21] * (X[:, 30] != 0) + X[:, 38] + rng.normal(size=rows) / 4
    return X.astype(np.float32), y.astype(np.float32)


def collection(parts, meta=None):
    if hasattr(parts[0], "iloc"):
        return dd.from_delayed(list(map(dask.delayed, parts)), meta=parts[0].iloc[:0])
    name = f"parts-{dask.base.tokenize(np.random.default_rng().random())}"
    chunks = (tuple(part.shape[0] for part in parts), parts[0].shape[1:])
    graph = {(name, i, 0): part for i, part in enumerate(parts)}
    return da.Array(graph, name, chunks, dtype=parts[0].dtype, meta=meta)


def held_in(container, X, rows=600):
    make = (CONTAINERS | GPU_CONTAINERS).get(container, container)
    parts = [make(X[start : start + rows]) for start in range(0, len(X), rows)]
    # Only the meta keeps a pydata array's fill value. The others go without, as users' often do.
    declares = isinstance(parts[0], sparse.SparseArray) or container in GPU_CONTAINERS
    return collection(parts, parts[0] if declares else None)


def random_csr(rows, width, a_row, seed=0):
    rng = np.random.default_rng(seed)
    columns, starts = rng.integers(0, width, rows * a_row), np.arange(rows + 1) * a_row
    columns[::a_row] = width - 1 - np.arange(rows) % 2
    csr = scipy.sparse.csr_matrix((rng.random(len(columns), "f4"), columns, starts), (rows, width))
    csr.sum_duplicates()
    return csr, (np.arange(rows) % 2).astype("f4")
