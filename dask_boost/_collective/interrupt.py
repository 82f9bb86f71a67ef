"""Frees a thread that waits inside XGBoost for ranks that will never answer.

XGBoost has no call that cancels a wait, so its sockets are watched and broken from outside.
"""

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
from dataclasses import dataclass

import numpy as np
import psutil
from xgboost import collective

from dask_boost._internals import Descriptor, xgboost_sockets

_TICK_SECONDS = 0.1
_LAST_RESORT_SECONDS = 3
_MOST_JOIN_WAIT_SECONDS = 10
_PORTS = 2**16
_NO_ADDRESS = bytes(16)
_LINGER_SECONDS = 70
"""The longest wait for a port. Linux keeps a closed connection for a minute."""
_joining: list[int] = []
"""The port of the tracker of each rank that is joining from this process."""
_joining_changed = threading.Condition()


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
    have passed, when one of them has gone unanswered for ``timeout`` seconds, or in any case after
    ``deadline`` seconds.

    Where some of those may be another library's, ``surely_ours`` picks out the ones to break. The
    rest follow only if that has not freed the thread.
    """

    def __init__(
        self,
        watched: Callable[[], set[Descriptor]],
        timeout: float,
        ended: threading.Event,
        deadlock: DeadlockRule,
        grace: float = 0,
        surely_ours: Callable[[set[Descriptor]], set[Descriptor]] = set,
        deadline: float = math.inf,
    ) -> None:
        self.silent_peer: str | None = None
        """The host that did not answer, if that is why the sockets were broken."""
        self._watched, self._timeout, self._grace = watched, timeout, grace
        self._ended, self._deadlock, self._surely_ours = ended, deadlock, surely_ours
        self._deadline = deadline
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
        last_resort = time.monotonic() + _LAST_RESORT_SECONDS
        while not self._stopped.is_set():
            watched = self._watched()  # Again and again, as XGBoost may be opening more.
            sever(watched if time.monotonic() > last_resort else self._surely_ours(watched))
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
            if waited >= (self._grace if self._ended.is_set() else self._deadline):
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
    """Return a function that lists the inheritable sockets which are new since this call.

    Those are XGBoost's, and any that another C library in the process has opened meanwhile.
    """
    before = xgboost_sockets()
    return lambda: xgboost_sockets() - before


@contextlib.contextmanager
def one_attempt_joining(tracker_port: int) -> Iterator[None]:
    """Keep the ranks of two fits in one process from taking each other's new sockets for theirs.

    The wait is limited, because two fits could otherwise wait for each other in two processes.
    """
    with _joining_changed:
        _joining_changed.wait_for(lambda: set(_joining) <= {tracker_port}, _MOST_JOIN_WAIT_SECONDS)
        _joining.append(tracker_port)
    try:
        yield
    finally:
        with _joining_changed:
            _joining.remove(tracker_port)
            _joining_changed.notify_all()


def used_in_joining(tracker_port: int, candidates: set[Descriptor]) -> set[Descriptor]:
    """Return the sockets on which a rank waits while it joins or leaves the communicator.

    It talks to the tracker, connects, and listens and accepts on all interfaces. It does not wait
    on a connection that it has made to anything else, which is what other libraries mostly have.
    """
    ports = _ports({s for s in candidates if not _listens_on_one_address(s)})
    unconnected = {local for local, peer in ports.values() if peer is None}
    return {s for s, (local, peer) in ports.items() if local in unconnected or peer == tracker_port}


def links_between_ranks(candidates: set[Descriptor]) -> set[Descriptor]:
    """Return the connections whose other end another rank has. All ranks must call this."""
    ports = {s: own for s, own in _ports(candidates).items() if own[1] is not None}
    mine = np.zeros((2, _PORTS), np.uint16)
    for local, peer in ports.values():
        mine[0, local] = mine[1, peer] = 1
    theirs = collective.allreduce(mine.ravel().copy(), collective.Op.SUM).reshape(mine.shape) - mine
    # Either port will do, as address translation may have changed the other.
    return {s for s, (local, peer) in ports.items() if theirs[0, peer] or theirs[1, local]}


def accepted_on(port: int) -> set[Descriptor]:
    """Return the connections that XGBoost has accepted on a port of this process."""

    return {s for s, (local, peer) in _ports(xgboost_sockets()).items() if local == port and peer}


def _listens_on_one_address(descriptor: Descriptor) -> bool:
    return any(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        and connection.getsockname()[0] not in ("0.0.0.0", "::")
        for connection in _opened({descriptor})
    )


def _ports(descriptors: set[Descriptor]) -> dict[Descriptor, tuple[int, int | None]]:
    """Return each TCP socket's own port, and its peer's if it is connected."""
    ports = {}
    for descriptor in descriptors:
        for connection in _opened({descriptor}):
            peer = None
            with contextlib.suppress(OSError):
                peer = connection.getpeername()[1]
            ports[descriptor] = connection.getsockname()[1], peer
    return ports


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
    in_use = {psutil.CONN_LISTEN, psutil.CONN_ESTABLISHED}
    deadline = time.monotonic() + _LINGER_SECONDS
    while port and time.monotonic() < deadline:
        states = {c.status for c in psutil.net_connections("tcp") if c.laddr[1:] == (port,)}
        if not states or states & in_use:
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
