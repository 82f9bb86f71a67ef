"""Adapts scikit-learn style objectives and metrics to XGBoost, and computes ``score``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xgboost

from dask_boost._blocks.queries import QID, hashes_in, query_sizes
from dask_boost._input import in_memory
from dask_boost._input.convert import Converter
from dask_boost._input.source import check_equal_rows
from dask_boost._model.column_map import NO_CONSTRAINTS
from dask_boost._planning.devices import read_device
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost.errors import DataError

Function = Callable[..., Any]


def as_objective(function: Function, is_weighted: bool) -> Function:
    """Wrap an objective ``function(y_true, y_pred)`` to take XGBoost's ``(scores, DMatrix)``."""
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


def r2(found: Any, y: Any, weights: Any) -> float:
    """Return scikit-learn's R² of the predictions ``found``."""
    from sklearn.metrics import r2_score

    return r2_score(y, found, sample_weight=weights)


def accuracy(found: Any, y: Any, weights: Any) -> float:
    """Return scikit-learn's accuracy of the predicted labels ``found``."""
    from sklearn.metrics import accuracy_score

    return accuracy_score(y, found, sample_weight=weights)


def ranking(params: dict[str, Any], metrics: Metrics, found: Any, y: Any, qid: Any) -> float:
    """Return the last of the ranking metrics for the predictions ``found``.

    XGBoost computes metrics only through a booster. So this trains a model of one empty tree, which
    predicts just the base margins, and passes the predictions as those margins.
    """
    check_equal_rows({"data": len(found), "y": len(y), QID: len(qid)})
    words = Converter(QID).convert(in_memory.table(qid, QID), "X").values
    order, zeros = np.argsort(hashes_in(words), kind="stable"), np.zeros(len(words), np.float32)
    scored = xgboost.DMatrix(
        zeros[:, None],
        np.asarray(y)[order],
        base_margin=np.asarray(found)[order],
        group=query_sizes(words[order]),
    )
    _, params, _ = read_device(
        {n: v for n, v in params.items() if v is not None and n not in NO_CONSTRAINTS}
    )
    booster = xgboost.train(metrics.for_ranks(params), scored, 1, obj=lambda *_: (zeros, zeros + 1))
    return list(metrics.evaluate(booster, [(scored, "X")])["X"].values())[-1]
