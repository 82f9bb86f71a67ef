"""One fit, as the client runs it. ``Fit._prepare`` and ``Fit._boost`` show its steps in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import xgboost
from xgboost.collective import Config

from dask_boost._client.callback_copies import as_given, take_state
from dask_boost._client.checkpoint import Checkpoints, data_identity, parameter_identity
from dask_boost._client.client_callbacks import ClientCallbacks, ModelSoFar, Overtaken, Progress
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.params import check_constraints, renumber_constraints
from dask_boost._client.recovery import SnapshotChains
from dask_boost._client.report import Report, best_round
from dask_boost._client.request import Request
from dask_boost._client.runner import Runner, read
from dask_boost._config import xgboost_config
from dask_boost._model.column_map import NO_CONSTRAINTS, ColumnMap
from dask_boost._model.schema import RECORD_ATTRIBUTE
from dask_boost._planning.plan import Plan
from dask_boost._planning.working_set import WorkingSet
from dask_boost._protocol.events import (
    Event,
    Notice,
    Outcome,
    PhaseFinished,
    PhaseStarted,
    Planned,
    Refused,
    Round,
    Title,
)
from dask_boost._steps.boost import boost, boost_on_samples, try_devices
from dask_boost._steps.context import FitContext, Fold, Resumed
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.plan import final_plan
from dask_boost._steps.rows import row_words
from dask_boost._steps.shards import build_shards, drop_sketched_shards
from dask_boost._steps.working_set import prepare_working_set
from dask_boost._table.selection import Selection
from dask_boost._worker.boosting.metrics import History
from dask_boost._worker.boosting.spec import BoostResult, BoostSpec
from dask_boost.errors import BudgetError, DataError, warn

_COLUMNS_A_WORD = 10
"""With more columns than this for each word of a sparse row, the raw rows predict faster."""


class TrainResult(TypedDict):
    """What ``train`` returns."""

    booster: xgboost.Booster
    history: History
    report: Report


class Fit:
    """One call of ``train`` or ``plan``, over all of its attempts. ``cv`` builds on it."""

    def __init__(self, request: Request, printer: RoundPrinter, function: str = "train") -> None:
        self._request, self._rounds_asked = request, request.rounds
        request.check_early()
        self._snapshots = SnapshotChains()
        self._checkpoints: Checkpoints | None = None
        if request.checkpoint is not None:
            self._checkpoints = Checkpoints(request.checkpoint)
            self._snapshots = self._checkpoints.resume(request.rounds)
            self._checkpoints.require("parameters", parameter_identity(request))
        self._chosen = self._checkpoints.recorded("chosen") if self._checkpoints else {}
        """What the fit has chosen by itself, and has to keep to when it resumes."""
        # A checkpoint of version 1 records no such choice.
        as_version_1 = self._chosen.setdefault("as_version_1", bool(self._snapshots.total_rounds))
        states = [chain.state for chain in self._snapshots.by_model.values() if chain.state]
        self._resumed = Resumed(states[0].attributes, as_version_1) if states else None
        self._runner = Runner(
            request.client,
            request.datasets,
            request.device_request,
            request.params.nthread,
            request.max_restarts,
            self._snapshots,
            printer,
            Title(function, request.params.summary),
        )
        self._runner.on_snapshot, self._runner.for_listeners = self._save_if_due, self._on_event
        self._earlier_rounds = request.model.num_boosted_rounds() if request.model else 0
        model = (Progress if request.folds else ModelSoFar)(self._earlier_rounds, self._whole_model)
        on_client = request.client_callbacks
        self._callbacks = ClientCallbacks(on_client, self._runner, model, self._scores_before)
        if self._callbacks:
            self._snapshots.keep_earlier()
        self._result = BoostResult()
        """What the latest boosting has returned."""
        self._outcome: Outcome | None = None
        self._seconds: dict[str, float] = {}
        self._column_map: ColumnMap | None = None
        """The columns that the ranks see, from when boosting has started."""
        self._plan: Plan | None = None
        self._has_warned = self._has_checked_data = False

    def plan(self) -> Plan:
        """Return the plan that ``train`` would follow, or its refusal."""

        def steps(context: FitContext) -> Plan:
            try:
                self._prepare(context)
                self._runner.emit(Planned(plan := final_plan(context, makes_room=False)))
                return plan
            except BudgetError as error:
                if error._plan is None:
                    raise
                self._runner.emit(Refused(str(error), error._plan))
                return error._plan

        return self._runner.run(self._new_context, steps)

    def train(self) -> TrainResult:
        """Train the model. Any error carries the rounds that were done."""

        def steps(context: FitContext) -> None:
            self._prepare(context)
            self._boost(context, [0])

        try:
            self._run(lambda: self._runner.attempt(self._new_context, steps))
        except BaseException as error:
            self._attach_model(error)
            raise
        model = self._result.models[0]
        booster = self._callbacks.after_training(self._for_user(model.booster()))
        return {"booster": booster, "history": model.history, "report": self._report(model.history)}

    def _run(self, work: Callable[[], None]) -> None:
        """Do the work that sets ``_result``, under a lease, up to where the callbacks end it."""
        callbacks = self._callbacks

        def until_stopped() -> None:
            is_overtaken = False
            try:
                work()
                callbacks.catch_up()
            except Overtaken:
                is_overtaken = True
            if callbacks.error:
                raise callbacks.error
            if is_overtaken and callbacks.stop_at is not None:
                callbacks.is_redoing = True
                self._runner.resizes.keep_workers()
                self._snapshots.go_back(callbacks.stop_at)
                self._request = replace(self._request, rounds=callbacks.stop_at)
                work()
            for model in self._result.models.values():
                model.growing.set_attr(**callbacks.model.attributes())
            self._outcome = self._find_outcome()
            self._runner.emit(self._outcome)

        try:
            callbacks.serve(lambda: self._runner.leased(until_stopped))
        finally:
            if self._checkpoints:
                self._checkpoints.save(self._passed_snapshots)
        take_state(self._request.callbacks, self._result.callbacks)

    def _prepare(self, context: FitContext) -> list[Fold]:
        """Run the steps that come before the plan, and return the folds if there are any."""
        folds = self._request.folds
        self._prepare_workers(context)
        read(context, columns := folds.pending_columns(context.train) if folds else ())
        if reference := context.reference_without_cuts():
            read(reference)
            find_cuts(reference)
            read(context, columns)  # The columns of `ref` may call for reading them otherwise.
        if not (context.model or context.resumed):
            context.cuts_owner.check_columns_of_a_new_model()
        split = folds.split(context) if folds else []
        self._match_request_with_data(context, split)
        find_cuts(context)
        return split

    def _boost(self, context: FitContext, models: Sequence[int], **changes: Any) -> None:
        """Train the models of these numbers into ``_result``, with ``changes`` to their spec."""
        self._runner.resizes.take_in_before_binning(context)
        context.margin_models = self._margin_models(context, models)
        plan = self._plan = final_plan(context, makes_room=True)
        spec, params = (
            replace(self._boost_spec(context, plan, models), **changes),
            self._request.params,
        )
        self._chosen["working_set"] = plan.working_set
        if plan.working_set is None:
            run = functools.partial(boost, context, plan, build_shards(context, plan), spec)
        else:
            ranks = prepare_working_set(context, plan, params.seed, params.learning_rate)
            run = functools.partial(boost_on_samples, context, plan, ranks, spec)
        with (
            self._runner.resizes.watching_for_workers(context, spec),
            self._callbacks.watching(plan.workers[0].address),
        ):
            self._result = run()

    def _new_context(self) -> FitContext:
        request = self._request
        return FitContext(
            self._runner.session,
            request.train,
            request.eval_sets,
            request.model_spec,
            request.model,
            request.train.dataset.ref,
            self._working_set(),
            seconds=self._seconds,
            resumed=self._resumed,
        )

    def _working_set(self) -> WorkingSet:
        """Return the user's ``working_set``, but for ``"auto"`` the size that began the model."""
        is_settled = self._request.working_set == "auto" and self._snapshots.total_rounds
        return self._chosen["working_set"] if is_settled else self._request.working_set

    def _prepare_workers(self, context: FitContext) -> None:
        """Check that the workers suit the request, and drop what a failed attempt has spoilt."""
        request, workers = self._request, context.session.workers
        if self._runner.restarts.recoveries:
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
        if context.session.has_gpus:
            request.check_for_gpus(workers, has_categories=False)
        try_devices(context)

    def _match_request_with_data(self, context: FitContext, folds: Sequence[Fold]) -> None:
        """Complete the request with the classes that were read, and match any checkpoint."""
        check_constraints(self._request.constraints, context.schema())
        if context.session.has_gpus:
            has_categories = bool(context.schema().categorical_positions)
            self._request.check_for_gpus(context.session.workers, has_categories)
        if classes := context.classes():
            for dataset in context.datasets:
                classes.numbers(dataset.catalog.classes)  # This refuses any other class.
            self._request = self._request.with_classes(classes)
            context.model_spec = self._request.model_spec
        # Only once, because a recovery may read the same rows again in another order.
        if self._checkpoints and not self._has_checked_data:
            self._checkpoints.require("data", data_identity(self._request, folds))
            self._has_checked_data = True
            if rounds := self._snapshots.rounds:
                self._runner.emit(Notice(f"Resuming from round {rounds} of the checkpoint."))

    def _margin_models(
        self, context: FitContext, models: Sequence[int]
    ) -> dict[Selection, MarginModel]:
        """Return the model so far of each matrix, if its bins are wrong or slow to predict from."""
        request, cuts = self._request, context.shard_format.cuts
        encoding = context.shard_format.encoding
        if not (request.train.dataset.binned and cuts):
            return {}
        column_map, words = encoding.column_map, row_words(request.train.dataset, encoding)
        is_slow = encoding.is_sparse and column_map.width > _COLUMNS_A_WORD * words
        is_wrong = request.model and not cuts.has_edges_at(context.model_thresholds(), column_map)
        if is_wrong and not request.params.only_adds_trees:
            raise DataError(
                "dart weighs the trees of xgb_model anew in each round. A DaskQuantileDMatrix "
                "keeps only bins, which their splits do not follow. Use a DaskDMatrix."
            )
        if not ((is_slow or is_wrong) and request.params.only_adds_trees):
            return {}
        found: dict[Selection, MarginModel] = {}
        by_model = list(map(list, context.folds)) or [context.matrices]
        for number, matrices in zip(models, by_model, strict=True):
            if model := self._model_so_far(number, column_map):
                own_map, model = column_map.used_by(model) if is_slow else (column_map, model)
                own = MarginModel(bytes(model.save_raw()), own_map, request.model_spec.outputs)
                found |= dict.fromkeys(matrices, own)
        return found

    def _model_so_far(self, number: int, column_map: ColumnMap) -> xgboost.Booster | None:
        """Return the model that the ranks go on from, with the columns that they see."""
        request, chain = self._request, self._snapshots.by_model[number]
        if chain.rounds or not request.model:
            return chain.booster(column_map) if chain.rounds else None
        # The parameters may give the model another intercept or objective.
        params = {n: value for n, value in request.params.values.items() if n not in NO_CONSTRAINTS}
        with xgboost.config_context(verbosity=0):
            params |= {"device": "cpu", "eval_metric": [], "verbosity": 0}
            model = xgboost.Booster(params, model_file=self._given_model(column_map))
            model.num_features()  # Makes XGBoost apply them now.
        return model

    def _given_model(self, column_map: ColumnMap) -> xgboost.Booster | None:
        """Return any ``xgb_model``, with the columns and categories that the ranks see."""
        model = self._request.model
        return model and column_map.narrow(column_map.with_new_categories(model))

    def _boost_spec(self, context: FitContext, plan: Plan, models: Sequence[int]) -> BoostSpec:
        """Put the request into the terms of the ranks, which may see only some of the columns."""
        request = self._request
        column_map = self._column_map = context.shard_format.encoding.column_map
        params = renumber_constraints(request.params.values | request.constraints, column_map)
        params = request.metrics.for_ranks(params)
        if plan.max_cached_hist_node != request.model_spec.cached_nodes:
            params["max_cached_hist_node"] = plan.max_cached_hist_node
        model = self._given_model(column_map)
        if (
            model
            and model.attr("best_iteration")
            and request.rounds
            and not request.params.updates_trees
        ):
            # Or else the estimators would ignore the new rounds.
            (model := model.copy()).set_attr(best_iteration=None, best_score=None)
        return BoostSpec(
            params=params,
            rounds=request.rounds,
            evals=[name for _, name in request.scored_sets],
            has_folds=request.folds is not None,
            objective=request.objective,
            outputs=request.model_spec.outputs,
            metrics=request.metrics,
            callbacks=list(map(as_given, request.callbacks)),
            model=model,
            only_adds_trees=request.params.only_adds_trees,
            column_map=column_map,
            constraints=renumber_constraints(request.constraints, ColumnMap(column_map.schema)),
            xgboost_config=xgboost_config(),
            collective_config=request.collective_config or Config(),
            limits=context.limits,
            resumptions={n: self._snapshots.by_model[n].resumption(column_map) for n in models},
            cached_nodes=None if request.model_spec.linear else plan.max_cached_hist_node,
            takes_snapshots=not request.params.obstacle_to_snapshots,
            snapshots_last_round=self._checkpoints is not None,
        )

    def _on_event(self, event: Event) -> Sequence[Event]:
        """Return what the listeners are told. They get a round after the client callbacks have."""
        if isinstance(event, Round):
            self._save_if_due()
        if not self._callbacks:
            return [event]
        if isinstance(event, Round):
            self._callbacks.offer(event)
        is_repeated = self._callbacks.is_redoing and isinstance(event, PhaseStarted | PhaseFinished)
        own = [] if is_repeated or isinstance(event, Round) else [event]
        return [*self._callbacks.take_passed(), *own]

    def _save_if_due(self) -> None:
        self._snapshots.forget_before(self._callbacks.rounds_passed)
        if self._checkpoints:
            self._checkpoints.save_if_due(self._passed_snapshots)

    @property
    def _passed_snapshots(self) -> SnapshotChains:
        """The snapshots, without any round that a client callback may yet end the fit before."""
        return self._snapshots.as_of(self._callbacks.rounds_passed)

    def _scores_before(self, rounds: int) -> History:
        """Return the history of the first rounds, from the snapshots."""
        history = self._snapshots.by_model[0].history()
        return {n: {m: values[:rounds] for m, values in own.items()} for n, own in history.items()}

    def _whole_model(self, rounds: int) -> xgboost.Booster:
        """Return the model of so many rounds for a client callback, once the client has them."""
        if not (self._request.params.only_adds_trees and rounds > self._earlier_rounds):
            raise NotImplementedError(
                "A client callback cannot use the model's trees before the first round, or with "
                "dart, gblinear or process_type='update'. Use them in after_training, or give "
                "this callback in callbacks."
            )

        def so_far() -> xgboost.Booster | None:
            chain = replace(self._snapshots.by_model[0])
            if self._column_map and self._earlier_rounds + chain.rounds >= rounds:
                return chain.booster(self._column_map)
            return self._result.models[0].booster() if self._result.models else None

        whole = self._callbacks.wait_for(so_far)
        (booster := whole[:rounds]).set_attr(**{RECORD_ATTRIBUTE: whole.attr(RECORD_ATTRIBUTE)})
        return self._for_user(booster)

    def _find_outcome(self) -> Outcome:
        models, request = self._result.models.values(), self._request
        callbacks = [*request.client_callbacks, *request.callbacks]
        best = best_round(
            callbacks, next(iter(models)).growing, self._history(), self._earlier_rounds
        )
        return Outcome(self._rounds_asked, min(model.rounds for model in models), best)

    def _history(self) -> History:
        """Return the scores of ``_result``, as callbacks see them."""
        return self._result.models[0].history

    def _attach_model(self, error: BaseException) -> None:
        """Give an error of any class the ``booster`` and ``history`` of the last snapshot."""
        chain = self._snapshots.by_model[0]
        if chain.rounds and self._column_map and getattr(error, "booster", None) is None:
            booster = self._for_user(chain.booster(self._column_map))
            vars(error).update(booster=booster, history=chain.history())

    def _for_user(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return the ranks' model with the user's columns, parameters and classes."""
        assert self._column_map is not None
        assert self._plan is not None
        request = self._request
        constraints = renumber_constraints(request.constraints, ColumnMap(self._column_map.schema))
        booster = self._column_map.widen(booster, constraints)
        # What suited the workers should not follow the model to wherever it is used next.
        booster.set_param({"nthread": request.params.nthread or 0})
        booster.set_param(request.metrics.restored(request.params.values))
        if self._plan.max_cached_hist_node != (cached_nodes := request.model_spec.cached_nodes):
            booster.set_param({"max_cached_hist_node": cached_nodes})
        if request.classes:
            request.classes.record_on(booster)
        return booster

    def _report(self, history: History) -> Report:
        assert self._plan is not None
        peaks, recoveries = self._runner.session.peaks, tuple(self._runner.restarts.recoveries)
        assert self._outcome is not None
        draws = tuple(own for own in self._runner.draws.values() if own.round < self._outcome.done)
        seconds, resizes = dict(self._seconds), tuple(self._runner.resizes.done)
        return Report(
            self._plan, peaks, seconds, recoveries, history, draws, resizes, self._outcome
        )
