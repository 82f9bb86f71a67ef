"""Watches and breaks XGBoost's connections from outside, as it has no way to cancel a wait."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from dask_boost._internals import Descriptor, communicator_runs, xgboost_sockets

_TICK_SECONDS = 0.1
_DEADLOCK_SECONDS = 1
_NO_ADDRESS = bytes(16)
_LINGER_SECONDS = 70
"""Linux keeps a closed connection for a minute."""


class SocketWatcher:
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
            sever(self._watched())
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
            unanswered = filter(is_unanswered, self._watched())
            silences = {link: silences.get(link, 0) + _TICK_SECONDS for link in unanswered}
            for link, seconds in silences.items():
                if seconds >= self._timeout:
                    self.silent_peer = peer_of(link) or "a peer"
                    return

    def _is_in_xgboost(self) -> bool:
        module = sys._current_frames()[self._guarded].f_globals.get("__name__", "")
        return module.partition(".")[0] == "xgboost"

    def _cpu_time_in_xgboost(self) -> int | None:
        """None while the thread may sleep for good reason: in a callback, or on a slow disk."""
        if not self._is_in_xgboost() or sys.platform != "linux" or communicator_runs():
            return None
        return time.clock_gettime_ns(time.pthread_getcpuclockid(self._guarded))


def sever(descriptors: set[Descriptor]) -> None:
    """Whoever waits on one of these wakes with an error. XGBoost still closes them itself."""
    for connection in _opened(descriptors):
        # On Linux, connecting to no address resets a connection. See `reset_on_close` for why.
        ctypes.CDLL(None).connect(connection.fileno(), _NO_ADDRESS, len(_NO_ADDRESS))
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def reset_on_close(descriptors: set[Descriptor], resets: bool) -> None:
    """XGBoost handles a reset soundly, and an orderly close with a race that can deadlock it."""
    for connection in _opened(descriptors):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def accepted_on(port: int) -> set[Descriptor]:
    def is_accepted(connection: socket.socket) -> bool:
        listens = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return connection.getsockname()[1] == port and not listens

    return {found for found in xgboost_sockets() if any(map(is_accepted, _opened({found})))}


def is_unanswered(descriptor: Descriptor) -> bool:
    """Whether the kernel is repeating a packet. The host of a peer that is merely slow answers."""
    if not hasattr(socket, "TCP_INFO"):  # Linux has it.
        return False
    for connection in _opened({descriptor}):
        _, _, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return bool(retransmits or probes)
    return False


def peer_of(descriptor: Descriptor) -> str | None:
    for connection in _opened({descriptor}):
        with contextlib.suppress(OSError):
            return connection.getpeername()[0]
    return None


def wait_for_port(port: int) -> None:
    """XGBoost cannot listen on a port while an earlier attempt's closed connections linger."""
    lingering = {psutil.CONN_TIME_WAIT, psutil.CONN_FIN_WAIT1, psutil.CONN_FIN_WAIT2}
    deadline = time.monotonic() + _LINGER_SECONDS
    while port and time.monotonic() < deadline:
        states = {c.status for c in psutil.net_connections("tcp") if c.laddr[1:] == (port,)}
        if not states or states - lingering:
            return
        time.sleep(0.5)


def _opened(descriptors: set[Descriptor]) -> Iterator[socket.socket]:
    """Duplicates of those that are still the same TCP sockets."""
    for number, inode in descriptors:
        try:
            duplicate = os.dup(number)
        except OSError:
            continue
        if os.fstat(duplicate).st_ino != inode:
            os.close(duplicate)
            continue
        # Told that it does not block, Python leaves alone the mode that XGBoost has set.
        kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
        with socket.socket(type=kind, fileno=duplicate) as connection:
            is_stream = (
                connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
            )
            if is_stream and connection.family in (socket.AF_INET, socket.AF_INET6):
                yield connection
