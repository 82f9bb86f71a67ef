"""Stands in for CuPy. Like its arrays, these neither turn into NumPy's nor mix with them."""

import sys
import threading
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

FREE_BYTES = 2**33
_METHODS = {"any", "all", "argmax", "argsort", "astype", "copy", "reshape", "sort"}
_current = threading.local()


contexts = set()
"""The GPUs on which this process has taken memory. Since CUDA 12, to choose one does that."""
pool = {"reserved": 0, "used": 0}


class Device:
    def __init__(self, device=None):
        self.id = device


def _set_device(device):
    _current.id = device
    contexts.add(device)


runtime = SimpleNamespace(
    getDevice=lambda: getattr(_current, "id", 0),
    setDevice=_set_device,
    memGetInfo=lambda: (FREE_BYTES - pool["reserved"], FREE_BYTES),
    deviceGetAttribute=lambda attrib, device: 1,
    deviceGetMemPool=lambda device: pool,
    memPoolGetAttribute=lambda pool, attr: pool[attr],
    memPoolSetAttribute=lambda pool, attr, value: pool.update({attr: value}),
    cudaDevAttrMemoryPoolsSupported=115,
    cudaMemPoolAttrReservedMemCurrent="reserved",
    cudaMemPoolAttrUsedMemCurrent="used",
    cudaMemPoolAttrReleaseThreshold="threshold",
)


def _bare(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_bare, value))
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value._values if isinstance(value, ndarray) else value


def _call(function, *args, **options):
    result = function(*_bare(args), **{name: _bare(value) for name, value in options.items()})
    return ndarray(result) if isinstance(result, np.ndarray | np.generic) else result


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, values):
        if values.dtype.kind not in "biuf":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        self._values, self.device = np.asarray(values), Device(getattr(_current, "id", 0))

    def __getattr__(self, name):
        if name in ("shape", "ndim", "dtype", "size", "nbytes"):
            return getattr(self._values, name)
        if name == "T":
            return ndarray(self._values.T)
        if name in _METHODS:
            return lambda *args, **options: _call(getattr(self._values, name), *args, **options)
        raise AttributeError(name)

    def get(self, order="C"):
        return self._values.copy(order)

    def set(self, values):
        self._values[...] = values

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return _call(getattr(ufunc, method), *args, **options)

    def __array_function__(self, function, types, args, options):
        return _call(function, *args, **options)

    def __getitem__(self, index):
        return ndarray(self._values[_index(index)])

    def __setitem__(self, index, value):
        self._values[_index(index)] = _bare(value)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self._values)

    def __int__(self):
        return int(self._values)


def _index(index):
    """An index may be NumPy's."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(part._values if isinstance(part, ndarray) else part for part in parts)


def asarray(values):
    return values if isinstance(values, ndarray) else ndarray(np.array(values))


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **options: _call(getattr(np, name), *args, **options)


# Dask then pickles these arrays.
sys.modules["distributed.protocol.cupy"] = SimpleNamespace()
cuda = SimpleNamespace(
    Device=Device,
    runtime=runtime,
    driver=SimpleNamespace(ctxGetCurrent=lambda: int(hasattr(_current, "id"))),
    malloc_async="from the pool",
    set_allocator=lambda allocator=None: pool.update(allocator=allocator),
)
