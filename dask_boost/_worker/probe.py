"""Finds a worker's cores, memory and GPUs.

GPUs are found through NVML, which unlike CUDA takes none of their memory.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.system
import distributed.system
import psutil
import xgboost
from distributed import Worker

from dask_boost._internals import dask_servers
from dask_boost._planning.resources import Cuda, Gpu, Hardware, Probe

_INSTALL = "Install dask-boost[cuda12] or dask-boost[cuda13] there"


def probe(worker: Worker) -> Probe:
    """Return what this worker has: threads, cores, memory, XGBoost version and GPUs."""
    if hasattr(os, "sched_getaffinity"):
        affinity = frozenset(os.sched_getaffinity(os.getpid()))
    else:
        affinity = frozenset(range(os.cpu_count() or 1))
    cgroup = machine = ""
    with contextlib.suppress(OSError):
        cgroup = Path("/proc/self/cgroup").read_text()
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    return Probe(
        address=worker.address,
        name=str(worker.name),
        host=worker.ip,
        nthreads=dask_servers.thread_count(worker),
        cores=dask.system.cpu_count(),
        affinity=affinity,
        cgroup=cgroup,
        memory_limit=dask_servers.memory_limit(worker),
        host_memory=distributed.system.memory_limit(),
        xgboost_version=xgboost.__version__,
        cuda=probe_cuda(worker),
        hardware=Hardware(machine, os.cpu_count() or 1, bandwidth=_rated_bandwidth(worker.ip)),
    )


def _rated_bandwidth(ip: str) -> float:
    """Return the bytes a second of the interface that has an address, or 0 if it does not tell."""
    with contextlib.suppress(OSError):
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == ip for address in addresses):
                return psutil.net_if_stats()[name.partition(":")[0]].speed * 1e6 / 8
    return 0


def probe_cuda(worker: Worker) -> Cuda:
    """Return the GPUs that this worker sees, and any reason why it cannot use them."""
    build, (gpus, obstacle) = xgboost.build_info(), _look()
    if not build["USE_CUDA"]:
        obstacle = "XGBoost is built without CUDA. Install xgboost in place of xgboost-cpu"
    elif not (obstacle or importlib.util.find_spec("cupy")):
        obstacle = f"CuPy is missing. {_INSTALL}"
    return Cuda(gpus, obstacle, dask_servers.is_cuda_worker(worker), bool(build.get("USE_NCCL")))


def _look() -> tuple[tuple[Gpu, ...], str | None]:
    """Return the visible GPUs according to NVML, and any reason why they cannot be used."""
    try:
        import pynvml
    except ImportError:
        return (), f"nvidia-ml-py is missing, and is needed to find GPUs. {_INSTALL}"
    try:
        pynvml.nvmlInit()
        cards, instances = _inventory(pynvml)
    except pynvml.NVMLError as error:
        return (), f"NVIDIA's driver does not answer: {error}"
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible(cards, instances, setting)
    if not gpus:
        return (
            (),
            f"there is no GPU with CUDA_VISIBLE_DEVICES={setting!r}"
            if cards
            else "there is no GPU",
        )
    by_number = setting is None or setting.lstrip()[:1].isdigit()
    is_ordered = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if by_number and len({card.name for card in cards}) > 1 and not is_ordered:
        return gpus, (
            "the GPUs are of several models, so CUDA and the driver may number them differently. "
            "Start the worker with CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return gpus, None


def visible(cards: list[Gpu], instances: list[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """Return the GPUs that CUDA would see with ``CUDA_VISIBLE_DEVICES=setting``, in its order.

    As in CUDA, the list ends at an entry that matches no single GPU, a repeated entry leaves none,
    and only one MIG instance is used.
    """
    found: list[Gpu] = []
    entries = map(str, range(len(cards))) if setting is None else setting.split(",")
    for entry in map(str.strip, entries):
        if entry.isdigit():
            matches = cards[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in cards + instances if entry[4:] and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in found:
            return ()
        found += matches
    parts = [part for gpu in found for part in instances if gpu.uuid in (part.uuid, part.card)]
    return tuple(parts[:1] or found)


def _inventory(nvml: Any) -> tuple[list[Gpu], list[Gpu]]:
    """Return the whole cards in the driver's order, and their MIG instances.

    NVML also counts cards that are lost, or that this job may not open. CUDA does not.
    """
    cards, instances = [], []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
            bus = nvml.nvmlDeviceGetPciInfo(handle)
            place = (bus.domain, bus.bus, bus.device)
            cards.append(Gpu(uuid, uuid, name, place))
            instances += [
                Gpu(nvml.nvmlDeviceGetUUID(part), uuid, nvml.nvmlDeviceGetName(part), (*place, i))
                for i, part in enumerate(_instances(nvml, handle))
            ]
    return cards, instances


def _instances(nvml: Any, card: Any) -> Iterator[Any]:
    """Yield the NVML handles of a card's MIG instances, if MIG is enabled."""
    try:
        if nvml.nvmlDeviceGetMigMode(card)[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return
    except nvml.NVMLError_NotSupported:
        return
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except nvml.NVMLError_NotFound:
            continue
