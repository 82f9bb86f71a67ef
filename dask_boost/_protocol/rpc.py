"""Typed calls to the plugins on the scheduler and on the workers.

A ``Call`` holds the method itself, so mypy checks its arguments and its result, and "find usages"
leads from the method to its callers::

    reply = await send(client, None, Call(BoostSchedulerPlugin.poll, fit_id))
    reply.result()  # What the method returned, or its error with the remote traceback.

These calls run on an event loop, which they must not block. Heavy work runs as a Dask task.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import pickle
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import cloudpickle
import tblib
from distributed import Client, Scheduler, Worker

from dask_boost._internals import dask_servers
from dask_boost._version import __version__
from dask_boost.errors import DaskBoostError

Plugin = TypeVar("Plugin")
P = ParamSpec("P")
T = TypeVar("T")

SAME_VERSION = "Install the same dask_boost and XGBoost on the client, scheduler and workers."
_HANDLER = "dask_boost"
_MOST_PAUSE_SECONDS = 1


class Call(Generic[Plugin, T]):
    """A coroutine method of a plugin, and the arguments to call it with in another process."""

    def __init__(
        self,
        method: Callable[Concatenate[Plugin, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self.method: Callable[..., Awaitable[T]] = method
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs

    async def on(self, *services: object) -> T:
        """Make the call in this process, on whichever of some objects has the method."""
        # By name, as the method may be that of a protocol which the object follows.
        name = self.method.__name__
        service = next(service for service in services if hasattr(service, name))
        return await getattr(service, name)(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Reply(Generic[T]):
    """The outcome of a call. It stays pickled, so the scheduler can pass it on cheaply."""

    pickled: bytes

    def result(self) -> T:
        """Return what the method returned, or raise what it raised."""
        value, traceback = pickle.loads(self.pickled)
        if traceback is not None:
            raise value.with_traceback(traceback.as_traceback())
        return value


def serve(server: Scheduler | Worker, *services: object) -> None:
    """Have a scheduler or worker run the calls that it is sent on these objects."""

    async def handle(version: str, request: bytes) -> dict[str, Any]:
        # Every release keeps this envelope, so that any two can tell that they differ.
        reply = await _run(services, request) if version == __version__ else None
        return {"version": __version__, "reply": reply}

    dask_servers.add_handler(server, _HANDLER, handle)


async def send(
    caller: Client | Scheduler | Worker, address: str | None, call: Call[Any, T]
) -> Reply[T]:
    """Send a call to the worker at ``address``, or to the scheduler if that is None."""
    answer = await dask_servers.call_handler(
        caller, address, _HANDLER, version=__version__, request=cloudpickle.dumps(call)
    )
    peer = "The scheduler" if address is None else f"Worker {address}"
    if answer is None:
        raise DaskBoostError(f"{peer} has lost dask_boost's plugin. Was it restarted?")
    if answer["version"] != __version__:
        raise DaskBoostError(
            f"{peer} has dask_boost {answer['version']}, and the client has {__version__}. "
            + SAME_VERSION
        )
    return Reply(answer["reply"])


async def send_to_scheduler(
    caller: Client | Worker, call: Call[Any, T], seconds: float
) -> Reply[T]:
    """Do as ``send``, with ``retrying``. The call must be harmless if it arrives twice."""
    return await retrying(caller, lambda: send(caller, None, call), seconds)


async def retrying(caller: Client | Worker, ask: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Return what ``ask`` gets from the scheduler. If the connection fails, retry for so long."""
    deadline, pause = None, 0.01
    while True:
        try:
            return await ask()
        except OSError:
            deadline = deadline or time.monotonic() + seconds
            is_closed = isinstance(caller, Client) and caller.status != "running"
            if is_closed or time.monotonic() >= deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _MOST_PAUSE_SECONDS)


def wait_for(
    call: Coroutine[Any, Any, T], caller: Client | Worker, keep_waiting: Callable[[], object]
) -> T:
    """Run a call on the caller's event loop, from a thread. ``keep_waiting`` raises to give up."""
    reply = asyncio.run_coroutine_threadsafe(call, dask_servers.event_loop(caller))
    try:
        while not concurrent.futures.wait([reply], timeout=0.1).done:
            keep_waiting()
        return reply.result()
    finally:
        reply.cancel()


async def _run(services: Sequence[object], request: bytes) -> bytes:
    try:
        call: Call[Any, Any] = pickle.loads(request)
        return pickle.dumps((await call.on(*services), None))
    except Exception as error:
        # The error is the caller's to handle. If the handler raised it, Dask would log it here.
        return cloudpickle.dumps((error, tblib.Traceback(error.__traceback__)))
