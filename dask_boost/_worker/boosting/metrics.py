"""Evaluates a round. Every rank gets the same numbers, so all stop at the same round."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
import xgboost
from xgboost import collective

from dask_boost._model.model_json import learner_config
from dask_boost._protocol.events import Scores
from dask_boost._worker.boosting.allreduce import greatest, summed
from dask_boost._worker.boosting.auc import MEASURES, auc_scores

History = dict[str, dict[str, list[Any]]]
Evals = Sequence[tuple[xgboost.DMatrix, str]]


@dataclass(frozen=True)
class Metrics:
    asked: Sequence[str]
    """The user's ``eval_metric``."""
    by_query: frozenset[str]
    """The eval sets that have queries. No rank splits one, so XGBoost's areas are right there."""
    custom: Callable[..., Any] | None
    output_margin: bool

    @property
    def withheld(self) -> list[str]:
        """What XGBoost is not asked for, because its answer would be thrown away."""
        return [] if self.by_query else [name for name in self.asked if name in MEASURES]

    def for_ranks(self, params: dict[str, Any]) -> dict[str, Any]:
        params = params | {"eval_metric": [n for n in self.asked if n not in self.withheld]}
        return params | {"disable_default_eval_metric": True} if self.withheld else params

    def restored(self, params: dict[str, Any]) -> list[tuple[str, Any]]:
        """What undoes ``for_ranks`` on the model."""
        default = ("disable_default_eval_metric", params.get("disable_default_eval_metric", False))
        return (
            [*(("eval_metric", name) for name in self.withheld), default] if self.withheld else []
        )

    def evaluate(self, booster: xgboost.Booster, evals: Evals) -> Scores:
        return merged(*self.built_in_and_custom(booster, evals))

    def built_in_and_custom(self, booster: xgboost.Booster, evals: Evals) -> tuple[Scores, Scores]:
        return (
            {name: self._built_in(booster, shard, name in self.by_query) for shard, name in evals},
            {name: self._custom(booster, shard, name in self.by_query) for shard, name in evals},
        )

    def _built_in(
        self, booster: xgboost.Booster, shard: xgboost.DMatrix, by_query: bool
    ) -> dict[str, float]:
        # XGBoost answers "[0]\tx-rmse:0.5\tx-mae:0.4". The user's name could hold those signs.
        items = booster.eval_set([(shard, "x")]).split("\t")[1:]
        pairs = (item.removeprefix("x-").rpartition(":") for item in items)
        scores = self._with_withheld([(metric, float(value)) for metric, _, value in pairs])
        if not by_query and (wanted := [metric for metric in scores if metric in MEASURES]):
            scores |= _areas(booster, shard, wanted)
        return scores

    def _with_withheld(self, reported: list[tuple[str, float]]) -> dict[str, float]:
        """In the user's order, as early stopping watches the last. Any of xgb_model's are first."""
        items = [item for item in reported if item[0] not in self.withheld]
        for from_end, name in enumerate(reversed(self.asked)):
            if name in self.withheld:
                items.insert(max(0, len(items) - from_end), (name, np.nan))
        return dict(items)

    def _custom(
        self, booster: xgboost.Booster, shard: xgboost.DMatrix, by_query: bool
    ) -> dict[str, float]:
        """The mean over ranks, by their rows or queries. The metric never sees an empty shard."""
        if self.custom is None:
            return {}
        count, local = shard.num_row(), {}
        if count:
            result = self.custom(booster.predict(shard, output_margin=self.output_margin), shard)
            local = dict(result if isinstance(result, list) else [result])
            count = len(shard.get_group()) if by_query else count
        if not collective.is_distributed():
            return {name: float(value) for name, value in local.items()}
        speaker = int(greatest(collective.get_rank() if count else 0))
        names = collective.broadcast(list(local), speaker)
        own = [count * float(local[name]) if count else 0 for name in names]
        total, *sums = summed([count, *own]).tolist()
        return {name: value / total for name, value in zip(names, sums, strict=True)}


def merged(built_in: Scores, custom: Scores) -> Scores:
    return {name: scores | custom[name] for name, scores in built_in.items()}


def record(history: History, scores: Scores) -> None:
    for name, metrics in scores.items():
        for metric, value in metrics.items():
            history.setdefault(name, {}).setdefault(metric, []).append(value)


def _areas(booster: xgboost.Booster, shard: xgboost.DMatrix, names: list[str]) -> dict[str, float]:
    rows, labels, weights = shard.num_row(), shard.get_label(), shard.get_weight()
    learner = learner_config(booster)
    gives_classes = learner["objective"]["name"] == "multi:softmax"
    scores: np.ndarray = np.empty(0, np.float32)
    if rows:
        scores = booster.predict(shard, output_margin=gives_classes, validate_features=False)
        scores = scipy.special.softmax(scores, axis=-1) if gives_classes else scores
    outputs, targets = greatest([scores.size // max(1, rows), labels.size // max(1, rows)])
    scores, labels = scores.reshape(rows, outputs), labels.reshape(rows, targets)
    return auc_scores(names, scores, labels, weights if weights.size else None)
