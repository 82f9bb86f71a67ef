"""Computes the metrics after a round.

Every rank gets the same numbers, so that early stopping ends them all at the same round.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
import xgboost

from dask_boost._model.model_json import learner_config
from dask_boost._protocol.events import Scores
from dask_boost._worker.boosting.allreduce import allreduce_max
from dask_boost._worker.boosting.auc import MEASURES, auc_scores
from dask_boost._worker.boosting.custom_metric import CustomMetric

History = dict[str, dict[str, list[Any]]]
"""The score after each round, by eval set and metric."""


def scores_of(booster: xgboost.Booster, matrix: xgboost.DMatrix) -> list[tuple[str, float]]:
    """Return the name and value of each metric that XGBoost computes."""
    # XGBoost answers "[0]\tx-rmse:0.5\tx-mae:0.4". The eval set is called "x" here, because
    # the user's name for it could contain those separators.
    items = booster.eval_set([(matrix, "x")]).split("\t")[1:]
    pairs = (item.removeprefix("x-").rpartition(":") for item in items)
    return [(metric, float(value)) for metric, _, value in pairs]


@dataclass(frozen=True)
class Metrics:
    """The metrics that a fit computes over the rows of all ranks.

    Most are left to XGBoost. AUC and AUCPR come from ``auc``, since XGBoost would average the
    ranks' own areas.
    """

    asked: Sequence[str]
    """The user's ``eval_metric``."""
    by_query: frozenset[str]
    """The eval sets that have queries. No query is split, so XGBoost's AUC is right for them."""
    custom: Callable[..., Any] | None
    """The user's ``custom_metric``."""
    output_margin: bool
    """Whether the custom metric is given margins, and not transformed predictions."""
    settings: dict[str, Any]
    """Parameters that a metric forgets, and so is given before each score."""

    @property
    def withheld(self) -> list[str]:
        """The metrics that XGBoost is not asked for, because its answer would be replaced."""
        return [] if self.by_query else [name for name in self.asked if name in MEASURES]

    def for_ranks(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters to train with, whose ``eval_metric`` lacks the withheld ones."""
        params = params | {"eval_metric": [n for n in self.asked if n not in self.withheld]}
        return params | {"disable_default_eval_metric": True} if self.withheld else params

    def restored(self, params: dict[str, Any]) -> list[tuple[str, Any]]:
        """Return the parameters to set on the finished model, to undo ``for_ranks``."""
        default = ("disable_default_eval_metric", params.get("disable_default_eval_metric", False))
        return (
            [*(("eval_metric", name) for name in self.withheld), default] if self.withheld else []
        )

    def built_in(
        self, booster: xgboost.Booster, shard: xgboost.DMatrix, by_query: bool
    ) -> dict[str, float]:
        """Return the scores of the named metrics. Every rank must call this."""
        if self.settings:
            booster.set_param(self.settings)
        scores = self.with_withheld(scores_of(booster, shard))
        if not by_query and (wanted := [metric for metric in scores if metric in MEASURES]):
            scores |= _auc_over_ranks(booster, shard, wanted)
        return scores

    def with_withheld(self, reported: list[tuple[str, float]]) -> dict[str, float]:
        """Return XGBoost's scores with a NaN placeholder for each withheld metric.

        The user's order is kept, as early stopping watches the last metric. Any metrics that
        ``xgb_model`` brought along come first.
        """
        items = [item for item in reported if item[0] not in self.withheld]
        for from_end, name in enumerate(reversed(self.asked)):
            if name in self.withheld:
                items.insert(max(0, len(items) - from_end), (name, np.nan))
        return dict(items)


class Evaluator:
    """Scores the shards of one rank, round after round.

    ``as_given`` wraps a function of predictions and a shard, so that it finds the user's
    ``base_margin`` there, and not the margins that stand in for a model.
    """

    def __init__(
        self, metrics: Metrics, as_given: Callable[[CustomMetric], Callable[..., Any]]
    ) -> None:
        self._metrics, self._as_given = metrics, as_given
        self._custom: dict[str, CustomMetric] = {}

    def scores(
        self, booster: xgboost.Booster, shard: xgboost.DMatrix, name: str
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the named metrics' scores, and the custom one's. Every rank must call this."""
        by_query = name in self._metrics.by_query
        built_in = self._metrics.built_in(booster, shard, by_query)
        if self._metrics.custom is None:
            return built_in, {}
        custom = self._custom.setdefault(name, CustomMetric(self._metrics.custom))
        predictions: np.ndarray = np.empty(0, np.float32)
        if shard.num_row():
            predictions = booster.predict(shard, output_margin=self._metrics.output_margin)
        return built_in, self._as_given(custom)(predictions, shard)


def merged(built_in: Scores, custom: Scores) -> Scores:
    """Combine both kinds of scores for each eval set, with the custom ones last."""
    return {name: scores | custom[name] for name, scores in built_in.items()}


def record(history: History, scores: Scores) -> None:
    """Append one round's scores to the history."""
    for name, metrics in scores.items():
        for metric, value in metrics.items():
            history.setdefault(name, {}).setdefault(metric, []).append(value)


def _auc_over_ranks(
    booster: xgboost.Booster, shard: xgboost.DMatrix, names: list[str]
) -> dict[str, float]:
    """Predict this rank's shard, and return the named AUC metrics over the shards of all ranks."""
    rows, labels, weights = shard.num_row(), shard.get_label(), shard.get_weight()
    learner = learner_config(booster)
    gives_classes = learner["objective"]["name"] == "multi:softmax"
    scores: np.ndarray = np.empty(0, np.float32)
    if rows:
        scores = booster.predict(shard, output_margin=gives_classes, validate_features=False)
        scores = scipy.special.softmax(scores, axis=-1) if gives_classes else scores
    outputs, targets = allreduce_max([scores.size // max(1, rows), labels.size // max(1, rows)])
    scores, labels = scores.reshape(rows, outputs), labels.reshape(rows, targets)
    return auc_scores(names, scores, labels, weights if weights.size else None)
