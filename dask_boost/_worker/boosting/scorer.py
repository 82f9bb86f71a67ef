"""Computes an eval set's metrics over the rows of all ranks: after a round, and in ``evaluate``.

The rows come in chunks, each a ``DMatrix`` with a booster that predicts it. A shard is one chunk.
Every rank gets the same numbers, so that early stopping ends them all at the same round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
import xgboost

from dask_boost._model.model_json import learner_config
from dask_boost._worker.boosting.allreduce import allreduce_max, mean_over_ranks
from dask_boost._worker.boosting.auc import MEASURES, Curve, curves_of, mean_areas
from dask_boost._worker.boosting.custom_metric import CustomMetric
from dask_boost._worker.boosting.metrics import Metrics, scores_of

_ROOTS_OF_MEANS = {"rmse", "rmsle"}
_MEANS = {
    *("aft-nloglik", "error", "expectile", "gamma-deviance", "gamma-nloglik", "logloss", "mae"),
    *("interval-regression-accuracy", "mape", "merror", "mlogloss", "mphe", "poisson-nloglik"),
    *("quantile", "tweedie-nloglik"),
}
_NOTHING = np.empty(0, np.float32)


class ChunkScores(NamedTuple):
    """What one chunk contributes to the scores."""

    reported: dict[str, float]
    """XGBoost's scores. On a rank's own thread they are over the chunks of all ranks."""
    for_curves: np.ndarray
    """The rows' predictions if an area under a curve is wanted, and otherwise empty."""
    for_custom_metric: np.ndarray


class EvalScores(NamedTuple):
    """The scores of one eval set, by metric."""

    named: dict[str, float]
    custom: dict[str, float]


class Scorer:
    """Scores one eval set, round after round. Every rank must make the same calls."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics = metrics
        self._is_by_query = name in metrics.by_query
        self._custom = CustomMetric(metrics.custom) if metrics.custom else None

    def score_shard(
        self,
        booster: xgboost.Booster,
        shard: xgboost.DMatrix,
        as_given: contextlib.AbstractContextManager[object] | None = None,
    ) -> EvalScores:
        """Return the scores of an eval set of which each rank has one shard.

        Inside ``as_given`` the shard has the user's ``base_margin``, for a custom metric to see.
        """
        chunk = self.score_chunk(booster, shard)
        named = self.named_scores(chunk.reported, _curves_of_shard(chunk.for_curves, shard))
        if not self._custom:
            return EvalScores(named, {})
        with as_given or contextlib.nullcontext():
            return EvalScores(named, self.custom_scores([chunk.for_custom_metric], shard))

    def score_chunk(self, booster: xgboost.Booster, chunk: xgboost.DMatrix) -> ChunkScores:
        """Return what the other methods need of some rows. Several threads may call this."""
        if self._metrics.settings:
            booster.set_param(self._metrics.settings)
        reported = dict(scores_of(booster, chunk))
        for_curves = for_custom_metric = _NOTHING
        if chunk.num_row() and self._areas([*reported, *self._metrics.withheld]):
            for_curves = comparable_predictions(booster, chunk)
        if chunk.num_row() and self._custom:
            for_custom_metric = booster.predict(chunk, output_margin=self._metrics.output_margin)
        return ChunkScores(reported, for_curves, for_custom_metric)

    def named_scores(self, reported: dict[str, float], curves: Iterable[Curve]) -> dict[str, float]:
        """Return XGBoost's scores over all rows, with any areas taken from a curve for each output.

        XGBoost would average the areas of the chunks, which gives another number.
        """
        scores = self._metrics.with_withheld(reported)
        areas = self._areas(scores)
        return scores | mean_areas(areas, curves) if areas else scores

    def custom_scores(
        self, predictions: Sequence[np.ndarray], fields: xgboost.DMatrix
    ) -> dict[str, float]:
        """Return the custom metric's scores, given the labels and so on of all of a rank's rows."""
        assert self._custom is not None
        is_whole = len(predictions) == 1
        joined = predictions[0] if is_whole else np.concatenate(predictions or [_NOTHING])
        return self._custom(joined, fields)

    def _areas(self, names: Iterable[str]) -> list[str]:
        return [] if self._is_by_query else [name for name in names if name in MEASURES]


def is_exact_in_chunks(metric: str) -> bool:
    """Return whether one of XGBoost's metrics can be computed from several chunks on a rank."""
    return metric.partition("@")[0] in {*_MEANS, *_ROOTS_OF_MEANS, *MEASURES}


def mean_over_chunks(chunks: Sequence[tuple[float, dict[str, float]]]) -> dict[str, float]:
    """Return the scores over all ranks, from the total weight and the scores of each chunk."""
    mass = sum(weight for weight, _ in chunks)
    means: dict[str, float] = {}
    for weight, scores in chunks:
        for name, score in scores.items() if weight else ():
            mean = score**2 if name in _ROOTS_OF_MEANS else score
            means[name] = means.get(name, 0) + weight / mass * mean
    return {
        name: mean**0.5 if name in _ROOTS_OF_MEANS else mean
        for name, mean in mean_over_ranks(means, mass).items()
    }


def comparable_predictions(booster: xgboost.Booster, chunk: xgboost.DMatrix) -> np.ndarray:
    """Return a number for each row and output, even if the model predicts only a class."""
    if learner_config(booster)["objective"]["name"] != "multi:softmax":
        return booster.predict(chunk, validate_features=False)
    margins = booster.predict(chunk, output_margin=True, validate_features=False)
    return scipy.special.softmax(margins, axis=-1)


def _curves_of_shard(predictions: np.ndarray, shard: xgboost.DMatrix) -> Iterator[Curve]:
    rows, labels, weights = shard.num_row(), shard.get_label(), shard.get_weight()
    # A rank without rows learns the shapes from the others.
    outputs, targets = allreduce_max(
        [values.size // max(1, rows) for values in (predictions, labels)]
    )
    yield from curves_of(
        predictions.reshape(rows, outputs),
        labels.reshape(rows, targets),
        weights if weights.size else None,
    )
