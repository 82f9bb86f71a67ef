"""NCCL, through which ranks on GPUs add up their histograms. It has connections of its own."""

from __future__ import annotations

import os

import psutil
from distributed.comm import get_address_host

from dask_boost.cluster.failures import Unreachable
from dask_boost.cluster.tracker import cause_in

_INTERFACE = "NCCL_SOCKET_IFNAME"


def follow_dask(address: str) -> None:
    """Left to itself, NCCL may choose an interface that leads nowhere. It reads this only once."""
    host = get_address_host(address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == host for own in addresses):
            os.environ.setdefault(_INTERFACE, f"={name}")


def failure(error: Exception, worker: str) -> Unreachable:
    """If it turns out that a peer was lost, the fit restarts as after any interruption."""
    said = next((line for line in str(error).splitlines() if "NCCL" in line), cause_in(error))
    return Unreachable(
        f"NCCL failed on worker {worker}, with {_INTERFACE}={os.environ.get(_INTERFACE, '')}: "
        f"{said.rpartition(']: ')[2].strip()} Start the workers with NCCL_DEBUG=INFO to see why. "
        f"The usual causes are another interface in {_INTERFACE}, closed ports between hosts, and "
        "a container with too small a /dev/shm."
    )
