"""Frees a thread that waits inside XGBoost for ranks that will never answer."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable

from dask_boost._internals import Descriptor, communicator_runs
from dask_boost.cluster import sockets

_TICK_SECONDS = 0.1
_DEADLOCK_SECONDS = 1


class Guard:
    """Severs some sockets once the attempt has ended, or if one goes unanswered for too long.

    XGBoost can deadlock if it queues an operation before it has noticed that the last one failed.
    Nothing wakes that thread again, so ``on_deadlock`` is called if it sleeps on with no sockets.
    NCCL's wait is beyond our reach too, and is given up on after ``patience`` seconds.
    """

    def __init__(
        self,
        watched: Callable[[], set[Descriptor]],
        timeout: float,
        ended: threading.Event,
        on_deadlock: Callable[[], None],
        grace: float = 0,
        patience: float = math.inf,
    ) -> None:
        self.silent_peer: str | None = None
        self._watched, self._timeout, self._grace = watched, timeout, grace
        self._ended, self._on_deadlock = ended, on_deadlock
        self._patience = patience
        self._guarded = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dask-boost-guard", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        self._wait_for_trouble()
        asleep, cpu, deadline = 0.0, None, time.monotonic() + self._patience
        while not self._stopped.is_set():
            sockets.sever(self._watched())
            earlier, cpu = cpu, self._cpu_time_in_xgboost()
            asleep = asleep + _TICK_SECONDS if cpu is not None and cpu == earlier else 0
            if asleep >= _DEADLOCK_SECONDS or (
                time.monotonic() > deadline and self._is_in_xgboost()
            ):
                self._on_deadlock()
                return
            self._stopped.wait(_TICK_SECONDS)

    def _wait_for_trouble(self) -> None:
        waited, silences = 0.0, dict[Descriptor, float]()
        while not self._stopped.wait(_TICK_SECONDS):
            waited += _TICK_SECONDS
            if waited >= self._grace and self._ended.is_set():
                return
            unanswered = filter(sockets.is_unanswered, self._watched())
            silences = {link: silences.get(link, 0) + _TICK_SECONDS for link in unanswered}
            for link, seconds in silences.items():
                if seconds >= self._timeout:
                    self.silent_peer = sockets.peer_of(link) or "a peer"
                    return

    def _is_in_xgboost(self) -> bool:
        module = sys._current_frames()[self._guarded].f_globals.get("__name__", "")
        return module.partition(".")[0] == "xgboost"

    def _cpu_time_in_xgboost(self) -> int | None:
        """None while the thread may sleep for good reason: in a callback, or on a slow disk."""
        if not self._is_in_xgboost() or sys.platform != "linux" or communicator_runs():
            return None
        return time.clock_gettime_ns(time.pthread_getcpuclockid(self._guarded))
