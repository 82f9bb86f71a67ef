"""Frees a thread that waits inside XGBoost for ranks that will never answer.

XGBoost has no call that cancels a wait, so its sockets are watched and broken from outside.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from dask_boost._internals import Descriptor, xgboost_sockets

_TICK_SECONDS = 0.1
_NO_ADDRESS = bytes(16)
_LINGER_SECONDS = 70
"""The longest wait for a port. Linux keeps a closed connection for a minute."""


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
    have passed, or when one of them has gone unanswered for ``timeout`` seconds.
    """

    def __init__(
        self,
        watched: Callable[[], set[Descriptor]],
        timeout: float,
        ended: threading.Event,
        deadlock: DeadlockRule,
        grace: float = 0,
    ) -> None:
        self.silent_peer: str | None = None
        """The host that did not answer, if that is why the sockets were broken."""
        self._watched, self._timeout, self._grace = watched, timeout, grace
        self._ended, self._deadlock = ended, deadlock
        self._caller = threading.current_thread()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dask-boost-sockets", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        self._wait_for_trouble()
        stuck_since, cpu_seconds = time.monotonic(), None
        while not self._stopped.is_set():
            sever(self._watched())  # Again and again, as XGBoost may be opening more.
            earlier, cpu_seconds = cpu_seconds, self._cpu_seconds()
            is_working = cpu_seconds != earlier and not self._deadlock.waits_busily
            if is_working or not self._is_in_xgboost():
                stuck_since = time.monotonic()
            elif time.monotonic() - stuck_since > self._deadlock.seconds:
                self._deadlock.on_deadlock()
                return
            self._stopped.wait(_TICK_SECONDS)

    def _wait_for_trouble(self) -> None:
        waited, silences = 0.0, dict[Descriptor, float]()
        while not self._stopped.wait(_TICK_SECONDS):
            waited += _TICK_SECONDS
            if waited >= self._grace and self._ended.is_set():
                return
            unanswered = filter(_is_unanswered, self._watched())
            silences = {link: silences.get(link, 0) + _TICK_SECONDS for link in unanswered}
            for link, seconds in silences.items():
                if seconds >= self._timeout:
                    self.silent_peer = _peer_of(link) or "a peer"
                    return

    def _is_in_xgboost(self) -> bool:
        """Whether the caller is in a call to XGBoost, and not, say, in a callback of the user's."""
        frame = sys._current_frames()[self._caller.ident or 0]
        return frame.f_globals.get("__name__", "").partition(".")[0] == "xgboost"

    def _cpu_seconds(self) -> float:
        threads = psutil.Process().threads()
        return sum(t.user_time + t.system_time for t in threads if t.id == self._caller.native_id)


def sever(descriptors: set[Descriptor]) -> None:
    """Break these connections, so that whoever waits on one wakes with an error.

    The descriptors stay open, because XGBoost closes them itself.
    """
    for connection in _opened(descriptors):
        # On Linux, connecting to no address resets a connection. See `reset_on_close` for why.
        ctypes.CDLL(None).connect(connection.fileno(), _NO_ADDRESS, len(_NO_ADDRESS))
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def reset_on_close(descriptors: set[Descriptor], resets: bool) -> None:
    """Choose whether these connections end with a reset, even if this process is killed.

    A peer's XGBoost handles a reset soundly. After an orderly close, a race can deadlock it.
    """
    for connection in _opened(descriptors):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def opened_from_now() -> Callable[[], set[Descriptor]]:
    """Return a function that lists the sockets which XGBoost has opened since this call."""
    before = xgboost_sockets()
    return lambda: xgboost_sockets() - before


def accepted_on(port: int) -> set[Descriptor]:
    """Return the connections that XGBoost has accepted on a port of this process."""

    def is_accepted(connection: socket.socket) -> bool:
        listens = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return connection.getsockname()[1] == port and not listens

    return {found for found in xgboost_sockets() if any(map(is_accepted, _opened({found})))}


def _is_unanswered(descriptor: Descriptor) -> bool:
    """Whether the kernel is repeating a packet that the peer's host has not acknowledged.

    That tells a dead link from a slow peer, which XGBoost's own timeout cannot do.
    """
    if not hasattr(socket, "TCP_INFO"):  # Linux has it.
        return False
    for connection in _opened({descriptor}):
        _, _, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return bool(retransmits or probes)
    return False


def _peer_of(descriptor: Descriptor) -> str | None:
    for connection in _opened({descriptor}):
        with contextlib.suppress(OSError):
            return connection.getpeername()[0]
    return None


def wait_for_port(port: int) -> None:
    """Wait until the closed connections of an earlier attempt no longer occupy a port.

    XGBoost does not set ``SO_REUSEADDR``, so it cannot listen there before. Port 0 is any port.
    """
    lingering = {psutil.CONN_TIME_WAIT, psutil.CONN_FIN_WAIT1, psutil.CONN_FIN_WAIT2}
    deadline = time.monotonic() + _LINGER_SECONDS
    while port and time.monotonic() < deadline:
        states = {c.status for c in psutil.net_connections("tcp") if c.laddr[1:] == (port,)}
        if not states or states - lingering:
            return
        time.sleep(0.5)


def _opened(descriptors: set[Descriptor]) -> Iterator[socket.socket]:
    """Yield a duplicate of each descriptor that is still the same TCP socket."""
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
