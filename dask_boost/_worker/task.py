"""Runs a worker's part of a step as a Dask task, with its threads, device, log and errors."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import tblib

from dask_boost._blocks import gpu
from dask_boost._internals import xgboost_native
from dask_boost._protocol.events import Warned
from dask_boost._worker import process
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.device import working_on
from dask_boost._worker.plugin import BoostWorkerPlugin, get_plugin

logger = logging.getLogger(__name__)

Spec = TypeVar("Spec")
T = TypeVar("T")


@dataclass(frozen=True)
class WorkerTask(Generic[Spec, T]):
    """The call ``function(attempt, spec)``, which gets all the threads of one worker."""

    attempt_id: str
    phase: str
    function: Callable[[WorkerAttempt, Spec], T]
    spec: Spec


def run_task(task: WorkerTask[Any, T]) -> T:
    """Run a task on this worker, unless its attempt has ended. Dask calls this."""
    plugin = get_plugin()
    # The lock waits for a task of an abandoned fit, which may still be stopping.
    with plugin.task_lock, plugin.threads.acquire_all():
        attempt = plugin.current_attempt(task.attempt_id)
        attempt.sampler.enter(task.phase)
        try:
            with (
                process.openmp_threads(attempt.nthread),
                working_on(attempt.device, plugin.title),
                _forwarding_warnings(attempt),
            ):
                free = gpu.free_bytes(attempt.device)
                result = _call_tidily(plugin, task.function, attempt, task.spec)
                if task.phase == "boosting":
                    plugin.note_gpu_leftovers(free - gpu.free_bytes(attempt.device))
                attempt.report_unseen()
                return result
        finally:
            process.trim()


def call_with_plugin(function: Callable[..., T], *args: Any) -> T:
    """Return ``function(plugin, *args)``, as a task that may run on any worker."""
    plugin = get_plugin()
    return _call_tidily(plugin, function, plugin, *args)


def _call_tidily(plugin: BoostWorkerPlugin, function: Callable[..., T], *args: Any) -> T:
    """Return ``function(*args)``. If it fails, free what its frames refer to.

    Dask keeps a failed task's traceback, whose frames would keep partitions, shards and histograms.
    """
    try:
        return function(*args)
    except SystemExit as stop:
        # Dask would end the worker, and the fit would restart only to end the next.
        raise RuntimeError(f"Code run by the fit called sys.exit({stop.code!r}).") from stop
    except Exception as error:
        _forget_variables(error)
        gc.collect()
        plugin.note_failed_task()
        raise


def _forget_variables(error: BaseException | None) -> None:
    """Replace the tracebacks of an error and its causes by copies that have no local variables."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if error.__traceback__:
            error.__traceback__ = tblib.Traceback(error.__traceback__).as_traceback()
        error = error.__cause__ or error.__context__


def _forwarding_warnings(attempt: WorkerAttempt) -> contextlib.AbstractContextManager[None]:
    """Send each warning that XGBoost logs on this thread to the client, once.

    What a higher ``verbosity`` asks for is printed here, as XGBoost would print it.
    """
    sent: set[str] = set()

    def receive(message: str) -> None:
        warning = xgboost_native.LOGGED_WARNING.search(message)
        if xgboost_native.LOGGED_NOISE.search(message):
            logger.debug(message)
        elif not warning:
            print(message, flush=True)
        else:
            text = " ".join(warning[1].split())
            if text not in sent:
                sent.add(text)
                attempt.emit(Warned(f"XGBoost: {text}"))

    return xgboost_native.xgboost_logging_to(receive)
