"""Calls the scheduler plugin from any caller: a script, an asynchronous client or a Dask task.

The client's code is written to block. ``run_blocking`` makes that safe for each kind of caller.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

import xgboost
from distributed import Client, get_client, get_worker, worker_client
from xgboost.core import XGBoostError

from dask_boost import _config
from dask_boost._internals import dask_servers
from dask_boost._protocol import rpc
from dask_boost._protocol.rpc import SAME_VERSION
from dask_boost._scheduler.plugin import BoostSchedulerPlugin, SchedulerCall
from dask_boost._version import __version__
from dask_boost.errors import DaskBoostError, without_our_frames

P = ParamSpec("P")
T = TypeVar("T")

_cancelled = contextvars.ContextVar[threading.Event | None]("cancelled", default=None)


def client_or_default(client: Client | None) -> Client:
    """Return the client that was given, or Dask's default one for None."""
    if client is not None and not isinstance(client, Client):
        raise TypeError(
            f"The first argument must be a distributed.Client or None, not {type(client).__name__}."
        )
    return get_client() if client is None else client


def register_plugin(client: Client) -> None:
    """Give the scheduler the plugin, unless it has it already."""
    try:
        client.register_plugin(BoostSchedulerPlugin())
    except (ImportError, AttributeError) as error:
        raise DaskBoostError(
            f"The scheduler cannot load dask_boost {__version__}: {error}. {SAME_VERSION}"
        ) from error


def call(client: Client, request: SchedulerCall[T]) -> T:
    """Make a call on the scheduler plugin, and wait for its result.

    If the connection fails, the call is repeated for ``boost.worker-timeout``.
    """
    seconds = _config.seconds("worker-timeout")
    reply: rpc.Reply[T] = client.sync(rpc.send_to_scheduler, client, request, seconds)
    return reply.result()


def call_soon(
    client: Client,
    request: SchedulerCall[T],
    on_result: Callable[[T], None] = lambda result: None,
    *,
    until_delivered: bool = False,
) -> None:
    """Make a call on the scheduler plugin without waiting, and ignore any failure.

    With ``until_delivered``, a call that does not get through is repeated while the client is open.
    This is safe in a finalizer, which may run on the client's event loop or after it has closed.
    """

    async def send() -> None:
        with contextlib.suppress(Exception):
            seconds = math.inf if until_delivered else 0
            on_result((await rpc.send_to_scheduler(client, request, seconds)).result())

    if client.status == "running":
        asyncio.run_coroutine_threadsafe(send(), dask_servers.event_loop(client))


def for_any_client(
    function: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate[Client | None, P], T]:
    """Decorate a public function so that it takes None for a client, and uses ``run_blocking``."""

    @functools.wraps(function)
    def wrapper(client: Client | None, *args: P.args, **options: P.kwargs) -> T:
        client = client_or_default(client)
        return run_blocking(client, functools.partial(function, client, *args, **options))

    return wrapper


def run_blocking(client: Client, work: Callable[[], Any]) -> Any:
    """Return the result of ``work``, or on an asynchronous client a coroutine that gives it."""
    if client.asynchronous:
        return _in_thread(work, xgboost.get_config())
    try:
        with _freeing_a_tasks_thread():
            return work()
    except (KeyboardInterrupt, XGBoostError) as error:
        raise without_our_frames(error) from None


def _freeing_a_tasks_thread() -> contextlib.AbstractContextManager[object]:
    """Return a context for a call from a task, whose thread may be the worker's only one."""
    try:
        get_worker()
    except ValueError:
        return contextlib.nullcontext()
    return worker_client()


def check_not_cancelled() -> None:
    """Raise if the caller's coroutine was cancelled. Every loop that waits must call this."""
    event = _cancelled.get()
    if event and event.is_set():
        raise asyncio.CancelledError


def start_thread(
    work: Callable[[], T], xgboost_config: dict[str, Any] | None = None
) -> tuple[Future[T], threading.Event]:
    """Run ``work`` in a thread, with this one's settings. Returns an event that cancels it, too."""
    cancelled, settings = threading.Event(), xgboost_config or xgboost.get_config()

    def run() -> T:
        _cancelled.set(cancelled)
        with xgboost.config_context(**settings):
            return work()

    # Queued fits would fill the loop's own executor, which the fit they wait for may need.
    thread = ThreadPoolExecutor(1, "dask-boost-client")
    running = thread.submit(contextvars.copy_context().run, run)
    thread.shutdown(wait=False)
    return running, cancelled


async def _in_thread(work: Callable[[], T], xgboost_config: dict[str, Any]) -> T:
    """Run ``work`` in a thread, where an asynchronous client blocks like any other."""
    started, cancelled = start_thread(work, xgboost_config)
    running = asyncio.wrap_future(started)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        with contextlib.suppress(Exception):
            await running
        raise
