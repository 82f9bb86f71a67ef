"""The errors and warnings dask_boost raises."""

from __future__ import annotations

import inspect
import warnings
from typing import TYPE_CHECKING, Any

from pandas.api.types import is_integer

if TYPE_CHECKING:
    import xgboost
_OURS = (__package__, "contextlib")


class DaskBoostError(Exception):
    """Base of all our errors. Raised as itself when the cluster is set up wrongly."""


class DataError(DaskBoostError, ValueError):
    """The data cannot be used as it is."""


class DeviceError(DaskBoostError, ValueError):
    """The device that was asked for cannot be used."""


class BudgetError(MemoryError, DaskBoostError):
    """The job does not fit in the workers' memory or on their disks."""


class TrainingError(DaskBoostError, RuntimeError):
    """The cluster failed during a fit."""

    booster: xgboost.Booster | None = None
    """The model as of the last snapshot, if a round was completed."""
    history: dict[str, dict[str, list[float]]] | None = None
    """The metrics of that model's rounds."""


def check_at_least(argument: str, value: Any, least: int) -> None:
    if not (is_integer(value) and value >= least):
        raise ValueError(f"{argument} is {value!r}. Give an integer of at least {least}.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the user's call, however deep in ours this is."""
    modules = (call.frame.f_globals.get("__name__", "") for call in inspect.stack(0))
    level = next(i for i, name in enumerate(modules, 1) if name.split(".")[0] not in _OURS)
    warnings.warn(message, category, stacklevel=level)
