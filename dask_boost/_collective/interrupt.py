"""Frees a thread that waits inside XGBoost for ranks that will never answer."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from dask_boost._collective import sockets
from dask_boost._internals.xgboost_native import Descriptor

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class DeadlockRule:
    """When to give up on a thread that stays inside XGBoost although its sockets are broken.

    On a CPU, XGBoost can deadlock if it queues an operation before it has noticed that the last
    one failed. On a GPU it may be waiting in NCCL, whose connections we cannot break.
    """

    seconds: float
    waits_busily: bool
    """True for NCCL. Otherwise a thread that uses the CPU is still at work on a long round."""
    on_deadlock: Callable[[], None]


class SocketWatcher:
    """A context in which the calling thread cannot wait on XGBoost's sockets for ever.

    A background thread breaks the ``watched`` sockets once ``ended`` is set and ``grace`` seconds
    have passed, when one of them has gone unanswered for ``timeout`` seconds, or when the time
    given to ``give_up_in`` is over.
    """

    def __init__(
        self,
        watched: Callable[[], set[Descriptor]],
        timeout: float,
        ended: threading.Event,
        deadlock: DeadlockRule,
        grace: float = 0,
    ) -> None:
        self.has_severed = False
        self.silent_peer: str | None = None
        """The host that did not answer, if that is why the sockets were broken."""
        self._watched, self._timeout, self._grace = watched, timeout, grace
        self._ended, self._deadlock = ended, deadlock
        self._waited, self._deadline = 0.0, math.inf
        self._caller = threading.current_thread()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dask-boost-sockets", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def give_up_in(self, seconds: float) -> None:
        """Break the sockets after so long, whatever their state."""
        self._deadline = self._waited + seconds

    def _run(self) -> None:
        self._wait_for_trouble()
        stuck_since, cpu_seconds = time.monotonic(), None
        while not self._stopped.is_set():
            self.has_severed = True
            sockets.sever(self._watched())  # Again and again, as XGBoost may be opening more.
            earlier, cpu_seconds = cpu_seconds, self._cpu_seconds()
            is_working = cpu_seconds != earlier and not self._deadlock.waits_busily
            if is_working or not self._is_in_xgboost():
                stuck_since = time.monotonic()
            elif time.monotonic() - stuck_since > self._deadlock.seconds:
                self._deadlock.on_deadlock()
                return
            self._stopped.wait(_TICK_SECONDS)

    def _wait_for_trouble(self) -> None:
        answered_at: dict[Descriptor, float] = {}
        while not self._stopped.wait(_TICK_SECONDS):
            self._waited += _TICK_SECONDS
            if self._waited >= (self._grace if self._ended.is_set() else self._deadline):
                return
            for descriptor, connection in sockets.duplicates(self._watched()):
                if descriptor not in answered_at or not sockets.is_unanswered(connection):
                    answered_at[descriptor] = self._waited
                elif self._waited - answered_at[descriptor] >= self._timeout:
                    peer = sockets.peer_of(connection)
                    self.silent_peer = peer[0] if peer else "a peer"
                    return

    def _is_in_xgboost(self) -> bool:
        """Whether the caller is in a call to XGBoost, and not, say, in a callback of the user's."""
        frame = sys._current_frames()[self._caller.ident or 0]
        return frame.f_globals.get("__name__", "").partition(".")[0] == "xgboost"

    def _cpu_seconds(self) -> float:
        threads = psutil.Process().threads()
        return sum(t.user_time + t.system_time for t in threads if t.id == self._caller.native_id)
