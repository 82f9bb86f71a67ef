"""Stands in for NVML. A card is its model's name and the number of its MIG instances.

A card with no name is one that cannot be opened.
"""

from types import SimpleNamespace

CARDS = [("A100", 0), ("A100", 0)]
HAS_DRIVER = True
NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    pass


class NVMLError_NotSupported(NVMLError):
    pass


class NVMLError_NotFound(NVMLError):
    pass


def nvmlInit():
    if not HAS_DRIVER:
        raise NVMLError("Driver Not Loaded")


def nvmlDeviceGetCount():
    return len(CARDS)


def nvmlDeviceGetHandleByIndex(index):
    if not CARDS[index][0]:
        raise NVMLError("GPU is lost")
    return (index,)


def nvmlDeviceGetUUID(handle):
    return ("GPU-" if len(handle) == 1 else "MIG-") + "-".join(f"{n}abc" for n in handle)


def nvmlDeviceGetName(handle):
    return CARDS[handle[0]][0]


def nvmlDeviceGetPciInfo(handle):
    return SimpleNamespace(domain=0, bus=16 + handle[0], device=0)


def nvmlDeviceGetMigMode(handle):
    name, instances = CARDS[handle[0]]
    if name != "A100":
        raise NVMLError_NotSupported
    return [int(instances > 0)] * 2


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if index >= CARDS[handle[0]][1]:
        raise NVMLError_NotFound
    return (*handle, index)
