"""Calls between Dask's processes, and what its client, workers and dask-cuda know."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Set
from typing import Any

from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Client, Scheduler, SpecCluster, Worker, WorkerPlugin


def add_handler(server: Scheduler | Worker, name: str, handler: Callable[..., Any]) -> None:
    """Have the server answer the messages that ``call_handler`` sends to this name."""
    server.handlers[name] = handler


async def call_handler(
    caller: Client | Scheduler | Worker, address: str | None, name: str, /, **message: Any
) -> Any:
    """Call a handler on the worker at ``address``, or on the scheduler if that is None.

    Dask answers None if the server has no such handler.
    """
    server: Any = caller
    connection = server.scheduler if address is None else server.rpc(address)
    return await getattr(connection, name)(**message)


def event_loop(owner: Client | SpecCluster | Worker) -> asyncio.AbstractEventLoop:
    """Return the asyncio loop on which a client, cluster or worker runs."""
    return owner.loop.asyncio_loop  # type: ignore[union-attr]


def requested_workers(client: Client, gone: Set[str]) -> set[str] | None:
    """Return the names of the workers that the client's cluster has or will start, if known.

    Those that are ``gone`` count only if the cluster is going to start them again.
    """
    cluster = client.cluster
    if not isinstance(cluster, SpecCluster):
        return None

    async def names() -> set[str]:
        # `plan` keeps a worker that has died, and only scaling or adapting replaces it.
        plan = set(map(str, cluster.plan))
        if cluster._adaptive and cluster._adaptive.state in ("starting", "running"):
            return plan | {f"unnamed {i}" for i in range(len(plan), int(cluster._adaptive.minimum))}
        is_scaling = cluster._lock.locked() or cluster._correct_state_waiting
        return plan if is_scaling else set(map(str, cluster.requested)) - gone

    return asyncio.run_coroutine_threadsafe(names(), event_loop(cluster)).result()


def attach_plugin(worker: Worker, name: str, plugin: WorkerPlugin) -> None:
    """Add a plugin to this one worker, from any thread. Dask calls its ``teardown`` on closing.

    ``Client.register_plugin`` would send it to every worker that ever joins, and one that cannot
    import it would then fail to start.
    """
    # A new dict, because the event loop may be iterating over the old one.
    worker.plugins = worker.plugins | {name: plugin}


def close_worker(worker: Worker, reason: str) -> None:
    """Close a worker from any thread, without waiting for its tasks. A Nanny restarts it."""
    worker.loop.add_callback(worker.close, nanny=False, executor_wait=False, reason=reason)


def thread_count(worker: Worker) -> int:
    """Return the worker's ``nthreads``."""
    return worker.state.nthreads


def memory_limit(worker: Worker) -> int | None:
    """Return the worker's ``memory_limit`` in bytes, or None if it has none."""
    return worker.memory_manager.memory_limit


def running_tasks(worker: Worker) -> int:
    """Return how many of the worker's threads are running a task."""
    return len(worker.state.executing)


def has_any_task(dask_worker: Worker, keys: Set[Key]) -> bool:
    """Return whether a worker has one of some tasks. It keeps a cancelled one until that ends."""
    return not keys.isdisjoint(dask_worker.state.tasks)


def spillable_bytes(worker: Worker) -> int:
    """Return the size of the task results that the worker holds in RAM and could move to disk."""
    return int(getattr(getattr(worker.data, "fast", None), "total_weight", 0))


def spilled_bytes(worker: Worker) -> int:
    """Return the size in RAM of the task results that the worker has moved to disk."""
    return getattr(getattr(worker.data, "spilled_total", None), "memory", 0)


def spill_one(worker: Worker) -> int:
    """Move the least recently used result to disk. Returns its size, or -1 if none can go."""
    return worker.data.evict() if spillable_bytes(worker) else -1  # type: ignore[attr-defined]


# dask-cuda


def is_cuda_worker(worker: Worker) -> bool:
    """Whether dask-cuda started this worker. It has no worker class, but adds plugins."""
    return any(type(p).__module__.startswith("dask_cuda.") for p in worker.plugins.values())


def rmm_pool_bytes(worker: Worker) -> int:
    """Return the worker's ``rmm_pool_size``, or 0 if it has no pool."""
    plugins: list[Any] = [p for p in worker.plugins.values() if type(p).__name__ == "RMMSetup"]
    return sum(plugin.initial_pool_size or 0 for plugin in plugins)


def device_memory_limit(worker: Worker) -> int | None:
    """Return the worker's ``device_memory_limit`` in bytes, or None if it has none."""
    limit = getattr(getattr(worker.data, "device_buffer", None), "n", None)
    return None if limit is None else int(limit)


def gpu_result_bytes(worker: Worker) -> int:
    """Return the size of the task results that dask-cuda holds on the GPU."""
    return sum(map(sizeof, list(getattr(worker.data, "device", {}).values())))
