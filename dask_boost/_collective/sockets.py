"""Finds XGBoost's sockets by their addresses, and changes them from outside.

XGBoost takes no socket options, and has no call that cancels a wait.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Collection, Iterable, Iterator

import psutil

from dask_boost._internals.xgboost_native import Descriptor, xgboost_sockets

Address = tuple[str, int]
"""An IP address and a port."""
_NO_ADDRESS = bytes(16)


def with_an_end_at(addresses: Collection[Address]) -> set[Descriptor]:
    """Return XGBoost's sockets whose own address or whose peer's is one of these."""
    return {
        descriptor
        for descriptor, connection in duplicates(xgboost_sockets())
        if connection.getsockname()[:2] in addresses or peer_of(connection) in addresses
    }


def connecting_to(addresses: Collection[Address]) -> set[Descriptor]:
    """Return XGBoost's sockets that wait for an answer from one of these addresses."""
    numbers = {
        connection.fd
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_SYN_SENT and connection.raddr in addresses
    }
    return {(number, inode) for number, inode in xgboost_sockets() if number in numbers}


def narrow_listener(host: str, port: int) -> None:
    """Have XGBoost's listener on a port, which is on all interfaces, listen only on ``host``."""
    for (number, _), theirs in duplicates(on_port(port)):
        with socket.socket(theirs.family) as ours:
            # Accepted connections inherit this. None then lingers on the port once it is closed.
            _reset_on_close(ours)
            theirs.setblocking(False)
            with contextlib.suppress(OSError):  # No rank knows the port yet, so these are strays.
                while True:
                    with theirs.accept()[0] as stray:
                        _reset_on_close(stray)
            # The port is thus never free for another process to take.
            for sharing in (theirs, ours):
                sharing.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            ours.bind((host, port))
            ours.listen(socket.SOMAXCONN)
            os.dup2(ours.fileno(), number)
            return
    raise ConnectionError(f"XGBoost's socket on port {port} was not found.")


def on_port(port: int) -> set[Descriptor]:
    """Return XGBoost's listener on a port, and the connections that it has accepted."""
    return {
        descriptor
        for descriptor, connection in duplicates(xgboost_sockets())
        if connection.getsockname()[1] == port
    }


def placeholder_on(host: str, port: int) -> socket.socket:
    """Return a socket that keeps other processes off a port, and refuses connections."""
    placeholder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    with contextlib.suppress(OSError):  # A stray's closed connection may be lingering there.
        placeholder.bind((host, port))
    return placeholder


def sever(descriptors: Iterable[Descriptor]) -> None:
    """Break these connections, so that whoever waits on one wakes with an error.

    The descriptors stay open, because their owner closes them.
    """
    for _, connection in duplicates(descriptors):
        _sever(connection)


def reset_on_close(descriptors: Iterable[Descriptor]) -> None:
    """Have these connections end with a reset, even if this process is killed.

    A peer's XGBoost handles a reset soundly. After an orderly close, a race can deadlock it.
    """
    for _, connection in duplicates(descriptors):
        _reset_on_close(connection)


def is_unanswered(connection: socket.socket) -> bool:
    """Whether the kernel is repeating a packet that the peer's host has not acknowledged.

    That tells a dead link from a slow peer, which XGBoost's own timeout cannot do.
    """
    if not hasattr(socket, "TCP_INFO"):  # Linux has it.
        return False
    _, _, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
    return bool(retransmits or probes)


def peer_of(connection: socket.socket) -> Address | None:
    """Return the address of the other end, or None if the socket is not connected."""
    with contextlib.suppress(OSError):
        return connection.getpeername()[:2]
    return None


def duplicates(descriptors: Iterable[Descriptor]) -> Iterator[tuple[Descriptor, socket.socket]]:
    """Yield each descriptor that is still the same TCP socket, with a short-lived duplicate."""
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
                yield (number, inode), connection


def _sever(connection: socket.socket) -> None:
    # On Linux, connecting to no address resets a connection. See `reset_on_close` for why.
    ctypes.CDLL(None).connect(connection.fileno(), _NO_ADDRESS, len(_NO_ADDRESS))
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _reset_on_close(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", True, 0))
