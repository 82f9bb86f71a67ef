"""The public ``open_matrix``."""

from __future__ import annotations

import os

from distributed import Client

from dask_boost._client.matrix import DaskDMatrix, matrix_of
from dask_boost._client.matrix_arguments import Workers, check_storage, checked_workers
from dask_boost._client.reading import folder_at
from dask_boost._session import connection
from dask_boost._table.folder import open_folder


@connection.for_any_client
def open_matrix(
    client: Client,
    path: str | os.PathLike[str],
    *,
    storage: str = "auto",
    workers: Workers | None = None,
) -> DaskDMatrix:
    """Return a matrix that ``save`` or ``dask boost prepare`` has written, on any cluster.

    This reads only its description. The workers read the rows once a call needs them, so keep the
    folder as it is for as long as the matrix is open.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    path : str or path
        The folder, as a path or fsspec URL that the client and all workers can read.
    storage, workers : optional
        As in ``DaskDMatrix``.

    Returns
    -------
    DaskQuantileDMatrix or DaskDMatrix
        Whichever was saved.

    Raises
    ------
    DataError
        If the folder is no saved matrix, or one of its files is missing or cut short. Other damage
        is found by the call that reads the file.

    Examples
    --------
    >>> import tempfile
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dask_boost.DaskQuantileDMatrix(client, X, X[:, 0]).save(folder)
    ...     dtrain = dask_boost.open_matrix(client, folder)
    ...     out = dask_boost.train(client, {}, dtrain, 10)
    >>> dtrain.num_row()
    1000
    """
    check_storage(storage)
    return matrix_of(client, open_folder(folder_at(path)), storage, checked_workers(workers))
