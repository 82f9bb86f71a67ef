"""The modules that pickles of earlier releases name, which have since moved.

Users pickle the result of ``train``, whose report refers to these. If a class that can be reached
from a ``Report`` or an estimator moves again, add its old module here.
"""

from __future__ import annotations

import sys
import types

from dask_boost._client import report
from dask_boost._planning import job, plan

_MOVED = {
    "dask_boost.planning.job": job,
    "dask_boost.planning.plan": plan,
    "dask_boost.training.report": report,
}


def keep_old_pickles_loading() -> None:
    """Let ``pickle`` import each moved module by its old name."""
    for name, module in _MOVED.items():
        package = name.rpartition(".")[0]
        sys.modules.setdefault(package, types.ModuleType(package))
        sys.modules[name] = module
