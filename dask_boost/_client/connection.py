"""Runs our blocking code for any caller: a script, an asynchronous client or a Dask task."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

import xgboost
from distributed import Client, get_client, get_worker, worker_client

from dask_boost._protocol import rpc
from dask_boost._protocol.rpc import SAME_VERSION
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._version import __version__
from dask_boost.errors import DaskBoostError

P = ParamSpec("P")
T = TypeVar("T")
_cancelled = contextvars.ContextVar[threading.Event | None]("cancelled", default=None)


def client_or_default(client: Client | None) -> Client:
    if client is not None and not isinstance(client, Client):
        raise TypeError(
            f"The first argument must be a distributed.Client or None, not {type(client).__name__}."
        )
    return get_client() if client is None else client


def register(client: Client) -> None:
    """Does nothing if the scheduler already has the plugin."""
    try:
        client.register_plugin(BoostSchedulerPlugin())
    except (ImportError, AttributeError) as error:
        raise DaskBoostError(
            f"The scheduler cannot load dask_boost {__version__}: {error}. {SAME_VERSION}"
        ) from error


def call(client: Client, method: str, *args: Any) -> Any:
    return client.sync(_call, client, method, *args)


def call_soon(client: Client, method: str, *args: Any) -> None:
    """Safe from a finalizer, which may run on the client's event loop or after it has closed."""

    async def quietly() -> None:
        with contextlib.suppress(Exception):
            await _call(client, method, *args)

    if client.status == "running" and client.loop:
        client.loop.add_callback(quietly)


async def _call(client: Client, method: str, *args: Any) -> Any:
    handler = getattr(client.scheduler, rpc.HANDLER)
    answer = await handler(version=__version__, request=rpc.request(method, *args))
    if answer is None:
        raise DaskBoostError("The scheduler has lost dask_boost's plugin. Was it restarted?")
    if answer["version"] != __version__:
        raise DaskBoostError(
            f"The scheduler has dask_boost {answer['version']}, and the client has "
            f"{__version__}. {SAME_VERSION}"
        )
    return rpc.result(answer["reply"])


def driver(
    function: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate[Client | None, P], T]:
    """For a public function whose first argument is the client, or None for the default."""

    @functools.wraps(function)
    def call(client: Client | None, *args: P.args, **options: P.kwargs) -> T:
        client = client_or_default(client)
        return drive(client, functools.partial(function, client, *args, **options))

    return call


def drive(client: Client, work: Callable[[], Any]) -> Any:
    """The result of ``work``, or on an asynchronous client a coroutine that gives it."""
    if client.asynchronous:
        return _in_thread(work, xgboost.get_config())
    try:
        get_worker()
    except ValueError:
        pass
    else:
        # This task's thread may be the only one that the worker has for our own tasks.
        with worker_client():
            return work()
    return work()


def check_not_cancelled() -> None:
    """What Ctrl-C does for a script, a waiting loop does here for a cancelled coroutine."""
    if (event := _cancelled.get()) and event.is_set():
        raise asyncio.CancelledError


async def _in_thread(work: Callable[[], T], xgboost_config: dict[str, Any]) -> T:
    """Away from its event loop, an asynchronous client blocks like any other."""
    cancelled = threading.Event()

    def run() -> T:
        _cancelled.set(cancelled)
        with xgboost.config_context(**xgboost_config):
            return work()

    # Queued fits would fill the loop's own executor, which the fit they wait for may need.
    thread = ThreadPoolExecutor(1, "dask-boost-driver")
    running = asyncio.wrap_future(thread.submit(contextvars.copy_context().run, run))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        with contextlib.suppress(Exception):
            await running
        raise
