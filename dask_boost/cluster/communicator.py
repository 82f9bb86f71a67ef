"""The public ``CommunicatorContext``."""

from __future__ import annotations

from typing import Any

from distributed import get_worker
from xgboost import collective


class CommunicatorContext(collective.CommunicatorContext):
    """Joins XGBoost's communicator from a Dask task of your own, with a tracker's ``worker_args``.

    With ``sortby="task"`` on the tracker, ranks follow the workers' names.
    """

    def __init__(self, **args: Any) -> None:
        worker = get_worker()
        if "dmlc_task_id" not in map(str.lower, args):
            args["dmlc_task_id"] = f"{worker.name!s:0>8} {worker.address}"
        super().__init__(**args)
