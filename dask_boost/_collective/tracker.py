"""XGBoost's tracker, through which the ranks of one attempt find each other."""

from __future__ import annotations

import time
from typing import Any

from distributed.comm import get_address_host
from xgboost import config_context
from xgboost.collective import Config
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from dask_boost import _internals
from dask_boost._collective import interrupt
from dask_boost.errors import TrainingError


class Tracker:
    def __init__(self, ranks: int, dask_address: str, config: Config) -> None:
        """``dask_address`` is one at which the ranks reach this process."""
        in_process = dask_address.startswith("inproc://")
        host = config.tracker_host_ip or (
            "127.0.0.1" if in_process else get_address_host(dask_address)
        )
        port = config.tracker_port or 0
        interrupt.wait_for_port(port)
        try:
            self._tracker = RabitTracker(
                ranks, host, port, sortby="task", timeout=config.tracker_timeout or 0
            )
            # Its thread keeps that verbosity. The ranks report whatever goes wrong.
            with config_context(verbosity=0):
                self._tracker.start()
        except (XGBoostError, OSError) as error:
            raise TrainingError(
                f"XGBoost's tracker cannot listen on {host}:{port}. Set tracker_host_ip and "
                "tracker_port in coll_cfg to an address of the scheduler's host and a free port, "
                f"or leave both unset. The cause: {cause_in(error)}"
            ) from None
        # Asked before its thread is listening, the tracker sleeps for 100 ms.
        time.sleep(0.002)
        self.worker_args: dict[str, Any] = dict(self._tracker.worker_args())

    def stop(self) -> None:
        # It would wait for ever on a rank that froze in the middle of a message.
        port = self.worker_args["dmlc_tracker_port"]
        interrupt.sever(interrupt.accepted_on(port))
        _internals.stop_tracker(self._tracker)


def cause_in(error: Exception) -> str:
    """XGBoost lists its errors from the outermost to the root, and then its stack."""
    lines = str(error).partition("Stack trace")[0].strip().splitlines()
    return lines[-1].rpartition("]: ")[2].strip()
