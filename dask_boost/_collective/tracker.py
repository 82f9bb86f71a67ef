"""XGBoost's tracker, through which the ranks of one attempt find each other."""

from __future__ import annotations

import asyncio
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

TrackerArgs = dict[str, Any]
"""The tracker's address, as the arguments that XGBoost's communicator takes."""


class Tracker:
    """The tracker of one attempt, started and stopped from an event loop without blocking it.

    It runs on rank 0's worker, or on the scheduler if ``coll_cfg`` names a host or a port.
    """

    def __init__(self) -> None:
        self._running: tuple[RabitTracker, TrackerArgs] | None = None
        self._is_stopped = False

    async def start(self, ranks: int, dask_address: str, config: Config) -> TrackerArgs:
        """Start listening. ``dask_address`` is one at which the ranks reach this process."""
        _, args = self._running = await asyncio.to_thread(_start, ranks, dask_address, config)
        if self._is_stopped:  # The attempt ended, say by Ctrl-C, while we waited for the port.
            await self.stop()
        return args

    async def stop(self) -> None:
        """Close the port. If ``start`` is still under way, that closes it when it is done."""
        running, self._running, self._is_stopped = self._running, None, True
        if running:
            await asyncio.to_thread(_stop, *running)


def _start(ranks: int, dask_address: str, config: Config) -> tuple[RabitTracker, TrackerArgs]:
    in_process = dask_address.startswith("inproc://")
    host = config.tracker_host_ip or ("127.0.0.1" if in_process else get_address_host(dask_address))
    port = config.tracker_port or 0
    interrupt.wait_for_port(port)
    try:
        tracker = RabitTracker(
            ranks, host, port, sortby="task", timeout=config.tracker_timeout or 0
        )
        # The tracker's thread keeps this verbosity. The ranks report whatever goes wrong.
        with config_context(verbosity=0):
            tracker.start()
    except (XGBoostError, OSError) as error:
        raise TrainingError(
            f"XGBoost's tracker cannot listen on {host}:{port}. Set tracker_host_ip and "
            "tracker_port in coll_cfg to an address of the scheduler's host and a free port, "
            f"or leave both unset. The cause: {_internals.cause_in(error)}"
        ) from None
    # `worker_args` sleeps for 100 ms if the tracker's thread is not listening yet. Giving that
    # thread 2 ms to start saves nearly every fit the 100.
    time.sleep(0.002)
    return tracker, dict(tracker.worker_args())


def _stop(tracker: RabitTracker, args: TrackerArgs) -> None:
    # The tracker would wait for ever on a rank that froze in the middle of a message.
    interrupt.sever(interrupt.accepted_on(args["dmlc_tracker_port"]))
    _internals.stop_tracker(tracker)
