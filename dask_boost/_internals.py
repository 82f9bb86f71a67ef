"""Every use of something that Dask or XGBoost does not document. Each has a test."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import dask
import dask.array as da
from dask._task_spec import convert_legacy_graph
from dask.base import collections_to_expr
from dask.core import flatten
from dask.dataframe.dask_expr._expr import are_co_aligned
from dask.sizeof import sizeof
from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.http.scheduler.info import IndividualPlots
from distributed.spill import SpillBuffer
from xgboost import Booster, XGBModel
from xgboost.callback import EarlyStopping
from xgboost.core import _LIB, XGBoostError
from xgboost.tracker import RabitTracker

COLLECTIVE_SOURCES = r"(socket|comm|loop|allreduce|allgather|broadcast|poll_utils)\.(cc|h):"
MEMORY_KILL_TOPIC = "worker-restart-memory"
"""A Nanny logs an event here, with the address under "worker", when it kills for memory."""
Descriptor = tuple[int, int]
"""A file descriptor and its inode, which tells it from a later one with the same number."""
_SHUFFLE_TASKS = re.compile("(shuffle|hash.join).transfer|(task|simple|disk)shuffle|broadcastjoin")


def joint_graph(collections: Sequence[Any]) -> tuple[dict[Key, GraphNode], list[list[Key]]]:
    """Optimise collections of one kind together, so that what they share is computed once.

    Returns the graph and each collection's keys.
    """
    # Tuning is the step that joins arrays' graphs. For frames it only merges partitions.
    with dask.config.set({"optimization.tune.active": isinstance(collections[0], da.Array)}):
        expression = collections_to_expr(collections).optimize()
    keys = [list(flatten(nested)) for nested in expression.__dask_keys__()]
    return convert_legacy_graph(dict(expression.__dask_graph__())), keys


def shuffle_of(key: Key) -> str | None:
    """The name of the frame shuffle or join that a task belongs to, if any."""
    name = str(key[0] if isinstance(key, tuple) else key)
    return name if _SHUFFLE_TASKS.search(name) else None


def share_partitions(one: Any, other: Any) -> bool:
    """Whether Dask pairs these frames partition by partition, without looking at their indexes."""
    return are_co_aligned(one.expr, other.expr)


async def run_on_worker(scheduler: Scheduler, address: str, function: Callable[..., None]) -> None:
    """What ``Client.run`` does, from the scheduler."""
    reply = await scheduler.rpc(address).run(function=pickle.dumps(function))
    if reply["status"] != "OK":
        raise RuntimeError(reply["exception_text"])


async def restart_worker(scheduler: Scheduler, nanny: str) -> None:
    """Have a Nanny kill its worker, after which it starts another."""
    await scheduler.rpc(nanny).kill(timeout=1, reason="dask-boost-timeout")


def address_reached_by(scheduler: Scheduler, worker: str) -> str:
    """The scheduler's end of a worker's connection: an address that this worker can reach."""
    return scheduler.stream_comms[worker].comm.local_address


def add_to_dashboard(scheduler: Scheduler, title: str, routes: list[tuple[str, Any, Any]]) -> None:
    """Serve these from a running scheduler, and list the first where dask-labextension looks.

    Nothing is served if an administrator has turned off Dask's own pages.
    """
    application, page = scheduler.http_application, routes[0][0]

    class Listing(IndividualPlots):
        def write(self, plots: Any) -> None:
            super().write(plots | {f"Individual {title}": f"/{page}"})

    for rule in application.wildcard_router.rules:
        if rule.target is IndividualPlots:
            listing = rule.matcher.regex.pattern  # type: ignore[attr-defined]
            prefix = listing.rpartition("/")[0]
            own = [(f"{prefix}/{path}", *rest) for path, *rest in routes]
            application.add_handlers(".*", [*own, (listing, Listing, rule.target_kwargs)])
            if bokeh_pages := sys.modules.get("distributed.dashboard.scheduler"):
                bokeh_pages.template_variables(scheduler)["plots"].append(
                    {"url": page, "name": title}
                )


def running_tasks(worker: Worker) -> int:
    """How many of the worker's threads hold a task."""
    return len(worker.state.executing)


def spillable_bytes(worker: Worker) -> int:
    """The size of the task results that the worker holds in RAM and could move to disk."""
    return int(getattr(getattr(worker.data, "fast", None), "total_weight", 0))


def spilled_bytes(worker: Worker) -> int:
    """The size in RAM of the task results that the worker has moved to disk."""
    return worker.data.spilled_total.memory if isinstance(worker.data, SpillBuffer) else 0


def spill_one(worker: Worker) -> int:
    """Move the least recently used result to disk. Returns its size, or -1 if none can go."""
    return worker.data.evict() if spillable_bytes(worker) else -1  # type: ignore[attr-defined]


def is_cuda_worker(worker: Worker) -> bool:
    """dask-cuda has no class of worker, but gives each of its own some plugins."""
    return any(type(p).__module__.startswith("dask_cuda.") for p in worker.plugins.values())


def rmm_pool_bytes(worker: Worker) -> int:
    plugins: list[Any] = [p for p in worker.plugins.values() if type(p).__name__ == "RMMSetup"]
    return sum(plugin.initial_pool_size or 0 for plugin in plugins)


def device_memory_limit(worker: Worker) -> int | None:
    limit = getattr(getattr(worker.data, "device_buffer", None), "n", None)
    return None if limit is None else int(limit)


def gpu_result_bytes(worker: Worker) -> int:
    """The size of the task results that dask-cuda holds on the GPU."""
    return sum(map(sizeof, list(getattr(worker.data, "device", {}).values())))


def xgboost_sockets() -> set[Descriptor]:
    """The process's inheritable sockets. XGBoost's are, and those that Python opens are not."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.get_inheritable(number) and stat.S_ISSOCK((status := os.fstat(number)).st_mode):
                found.add((number, status.st_ino))
    return found


@contextlib.contextmanager
def xgboost_logging_to(receive: Callable[[str], None]) -> Iterator[None]:
    """Each thread has its own receiver."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(
        lambda message: receive(message.decode(errors="replace"))
    )
    _LIB.XGBRegisterLogCallback(callback)
    try:
        yield
    finally:
        _LIB.XGBRegisterLogCallback(_LIB.callback)


def communicator_runs() -> bool:
    """Whether the thread that does a communicator's sending lives. In a deadlock it has ended."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().endswith(">lw\n"):
                return True
    return False


def min_delta(stopper: EarlyStopping) -> float:
    return stopper._min_delta


def set_booster(estimator: XGBModel, booster: Booster) -> None:
    """What ``get_booster`` returns. ``load_model`` would also overwrite the parameters."""
    estimator._Booster = booster


def stop_tracker(tracker: RabitTracker) -> None:
    """Close the tracker's port, which releases any rank still waiting for its peers."""
    # It raises when the ranks did not say goodbye; they report their own errors.
    with contextlib.suppress(XGBoostError):
        tracker.free()
