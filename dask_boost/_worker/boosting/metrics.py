"""Which metrics a fit computes, and the history of their scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost

from dask_boost._protocol.events import History, Scores
from dask_boost._worker.boosting.auc import MEASURES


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
        if not self.withheld:
            return []
        default = ("disable_default_eval_metric", params.get("disable_default_eval_metric", False))
        return [*(("eval_metric", name) for name in self.withheld), default]

    def with_withheld(self, reported: dict[str, float]) -> dict[str, float]:
        """Return XGBoost's scores with a NaN placeholder for each withheld metric.

        The user's order is kept, as early stopping watches the last metric. Any metrics that
        ``xgb_model`` brought along come first.
        """
        items = [item for item in reported.items() if item[0] not in self.withheld]
        for from_end, name in enumerate(reversed(self.asked)):
            if name in self.withheld:
                items.insert(max(0, len(items) - from_end), (name, np.nan))
        return dict(items)


def record(history: History, scores: Scores) -> None:
    """Append one round's scores to the history."""
    for name, metrics in scores.items():
        for metric, value in metrics.items():
            history.setdefault(name, {}).setdefault(metric, []).append(value)
