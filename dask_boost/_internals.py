"""Every use of something that Dask, dask-cuda or XGBoost does not document.

Each function imports the private names that it needs, so a rename in a later version breaks only
the feature that uses it. ``tests/test_internals.py`` pins the behaviour that is relied on.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import ctypes
import functools
import json
import operator
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import cloudpickle
import dask.array as da
import dask.config
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import xgboost.core
from dask.core import flatten
from dask.sizeof import sizeof
from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.typing import Key
from distributed import Client, Scheduler, SpecCluster, Worker, WorkerPlugin
from distributed.scheduler import TaskState, WorkerState
from xgboost import Booster, XGBModel
from xgboost.callback import EarlyStopping

from dask_boost import _config

# Dask's graphs

_REORDERING_LAYERS = re.compile(
    "(shuffle|hash.join).transfer|(task|simple|disk)shuffle|broadcastjoin|^sample-"
    "|^n(largest|smallest)"
)
_ROW_WISE_LAYERS = re.compile(
    "(getitem|assign|drop_by_shallow_copy|to_frame|values|astype|to_numeric|to_timedelta"
    "|to_pyarrow_string|fillna|dropna|isna|notnull|isin|between|where|mask|clip|round|abs|replace"
    "|map|add|sub|mul|truediv|floordiv|mod|pow|neg|inv|and_|or_|xor|eq|ne|lt|le|gt|ge|log|log1p"
    "|sqrt|exp)-[0-9a-f]+$"
)
_ROW_WISE_FUNCTIONS = re.compile(r"(PropertyMap|FunctionMap|Rename(Frame|Series)|ToDatetime)\.")
_SORTING_FUNCTIONS = re.compile(r"Sort(Values|Index)Blockwise\.")


def joint_graph(collections: Sequence[Any]) -> tuple[dict[Key, GraphNode], list[list[Key]]]:
    """Return one optimised graph for collections of one kind, and the keys of each collection.

    What the collections share, such as a Parquet read, is computed once.
    """
    from dask._task_spec import convert_legacy_graph
    from dask.base import collections_to_expr

    # Tuning is the step that joins arrays' graphs. For frames it only merges partitions.
    with _config.temporarily({"optimization.tune.active": isinstance(collections[0], da.Array)}):
        expression = collections_to_expr(collections).optimize()
    keys = [list(flatten(nested)) for nested in expression.__dask_keys__()]
    return _unfused(convert_legacy_graph(dict(expression.__dask_graph__()))), keys


def _unfused(graph: Mapping[Key, GraphNode]) -> dict[Key, GraphNode]:
    """Return a graph in which the tasks that Dask has fused stand by themselves again.

    Each array that is taken from a frame has a fused copy of the frame's tasks. Unfused, the copies
    have the same keys, and run once.
    """
    flat, pending = dict(graph), list(graph)
    while pending:
        task = flat[key := pending.pop()]
        if not (isinstance(task, Task) and task.has_subgraph()):
            continue
        inner, result, names, *inputs = task.args
        input_keys = tuple(getattr(given, "key", None) for given in inputs)
        # A blockwise layer of arrays gives its inner tasks the same names in every chunk.
        if isinstance(result, tuple) and names == input_keys:
            flat |= {key: Alias(key, result)} | inner
            pending += inner
    return flat


def layer_of(key: Key) -> str:
    """Return the name that the keys of all of a collection's partitions share."""
    return str(key[0] if isinstance(key, tuple) else key)


def row_inputs(task: GraphNode) -> list[Key] | None:
    """Return the keys whose rows a task may pass on in their order, or None if it reorders them."""
    layer = layer_of(task.key)
    if not (isinstance(task, Task) and task.dependencies):
        return list(task.dependencies)
    function = getattr(task.func, "__qualname__", "")
    if _REORDERING_LAYERS.search(layer) or _SORTING_FUNCTIONS.match(function):
        return None
    side = 0
    if function == "merge_chunk":
        how, on_index = task.kwargs["how"], task.kwargs["left_index"] and task.kwargs["right_index"]
        if how == "outer" and not on_index:
            return None
        side = int(how == "right")
    elif function not in ("assign", "getitem"):
        return list(task.dependencies)
    rows = task.args[side]
    return [rows.key] if isinstance(rows, TaskRef) else list(task.dependencies)


def needs_the_scheduler(task: GraphNode) -> bool:
    """Whether a task takes its rows from a P2P shuffle, and so works only if Dask runs it."""
    return any(layer_of(key).startswith("shuffle-barrier") for key in task.dependencies)


def is_constant(keys: Iterable[Key]) -> bool:
    """Whether these are chunks of an array such as ``ones``, whose order cannot matter."""
    return all(re.match("(ones|zeros|full)_like-", layer_of(key)) for key in keys)


def shuffles_repeat(keys: Iterable[Key]) -> bool:
    """Whether the shuffles among these tasks order the rows alike for any selection of columns.

    A shuffle on disk never does. And the fewer columns of Parquet Dask reads, the more files it
    joins into one partition, which sends the rows to other partitions of the shuffle.
    """
    joins_files = dask.config.get("optimization.tune.active", True)
    return not any(
        layer.startswith("diskshuffle") or (joins_files and layer.startswith("read_parquet"))
        for layer in set(map(layer_of, keys))
    )


def call_in(task: GraphNode) -> functools.partial[Any] | None:
    """Return the function that a task calls and its arguments, without Dask's wrappers."""
    if not isinstance(task, Task):
        return None
    if task.func is operator.getitem and isinstance(task.args[0], Task):
        return call_in(task.args[0])
    return functools.partial(task.kwargs.get("_func", task.func), *task.args, **task.kwargs)


def is_row_wise(task: GraphNode) -> bool:
    """Whether each row that a frame's task gives depends on one row of its inputs alone."""
    function = getattr(getattr(task, "func", None), "__qualname__", "")
    is_known = _ROW_WISE_FUNCTIONS.match(function) or _ROW_WISE_LAYERS.match(layer_of(task.key))
    return isinstance(task, Alias) or bool(is_known)


def is_literal(task: GraphNode | None) -> bool:
    """Whether a task is an argument that the user has given, such as the values of ``isin``."""
    return task is not None and layer_of(task.key).startswith("delayed-")


def parquet_reads(task: GraphNode) -> list[tuple[Any, ...]]:
    """Return the fields of a ``ParquetRead`` for each file that a task of ``read_parquet`` reads.

    The list is empty for another engine or file system than the default, or with filters on rows.
    """
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine, _need_filtering
    from dask.dataframe.io.parquet.core import ParquetFunctionWrapper

    if not (isinstance(task, Task) and layer_of(task.key).startswith("read_parquet")):
        return []
    reads = []
    joined = task.args[0].args if getattr(task.func, "__name__", "") == "concat" else [task]
    for inner in joined:
        reader = inner.func
        if not (isinstance(reader, ParquetFunctionWrapper) and reader.engine is ArrowDatasetEngine):
            return []
        parts = inner.args[0] if isinstance(inner.args[0], list) else [inner.args[0]]
        path, groups, _ = parts[0]["piece"]
        folders = [(folder.name, None) for folder in reader.common_kwargs.get("partitions") or ()]
        if len(parts) > 1 or _need_filtering(reader.common_kwargs.get("filters"), folders):
            return []
        groups = None if groups in (None, [None]) else list(flatten([groups]))
        as_frame = functools.partial(_as_dask_reads, reader, path)
        columns = [*reader.columns, *(reader.index or ())]
        reads.append((functools.partial(reader.fs.open, path), groups, columns, as_frame))
    return reads


def _as_dask_reads(reader: Any, path: str, table: pa.Table, start: int) -> pd.DataFrame:
    """Return the frame that ``read_parquet`` makes of some rows, with its dtypes and folders."""

    if folders := reader.common_kwargs.get("partitions"):
        partitioning = reader.common_kwargs["dataset"]["partitioning"]
        (file,) = ds.dataset(path, filesystem=reader.fs, partitioning=partitioning).get_fragments()
        values = ds.get_partition_keys(file.partition_expression)
        for name in {folder.name for folder in folders} - set(table.column_names):
            table = table.append_column(name, pa.repeat(values.get(name), len(table)))

    class GivenRows(reader.engine):
        @classmethod
        def _read_table(cls, *args: Any, **options: Any) -> pa.Table:
            return table

    reader = copy.copy(reader)
    reader.engine = GivenRows
    frame = reader({"piece": (path, None, None)})
    # Rows that no stored index describes are numbered through the whole file.
    if isinstance(frame.index, pd.RangeIndex) and (frame.index.name, frame.index.start) == (
        None,
        0,
    ):
        frame.index += start
    return frame


def share_partitions(one: Any, other: Any) -> bool:
    """Whether Dask pairs these frames partition by partition, without looking at their indexes."""
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return are_co_aligned(one.expr, other.expr)


# Dask's servers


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
    if not isinstance(cluster := client.cluster, SpecCluster):
        return None

    async def names() -> set[str]:
        # `plan` keeps a worker that has died, and only scaling or adapting replaces it.
        plan = set(map(str, cluster.plan))
        if cluster._adaptive and cluster._adaptive.state in ("starting", "running"):
            return plan | {f"unnamed {i}" for i in range(len(plan), int(cluster._adaptive.minimum))}
        is_scaling = cluster._lock.locked() or cluster._correct_state_waiting
        return plan if is_scaling else set(map(str, cluster.requested)) - gone

    return asyncio.run_coroutine_threadsafe(names(), event_loop(cluster)).result()


# The scheduler

_SPAN = "dask-boost"
MEMORY_KILL_TOPIC = "worker-restart-memory"
"""The topic of a Nanny's event when it kills a worker for memory. "worker" has the address."""


async def run_on_worker(scheduler: Scheduler, address: str, function: Callable[..., Any]) -> None:
    """Do from the scheduler what ``Client.run`` does from a client."""
    reply = await call_handler(scheduler, address, "run", function=cloudpickle.dumps(function))
    if reply["status"] != "OK":
        error = RuntimeError(reply["exception_text"])
        error.add_note(f"The traceback on the worker:\n{reply['traceback_text']}")
        raise error


async def remove_worker(scheduler: Scheduler, worker: WorkerState) -> None:
    """Remove a worker from the cluster, as Dask does after ``worker-ttl``."""
    await scheduler.remove_worker(
        worker.address, close=not worker.nanny, stimulus_id=f"dask-boost-timeout-{time.time()}"
    )


async def restart_worker(scheduler: Scheduler, nanny: str) -> None:
    """Have a Nanny kill its worker, after which it starts another."""
    await call_handler(scheduler, nanny, "kill", timeout=1, reason="dask-boost-timeout")


@contextlib.contextmanager
def _replacing(scheduler: Scheduler, method: Callable[..., Any]) -> Iterator[None]:
    """Put a function in place of the scheduler's method and handler of its name, for a while."""
    name = method.__name__
    places = [vars(scheduler), *([scheduler.handlers] if name in scheduler.handlers else [])]
    originals = [place.get(name) for place in places]
    for place in places:
        place[name] = method
    try:
        yield
    finally:
        for place, original in zip(places, originals, strict=True):
            del place[name]
            if original:
                place[name] = original


def on_removal(
    scheduler: Scheduler, plugin: str, close: Callable[[], None]
) -> AbstractContextManager[None]:
    """Return a context in which removing a plugin calls ``close``. Dask would not tell it."""
    remove = scheduler.remove_plugin

    def remove_plugin(name: str | None = None) -> None:
        remove(name)
        if name == plugin:
            close()

    return _replacing(scheduler, remove_plugin)


def least_adaptive_target(
    scheduler: Scheduler, least: Callable[[], int]
) -> AbstractContextManager[None]:
    """Return a context in which an adaptive cluster is told to keep at least so many workers.

    A plugin's veto on closing workers would also hold against a user who scales down.
    """
    target = scheduler.adaptive_target

    def adaptive_target(*args: Any, **options: Any) -> int:
        return max(target(*args, **options), least())

    return _replacing(scheduler, adaptive_target)


def wrapped_retirement(
    scheduler: Scheduler, around: Callable[[list[WorkerState]], AbstractAsyncContextManager[None]]
) -> AbstractContextManager[None]:
    """Return a context in which ``retire_workers`` runs inside ``around``, given its workers.

    A plugin hears of a retirement only once the worker is gone.
    """
    retire = scheduler.retire_workers

    async def retire_workers(
        workers: list[str] | None = None, *, names: list[Any] | None = None, **options: Any
    ) -> Any:
        if workers is None and names is None:
            choice = options.keys() - {"close_workers", "remove", "stimulus_id"}
            workers = scheduler.workers_to_close(**{name: options.pop(name) for name in choice})
        # A SpecCluster that scales down passes only `workers`, with the names of workers or jobs.
        # Dask retires none of those, but the cluster then closes them.
        named = set(map(str, names or ())) if names or options else set(map(str, workers or ()))
        jobs = named - {str(state.name) for state in scheduler.workers.values()}
        states = [
            state
            for state in scheduler.workers.values()
            if state.address in (workers or ())
            or str(state.name) in named
            or (not options and str(state.name).rpartition("-")[0] in jobs)
        ]
        async with around(states):
            return await retire(workers, names=names, **options)  # type: ignore[call-overload]

    return _replacing(scheduler, retire_workers)


def in_our_span() -> AbstractContextManager[None]:
    """Return a context whose tasks join one span of ours, unless the user has opened a span.

    By default Dask starts a span whenever the cluster has been idle, and never forgets one.
    """
    span = dask.get_annotations().get("span") or {"name": (_SPAN,), "ids": (_SPAN,)}
    return dask.annotate(span=span)


def prune_our_span(scheduler: Scheduler) -> None:
    """Have our span forget its finished groups of tasks. Workers may still report to the span."""
    if span := getattr(scheduler.extensions.get("spans"), "spans", {}).get(_SPAN):
        finished = sorted((group for group in span.groups if group.done), key=lambda g: g.stop)
        span.groups.difference_update(finished[:-1])  # Dask expects a span to have a group.
        span._metadata = None


def graph_behind(scheduler: Scheduler, keys: Iterable[Key]) -> dict[Key, GraphNode]:
    """Return the tasks that computed these results, which the scheduler keeps to do so again."""
    graph: dict[Key, GraphNode] = {}
    pending = [scheduler.tasks[key] for key in keys if key in scheduler.tasks]
    while pending:
        state = pending.pop()
        if state.run_spec is not None and state.key not in graph:
            graph[state.key] = state.run_spec
            pending += state.dependencies
    return _unfused(graph)


def heartbeat_seconds(scheduler: Scheduler) -> float:
    """Return the time between two heartbeats of a worker, which grows with the cluster."""
    from distributed.scheduler import heartbeat_interval

    return heartbeat_interval(len(scheduler.workers))


def waits_to_start(scheduler: Scheduler, worker: WorkerState, prefix: str) -> bool:
    """Whether a task whose name has this prefix cannot start while the worker is paused.

    The task may wait for the worker itself, or for the result of another task that does.
    """
    pending = [task for task in worker.processing if task not in worker.executing]
    if scheduler.running:
        pending += [
            t for t in scheduler.unrunnable if worker.address in (t.worker_restrictions or ())
        ]
    else:
        pending += [*scheduler.unrunnable, *scheduler.queued]
    return _leads_to(pending, prefix)


def depends_on(worker: WorkerState, prefix: str) -> bool:
    """Whether a task whose name has this prefix needs a worker to run a task or send a result.

    If the worker was last seen running only unrelated tasks, then tasks that are merely queued on
    it do not count. Nor do results with the prefix, as their owner can compute them elsewhere.
    """
    held, assigned = list(worker.has_what), list(worker.processing)
    if worker.executing and not _leads_to(list(worker.executing), prefix):
        held, assigned = [task for task in held if not task.group_key.startswith(prefix)], []
    return _leads_to(assigned + [w for task in held for w in task.waiters or ()], prefix)


def _leads_to(pending: list[TaskState], prefix: str) -> bool:
    """Whether one of these tasks, or one that waits for them, has a name with this prefix."""
    seen = set(pending)
    while pending:
        task = pending.pop()
        if task.group_key.startswith(prefix):
            return True
        waiters = (task.waiters or set()) - seen
        seen |= waiters
        pending += waiters
    return False


def add_to_dashboard(scheduler: Scheduler, title: str, routes: list[tuple[str, Any, Any]]) -> None:
    """Serve Tornado routes from a running scheduler, and list the first for dask-labextension.

    Raises if Dask's own list of pages is not found, as when an administrator has turned it off.
    """
    from distributed.http.scheduler.info import IndividualPlots

    application, page = scheduler.http_application, routes[0][0]

    class Listing(IndividualPlots):
        def write(self, plots: Any) -> None:
            super().write(plots | {f"Individual {title}": f"/{page}"})

    rules = [rule for rule in application.wildcard_router.rules if rule.target is IndividualPlots]
    if not rules:
        raise LookupError("The scheduler does not serve individual-plots.json.")
    listing = rules[0].matcher.regex.pattern  # type: ignore[attr-defined]
    prefix = listing.rpartition("/")[0]
    own = [(f"{prefix}/{path}", *rest) for path, *rest in routes]
    application.add_handlers(".*", [*own, (listing, Listing, rules[0].target_kwargs)])
    if bokeh_pages := sys.modules.get("distributed.dashboard.scheduler"):
        bokeh_pages.template_variables(scheduler)["plots"].append({"url": page, "name": title})


# Workers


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


# XGBoost's messages. It has one class of error, so only the text tells what went wrong.

_COLLECTIVE_SOURCES = r"(socket|comm|loop|allreduce|allgather|broadcast|poll_utils)\.(cc|h):"
LOST_PEER = re.compile(rf"\[{_COLLECTIVE_SOURCES}")
"""Matches an error from the communicator, by the C++ files that raise such errors."""
FAILED_TO_CONNECT = re.compile(r"Failed to connect to (\S+:\d+)")
"""Matches an error in joining the communicator, and captures the address that was tried."""
FAILED_TO_LISTEN = re.compile("bind")
NCCL_FAILED = re.compile(".*NCCL.*")
"""Matches the line of an error in which XGBoost quotes NCCL."""
GPU_IS_FULL = re.compile("Memory allocation error|cudaErrorMemoryAllocation|out_of_memory")
"""Matches XGBoost's error, CUDA's, and that of RMM, which CuPy uses once cuDF is imported."""
LOGGED_WARNING = re.compile(r"WARNING: \S+:\d+:(.*)", re.DOTALL)
"""Matches a warning in XGBoost's log, and captures its text."""
LOGGED_NOISE = re.compile(rf"\] (Task \w+ got rank|Rank) \d+$|Empty dataset|/{_COLLECTIVE_SOURCES}")
"""Matches what a user need not see: rank numbers, a rank with no rows of an eval set, and lost
peers, which a fit reports in its own words."""


def cause_in(error: Exception | str) -> str:
    """Return the root cause in an XGBoost error, without its source location and stack."""
    lines = str(error).partition("Stack trace")[0].strip().splitlines()
    return lines[-1].rpartition("]: ")[2].strip()


# XGBoost

Descriptor = tuple[int, int]
"""A file descriptor and its inode, which tells it from a later one with the same number."""


def xgboost_sockets() -> set[Descriptor]:
    """Return the process's inheritable sockets. XGBoost's are inheritable, and Python's are not."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.get_inheritable(number) and stat.S_ISSOCK((status := os.fstat(number)).st_mode):
                found.add((number, status.st_ino))
    return found


async def answer_as_tracker(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    task_id: str,
    start: Callable[[int, int], Awaitable[tuple[int, list[tuple[str, int]]]]],
) -> None:
    """Answer one call of the rank with this task id, as in XGBoost's ``collective/protocol.h``.

    ``start`` is given the rank's port and its error port. It returns the rank's number, and the
    addresses of all ranks.
    """
    length = struct.Struct("i")

    async def receive(most_bytes: int) -> Any:
        (nbytes,) = length.unpack(await reader.readexactly(length.size))
        return json.loads(await reader.readexactly(min(nbytes, most_bytes)))

    def send(**message: Any) -> None:
        text = json.dumps(message).encode()
        writer.write(length.pack(len(text)) + text)

    writer.write(await reader.readexactly(length.size))  # Both sides send one magic number.
    if (await receive(most_bytes=1000))["task_id"] != task_id:
        return
    command = await receive(most_bytes=sys.maxsize)
    if "port" in command:
        rank, addresses = await start(command["port"], command["error_port"])
        next_rank = (rank + 1) % len(addresses)
        host, port = addresses[next_rank]
        send(world_size=len(addresses))
        send(rank=next_rank, host=host, port=port)
    elif "msg" in command:
        print(command["msg"], flush=True)


@contextlib.contextmanager
def xgboost_logging_to(receive: Callable[[str], None]) -> Iterator[None]:
    """Pass what XGBoost logs on this thread to ``receive``.

    This is only a comfort, so if XGBoost lacks the hook it goes on logging as it likes.
    """
    library: Any = getattr(xgboost.core, "_LIB", None)
    if not (hasattr(library, "XGBRegisterLogCallback") and hasattr(library, "callback")):
        yield
        return
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(
        lambda message: receive(message.decode(errors="replace"))
    )
    library.XGBRegisterLogCallback(callback)
    try:
        yield
    finally:
        library.XGBRegisterLogCallback(library.callback)


def min_delta(stopper: EarlyStopping) -> float:
    """Return the ``min_delta`` that the callback was made with."""
    return stopper._min_delta


def set_booster(estimator: XGBModel, booster: Booster) -> None:
    """Set what ``get_booster`` returns. ``load_model`` would also overwrite the parameters."""
    estimator._Booster = booster


def seed_after_rounds(seed: int, rounds: int) -> int:
    """Return a seed under which a booster draws as if it had so many more rounds.

    With ``seed_per_iteration``, XGBoost seeds 32 bits with 127 times ``seed`` plus the booster's
    rounds. XGBoost 3.2 adds the number that is given to ``update`` instead.
    """
    if not rounds or xgboost.__version__.startswith("3.2."):
        return seed
    return (seed + rounds * pow(127, -1, 2**32)) % 2**32
