"""Watches and breaks XGBoost's connections from outside, as it has no way to cancel a wait."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import time
from collections.abc import Iterator

import psutil

from dask_boost._internals import Descriptor, xgboost_sockets

_NO_ADDRESS = bytes(16)
_LINGER_SECONDS = 70
"""Linux keeps a closed connection for a minute."""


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
