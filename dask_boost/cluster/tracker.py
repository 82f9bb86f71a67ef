"""XGBoost's tracker, through which the ranks of one attempt find each other."""

from __future__ import annotations

from typing import Any

from distributed.comm import get_address_host
from xgboost.collective import Config
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from dask_boost import _internals
from dask_boost.errors import TrainingError


class Tracker:
    def __init__(self, ranks: int, scheduler_address: str, config: Config) -> None:
        in_process = scheduler_address.startswith("inproc://")
        host = config.tracker_host_ip or (
            "127.0.0.1" if in_process else get_address_host(scheduler_address)
        )
        port = config.tracker_port or 0
        try:
            self._tracker = RabitTracker(
                ranks, host, port, sortby="task", timeout=config.tracker_timeout or 0
            )
            self._tracker.start()
        except (XGBoostError, OSError) as error:
            raise TrainingError(
                f"XGBoost's tracker cannot listen on {host}:{port} at the scheduler. Set "
                "tracker_host_ip and tracker_port in coll_cfg to an address it has and a free "
                f"port. The cause: {str(error).partition('Stack trace')[0].strip()}"
            ) from None
        self.worker_args: dict[str, Any] = dict(self._tracker.worker_args())

    def stop(self) -> None:
        _internals.stop_tracker(self._tracker)
