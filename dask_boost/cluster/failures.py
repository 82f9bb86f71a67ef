"""Tells the failure that ended a fit from the ones it caused on other workers."""

from __future__ import annotations

import re

from distributed import KilledWorker
from distributed.comm import CommClosedError
from xgboost.core import XGBoostError

from dask_boost.cluster.agent import Abandoned

_COLLECTIVE_SOURCES = re.compile(r"\[(socket|comm|loop|allreduce|allgather|broadcast)\.(cc|h):")


def is_consequence(error: BaseException) -> bool:
    if isinstance(error, XGBoostError):
        return bool(_COLLECTIVE_SOURCES.search(str(error)))
    return isinstance(error, Abandoned | CommClosedError | KilledWorker)
