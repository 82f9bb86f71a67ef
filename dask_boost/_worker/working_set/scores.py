"""Computes an eval set's metrics over all its rows, chunk by chunk."""

from __future__ import annotations

import functools
import json
import queue
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import xgboost

from dask_boost._model.model_json import learner_config, without_rounds
from dask_boost._worker.boosting.allreduce import (
    mean_over_ranks,
    outside_communicator,
)
from dask_boost._worker.boosting.auc import MEASURES, Curve, SortedScores, mean_areas
from dask_boost._worker.boosting.custom_metric import CustomMetric
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost._worker.boosting.metrics import Metrics, scores_of
from dask_boost._worker.working_set.stream import Chunk, Stream

_ROOTS = {"rmse", "rmsle"}
_MEANS = {
    *("aft-nloglik", "error", "expectile", "gamma-deviance", "gamma-nloglik", "logloss", "mae"),
    *("interval-regression-accuracy", "mape", "merror", "mlogloss", "mphe", "poisson-nloglik"),
    *("quantile", "tweedie-nloglik"),
}


def is_exact_in_chunks(metric: str) -> bool:
    """Return whether one of XGBoost's metrics can be computed here."""
    return metric.partition("@")[0] in {*_MEANS, *_ROOTS, *MEASURES}


class Scorers:
    """Copies of a model without its trees, which score any margins. Each thread needs its own."""

    def __init__(self, booster: xgboost.Booster, threads: int) -> None:
        learner = learner_config(booster)
        self.gives_classes = learner["objective"]["name"] == "multi:softmax"
        self.idle: queue.SimpleQueue[xgboost.Booster] = queue.SimpleQueue()
        scorer = without_rounds(booster, width=1)
        config, flag = json.loads(scorer.save_config()), "disable_default_eval_metric"
        config["learner"]["metrics"] = learner["metrics"]
        config["learner"]["learner_train_param"][flag] = learner["learner_train_param"][flag]
        for _ in range(threads):
            (own := scorer.copy()).load_config(json.dumps(config))
            self.idle.put(own)


class StreamEvaluator:
    """Scores one eval set, round after round. Every rank must make the same calls."""

    def __init__(self, stream: Stream, metrics: Metrics, outputs: int) -> None:
        self.stream, self._metrics, self._outputs = stream, metrics, outputs
        self._custom = CustomMetric(metrics.custom) if metrics.custom else None

    def scores(
        self, scorers: Scorers, trees: Sequence[bytes]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Add ``trees`` to the margins. Return the named metrics' scores, and the custom one's."""
        mass, means, predictions = 0.0, _Sums(), []
        for own in self.stream.map(functools.partial(self._score, scorers), trees=trees):
            mass += own.mass
            means.add(own.means, own.mass)
            predictions.append(own.predictions)
        found = [(n, own**0.5 if n in _ROOTS else own) for n, own in means.over_ranks(mass).items()]
        built_in = self._metrics.with_withheld(found)
        if areas := [name for name in built_in if name in MEASURES]:
            is_multiclass = self.stream.widths["label"] < self._outputs
            curves = (self._curve(output, is_multiclass) for output in range(self._outputs))
            built_in |= mean_areas(areas, curves, is_multiclass)
        if self._custom is None:
            return built_in, {}
        joined = np.concatenate(predictions or [np.empty(0, np.float32)])
        return built_in, self._custom(joined, self._whole_fields)

    def _score(self, scorers: Scorers, chunk: Chunk) -> _ChunkScores:
        assert chunk.margins is not None
        fields = chunk.fields
        mass = float(fields["weight"].sum(dtype=float)) if "weight" in fields else chunk.count
        matrix = FieldsOnly(chunk.count, fields | {"base_margin": chunk.margins})
        scorer, predictions = scorers.idle.get(), None
        try:
            scorer.set_param(self._metrics.settings)
            found = dict(scores_of(scorer, matrix))
            if MEASURES.keys() & {*found, *self._metrics.withheld}:
                scores = scorer.predict(matrix, output_margin=scorers.gives_classes)
                scores = scipy.special.softmax(scores, axis=1) if scorers.gives_classes else scores
                for output, own in enumerate(scores.reshape(chunk.count, -1).T):
                    chunk[f"scores {output}"] = own.copy()
            if self._custom:
                predictions = scorer.predict(matrix, output_margin=self._metrics.output_margin)
        finally:
            scorers.idle.put(scorer)
        means = {name: own**2 if name in _ROOTS else own for name, own in found.items()}
        return _ChunkScores(mass, means, predictions)

    def _curve(self, output: int, is_multiclass: bool) -> Curve:
        def in_order(chunk: Chunk) -> SortedScores:
            labels = chunk["label"][:, 0 if is_multiclass else output]
            weights = chunk["weight"][:, 0] if "weight" in self.stream.widths else None
            of_class = output if is_multiclass else None
            return SortedScores(chunk[f"scores {output}"], labels, weights, of_class)

        return Curve(lambda: self.stream.map(in_order))

    @functools.cached_property
    def _whole_fields(self) -> xgboost.DMatrix:
        parts = list(self.stream.map(lambda chunk: chunk.fields))
        fields = {name: np.concatenate([own[name] for own in parts]) for name in (parts or [{}])[0]}
        return outside_communicator(
            lambda: FieldsOnly(self.stream.count, fields, self.stream.columns)
        )


class _ChunkScores(NamedTuple):
    mass: float
    """The total weight of the chunk's rows."""
    means: dict[str, float]
    """The named metrics, each as a mean over rows. So ``rmse`` is squared."""
    predictions: Any


class _Sums(dict[str, float]):
    """The chunks' scores times their weights, by metric."""

    def add(self, means: dict[str, float], mass: float) -> None:
        for name, value in means.items() if mass else ():
            self[name] = self.get(name, 0) + mass * value

    def over_ranks(self, mass: float) -> dict[str, float]:
        return mean_over_ranks({name: own / mass for name, own in self.items()}, mass)
