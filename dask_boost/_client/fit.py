"""One fit, as the client runs it. ``Fit._run_steps`` shows its steps in order."""

from __future__ import annotations

import contextlib
from typing import TypedDict

import xgboost
from xgboost.collective import Config

from dask_boost._client import connection
from dask_boost._client.checkpoint import Checkpoints, data_identity, parameter_identity
from dask_boost._client.display.listeners import Listeners, RoundPrinter
from dask_boost._client.params import renumber_constraints
from dask_boost._client.recovery import RECOVERABLE, Restarts, SnapshotChain
from dask_boost._client.report import Report
from dask_boost._client.request import Request
from dask_boost._client.session import FitSession
from dask_boost._config import xgboost_config
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.plan import Plan
from dask_boost._protocol.events import Ended, Event, Notice, Round, Snapshot
from dask_boost._protocol.leases import Claim, LossReason
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._steps.boost import boost, try_devices
from dask_boost._steps.context import FitContext
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.group_queries import group_queries
from dask_boost._steps.load import load
from dask_boost._steps.plan import final_plan
from dask_boost._steps.shards import build_shards, drop_sketched_shards
from dask_boost._worker.boosting.metrics import History
from dask_boost._worker.boosting.spec import BoostResult, BoostSpec, Table
from dask_boost.errors import BudgetError, TrainingError, warn


class TrainResult(TypedDict):
    """What ``train`` returns."""

    booster: xgboost.Booster
    history: History
    report: Report


class Fit:
    """One call of ``train``, ``cv`` or ``plan``, over all of its attempts."""

    def __init__(self, request: Request, printer: RoundPrinter) -> None:
        self._request = request
        request.check_early()
        device, nthread = request.device_request, request.params.nthread
        self._session = FitSession(request.client, _claim(request), device, nthread, self._on_event)
        self._listeners = Listeners.for_fit(self._session, printer)
        self._snapshots = SnapshotChain()
        self._checkpoints: Checkpoints | None = None
        if request.checkpoint is not None:
            self._checkpoints = Checkpoints(request.checkpoint)
            self._snapshots = self._checkpoints.resume(request.rounds)
            self._checkpoints.require("parameters", parameter_identity(request))
        self._restarts = Restarts(self._session, request.max_restarts, self._snapshots)
        self._seconds: dict[str, float] = {}
        self._column_map: ColumnMap | None = None
        """The columns that the ranks see, from when boosting has started."""
        self._context: FitContext | None = None
        """The context of the latest attempt."""
        self._binned_before = {d for d in request.datasets if d.loaded and d.loaded.has_shards}
        self._has_warned = self._has_checked_data = self._has_finished_a_round = False

    def plan(self) -> Plan:
        """Return the plan that ``train`` would follow, or its refusal."""
        return self._run(plan_only=True)[0]

    def train(self) -> TrainResult:
        """Train the model. Any error carries the rounds that were done."""
        try:
            plan, result = self._run()
        except BaseException as error:
            self._attach_model(error)
            raise
        finally:
            if self._checkpoints:
                self._checkpoints.save(self._snapshots)
        assert result.booster is not None
        booster, history = self._for_user(result.booster), result.history
        if plan.max_cached_hist_node != (cached_nodes := self._request.model_spec.cached_nodes):
            booster.set_param({"max_cached_hist_node": cached_nodes})
        return {"booster": booster, "history": history, "report": self._report(plan, history)}

    def cross_validate(self) -> tuple[Table, Report]:
        """Train a model on each of the request's folds, and return the table of their scores."""
        plan, result = self._run()
        return result.table, self._report(plan, {})

    def _run(self, *, plan_only: bool = False) -> tuple[Plan, BoostResult]:
        """Run the fit under its lease. Whatever happens, the lease is released."""
        try:
            self._session.acquire()
            outcome = self._run_steps(plan_only)
            self._session.release()
        except BaseException as error:
            # Only its kind: the dashboard is open to all, and a message may quote the data.
            self._on_event(Ended(f"It ended with {type(error).__name__}."))
            self._free_what_is_useless(error)
            self._session.release()
            raise
        finally:
            self._session.release()  # Again, as Ctrl-C may have cut short the lines above.
        self._restarts.finish_timing()
        self._on_event(Ended(None))
        return outcome

    def _run_steps(self, plan_only: bool) -> tuple[Plan, BoostResult]:
        """Run the steps of the fit, and after an interruption run them again.

        Each step skips what the workers still hold from an earlier attempt or fit.
        """
        for dataset in self._request.datasets:
            dataset.share_original(self._session)
        while True:
            context = self._context = self._new_context()
            try:
                with self._session.attempt(may_restart=self._restarts.has_more):
                    self._prepare_workers(context)
                    load(context)
                    group_queries(context)
                    _find_cuts_of_ref(context)
                    self._match_request_with_data(context)
                    find_cuts(context)
                    plan = final_plan(context, makes_room=not plan_only)
                    if plan_only:
                        return plan, BoostResult()
                    build_shards(context, plan)
                    return plan, boost(context, plan, self._boost_spec(context, plan))
            except RECOVERABLE as error:
                if plan_only and isinstance(error, BudgetError) and error._plan:
                    return error._plan, BoostResult()
                self._restarts.retry_or_raise(error, context)

    def _free_what_is_useless(self, error: BaseException) -> None:
        """After a failure, free only what the next fit could not use or has no room for."""
        if (context := self._context) is None:
            return  # Another fit may be using the matrices.
        lacks_memory = isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
        lacks_memory |= any(w.reason is LossReason.OUT_OF_MEMORY for w in self._session.lost)
        # XGBoost sketches a DaskDMatrix with all ranks in the first round. If the connections were
        # broken just then, only some ranks may have the result, and would go on without the others.
        was_cut_short = isinstance(error, TrainingError) or not isinstance(error, Exception)
        may_be_half_sketched = (
            was_cut_short and context.phase == "boosting" and not self._has_finished_a_round
        )
        for dataset in self._request.datasets:
            if (
                not dataset.is_read
                or (lacks_memory and dataset not in self._binned_before)
                or (may_be_half_sketched and dataset is context.train and not dataset.binned)
            ):
                with contextlib.suppress(Exception):
                    dataset.free(wait=not self._session.is_cut_off)

    def _attach_model(self, error: BaseException) -> None:
        """Give an error of any class the ``booster`` and ``history`` of the last snapshot."""
        if self._snapshots.rounds and self._column_map and getattr(error, "booster", None) is None:
            booster = self._for_user(self._snapshots.booster(self._column_map))
            vars(error).update(booster=booster, history=self._snapshots.history())

    def _new_context(self) -> FitContext:
        request = self._request
        return FitContext(
            self._session,
            request.train,
            request.eval_sets,
            request.model_spec,
            request.model,
            request.folds,
            self._restarts.prefers_disk,
            self._seconds,
        )

    def _prepare_workers(self, context: FitContext) -> None:
        """Check that the workers suit the request, and drop what a failed attempt has spoilt."""
        request, workers = self._request, self._session.workers
        if self._restarts.recoveries:
            drop_sketched_shards(context)
        if not self._has_warned:
            self._has_warned = True
            if (reason := request.reason_for_one_rank) and len(workers) > 1:
                warn(f"This fit runs on one worker, because in XGBoost {reason}.")
            if (wanted := request.params.nthread or 0) > (
                fewest := min(w.nthread for w in workers)
            ):
                warn(
                    f"nthread={wanted} is capped at each worker's share of its host's cores, which "
                    f"is as low as {fewest}. Leave nthread unset, or start workers with more "
                    "threads."
                )
        if self._session.has_gpus:
            request.check_for_gpus()
        try_devices(context)

    def _match_request_with_data(self, context: FitContext) -> None:
        """Complete the request with the classes that were read, and match any checkpoint."""
        if classes := context.classes():
            for dataset in context.datasets:
                classes.numbers(dataset.catalog.classes)  # This refuses any other class.
            self._request = self._request.with_classes(classes)
            context.model_spec = self._request.model_spec
        # Only once, because a recovery may read the same rows again in another order.
        if self._checkpoints and not self._has_checked_data:
            self._checkpoints.require("data", data_identity(self._request))
            self._has_checked_data = True
            if rounds := self._snapshots.rounds:
                self._on_event(Notice(f"Resuming from round {rounds} of the checkpoint."))

    def _boost_spec(self, context: FitContext, plan: Plan) -> BoostSpec:
        """Put the request into the terms of the ranks, which may see only some of the columns."""
        request = self._request
        column_map = self._column_map = context.shard_format.encoding.column_map
        params = renumber_constraints(request.params.values | request.constraints, column_map)
        params = request.metrics.for_ranks(params)
        if plan.max_cached_hist_node != request.model_spec.cached_nodes:
            params["max_cached_hist_node"] = plan.max_cached_hist_node
        return BoostSpec(
            params=params,
            rounds=request.rounds,
            train=request.train.state.id,
            evals=[(dataset.state.id, name) for dataset, name in request.evals],
            has_folds=request.folds is not None,
            objective=request.objective,
            outputs=request.model_spec.outputs,
            metrics=request.metrics,
            callbacks=request.callbacks,
            model=request.model and column_map.narrow(request.model),
            column_map=column_map,
            constraints=request.constraints,
            xgboost_config=xgboost_config(),
            collective_config=request.collective_config or Config(),
            limits=context.limits,
            resumption=self._snapshots.resumption(column_map),
            cached_nodes=None if request.model_spec.linear else plan.max_cached_hist_node,
            takes_snapshots=not request.params.obstacle_to_snapshots,
            snapshots_last_round=self._checkpoints is not None,
        )

    def _on_event(self, event: Event | Snapshot) -> None:
        """Take an event from a worker or from a step. All of a fit's events pass through here."""
        if isinstance(event, Snapshot):
            self._snapshots.add(event)
            return
        self._listeners.emit(event)
        if isinstance(event, Round):
            self._has_finished_a_round = True
            self._restarts.finish_timing()
            if self._checkpoints:
                self._checkpoints.save_if_due(self._snapshots)

    def _for_user(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return the ranks' model with the user's columns, parameters and classes."""
        assert self._column_map is not None
        request = self._request
        booster = self._column_map.widen(booster, request.constraints)
        # What suited the workers should not follow the model to wherever it is used next.
        booster.set_param({"nthread": request.params.nthread or 0})
        booster.set_param(request.metrics.restored(request.params.values))
        if request.classes:
            request.classes.record_on(booster)
        return booster

    def _report(self, plan: Plan, history: History) -> Report:
        recoveries = tuple(self._restarts.recoveries)
        return Report(plan, self._session.peaks, dict(self._seconds), recoveries, history)


def _find_cuts_of_ref(context: FitContext) -> None:
    """If the training matrix has a ``ref`` that lacks its cuts, run the first steps on that."""
    if reference := context.reference_without_cuts():
        load(reference)
        group_queries(reference)
        find_cuts(reference)


def _claim(request: Request) -> Claim:
    """Return the workers and matrices that the fit needs to itself."""
    connection.register_plugin(request.client)
    train = request.train
    if isinstance(train.workers, tuple):
        names = Call(BoostSchedulerPlugin.worker_names, train.workers)
        train.workers = connection.call(request.client, names)
    workers = None if train.workers is None else frozenset(train.workers)
    return Claim(workers, frozenset(dataset.claim_id for dataset in request.datasets))
