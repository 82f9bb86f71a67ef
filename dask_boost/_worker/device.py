"""Checks that XGBoost runs on the device it was given, and measures a GPU's free memory.

Throughout, ``where`` names the process for error messages.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgboost
from distributed import Worker
from xgboost.core import XGBoostError

from dask_boost._blocks import gpu
from dask_boost._config import ASYNC_POOL
from dask_boost._internals import dask_servers, xgboost_native
from dask_boost._internals.xgboost_native import cause_in
from dask_boost._model.model_json import learner_config
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.job import GpuUsage
from dask_boost.errors import BudgetError, DeviceError


def check_device_used(booster: xgboost.Booster, device: str, where: str) -> None:
    """Raise ``DeviceError`` unless the booster is really using ``device``.

    XGBoost only warns when it takes the CPU, or another GPU, in place of one it cannot use.
    """
    used = learner_config(booster)["generic_param"]["device"]
    if used != device and not used[:4] == device[:4] == "sycl":
        raise DeviceError(
            f"XGBoost was given {device} on {where}, and took {used}. Its CUDA "
            f"{xgboost.build_info().get('CUDA_VERSION', ['none'])[0]} finds no such GPU: check "
            "that nvidia-smi shows one, and that version or a later one. Or set device='cpu'."
        )


@contextlib.contextmanager
def first_use(device: str, where: str) -> Iterator[None]:
    """Wrap XGBoost's first use of a device, and turn its failure into a ``DeviceError``.

    XGBoost's warnings are silenced, so the caller must also call ``check_device_used``.
    """
    try:
        with xgboost.config_context(verbosity=0):
            yield
    except XGBoostError as error:
        _check_not_full(error, device, where)
        raise DeviceError(
            f"The XGBoost on {where} cannot use {device}: {cause_in(error)} Install an XGBoost "
            "that is built for this device, or set device='cpu'."
        ) from None


def try_device(device: str, where: str) -> None:
    """Train a model of one row on the device, and raise ``DeviceError`` if that fails.

    On a GPU, CuPy must run a kernel too. This starts CUDA, so that what CUDA takes of host and
    GPU memory can be measured.
    """
    with first_use(device, where):
        booster = xgboost.train({"device": device}, xgboost.DMatrix(np.zeros((1, 1)), [0]), 1)
        check_device_used(booster, device, where)
    try:
        if is_cuda(device):
            gpu.run_kernels()
    except Exception as error:  # CuPy's errors have no common base.
        _check_not_full(error, device, where)
        raise DeviceError(
            f"CuPy cannot run a kernel on {where}: {error}. It needs NVRTC and CUDA's headers, "
            "which cupy-cuda12x[ctk] and cupy-cuda13x[ctk] install. Or set device='cpu'."
        ) from None


@contextlib.contextmanager
def configured(settings: dict[str, Any], device: str) -> Iterator[None]:
    """Apply the client's settings for XGBoost to this thread. Only a GPU can take a pool."""
    if not is_cuda(device):
        settings = {name: value for name, value in settings.items() if name != ASYNC_POOL}
    elif settings.get(ASYNC_POOL):
        gpu.use_async_pool()
    with xgboost.config_context(**settings):
        yield


@contextlib.contextmanager
def working_on(device: str, where: str) -> Iterator[None]:
    """Make ``device`` CuPy's current GPU inside the block, and free CuPy's cache afterwards.

    Running out of GPU memory becomes a ``BudgetError``.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(gpu.using(device))
        except (ImportError, RuntimeError) as error:
            _check_not_full(error, device, where)
            raise DeviceError(
                f"CuPy cannot use {device} on {where}: {error}. Install the CuPy for a CUDA "
                "version that nvidia-smi shows there, or an earlier one. Or set device='cpu'."
            ) from None
        stack.callback(gpu.release_cache, device)
        try:
            yield
        except (RuntimeError, XGBoostError, MemoryError) as error:
            _check_not_full(error, device, where)
            raise


def _check_not_full(error: Exception, device: str, where: str) -> None:
    """Raise ``BudgetError`` if an error says that a GPU has run out of memory."""
    is_cupys = isinstance(error, MemoryError) and gpu.package_of(error) == "cupy"
    if is_cuda(device) and (is_cupys or xgboost_native.GPU_IS_FULL.search(str(error))):
        raise BudgetError(
            f"The GPU of {where} ran out of memory: other work on it, or XGBoost, takes more than "
            "was planned. Free what nvidia-smi shows on it, or lower boost.gpu.fraction, so that "
            "more is paged from the host."
        ) from None


def gpu_usage(worker: Worker, device: str, own_bytes: int, uses_pool: bool) -> GpuUsage:
    """Measure a worker's GPU for the planner. ``own_bytes`` are taken, but free for a fit.

    XGBoost cannot use an RMM pool, unless it is built with RMM and ``uses_pool`` is set.
    """
    pool, results = dask_servers.rmm_pool_bytes(worker), dask_servers.gpu_result_bytes(worker)
    free = gpu.free_bytes(device) + own_bytes
    if uses_pool and xgboost.build_info().get("USE_RMM"):
        free, pool = free + max(0, pool - results), 0
    return GpuUsage(free, dask_servers.device_memory_limit(worker), pool, results)
