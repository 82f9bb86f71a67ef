"""Encrypts the links between ranks, with the certificates of the Dask cluster.

XGBoost takes no transport. So each of its connections is swapped for one end of a socket pair, and
a thread relays between the other end and the connection.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
import threading
from collections.abc import Collection
from dataclasses import dataclass

from distributed import Security

from dask_boost._collective import sockets
from dask_boost._collective.sockets import Address
from dask_boost._internals.xgboost_native import Descriptor

_CHUNK_BYTES = 2**18
_taking_over = threading.Lock()
"""Ranks that share a process cannot tell their links apart, so the first of them takes all."""


@dataclass(frozen=True)
class _Link:
    """A connection to another rank, and the socket pair that XGBoost has in its place."""

    remote: socket.socket
    is_accepted: bool
    ours: socket.socket
    xgboosts: socket.socket


class TlsRelay:
    """A context in which all that XGBoost exchanges with the ranks at some addresses is encrypted.

    Each end checks the other's certificate before it sends anything. If one link fails, all do.
    """

    def __init__(self, security: Security, ranks: Collection[Address]) -> None:
        self.descriptors: set[Descriptor] = set()
        """The connections to the other ranks."""
        self.error: ssl.SSLError | None = None
        """Why TLS has failed, if it has. XGBoost sees only a broken connection."""
        self._as_server = security.get_listen_args("worker")["ssl_context"]
        self._as_client = security.get_connection_args("worker")["ssl_context"]
        self._ranks = ranks
        self._links: list[_Link] = []
        self._thread = threading.Thread(target=self._run, name="dask-boost-tls", daemon=True)

    def __enter__(self) -> TlsRelay:
        with _taking_over:
            for (number, inode), link in sockets.duplicates(sockets.with_an_end_at(self._ranks)):
                remote, (ours, xgboosts) = link.dup(), socket.socketpair()
                xgboosts.setblocking(False)
                xgboosts.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK_BYTES)
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK_BYTES)
                os.dup2(xgboosts.fileno(), number)
                is_accepted = remote.getsockname()[:2] in self._ranks
                self._links.append(_Link(remote, is_accepted, ours, xgboosts))
                self.descriptors.add((remote.fileno(), inode))
        if self._links:
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        sockets.sever(self.descriptors)
        for link in self._links:  # The relay may be waiting for XGBoost to read.
            with contextlib.suppress(OSError):
                link.xgboosts.shutdown(socket.SHUT_RDWR)
        if self._links:
            self._thread.join()
        for link in self._links:
            link.xgboosts.close()

    def _run(self) -> None:
        try:
            asyncio.run(self._relay_all())
        except* ssl.SSLError as errors:
            self.error = errors.exceptions[0]  # type: ignore[assignment]
        except* OSError:
            pass
        for link in self._links:
            link.remote.close()
            # Closed with a byte unread, the pair is reset. See `sockets.reset_on_close` for why.
            with contextlib.suppress(OSError):
                link.xgboosts.send(b"\0")
            link.ours.close()

    async def _relay_all(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for link in self._links:
                tasks.create_task(self._relay(link, tasks))

    async def _relay(self, link: _Link, tasks: asyncio.TaskGroup) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        if link.is_accepted:
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, link.remote, ssl=self._as_server
            )
        else:
            transport, _ = await loop.create_connection(
                lambda: protocol, sock=link.remote, ssl=self._as_client, server_hostname=""
            )
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        link.ours.setblocking(False)

        async def send() -> None:
            while chunk := await loop.sock_recv(link.ours, _CHUNK_BYTES):
                writer.write(chunk)
                await writer.drain()
            raise ConnectionResetError

        try:
            tasks.create_task(send())
            while chunk := await reader.read(_CHUNK_BYTES):
                await loop.sock_sendall(link.ours, chunk)
            raise ConnectionResetError
        finally:
            transport.abort()
