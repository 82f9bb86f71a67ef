"""The errors and warnings dask_boost raises."""

from __future__ import annotations

import inspect
import traceback
import warnings
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from pandas.api.types import is_integer

if TYPE_CHECKING:
    import xgboost
_OURS = (__package__, "contextlib")
"""The top-level packages whose frames ``warn`` skips to find the user's call."""
_NOT_THE_USERS = (
    *_OURS,
    "IPython",
    "concurrent",
    "dask",
    "distributed",
    "queue",
    "tblib",
    "threading",
    "tornado",
)


class DaskBoostError(Exception):
    """The base class of dask_boost's errors.

    It is raised directly when the cluster is set up wrongly: for example, if versions differ
    between the client and the workers, or a worker cannot write to its spill directory.

    Any error that ends a fit after its first round, of whatever class, has the model so far as its
    ``booster``. That can be passed as ``xgb_model`` to go on.

    Attributes
    ----------
    booster : xgboost.Booster or None
        The model as of the last snapshot, if a round was completed.
    history : dict or None
        The scores of that model's rounds.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> try:
    ...     dask_boost.train(client, {}, dask_boost.DaskQuantileDMatrix(client, X))
    ... except dask_boost.DaskBoostError as error:
    ...     print(error, error.booster)
    dtrain has no label. Pass one to the matrix. None
    """

    booster: xgboost.Booster | None = None
    history: dict[str, dict[str, list[float]]] | None = None

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the user's own frames, and then the message."""
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(self.__traceback__)
            if _is_the_users(frame)
        ]
        causes = traceback.format_exception_only(self.__cause__) if self.__cause__ else []
        lines = [*traceback.StackSummary.extract(frames).format(), *causes]
        return [*map(str.rstrip, lines), f"\x1b[31m{type(self).__name__}\x1b[39m: {self}"]


class DataError(DaskBoostError, ValueError):
    """The data, a model or a checkpoint cannot be used as it is.

    Examples are an unsupported dtype, collections with different numbers of rows, and columns that
    do not match the model's. This is also a ``ValueError``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dask_boost.DaskQuantileDMatrix(client, X, X[:900, 0])
    Traceback (most recent call last):
    dask_boost.errors.DataError: data has 1,000 rows, but label has 900. ...
    """


class DeviceError(DaskBoostError, ValueError):
    """The device that was asked for is not valid, or the workers cannot use it.

    A fit raises this where XGBoost would fall back to the CPU. This is also a ``ValueError``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dask_boost.DaskXGBRegressor(device="tpu").fit(X, X[:, 0])
    Traceback (most recent call last):
    dask_boost.errors.DeviceError: ...
    """


class BudgetError(MemoryError, DaskBoostError):
    """The job does not fit in the workers' memory, on their GPUs or on their disks.

    It usually comes from the plan, before training starts, and its message then lists changes that
    would make the job fit. ``dask_boost.plan`` tries other parameters without training. It is also
    raised if a disk fills up or the model outgrows its room. This is also a ``MemoryError``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> import dask
    >>> with dask.config.set({"boost.memory.fraction": 0.001}):
    ...     dask_boost.DaskXGBRegressor().fit(X, X[:, 0])
    Traceback (most recent call last):
    dask_boost.errors.BudgetError: ...
    """

    _plan: Any = None
    """The ``Plan`` that does not fit, if it was the planner that refused the job."""

    @classmethod
    def _for_plan(cls, plan: Any) -> BudgetError:
        error = cls(plan.refusal)
        error._plan = plan
        return error


class TrainingError(DaskBoostError, RuntimeError):
    """The cluster failed during a fit, and the fit could not recover.

    For example, workers were lost more often than ``max_restarts`` allows, or cannot reach each
    other. This is also a ``RuntimeError``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> try:
    ...     booster = dask_boost.train(client, {}, dtrain, 10)["booster"]
    ... except dask_boost.TrainingError as error:
    ...     booster = error.booster  # The rounds that were done, to go on from.
    """


def without_our_frames(error: BaseException) -> BaseException:
    """Return an error that is about the user's call, with only their own code in its traceback."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    brief = None
    for entry in reversed(entries):
        if _is_the_users(entry.tb_frame):
            brief = TracebackType(brief, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(brief)


def _is_the_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS


def check_at_least(argument: str, value: Any, least: int) -> None:
    """Raise ``ValueError``, naming the argument, unless it is an integer of at least ``least``."""
    if not (is_integer(value) and value >= least):
        raise ValueError(f"{argument} is {value!r}. Give an integer of at least {least}.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's call, however deep in dask_boost it arises."""
    modules = (call.frame.f_globals.get("__name__", "") for call in inspect.stack(0))
    level = next(i for i, name in enumerate(modules, 1) if name.split(".")[0] not in _OURS)
    warnings.warn(message, category, stacklevel=level)
