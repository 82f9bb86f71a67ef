"""Finds a model's intercept from the labels of all rows, without holding them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import xgboost

from dask_boost._model.model_json import NO_CONSTRAINTS, learner_config
from dask_boost._worker.boosting.allreduce import allreduce_sum, outside_communicator, parse_alphas
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost._worker.working_set.stream import Chunk, Stream

_BITS = 18
"""Labels are merged if their distances from a centre agree in so many leading bits, or to 0.2%."""
_QUANTILES = ("reg:absoluteerror", "reg:quantileerror")
_ABOUT_TREES = {*NO_CONSTRAINTS, "updater", "sampling_method", "num_parallel_tree", "num_target"}
_ABOUT_TREES |= {"multi_strategy", "multi_projection_ratio"}
"""The parameters that do not bear on the intercept, and may not suit one column of labels."""


def intercept_of_stream(params: dict[str, Any], stream: Stream) -> dict[str, str]:
    """Return the ``base_score`` that XGBoost would estimate. Every rank must call this.

    XGBoost is given a histogram of the labels, as weighted rows. That is exact for a mean and for
    the shares of classes, and close for a quantile, which a second histogram around it refines.
    """
    is_estimated = "base_score" not in params and int(params.get("boost_from_average", 1))
    if not (is_estimated and "label" in stream.widths):
        return {}
    objective, scores = str(params.get("objective")), []

    def estimate(target: int, centre: float) -> list[float]:
        totals, has_classes = np.zeros((2, 2**_BITS)), objective.startswith("multi:")
        for histogram in stream.map(functools.partial(_histogram, target, has_classes, centre)):
            totals += histogram
        masses, sums = allreduce_sum(totals)
        masses, sums = masses[masses > 0], sums[masses > 0]
        return outside_communicator(lambda: _estimate(params, sums / masses, masses))

    for target in range(stream.widths["label"]):
        found = estimate(target, 0)
        scores += estimate(target, float(np.mean(found))) if objective in _QUANTILES else found
    return {"base_score": str(scores)}


def _histogram(target: int, has_classes: bool, centre: float, chunk: Chunk) -> np.ndarray:
    """Return the weight in each bin of the labels, and the weighted sum of those."""
    labels = chunk.fields["label"][:, target]
    weights = (
        chunk.fields["weight"][:, 0].astype(float)
        if "weight" in chunk.fields
        else np.ones(chunk.count)
    )
    if has_classes:  # A label that is no class ends up in the last bin, and XGBoost refuses it.
        bins = np.where((labels >= 0) & (labels < 2**_BITS), labels, 2**_BITS - 1).astype(np.intp)
    else:
        bins = ((labels - np.float32(centre)).view(np.uint32) >> (32 - _BITS)).astype(np.intp)
    return np.array([np.bincount(bins, masses, 2**_BITS) for masses in (weights, weights * labels)])


def _estimate(params: dict[str, Any], labels: np.ndarray, weights: np.ndarray) -> list[float]:
    matrix = FieldsOnly(len(labels), {"label": labels[:, None], "weight": weights[:, None]})
    params = {name: value for name, value in params.items() if name not in _ABOUT_TREES}
    booster = xgboost.Booster(params | {"device": "cpu", "nthread": 1}, [matrix])
    booster.update(matrix, 0)
    return parse_alphas(learner_config(booster)["learner_model_param"]["base_score"]).tolist()
