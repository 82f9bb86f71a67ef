"""Wrappers for every call to CuPy and cuDF, which are imported only once there is a GPU to use."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

_FRAMES, _SPARSE, _DENSE = "cudf", "cupyx", "cupy"
_device = contextvars.ContextVar[int | None]("device", default=None)


def package_of(data: Any) -> str:
    """Return the name of the top-level package that defines the type of ``data``."""
    return type(data).__module__.partition(".")[0]


def is_on_gpu(data: Any) -> bool:
    """Return whether ``data`` is on a GPU: a cuDF object, or a dense or sparse CuPy array."""
    return package_of(data) in (_FRAMES, _SPARSE, _DENSE)


def is_sparse(data: Any) -> bool:
    """Return whether ``data`` is a sparse matrix of CuPy."""
    return package_of(data) == _SPARSE


def to_host(data: Any) -> Any:
    """Copy GPU data to its equivalent in pandas, SciPy or NumPy. Return other data as it is."""
    if package_of(data) == _FRAMES:
        return data.to_pandas()
    if package_of(data) == _DENSE:
        return data.get(order="A")
    return data.get() if is_sparse(data) else data


def is_dense_numbers(data: Any) -> bool:
    """Return whether ``data`` is a dense 2-d table on a GPU, of only numbers and booleans."""
    if package_of(data) == _FRAMES and data.ndim == 2:
        return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in data.dtypes)
    return package_of(data) == _DENSE and data.ndim == 2 and data.dtype.kind in "biuf"


def as_float32(data: Any) -> Any:
    """Convert dense numbers to a float32 array on the current GPU, with NaN for null."""
    if package_of(data) == _FRAMES:
        data = data.astype(np.float32).to_cupy(na_value=np.nan)
    return upload(data).astype(np.float32, copy=False)


def cuda_ordinal(device: str) -> int | None:
    """Return the N of the device ``cuda:N``, or None for any other device."""
    return int(device[5:]) if device.startswith("cuda:") else None


@contextlib.contextmanager
def using(device: str) -> Iterator[None]:
    """Make ``device`` this thread's current GPU inside the block, if it is ``cuda:N``.

    A thread that has used no GPU before stays on this one. CuPy's own context manager would go
    back to GPU 0, and since CUDA 12 that takes memory there, or fails if another process has it.
    """
    number = cuda_ordinal(device)
    if number is None:
        yield
        return
    import cupy

    before = cupy.cuda.runtime.getDevice()  # It loads the driver, for the next call.
    had_gpu = cupy.cuda.driver.ctxGetCurrent()
    cupy.cuda.runtime.setDevice(number)
    token = _device.set(number)
    try:
        yield
    finally:
        _device.reset(token)
        if had_gpu:
            cupy.cuda.runtime.setDevice(before)


def thread_initializer() -> Callable[[], None]:
    """Return a function that puts a new thread on the GPU that this one is ``using``, if any.

    Each call to XGBoost ends by setting the thread's GPU, which would otherwise start GPU 0.
    """
    number = _device.get()

    def initialize() -> None:
        if number is not None:
            import cupy

            cupy.cuda.runtime.setDevice(number)
            _device.set(number)

    return initialize


def run_kernels() -> None:
    """Have CuPy compile and run kernels on the current GPU, for which it needs NVRTC."""
    import cupy

    cupy.isnan(cupy.sort(cupy.arange(2, dtype=np.float32))).any().get()


def use_async_pool() -> None:
    """Have CuPy allocate from the current GPU's pool, as XGBoost does with its own setting.

    By default the pool would hand its memory back to the driver at each synchronisation.
    """
    import cupy

    runtime = cupy.cuda.runtime
    pool, (_, total) = runtime.deviceGetMemPool(runtime.getDevice()), runtime.memGetInfo()
    runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, total)
    cupy.cuda.set_allocator(cupy.cuda.malloc_async)  # `MemoryAsyncPool` would start every GPU.


def upload(values: Any) -> Any:
    """Return ``values`` as a dense CuPy array on the current GPU.

    XGBoost takes no sparse rows there, so their absent entries become NaN.
    """
    import cupy

    def copied(array: np.ndarray) -> Any:
        # `cupy.asarray` would go by way of pinned host memory, which its pool then keeps.
        copy = cupy.empty(array.shape, array.dtype, "F" if array.flags.f_contiguous else "C")
        copy.set(array)
        return copy

    if not scipy.sparse.issparse(values):
        return copied(values) if isinstance(values, np.ndarray) else cupy.asarray(values)
    entries, dense = values.tocoo(), cupy.full(values.shape, np.nan, np.float32)
    dense[copied(entries.row), copied(entries.col)] = copied(entries.data)
    return dense


def to_device_of(other: Any, values: Any) -> Any:
    """Return dense ``values`` on the device that ``other`` is on, whether a GPU or the host."""
    if not is_on_gpu(other):
        return to_host(values)
    with using(f"cuda:{other.device.id}"):
        return upload(values)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Return an uninitialised array: CuPy's, or NumPy's for text, which CuPy cannot hold."""
    import cupy

    return (np if dtype.hasobject else cupy).empty(shape, dtype)


def to_cudf(values: Any, index: Any, names: Sequence[Hashable] | None) -> Any:
    """Wrap an array in a cuDF Series (if 1-d) or DataFrame with the given index and names."""
    import cudf

    if values.ndim == 1:
        return cudf.Series(values, index=index, name=names[0] if names else 0, nan_as_null=False)
    return cudf.DataFrame(values, index=index, columns=names and list(names), nan_as_null=False)


def release_cache(device: str) -> None:
    """Hand the memory that CuPy has cached back to the GPU, so that XGBoost can use it."""
    if cuda_ordinal(device) is not None:
        import cupy

        with using(device):
            cupy.get_default_memory_pool().free_all_blocks()


def free_bytes(device: str) -> int:
    """Return the free memory of a GPU, or 0 for other devices.

    That includes what CuPy has cached, and what lies unused in CUDA's asynchronous pool.
    """
    number = cuda_ordinal(device)
    if number is None:
        return 0
    import cupy

    release_cache(device)
    with using(device):
        runtime = cupy.cuda.runtime
        free, _ = runtime.memGetInfo()
        if runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, number):
            pool = runtime.deviceGetMemPool(number)
            free += runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrReservedMemCurrent)
            free -= runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrUsedMemCurrent)
    return free
