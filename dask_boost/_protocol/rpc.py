"""Calls between the client, the scheduler plugin and the workers' agents."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle

HANDLER = "dask_boost"
SAME_VERSION = "Install the same dask_boost and XGBoost on the client, scheduler and workers."


def request(method: str, *args: Any) -> bytes:
    return cloudpickle.dumps((method, args))


async def serve(server: object, request: bytes) -> bytes:
    """Errors travel in the reply: they are the caller's to handle, and Dask would log them."""
    try:
        method, args = pickle.loads(request)
        result = getattr(server, method)(*args)
        return pickle.dumps((True, await result if inspect.isawaitable(result) else result))
    except Exception as error:
        return cloudpickle.dumps((False, error))


def result(reply: bytes) -> Any:
    succeeded, value = pickle.loads(reply)
    if not succeeded:
        raise value
    return value


def results(replies: Mapping[str, bytes]) -> dict[str, Any]:
    return {worker: result(reply) for worker, reply in replies.items()}
