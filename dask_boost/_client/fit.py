"""Drives one fit from the client."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

import xgboost
from distributed import Client
from xgboost.collective import Config

from dask_boost._client import connection
from dask_boost._client.checkpoint import Checkpoints, of_data, of_parameters
from dask_boost._client.display.listeners import Listeners, RoundPrinter
from dask_boost._client.params import narrowed
from dask_boost._client.recovery import Attempts, SnapshotChain
from dask_boost._client.report import Report
from dask_boost._client.request import Request
from dask_boost._client.session import FitSession
from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._config import xgboost_config
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.job import ModelSpec
from dask_boost._planning.plan import Plan
from dask_boost._protocol.events import Ended, Event, Notice, Round, Started
from dask_boost._protocol.leases import Claim
from dask_boost._steps.load import adopt, forget
from dask_boost._steps.plan import Preparation
from dask_boost._worker.boosting.loop import BoostSpec, RankSpec, boost
from dask_boost._worker.boosting.metrics import History
from dask_boost._worker.boosting.models import Table, cross_validate
from dask_boost._worker.boosting.snapshots import Snapshot
from dask_boost._worker.device import try_out
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import TrainingError, warn

T = TypeVar("T")
_VARYING = ("model", "Dask's data")
_warned_of_plain_tcp: weakref.WeakSet[Client] = weakref.WeakSet()


class TrainResult(TypedDict):
    booster: xgboost.Booster
    history: History
    report: Report


class Fit:
    def __init__(self, request: Request, printer: RoundPrinter) -> None:
        self._request = request
        self._session = FitSession(
            request.client,
            _claim(request),
            request.device_request,
            request.params.nthread,
            self._on_event,
        )
        self._audience = Listeners.of(request.client, printer)
        self._progress = SnapshotChain()
        self._checkpoints: Checkpoints | None = None
        self._column_map: ColumnMap | None = None
        self._has_checked_data = False
        if request.checkpoint is not None:
            self._checkpoints = Checkpoints(request.checkpoint)
            self._progress = self._checkpoints.resume(request.rounds)
            self._checkpoints.require("parameters", of_parameters(request))
        self._attempts = Attempts(self._session, request.max_restarts, self._progress)

    def plan(self) -> Plan:
        return self._attempt(Preparation.plan)

    def run(self) -> TrainResult:
        try:
            plan, (booster, history) = self._on_ranks(boost)
        except TrainingError as error:
            if self._progress.rounds and self._column_map:
                error.booster = self._for_user(self._progress.booster(self._column_map))
                error.history = self._progress.history()
            raise
        finally:
            if self._checkpoints:
                self._checkpoints.save(self._progress)
        booster, cached_nodes = self._for_user(booster), self._request.model_spec.cached_nodes
        if plan.max_cached_hist_node != cached_nodes:
            booster.set_param({"max_cached_hist_node": cached_nodes})
        return {"booster": booster, "history": history, "report": self._report(plan, history)}

    def cross_validate(self) -> tuple[Table, Report]:
        plan, table = self._on_ranks(cross_validate)
        return table, self._report(plan, {})

    def _report(self, plan: Plan, history: History) -> Report:
        attempts, peaks = self._attempts, self._session.peaks
        return Report(plan, peaks, dict(attempts.seconds), tuple(attempts.recoveries), history)

    def _attempt(self, work: Callable[[Preparation], T]) -> T:
        """As often as it takes, or as ``max_restarts`` allows."""
        request, train = self._request, self._request.train

        def prepare(prefers_disk: bool) -> Preparation:
            return Preparation(
                self._session,
                train,
                request.eval_sets,
                self._request.model_spec,
                request.model,
                prefers_disk=prefers_disk,
                folds=request.folds,
                on_read=self._check_data,
            )

        def check_and_work(preparation: Preparation) -> T:
            if not self._attempts.recoveries:
                self._warn_of_limits()
            self._check_devices()
            return work(preparation)

        with self._session:
            for dataset in request.datasets:
                adopt(self._session, dataset)
            # After a failure only the binned shards of earlier fits are worth their room.
            disposable = [
                dataset
                for dataset in request.datasets
                if not (dataset.loaded and dataset.loaded.has_shards and train.binned)
            ]
            try:
                result = self._attempts.run(prepare, check_and_work)
            except BaseException as error:
                # Only its kind: the dashboard is open to all, and a message may quote the data.
                self._audience.tell(Ended(f"It ended with {type(error).__name__}."))
                for dataset in disposable:
                    with contextlib.suppress(Exception):
                        forget(dataset, wait=not self._session.is_cut_off)
                raise
        self._audience.tell(Ended(None))
        return result

    def _on_ranks(self, loop: Callable[[BoostWorkerPlugin, RankSpec], Any]) -> tuple[Plan, Any]:
        """The plan that was followed, and what rank 0 returned."""

        def work(preparation: Preparation) -> tuple[Plan, Any]:
            plan = preparation.build()
            self._column_map = preparation.binning.encoding.column_map
            with preparation.timed("boosting"):
                ranks = self._ranks(plan, self._column_map)
                rounds, done = self._request.rounds, self._progress.rounds
                self._audience.tell(Started("boosting", rounds, "rounds", done))
                return plan, self._session.run("boosting", loop, ranks)[0]

        return self._attempt(work)

    def _check_data(self, classes: Classes | None) -> ModelSpec:
        if classes:
            self._request = self._request.with_classes(classes)
        # Once: a recovery may read the same rows again in another order.
        if self._checkpoints and not self._has_checked_data:
            self._checkpoints.require("data", of_data(self._request))
            self._has_checked_data = True
            if rounds := self._progress.rounds:
                self._audience.tell(Notice(f"Resuming from round {rounds} of the checkpoint."))
        return self._request.model_spec

    def _on_event(self, event: Event | Snapshot | None) -> None:
        if isinstance(event, Snapshot):
            self._progress.add(event)
            return
        self._audience.tell(event)
        if isinstance(event, Round):
            self._attempts.caught_up()
            if self._checkpoints:
                self._checkpoints.save_if_due(self._progress)

    def _for_user(self, booster: xgboost.Booster) -> xgboost.Booster:
        assert self._column_map is not None
        request = self._request
        booster = self._column_map.widen(booster, request.constraints)
        # What suited the workers should not follow the model to wherever it is used next.
        booster.set_param({"nthread": request.params.nthread or 0})
        booster.set_param(request.metrics.restored(request.params.values))
        if request.classes:
            request.classes.record_on(booster)
        return booster

    def _ranks(self, plan: Plan, column_map: ColumnMap) -> dict[str, RankSpec]:
        session, boosting = self._session, self._boosting(plan, column_map)
        ring = self._ring([worker.address for worker in plan.workers])
        limits = {worker.address: worker.memory_limit for worker in session.workers}
        return {
            worker.address: RankSpec(
                boosting,
                session.id,
                number,
                worker.nthread,
                worker.device,
                # Halfway from what is allowed to the limit is still short of being killed.
                (worker.allowed + limits[worker.address]) // 2,
                sum(n for term, n in worker.phases["boosting"].items() if term not in _VARYING),
                ring,
            )
            for number, worker in enumerate(plan.workers)
        }

    def _boosting(self, plan: Plan, column_map: ColumnMap) -> BoostSpec:
        request = self._request
        params = narrowed(request.params.values | request.constraints, column_map)
        params = request.metrics.for_ranks(params)
        if plan.max_cached_hist_node != request.model_spec.cached_nodes:
            params["max_cached_hist_node"] = plan.max_cached_hist_node
        return BoostSpec(
            params,
            request.rounds,
            request.train.state.id,
            [(dataset.state.id, name) for dataset, name in request.evals],
            request.objective,
            request.model_spec.outputs,
            request.metrics,
            request.callbacks,
            request.model and column_map.narrow(request.model),
            column_map,
            request.constraints,
            xgboost_config(),
            resumption=self._progress.resumption(column_map),
            cached_nodes=None if request.model_spec.linear else plan.max_cached_hist_node,
            takes_snapshots=not request.params.obstacle_to_snapshots,
            snapshots_last_round=self._checkpoints is not None,
        )

    def _ring(self, ranks: list[str]) -> CommunicatorSpec | None:
        session, config = self._session, self._request.collective_config or Config()
        tracker = session.call("start_boosting", session.turn, ranks, config)
        if tracker is None:
            return None
        if ranks[0].startswith(("tls://", "wss://")) and session.client not in _warned_of_plain_tcp:
            _warned_of_plain_tcp.add(session.client)
            warn(
                "This cluster uses TLS, but XGBoost's own traffic between the workers is plain "
                "TCP, neither encrypted nor authenticated. Keep the workers on a private network."
            )
        return CommunicatorSpec(tracker, config, session.timeout)

    def _check_devices(self) -> None:
        if self._session.has_gpus:
            self._request.check_for_gpus()
        if devices := {w.address: w.device for w in self._session.workers if w.device != "cpu"}:
            self._session.run("loading", _try_out, devices)

    def _warn_of_limits(self) -> None:
        if (reason := self._request.reason_for_one_rank) and len(self._session.workers) > 1:
            warn(f"This fit runs on one worker, because in XGBoost {reason}.")
        wanted, fewest = self._request.params.nthread, min(w.nthread for w in self._session.workers)
        if wanted and wanted > fewest:
            warn(
                f"nthread={wanted} is capped at each worker's share of its host's cores, which "
                f"is as low as {fewest}. Leave nthread unset, or start workers with more threads."
            )


def _try_out(plugin: BoostWorkerPlugin, device: str) -> None:
    try_out(device, plugin.title)


def _claim(request: Request) -> Claim:
    connection.register(request.client)
    train = request.train
    if isinstance(train.workers, tuple):
        train.workers = connection.call(request.client, "names", train.workers)
    workers = None if train.workers is None else frozenset(train.workers)
    return Claim(workers, frozenset(dataset.id for dataset in request.datasets))
