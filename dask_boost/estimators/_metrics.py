"""Adapts scikit-learn style objectives and metrics to XGBoost."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xgboost

from dask_boost._worker.boosting.objective import takes_round
from dask_boost.errors import DataError

Function = Callable[..., Any]


def as_objective(function: Function, is_weighted: bool) -> Function:
    """Wrap an objective ``function(y_true, y_pred)`` to take XGBoost's ``(scores, DMatrix)``."""
    if takes_round(function):
        return function
    if is_weighted and "sample_weight" not in inspect.signature(function).parameters:
        raise DataError(
            f"The objective {_name(function)} would ignore the weights. Give it a sample_weight "
            "argument."
        )

    def objective(scores: np.ndarray, shard: xgboost.DMatrix) -> Any:
        weights = {"sample_weight": shard.get_weight()} if is_weighted else {}
        return function(shard.get_label(), scores, **weights)

    objective.__name__ = _name(function)
    return objective


def split_metrics(eval_metric: Any, by_query: bool) -> tuple[list[str], Function | None]:
    """Split ``eval_metric`` into the names of XGBoost's metrics and one ``custom_metric``.

    The custom metric evaluates all the functions that were given, and is None if there are none.
    """
    is_several = isinstance(eval_metric, Sequence) and not isinstance(eval_metric, str)
    given = list(eval_metric) if is_several else [] if eval_metric is None else [eval_metric]
    for item in given:
        if not (isinstance(item, str) or callable(item)):
            raise TypeError(f"eval_metric has {item!r}. Give names of metrics, or functions.")
    names = [item for item in given if isinstance(item, str)]
    functions = {_name(item): item for item in given if callable(item)}
    if len(functions.keys() - names) < len(given) - len(names):
        raise ValueError("Two metrics in eval_metric have the same name. Give each its own.")
    score = _over_queries if by_query else _over_rows

    def metric(scores: np.ndarray, shard: xgboost.DMatrix) -> list[tuple[str, float]]:
        return [(name, score(function, scores, shard)) for name, function in functions.items()]

    metric.__name__ = ", ".join(functions)
    return names, metric if functions else None


def _over_rows(function: Function, scores: np.ndarray, shard: xgboost.DMatrix) -> float:
    """Apply a metric to all of a shard's rows, with their weights if there are any."""
    labels, weights = shard.get_label(), shard.get_weight()
    labels = labels.reshape(scores.shape) if labels.size == scores.size else labels
    return function(labels, scores, **({"sample_weight": weights} if weights.size else {}))


def _over_queries(function: Function, scores: np.ndarray, shard: xgboost.DMatrix) -> float:
    """Return the weighted mean of a metric over a shard's queries.

    As in ``XGBRanker``, a query of one row counts as ranked perfectly.
    """
    labels, weights = shard.get_label(), shard.get_weight()
    queries = (slice(*ends) for ends in pairwise(shard.get_uint_info("group_ptr")))
    values = [function(labels[q], scores[q]) if q.stop - q.start > 1 else 1 for q in queries]
    return float(np.average(values, weights=weights if weights.size else None))


def _name(function: Function) -> str:
    function = getattr(function, "func", function)  # A partial has no name of its own.
    return getattr(function, "__name__", type(function).__name__)
