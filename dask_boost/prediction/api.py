"""The public ``predict`` and ``inplace_predict``."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost
from dask.utils import format_bytes
from distributed import Client, Future

from dask_boost.cluster import connection
from dask_boost.cluster.calling import driver
from dask_boost.config import Limits
from dask_boost.data.blocks import FEATURES
from dask_boost.data.categories import Categories
from dask_boost.data.encoder import Encoder
from dask_boost.data.narrowing import Narrowing, split_positions
from dask_boost.data.schema import Schema
from dask_boost.data.source import Collection, Field
from dask_boost.errors import BudgetError, DataError
from dask_boost.matrix.api import DaskDMatrix, dataset_of
from dask_boost.prediction.mapping import map_predictor
from dask_boost.prediction.predictor import Mode, Model, Predictor

Trained = Mapping[str, Any] | xgboost.Booster | Future
_MOST_INTERACTING_COLUMNS = 8000


@driver
def predict(
    client: Client,
    model: Trained,
    data: DaskDMatrix | da.Array | dd.DataFrame,
    *,
    output_margin: bool = False,
    missing: float = np.nan,
    pred_leaf: bool = False,
    pred_contribs: bool = False,
    approx_contribs: bool = False,
    pred_interactions: bool = False,
    validate_features: bool = True,
    iteration_range: tuple[int, int] = (0, 0),
    strict_shape: bool = False,
) -> Collection:
    """Predict lazily, keeping the order of the rows.

    A frame gives a Series or DataFrame with its index. An array or a matrix gives an array, and
    so does any result of more than two dimensions.
    """
    options = {
        "output_margin": output_margin,
        "pred_leaf": pred_leaf,
        "pred_contribs": pred_contribs,
        "approx_contribs": approx_contribs,
        "pred_interactions": pred_interactions,
        "iteration_range": iteration_range,
        "strict_shape": strict_shape,
    }
    return _predict(client, model, data, None, options, missing, validate_features)


@driver
def inplace_predict(
    client: Client,
    model: Trained,
    data: da.Array | dd.DataFrame,
    *,
    iteration_range: tuple[int, int] = (0, 0),
    predict_type: str = "value",
    missing: float = np.nan,
    validate_features: bool = True,
    base_margin: Collection | None = None,
    strict_shape: bool = False,
) -> Collection:
    """As ``predict``, for values or margins, and with an optional ``base_margin``."""
    if predict_type not in ("value", "margin"):
        raise ValueError(f"predict_type is {predict_type!r}. Choose 'value' or 'margin'.")
    options = {
        "output_margin": predict_type == "margin",
        "iteration_range": iteration_range,
        "strict_shape": strict_shape,
    }
    return _predict(client, model, data, base_margin, options, missing, validate_features)


def _predict(
    client: Client,
    model: Trained,
    data: Any,
    base_margin: Collection | None,
    options: dict[str, Any],
    missing: float | None,
    validate_features: bool,
) -> Collection:
    serialised = bytes(_booster(model).save_raw())
    booster = Model(serialised).booster
    margin = None if base_margin is None else Field.of("base_margin", base_margin)
    if isinstance(data, DaskDMatrix):
        dataset = dataset_of(data, "data")
        features, names = dataset.features, dataset.names
        margin = margin or dataset.fields.get("base_margin")
    else:
        features = Field.of(FEATURES, data, missing=np.nan if missing is None else missing)
        names = features.names
    schema = Schema.of(booster)
    if not validate_features and not set(schema.names or ()) <= set(names or ()):
        names = None
    positions = schema.positions_in(names, features.width)
    if positions is not None and isinstance(features.collection, dd.DataFrame):
        features, positions = features.select(positions), None
    features.check_dtypes()
    schema = _with_declared_categories(schema, features)

    linear = json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear"
    if options.get("pred_interactions"):
        _check_interactions(schema)
    every_column = linear or any(options.get(n) for n in ("pred_contribs", "pred_interactions"))
    mode = Mode(options, needs_dmatrix=every_column or bool(options.get("pred_leaf")))
    narrowing = Narrowing(schema)
    if features.may_be_sparse and not every_column:
        narrowing = Narrowing.keeping(schema, split_positions(booster))
        booster = narrowing.narrow(booster)
        serialised = bytes(booster.save_raw())
    # Two rows, because XGBoost drops the first dimension of some results for one.
    probe = np.zeros((2, narrowing.width), np.float32)
    row_shape = mode.run(booster, narrowing.types, probe, None).shape[1:]
    predictor = Predictor(
        mode,
        features.converter,
        Encoder(narrowing, positions, features.is_frame),
        row_shape,
        as_frame=isinstance(data, dd.DataFrame | dd.Series) and len(row_shape) < 2,
        memory_fraction=Limits.from_config().memory_fraction,
    )
    connection.register(client)
    connection.call(client, "workers")  # Checks their versions and gives each its threads.
    key = f"boost-model-{hashlib.blake2b(serialised, digest_size=16).hexdigest()}"
    return map_predictor(
        client, predictor, client.submit(Model, serialised, key=key), features, margin
    )


def _booster(model: Trained) -> xgboost.Booster:
    found = model.result() if isinstance(model, Future) else model
    found = found.get("booster") if isinstance(found, Mapping) else found
    if not isinstance(found, xgboost.Booster):
        raise TypeError(
            f"model must be a Booster, the result of train, or a future of one, not "
            f"{type(model).__name__}."
        )
    return found


def _check_interactions(schema: Schema) -> None:
    if schema.width > _MOST_INTERACTING_COLUMNS:
        raise BudgetError(
            f"The interactions of {schema.width:,} columns take "
            f"{format_bytes(4 * schema.width**2)} a row. Use pred_contribs, or a model of at most "
            f"{_MOST_INTERACTING_COLUMNS:,} columns."
        )


def _with_declared_categories(schema: Schema, features: Field) -> Schema:
    """A model trained on codes has no labels, so the frame's own codes are all there is."""
    if not isinstance(features.collection, dd.DataFrame):
        return schema
    declared = {}
    for position in set(schema.categorical_positions) - schema.categories.keys():
        column = features.collection.iloc[:, [position]].squeeze(axis=1)
        if isinstance(column.dtype, pd.CategoricalDtype):
            if not column.cat.known:
                raise DataError(
                    f"{schema.describe(position)} has unknown categories, and the model stores "
                    "none. Cast it to the CategoricalDtype it had in training."
                )
            own = declared[position] = Categories.declared(column.dtype.categories)
            if own.integer and own.labels != tuple(map(str, range(len(own.labels)))):
                raise DataError(
                    f"{schema.describe(position)} has integer categories, and the model stores "
                    "none, so it may be trained on their values or on their codes. Pass whichever "
                    "it was, with astype(float) or .cat.codes."
                )
    return replace(schema, categories=schema.categories | declared)
