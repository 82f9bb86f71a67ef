"""Train XGBoost on a Dask cluster, out of core."""

from dask_boost._version import __version__
from dask_boost.cluster.communicator import CommunicatorContext
from dask_boost.diagnostics.dashboard import dask_setup as dask_setup
from dask_boost.errors import BudgetError, DaskBoostError, DataError, DeviceError, TrainingError
from dask_boost.estimators.api import (
    DaskXGBClassifier,
    DaskXGBRanker,
    DaskXGBRegressor,
    DaskXGBRFClassifier,
    DaskXGBRFRegressor,
)
from dask_boost.matrix.api import DaskDMatrix, DaskQuantileDMatrix
from dask_boost.prediction.api import inplace_predict, predict
from dask_boost.training.api import plan, train
from dask_boost.training.cross_validation import cv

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
    "TrainingError",
    "__version__",
    "cv",
    "inplace_predict",
    "plan",
    "predict",
    "train",
]
