"""A rank's own stand-in for XGBoost's tracker, on loopback.

XGBoost's tracker has to stay open to the network for the whole fit, in plain text, and one idle
connection blocks it. All that a rank needs of it is the address of the next rank, which the ranks
can exchange over Dask's connections.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from dask_boost._collective import sockets
from dask_boost._collective.sockets import Address
from dask_boost._internals import xgboost_native


class LocalTracker:
    """Answers one rank's calls to its tracker from an event loop, for as long as it is entered.

    ``host`` is the IP address at which other ranks reach this one. ``exchange`` is given this
    rank's address, and returns those of all ranks in order.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        rank: int,
        host: str,
        exchange: Callable[[Address], Awaitable[list[Address]]],
    ) -> None:
        self.ranks: list[Address] = []
        """Where each rank listens, once that is known."""
        self.error: Exception | None = None
        """Why the rank was not told of the others. XGBoost sees only a closed connection."""
        self._loop, self._rank, self._host, self._exchange = loop, rank, host, exchange
        self._task_id = secrets.token_hex()
        """Tells the rank's calls from those of anything else on this host."""
        self._resources = contextlib.ExitStack()
        # XGBoost takes the version of IP for all its sockets from the tracker's address.
        family, loopback = (
            (socket.AF_INET6, "::1") if ":" in host else (socket.AF_INET, "127.0.0.1")
        )
        self._listener = socket.create_server((loopback, 0), family=family)
        self.address: Address = self._listener.getsockname()[:2]

    def __enter__(self) -> LocalTracker:
        serving = asyncio.run_coroutine_threadsafe(self._serve(), self._loop)
        self._resources.callback(serving.cancel)
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @property
    def arguments(self) -> dict[str, Any]:
        """What XGBoost's communicator needs in order to call this tracker."""
        host, port = self.address
        return {"dmlc_tracker_uri": host, "dmlc_tracker_port": port, "dmlc_task_id": self._task_id}

    async def _serve(self) -> None:
        callers: set[asyncio.StreamWriter] = set()

        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            callers.add(writer)
            with contextlib.closing(writer), contextlib.suppress(Exception):
                await xgboost_native.answer_as_tracker(reader, writer, self._task_id, self._start)
            callers.remove(writer)

        server = await asyncio.start_server(answer, sock=self._listener)
        try:
            await asyncio.Future()
        finally:
            server.close()
            for writer in callers:
                writer.close()

    async def _start(self, port: int, error_port: int) -> tuple[int, list[Address]]:
        """Return the rank's number and all ranks' addresses. XGBoost waits meanwhile."""
        try:
            # A signal on the error port would end the process. XGBoost calls it when it leaves.
            sockets.sever(sockets.on_port(error_port))
            self._resources.enter_context(sockets.placeholder_on(self.address[0], error_port))
            sockets.narrow_listener(self._host, port)
            self.ranks = await self._exchange((self._host, port))
            sockets.sever(sockets.on_port(error_port))  # It may just have been accepting a stray.
        except Exception as error:
            self.error = error
            raise
        return self._rank, self.ranks
