"""Train XGBoost on a Dask cluster, out of core."""

from dask_boost._version import __version__
from dask_boost.cluster.communicator import CommunicatorContext
from dask_boost.errors import BudgetError, DaskBoostError, DataError, DeviceError, TrainingError
from dask_boost.matrix.api import DaskDMatrix, DaskQuantileDMatrix
from dask_boost.prediction.api import inplace_predict, predict
from dask_boost.training.api import plan, train

__all__ = [
    "BudgetError",
    "CommunicatorContext",
    "DaskBoostError",
    "DaskDMatrix",
    "DaskQuantileDMatrix",
    "DataError",
    "DeviceError",
    "TrainingError",
    "__version__",
    "inplace_predict",
    "plan",
    "predict",
    "train",
]
