"""What decides a fit's model, in the terms that a checkpoint stores and a refusal names."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import numpy as np
from xgboost.callback import EarlyStopping

from dask_boost import _internals
from dask_boost.training.request import Request

_WITHOUT_EFFECT = {"device", "max_cached_hist_node", "validate_parameters", "verbosity"}


def of_parameters(request: Request) -> dict[str, Any]:
    """Of a function only the name counts, and of the callbacks only early stopping."""
    train, model, weights = request.train, request.model, request.train.column_weights
    functions = {"obj": request.objective, "custom_metric": request.custom_metric}
    stoppers = [c for c in request.callbacks if isinstance(c, EarlyStopping)]
    given = {
        **{n: value for n, value in request.params.values.items() if n not in _WITHOUT_EFFECT},
        **{n: getattr(f, "__name__", type(f).__name__) for n, f in functions.items() if f},
        "max_bin": request.trees.max_bin,
        "the matrix": "DaskQuantileDMatrix" if train.binned else "DaskDMatrix",
        "min_values_per_bin": train.min_values_per_bin,
        "feature_weights": None if weights is None else _digest(weights),
        "evals": [name for _, name in request.evals] or None,
        "early stopping": list(map(_settings, stoppers)) or None,
        "xgb_model": model and hashlib.sha256(model.save_raw()).hexdigest()[:16],
    }
    return json.loads(_text({name: value for name, value in given.items() if value is not None}))


def of_data(request: Request) -> dict[str, str]:
    roles = {"dtrain": request.train}
    roles |= {f"the eval set {name!r}": dataset for dataset, name in request.evals}
    if request.train.ref is not None:
        roles["ref"] = request.train.ref
    identity = {}
    for role, dataset in roles.items():
        for field, sums in dataset.catalog.checksums.items():
            identity[f"the {field} of {role}"] = _digest([sums.rows, sums.unordered, sums.ordered])
        schema = dataset.schema()
        labels = [[position, column.labels] for position, column in schema.categories.items()]
        zeros = schema.missing_zeros.runs if schema.missing_zeros else []
        columns = [schema.width, schema.names, schema.types, labels, zeros]
        identity[f"the column layout of {role}"] = _digest(columns)
    return identity


def _settings(stopper: EarlyStopping) -> dict[str, Any]:
    return {
        "rounds": stopper.rounds,
        "data_name": stopper.data,
        "metric_name": stopper.metric_name,
        "maximize": stopper.maximize,
        "min_delta": _internals.min_delta(stopper),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()[:16]


def _text(value: Any) -> str:
    def simplified(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)

    return json.dumps(value, default=simplified)
