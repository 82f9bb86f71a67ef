"""Tells Dask the true size of sparse arrays, which it would otherwise take for about 50 bytes.

Dask imports this module at start-up through an entry point, so it stands outside the package to
avoid the package's heavy imports.
"""

from importlib.metadata import version
from typing import Any

from packaging.version import Version


def register(sizeof: Any) -> None:
    """Add pydata/sparse and SciPy arrays to Dask's ``sizeof``, without importing either yet."""

    @sizeof.register_lazy("sparse")
    def register_pydata() -> None:
        import sparse

        sizeof.register((sparse.COO, sparse.GCXS), lambda array: int(array.nbytes))

    if Version(version("dask")) < Version("2026.11"):
        # This takes the place of Dask's own hook, which knows SciPy's matrices but not its arrays.
        @sizeof.register_lazy("scipy")
        def register_scipy() -> None:
            from scipy.sparse import sparray, spmatrix

            sizeof.register((sparray, spmatrix), lambda a: sum(map(sizeof, vars(a).values())))
