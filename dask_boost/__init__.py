"""Train XGBoost on a Dask cluster, out of core."""

from dask_boost import _libraries as _libraries
from dask_boost import _stored
from dask_boost._client.matrix import DaskDMatrix, DaskQuantileDMatrix
from dask_boost._client.opening import open_matrix
from dask_boost._client.report import Report
from dask_boost._client.training import plan, train
from dask_boost._collective.communicator import CommunicatorContext
from dask_boost._evaluation import evaluate, permutation_importance, thresholds
from dask_boost._planning.plan import Plan
from dask_boost._prediction.api import inplace_predict, predict
from dask_boost._prediction.serving import encode
from dask_boost._scheduler.plugin import dask_setup as dask_setup
from dask_boost._validation import cv
from dask_boost._version import __version__
from dask_boost.errors import BudgetError, DaskBoostError, DataError, DeviceError, TrainingError
from dask_boost.estimators.api import (
    DaskXGBClassifier,
    DaskXGBRanker,
    DaskXGBRegressor,
    DaskXGBRFClassifier,
    DaskXGBRFRegressor,
)

__all__ = [
    "BudgetError",
    "CommunicatorContext",
    "DaskBoostError",
    "DaskDMatrix",
    "DaskQuantileDMatrix",
    "DaskXGBClassifier",
    "DaskXGBRFClassifier",
    "DaskXGBRFRegressor",
    "DaskXGBRanker",
    "DaskXGBRegressor",
    "DataError",
    "DeviceError",
    "Plan",
    "Report",
    "TrainingError",
    "__version__",
    "cv",
    "encode",
    "evaluate",
    "inplace_predict",
    "open_matrix",
    "permutation_importance",
    "plan",
    "predict",
    "thresholds",
    "train",
]

_stored.register()
