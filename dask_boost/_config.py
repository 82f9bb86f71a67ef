"""Registers the defaults in ``boost.yaml`` with Dask's configuration, and reads the settings."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import dask
import xgboost
import yaml
from dask.utils import parse_bytes, parse_timedelta
from distributed.utils import parse_ports

from dask_boost import _xgboost_version

dask.config.update_defaults(yaml.safe_load(files(__package__).joinpath("boost.yaml").read_text()))

ASYNC_POOL = "use_cuda_async_pool"
_changing = threading.RLock()


@contextlib.contextmanager
def temporarily(settings: dict[str, Any]) -> Iterator[None]:
    """Do as ``dask.config.set``, but in one thread at a time.

    Dask's configuration belongs to the process. If two threads overlapped, the second would take
    the first one's value for the original, and restore that for good.
    """
    with _changing, dask.config.set(settings):
        yield


def seconds(key: str, least: float = 0) -> float:
    """Return the duration that ``boost.<key>`` is set to, which must be at least ``least``."""
    value = dask.config.get(f"boost.{key}")
    with contextlib.suppress(ValueError, KeyError, TypeError, IndexError):
        duration = parse_timedelta(value)
        if duration >= least:
            return duration
    raise ValueError(
        f"boost.{key} is {value!r}. Give a duration of at least {least:g} s, such as '30 seconds'."
    )


def flag(key: str) -> bool:
    """Return whether ``boost.<key>`` is on."""
    value = dask.config.get(f"boost.{key}")
    if not isinstance(value, int):
        raise ValueError(f"boost.{key} is {value!r}. Give True or False.")
    return bool(value)


def worker_ports() -> list[int]:
    """Return the ports that ``boost.worker-port`` names, or else 0, which is any free port."""
    value = dask.config.get("boost.worker-port")
    if value is None:
        return [0]
    if not _xgboost_version.HAS_WORKER_PORT:
        raise ValueError("boost.worker-port needs XGBoost 3.3 or later. Upgrade it, or unset this.")
    with contextlib.suppress(ValueError, TypeError):
        ports = [port or 0 for port in parse_ports(str(value))]
        if all(0 < port < 2**16 for port in ports):
            return ports
    raise ValueError(f"boost.worker-port is {value!r}. Give a port, or a range like '9092:9099'.")


def xgboost_config() -> dict[str, Any]:
    """Return XGBoost's global settings on the client, which a fit applies on the workers too."""
    settings = {name: value for name, value in xgboost.get_config().items() if name != "nthread"}
    # XGBoost refuses to set this on a client that has no GPU.
    return settings | ({ASYNC_POOL: True} if flag("gpu.async-pool") else {})


@dataclass(frozen=True)
class Limits:
    """The client's memory and disk settings, which travel to the workers with its work."""

    memory_fraction: float = 0.75
    disk_directory: str | None = None
    disk_limit: int | None = None
    gpu_fraction: float = 0.9

    @classmethod
    def from_config(cls) -> Limits:
        """Read and check the settings."""
        directory = dask.config.get("boost.disk.directory")
        return cls(
            _fraction("memory"),
            None if directory is None else str(directory),
            _size("disk.limit", least=0, example="200 GB"),
            _fraction("gpu"),
        )


@dataclass(frozen=True)
class Network:
    """What the user has said of the links between hosts."""

    bandwidth: int | None = None
    """In bytes a second. None goes by the workers' interfaces."""
    latency: float = 1e-4
    """In seconds, one way."""

    @classmethod
    def from_config(cls) -> Network:
        bandwidth = _size("network.bandwidth", least=1, example="125 MB")
        return cls(bandwidth, seconds("network.latency"))


def _fraction(of: str) -> float:
    fraction = dask.config.get(f"boost.{of}.fraction")
    if isinstance(fraction, bool) or not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise ValueError(f"boost.{of}.fraction is {fraction!r}. Give a number in (0, 1].")
    return fraction


def _size(key: str, *, least: int, example: str) -> int | None:
    value = dask.config.get(f"boost.{key}")
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        size = parse_bytes(value)
        if size >= least:
            return size
    raise ValueError(f"boost.{key} is {value!r}. Give a size, such as {example!r}.")
