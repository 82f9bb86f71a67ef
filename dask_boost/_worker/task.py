"""One step of a fit on one worker, run as a Dask task."""

from __future__ import annotations

import contextlib
import gc
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tblib

from dask_boost._internals import COLLECTIVE_SOURCES, xgboost_logging_to
from dask_boost._protocol.events import Warned
from dask_boost._worker import process
from dask_boost._worker.device import working_on
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.process import openmp_threads

logger = logging.getLogger(__name__)
_WARNING = re.compile(r"WARNING: \S+:\d+:(.*)", re.DOTALL)
_CHATTER = re.compile(
    # A rank may well have no rows of a small eval set, and lost peers are told of in other words.
    rf"\] (Task \d+ got rank|Rank) \d+$|Empty dataset|/{COLLECTIVE_SOURCES}"
)


@dataclass(frozen=True)
class Stage:
    lease: str
    phase: str
    nthread: int
    function: Callable[[BoostWorkerPlugin, Any], Any]
    job: Any


def run_stage(stage: Stage) -> Any:
    agent = BoostWorkerPlugin.of()
    # A stage of an abandoned fit may still be winding down.
    with agent.stage_lock, agent.threads.acquire_all(), openmp_threads(stage.nthread):
        lease = agent.check_lease(stage.lease)
        lease.sampler.enter(stage.phase)
        lease.odometer.settle(stage.phase, agent.disk.used)
        try:
            with working_on(lease.device, agent.title), forwarded(agent.tell):
                return detaching_errors(stage.function, agent, stage.job)
        finally:
            process.trim()


def detaching_errors(function: Callable[..., Any], *args: Any) -> Any:
    """Dask keeps a traceback, and its frames would keep partitions, shards and histograms."""
    try:
        return function(*args)
    except SystemExit as stop:
        # Dask would end the worker, and the fit would restart only to end the next.
        raise RuntimeError(f"Code run by the fit called sys.exit({stop.code!r}).") from stop
    except Exception as error:
        _forget_variables(error)
        gc.collect()
        BoostWorkerPlugin.of().has_garbage = True
        raise


def _forget_variables(error: BaseException | None) -> None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if error.__traceback__:
            error.__traceback__ = tblib.Traceback(error.__traceback__).as_traceback()
        error = error.__cause__ or error.__context__


def forwarded(tell: Callable[[Warned], None]) -> contextlib.AbstractContextManager[None]:
    """For this thread. What a higher ``verbosity`` asks for is printed here, as XGBoost does."""
    told: set[str] = set()

    def receive(message: str) -> None:
        if _CHATTER.search(message):
            logger.debug(message)
        elif not (warning := _WARNING.search(message)):
            print(message, flush=True)
        elif (text := " ".join(warning[1].split())) not in told:
            told.add(text)
            tell(Warned(text))

    return xgboost_logging_to(receive)
