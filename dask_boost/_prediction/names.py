"""Names the columns of a prediction that is returned as a frame."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import xgboost

from dask_boost._model.classes import Classes
from dask_boost._model.schema import Schema


def column_names(
    booster: xgboost.Booster, options: Mapping[str, Any], row_shape: tuple[int, ...]
) -> tuple[Hashable, ...]:
    """Return a name for each number in one row's result, in C order.

    ``options`` are the arguments of ``Booster.predict``.
    """
    count = math.prod(row_shape)
    if options.get("pred_leaf"):
        return tuple(f"tree_{i}" for i in range(count))
    if not (options.get("pred_contribs") or options.get("pred_interactions")):
        return _class_labels(booster, count) or (
            tuple(f"prediction_{i}" for i in range(count)) if count > 1 else ("prediction",)
        )
    schema = Schema.from_booster(booster)
    terms = list(schema.names or (f"f{i}" for i in range(schema.width)))
    bias = "bias"
    while bias in terms:
        bias += "_"
    terms.append(bias)
    if options.get("pred_interactions"):
        terms = [f"{one}:{other}" for one in terms for other in terms]
    outputs = count // len(terms)
    if outputs == 1:
        return tuple(terms)
    labels = _class_labels(booster, outputs) or range(outputs)
    return tuple(f"{label}_{term}" for label in labels for term in terms)


def _class_labels(booster: xgboost.Booster, outputs: int) -> tuple[Hashable, ...]:
    """Return a classifier's labels if it has an output for each, and otherwise none."""
    classes = Classes.recorded_on(booster)
    return classes.labels if classes and len(classes.labels) == outputs else ()
