"""Tells Dask the size of pydata's sparse arrays. By itself it takes a GCXS for 50 bytes.

Dask imports this at start-up, through an entry point, so it stands outside the package and its
heavy imports.
"""

from typing import Any


def register(sizeof: Any) -> None:
    @sizeof.register_lazy("sparse")
    def register_pydata() -> None:
        import sparse

        sizeof.register((sparse.COO, sparse.GCXS), lambda array: int(array.nbytes))
