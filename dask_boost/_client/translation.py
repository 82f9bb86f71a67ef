"""Puts a request into the terms of the ranks, and their model back into those of the user.

The ranks may see only some of the columns, and have parameters that suit only the workers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import xgboost
from xgboost.collective import Config

from dask_boost._binning.cuts import Thresholds
from dask_boost._client.params import renumber_constraints
from dask_boost._client.request import Request
from dask_boost._client.snapshots import Snapshots
from dask_boost._client.turns import Turn
from dask_boost._model.column_map import ColumnMap, thresholds
from dask_boost._model.kernel.loading import repays_loading
from dask_boost._model.model_json import NO_CONSTRAINTS
from dask_boost._planning.plan import Plan
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.rows import row_words
from dask_boost._table.cache import ShardFormat
from dask_boost._table.view import View
from dask_boost._worker.boosting.spec import BoostSpec
from dask_boost.errors import DataError

_COLUMNS_A_WORD = 10
"""With more columns than this for each word of a sparse row, the raw rows predict faster."""


@dataclass(frozen=True)
class Translation:
    """A request, with the columns and the plan that the ranks train it under."""

    request: Request
    column_map: ColumnMap
    plan: Plan

    def for_ranks(self, turn: Turn, snapshots: Snapshots) -> BoostSpec:
        """Return what the ranks are to do in a turn, going on from any snapshots."""
        request, column_map = self.request, self.column_map
        params = renumber_constraints(request.params.values | request.constraints, column_map)
        params = request.metrics.for_ranks(params)
        if self._limits_cached_nodes:
            params["max_cached_hist_node"] = self.plan.max_cached_hist_node
        model = _given_model(request, column_map)
        adds_rounds = turn.rounds and not request.params.updates_trees
        if model and model.attr("best_iteration") and adds_rounds:
            model = model.copy()  # Or else the estimators would ignore the new rounds.
            model.set_attr(best_iteration=None, best_score=None)
        so_far = {number: snapshots.by_model.get(number) for number in turn.models}
        return BoostSpec(
            params=params,
            rounds=turn.rounds,
            evals=[name for _, name in request.scored_sets],
            has_folds=request.folds is not None,
            objective=request.objective,
            outputs=request.model_spec.outputs,
            metrics=request.metrics,
            callbacks=turn.callbacks,
            model=model and column_map.for_shards(model),
            only_adds_trees=request.params.only_adds_trees,
            column_map=column_map,
            constraints=self._users_constraints,
            collective_config=request.collective_config or Config(),
            snapshots={n: last and last.in_one_piece(column_map) for n, last in so_far.items()},
            cached_nodes=None if request.model_spec.linear else self.plan.max_cached_hist_node,
            takes_snapshots=not request.params.obstacle_to_snapshots,
            snapshots_last_round=turn.is_one_of_several or request.checkpoint is not None,
        )

    def for_user(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return the ranks' model with the user's columns, parameters and classes."""
        request = self.request
        booster = self.column_map.widen(booster, self._users_constraints)
        # What suited the workers should not follow the model to wherever it is used next.
        booster.set_param({"nthread": request.params.nthread or 0})
        booster.set_param(request.metrics.restored(request.params.values))
        if self._limits_cached_nodes:
            booster.set_param({"max_cached_hist_node": request.model_spec.cached_nodes})
        if request.classes:
            request.classes.record_on(booster)
        return booster

    @property
    def _limits_cached_nodes(self) -> bool:
        return self.plan.max_cached_hist_node != self.request.model_spec.cached_nodes

    @property
    def _users_constraints(self) -> dict[str, Any]:
        return renumber_constraints(self.request.constraints, ColumnMap(self.column_map.schema))


def margin_models(
    request: Request,
    context: FitContext,
    shard_format: ShardFormat,
    turn: Turn,
    snapshots: Snapshots,
) -> dict[View, MarginModel]:
    """Return the model so far of each matrix, if its bins are wrong or slow to predict from."""
    cuts, encoding = shard_format.cuts, shard_format.encoding
    if not (request.train.dataset.binned and cuts):
        return {}
    column_map, words = shard_format.column_map, row_words(request.train.table, encoding)
    is_slow = encoding.is_sparse and column_map.width > _COLUMNS_A_WORD * words
    is_wrong = not all(
        cuts.has_edges_at(splits, column_map)
        for splits in _foreign_splits(request, context, column_map, snapshots)
    )
    if is_wrong and not request.params.only_adds_trees:
        raise DataError(
            "dart weighs the trees of xgb_model anew in each round. A DaskQuantileDMatrix keeps "
            "only bins, which their splits do not follow. Use a DaskDMatrix."
        )
    is_quicker = not encoding.is_sparse and _repays_kernel(request, snapshots)
    if not ((is_slow or is_wrong or is_quicker) and request.params.only_adds_trees):
        return {}
    models: dict[View, MarginModel] = {}
    by_model = list(map(list, context.folds)) or [context.matrices]
    for number, matrices in zip(turn.models, by_model, strict=True):
        snapshot = snapshots.by_model.get(number)
        booster = snapshot.booster(column_map) if snapshot else _as_continued(request, column_map)
        if booster:
            used, booster = (
                column_map.used_by(booster) if is_slow else (encoding.column_map, booster)
            )
            model = MarginModel(bytes(booster.save_raw()), used, request.model_spec.outputs)
            models |= dict.fromkeys(matrices, model)
    return models


def _repays_kernel(request: Request, snapshots: Snapshots) -> bool:
    """Whether the workers have the raw rows, and the kernel would predict them sooner than bins."""
    plan, spec = request.train.plan, request.model_spec
    if plan is None or spec.vector_leaf or any(w.gpu or not w.kept_blocks for w in plan.workers):
        return False
    trees = (request.earlier_rounds + snapshots.rounds) * spec.outputs * spec.parallel_trees
    return repays_loading(request.train.count / len(plan.workers), trees)


def _foreign_splits(
    request: Request, context: FitContext, column_map: ColumnMap, snapshots: Snapshots
) -> list[Thresholds]:
    """Return the splits of each model that may come from other cuts, in a shard's columns."""
    # A checkpoint's fit may have had twins and this one none, or the reverse. Their cuts differ.
    could_have_had_twins = request.params.only_adds_trees and not request.train.table.is_sparse
    if not (column_map.twins or (context.resumed and could_have_had_twins)):
        return [context.model_thresholds(column_map)] if request.model else []
    so_far = [snapshot.booster(column_map) for snapshot in snapshots.by_model.values()]
    models = [_given_model(request, column_map), *so_far]
    return [thresholds(column_map.for_shards(model)) for model in models if model]


def _given_model(request: Request, column_map: ColumnMap) -> xgboost.Booster | None:
    """Return any ``xgb_model``, with the columns and categories that the ranks see."""
    return request.model and column_map.narrow(column_map.with_new_categories(request.model))


def _as_continued(request: Request, column_map: ColumnMap) -> xgboost.Booster | None:
    """Do as ``_given_model``, with the parameters, which may change its intercept or objective."""
    if request.model is None:
        return None
    params = {n: value for n, value in request.params.values.items() if n not in NO_CONSTRAINTS}
    with xgboost.config_context(verbosity=0):
        params |= {"device": "cpu", "eval_metric": [], "verbosity": 0}
        model = xgboost.Booster(params, model_file=_given_model(request, column_map))
        model.num_features()  # Makes XGBoost apply them now.
    return model
