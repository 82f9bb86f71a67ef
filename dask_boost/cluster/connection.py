"""The client's line to the scheduler plugin."""

from __future__ import annotations

import contextlib
from typing import Any

from distributed import Client, get_client

from dask_boost._version import __version__
from dask_boost.cluster import messages
from dask_boost.cluster.messages import SAME_VERSION
from dask_boost.cluster.plugin import BoostPlugin
from dask_boost.errors import DaskBoostError


def client_or_default(client: Client | None) -> Client:
    if client is not None and not isinstance(client, Client):
        raise TypeError(
            f"The first argument must be a distributed.Client or None, not {type(client).__name__}."
        )
    return get_client() if client is None else client


def register(client: Client) -> None:
    """Does nothing if the scheduler already has the plugin."""
    try:
        client.register_plugin(BoostPlugin())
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
    handler = getattr(client.scheduler, messages.HANDLER)
    answer = await handler(version=__version__, request=messages.request(method, *args))
    if answer is None:
        raise DaskBoostError("The scheduler has lost dask_boost's plugin. Was it restarted?")
    if answer["version"] != __version__:
        raise DaskBoostError(
            f"The scheduler has dask_boost {answer['version']}, and the client has "
            f"{__version__}. {SAME_VERSION}"
        )
    return messages.result(answer["reply"])
