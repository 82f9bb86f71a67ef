"""What Dask's scheduler knows and does, beyond what it offers a plugin."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import cloudpickle
import dask.config
from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from dask_boost._internals.dask_graphs import unfused
from dask_boost._internals.dask_servers import call_handler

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
    span = getattr(scheduler.extensions.get("spans"), "spans", {}).get(_SPAN)
    if span:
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
    return unfused(graph)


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
    prefixed = [(f"{prefix}/{path}", *rest) for path, *rest in routes]
    application.add_handlers(".*", [*prefixed, (listing, Listing, rules[0].target_kwargs)])
    bokeh_pages = sys.modules.get("distributed.dashboard.scheduler")
    if bokeh_pages:
        bokeh_pages.template_variables(scheduler)["plots"].append({"url": page, "name": title})
