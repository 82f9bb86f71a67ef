"""Every call to CuPy and cuDF. They are imported only once there is a GPU to use."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import scipy.sparse

_FRAMES, _SPARSE, _DENSE = "cudf", "cupyx", "cupy"


def package_of(data: Any) -> str:
    return type(data).__module__.partition(".")[0]


def holds(data: Any) -> bool:
    return package_of(data) in (_FRAMES, _SPARSE, _DENSE)


def is_sparse(data: Any) -> bool:
    return package_of(data) == _SPARSE


def to_host(data: Any) -> Any:
    """The like of it in pandas, SciPy or NumPy. What is not on a GPU comes back as it is."""
    if package_of(data) == _FRAMES:
        return data.to_pandas()
    if package_of(data) == _DENSE:
        return data.get(order="A")
    return data.get() if is_sparse(data) else data


def is_dense_numbers(data: Any) -> bool:
    """On a GPU, and with neither text nor categories."""
    if package_of(data) == _FRAMES and data.ndim == 2:
        return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in data.dtypes)
    return package_of(data) == _DENSE and data.ndim == 2 and data.dtype.kind in "biuf"


def as_float32(data: Any) -> Any:
    """Dense numbers as an array on the GPU in use, with NaN for null."""
    if package_of(data) == _FRAMES:
        data = data.astype(np.float32).to_cupy(na_value=np.nan)
    return upload(data).astype(np.float32, copy=False)


def number_in(device: str) -> int | None:
    """The N of ``cuda:N``."""
    return int(device[5:]) if device.startswith("cuda:") else None


def using(device: str) -> contextlib.AbstractContextManager[Any]:
    """For this thread. A device that is not CUDA's needs nothing."""
    if (number := number_in(device)) is None:
        return contextlib.nullcontext()
    import cupy

    return cupy.cuda.Device(number)


def upload(values: Any) -> Any:
    """To the GPU in use. XGBoost takes no sparse rows there, so what they lack becomes NaN."""
    import cupy

    if not scipy.sparse.issparse(values):
        return cupy.asarray(values)
    entries, dense = values.tocoo(), cupy.full(values.shape, np.nan, np.float32)
    dense[cupy.asarray(entries.row), cupy.asarray(entries.col)] = cupy.asarray(entries.data)
    return dense


def beside(other: Any, values: Any) -> Any:
    """Dense values, on the same device as another array."""
    if not holds(other):
        return to_host(values)
    with other.device:
        return upload(values)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """A GPU has no array for text, so that one is NumPy's."""
    import cupy

    return (np if dtype.hasobject else cupy).empty(shape, dtype)


def labelled(values: Any, index: Any) -> Any:
    import cudf

    if values.ndim == 1:
        return cudf.Series(values, index=index, name=0, nan_as_null=False)
    return cudf.DataFrame(values, index=index, nan_as_null=False)


def release_cache(device: str) -> None:
    """CuPy keeps what it has freed, where XGBoost cannot have it."""
    if number_in(device) is not None:
        import cupy

        with using(device):
            cupy.get_default_memory_pool().free_all_blocks()


def free_bytes(device: str) -> int:
    if number_in(device) is None:
        return 0
    release_cache(device)
    return using(device).mem_info[0]  # type: ignore[attr-defined]
