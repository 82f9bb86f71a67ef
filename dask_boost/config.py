"""Registers the defaults in ``boost.yaml`` with Dask's configuration, and reads the settings."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from importlib.resources import files

import dask
import yaml
from dask.utils import parse_bytes, parse_timedelta

dask.config.update_defaults(yaml.safe_load(files(__package__).joinpath("boost.yaml").read_text()))


def seconds(key: str, least: float = 0) -> float:
    value = dask.config.get(f"boost.{key}")
    with contextlib.suppress(ValueError, KeyError, TypeError, IndexError):
        if (duration := parse_timedelta(value)) >= least:
            return duration
    raise ValueError(
        f"boost.{key} is {value!r}. Give a duration of at least {least:g} s, such as '30 seconds'."
    )


@dataclass(frozen=True)
class Limits:
    """The client's memory and disk settings, which travel to the workers with its work."""

    memory_fraction: float = 0.75
    disk_directory: str | None = None
    disk_limit: int | None = None

    @classmethod
    def from_config(cls) -> Limits:
        fraction = dask.config.get("boost.memory.fraction")
        if (
            isinstance(fraction, bool)
            or not isinstance(fraction, int | float)
            or not 0 < fraction <= 1
        ):
            raise ValueError(f"boost.memory.fraction is {fraction!r}. Give a number in (0, 1].")
        directory = dask.config.get("boost.disk.directory")
        limit = dask.config.get("boost.disk.limit")
        return cls(
            fraction,
            None if directory is None else str(directory),
            None if limit is None else _disk_limit(limit),
        )


def _disk_limit(value: str | float) -> int:
    with contextlib.suppress(ValueError):
        if (limit := parse_bytes(value)) >= 0:
            return limit
    raise ValueError(f"boost.disk.limit is {value!r}. Give a size, such as '200 GB'.")
