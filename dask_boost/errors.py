"""The errors and warnings dask_boost raises."""

from __future__ import annotations

import inspect
import traceback
import warnings
from typing import TYPE_CHECKING, Any

from pandas.api.types import is_integer

if TYPE_CHECKING:
    import xgboost
_OURS = (__package__, "contextlib")
"""The top-level packages whose frames ``warn`` skips to find the user's call."""
_NOT_THE_USERS = (*_OURS, "IPython", "concurrent", "dask", "distributed", "tblib", "tornado")


class DaskBoostError(Exception):
    """The base class of dask_boost's errors.

    It is raised directly when the cluster is set up wrongly: for example, if versions differ
    between the client and the workers, or a worker cannot write to its spill directory.

    Any error that ends a fit after its first round, of whatever class, has the model so far as its
    ``booster``. That can be passed as ``xgb_model`` to go on.
    """

    booster: xgboost.Booster | None = None
    """The model as of the last snapshot, if a round was completed."""
    history: dict[str, dict[str, list[float]]] | None = None
    """The metrics of that model's rounds."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the user's own frames, and then the message."""
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(self.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
        ]
        causes = traceback.format_exception_only(self.__cause__) if self.__cause__ else []
        lines = [*traceback.StackSummary.extract(frames).format(), *causes]
        return [*map(str.rstrip, lines), f"\x1b[31m{type(self).__name__}\x1b[39m: {self}"]


class DataError(DaskBoostError, ValueError):
    """The data, a model or a checkpoint cannot be used as it is.

    Examples are an unsupported dtype, collections with different numbers of rows, and columns that
    do not match the model's. This is also a ``ValueError``.
    """


class DeviceError(DaskBoostError, ValueError):
    """The device that was asked for is not valid, or the workers cannot use it.

    A fit raises this where XGBoost would fall back to the CPU. This is also a ``ValueError``.
    """


class BudgetError(MemoryError, DaskBoostError):
    """The job does not fit in the workers' memory, on their GPUs or on their disks.

    It usually comes from the plan, before training starts, and its message then lists changes that
    would make the job fit. ``dask_boost.plan`` tries other parameters without training. It is also
    raised if a disk fills up or the model outgrows its room. This is also a ``MemoryError``.
    """

    _plan: Any = None
    """The ``Plan`` that does not fit, if it was the planner that refused the job."""


class TrainingError(DaskBoostError, RuntimeError):
    """The cluster failed during a fit, and the fit could not recover.

    For example, workers were lost more often than ``max_restarts`` allows, or cannot reach each
    other. This is also a ``RuntimeError``.
    """


def check_at_least(argument: str, value: Any, least: int) -> None:
    """Raise ``ValueError``, naming the argument, unless it is an integer of at least ``least``."""
    if not (is_integer(value) and value >= least):
        raise ValueError(f"{argument} is {value!r}. Give an integer of at least {least}.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's call, however deep in dask_boost it arises."""
    modules = (call.frame.f_globals.get("__name__", "") for call in inspect.stack(0))
    level = next(i for i, name in enumerate(modules, 1) if name.split(".")[0] not in _OURS)
    warnings.warn(message, category, stacklevel=level)
