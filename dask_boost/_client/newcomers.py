"""Takes in the workers that join while a fit boosts. ``Newcomers.take_in`` shows the steps."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import xgboost

from dask_boost._client.recovery import SnapshotChains
from dask_boost._collective.communicator import check_nccl_is_private
from dask_boost._planning.growth import Forecast, Link, Pace, forecast
from dask_boost._planning.plan import Plan
from dask_boost._planning.resources import WorkerResources, keep_rank_order
from dask_boost._protocol.leases import Interrupted
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._steps.context import FitContext
from dask_boost._steps.join import (
    PreparationSpec,
    SurveySpec,
    free_originals,
    preparation_specs,
    prepare_task,
    survey_task,
)
from dask_boost._steps.plan import plan_with_newcomers
from dask_boost._steps.shards import record_layout
from dask_boost._worker.boosting.spec import BoostSpec
from dask_boost._worker.plugin import BoostWorkerPlugin

logger = logging.getLogger(__name__)

Spec = TypeVar("Spec")
T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Work that yields whenever it has to wait, and goes on after the fit's next poll."""

_QUIET_SECONDS, _MOST_SETTLING_SECONDS = 2, 10
"""Arrivals make one change until there has been none for a while, or the first has waited long."""


class _Moment(NamedTuple):
    """When the client heard that so many rounds were done."""

    rounds: int
    time: float


@dataclass(frozen=True)
class _Choice:
    """The workers to go on with, in rank order, and their plan."""

    workers: list[WorkerResources]
    plan: Plan
    link: Link


class Newcomers:
    """Watches one attempt's boosting for workers that would make it finish sooner."""

    def __init__(self, context: FitContext, spec: BoostSpec, snapshots: SnapshotChains) -> None:
        assert context.plan is not None
        assert context.planned_for is not None
        self._context, self._session, self._spec = context, context.session, spec
        self._plan, (self._job, _) = context.plan, context.planned_for
        self._chains = [snapshots.by_model[number] for number in spec.resumptions]
        self._started = time.monotonic()
        self._first: _Moment | None = None
        self._latest = _Moment(0, self._started)
        self._considered: set[str] = set()
        self._prepared: dict[str, PreparationSpec] = {}
        self._chosen: _Choice | None = None
        """Set once the ranks have been asked to stop for its sake."""

    def on_round(self, number: int) -> None:
        self._latest = _Moment(number + 1, time.monotonic())
        self._first = self._first or self._latest

    def take_in(self) -> Waiting[None]:
        """Wait for workers that are worth a change, prepare them, and then stop the ranks."""
        session = self._session
        while self._chosen is None:
            yield from self._wait_for_arrivals()
            try:
                choice = yield from self._choose_and_prepare()
                if choice and session.arrivals - self._considered:
                    # More have come meanwhile. To prepare again costs the rounds nothing.
                    choice = yield from self._choose_and_prepare()
                if choice and self._forecast(choice, is_prepared=True).gain > 0:
                    self._chosen = choice
            except Exception as error:  # The fit does not need them, so it must not fail.
                cause = str(error)  # A log record would keep the error, and with it the matrix.
                logger.warning("The fit goes on without the workers that have joined: %s", cause)
        stop = Call(BoostWorkerPlugin.stop_after_round, session.attempt_id)
        session.call_each({self._plan.workers[0].address: stop})

    def on_stop(self) -> bool:
        """Return whether the ranks have stopped for newcomers, and if so hand the rows to those."""
        if choice := self._chosen:
            self._session.next_workers = frozenset(worker.name for worker in choice.workers)
            if self._plan.working_set is None:
                record_layout(self._context, choice.plan)
            with contextlib.suppress(Interrupted):  # A worker that has left has nothing to free.
                free_originals(self._session, self._prepared.values())
        return choice is not None

    def _wait_for_arrivals(self) -> Waiting[None]:
        """Wait until there are new workers, no more seem to come, and the rounds can be timed."""
        session = self._session
        while not session.arrivals - self._considered:
            yield
        first, latest, seen = time.monotonic(), time.monotonic(), session.arrivals
        while time.monotonic() < min(latest + _QUIET_SECONDS, first + _MOST_SETTLING_SECONDS):
            yield
            if session.arrivals - seen:
                latest, seen = time.monotonic(), session.arrivals
        while not self._is_timed():
            yield

    def _choose_and_prepare(self) -> Waiting[_Choice | None]:
        """Have the arrivals that are worth taking in fetch and bin their rows."""
        session, context = self._session, self._context
        self._considered |= session.arrivals
        own = [worker.address for worker in session.workers]
        ranks = session.possible_ranks()
        if not (newcomers := [w for w in ranks if w.address in session.arrivals]):
            return None
        check_nccl_is_private(ranks)
        session.call(Call(BoostSchedulerPlugin.admit, session.fit_id, newcomers))
        uses_rmm, peers = xgboost.get_config()["use_rmm"], self._plan.workers
        spec = self._spec
        user_code = cloudpickle.dumps((spec.objective, spec.metrics, spec.callbacks))
        specs = {
            worker.address: SurveySpec(
                session.attempt_id,
                context.loaded_ids,
                context.limits,
                uses_rmm,
                peers[i % len(peers)].address,
                user_code,
            )
            for i, worker in enumerate(newcomers)
        }
        surveys = yield from self._run("loading", survey_task, specs)
        usages = {address: usage for address, (usage, _) in surveys.items()}
        links = [link for _, link in surveys.values()]
        # Newcomers measure at the same time, and so slow each other down.
        link = Link(min(own.latency for own in links), max(own.bandwidth for own in links))
        choices = []
        for count in _halvings(len(newcomers)):
            chosen = {*own, *(worker.address for worker in newcomers[:count])}
            workers = keep_rank_order([w for w in ranks if w.address in chosen], own)
            if (plan := plan_with_newcomers(context, workers, usages)).fits:
                choices.append(_Choice(workers, plan, link))
        forecasts = [(self._forecast(choice), choice) for choice in choices]
        found, best = max(forecasts, key=lambda pair: pair[0].gain, default=(Forecast(0, 0), None))
        names = ", ".join(worker.name for worker in newcomers)
        logger.info(
            "To take in %s would save %.1f s, and cost %.1f s.", names, found.saved, found.cost
        )
        if best is None or found.gain <= 0:
            return None
        self._prepared = preparation_specs(context, best.plan, best.workers)
        yield from self._run("binning", prepare_task, self._prepared)
        return best

    def _run(
        self,
        phase: str,
        function: Callable[[BoostWorkerPlugin, Spec], T],
        specs: Mapping[str, Spec],
    ) -> Waiting[dict[str, T]]:
        """Do as ``FitSession.run`` on some newcomers. If one leaves, the others count as new."""
        futures = self._session.submit(phase, function, specs)
        try:
            while not all(future.done() for future in futures):
                if gone := specs.keys() - self._session.arrivals:
                    self._considered.clear()
                    raise Interrupted(f"Worker {min(gone)} has left or paused.")
                yield
            results: list[Any] = [future.result(self._session.timeout) for future in futures]
            return dict(zip(specs, results, strict=True))
        finally:
            for future in futures:
                future.release()

    def _is_timed(self) -> bool:
        """Whether the rounds have run for long enough to tell their pace and their trees."""
        has_trees = all(chain.rounds for chain in self._chains)
        return has_trees and self._latest.time - (self._first or self._latest).time >= 1

    def _forecast(self, choice: _Choice, *, is_prepared: bool = False) -> Forecast:
        first, latest = self._first or self._latest, self._latest
        seconds = (latest.time - first.time) / max(1, latest.rounds - first.rounds)
        is_binned_again = self._plan.working_set is None  # A sample is binned in a round.
        pace = Pace(
            rounds_done=latest.rounds,
            rounds_left=self._spec.rounds - latest.rounds,
            round_seconds=seconds,
            start_seconds=max(0, first.time - self._started - seconds),
            binning_seconds=self._context.train.dataset.state.binning_seconds * is_binned_again,
            tree_nodes=[nodes for chain in self._chains for nodes in chain.tree_nodes()],
        )
        return forecast(
            self._job, self._plan, choice.plan, pace, choice.link, is_prepared=is_prepared
        )


def _halvings(count: int) -> Sequence[int]:
    """Return the numbers of newcomers to try. Too many ranks may be slower than a few more."""
    return [count >> shift for shift in range(count.bit_length())]
