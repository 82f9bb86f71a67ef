"""The public ``predict`` and ``inplace_predict``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import xgboost
from distributed import Client, Future

from dask_boost._client.connection import for_any_client
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._input.source import Collection
from dask_boost._positional import also_by_position
from dask_boost._prediction.request import Prediction

Trained = Mapping[str, Any] | xgboost.Booster | Future
"""A model as the user may give it: the result of ``train``, a booster, or a future of either."""


@also_by_position
@for_any_client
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
    device: str | None = None,
) -> Collection:
    """Return a model's predictions for ``data`` as a lazy Dask collection, keeping row order.

    ``model`` is a ``Booster``, the dict that ``train`` returns, or a future of either. ``client``
    may be None for the default client.

    A DataFrame gives a Series or DataFrame with the same index. Its columns are matched to the
    model's by name, and any others are not read. An array or a matrix gives an array, and so does
    any result of more than two dimensions.

    ``missing`` is the value that marks a missing entry; a matrix uses its own, and its own
    ``base_margin``. ``device`` says where to predict, and need not be the one that trained. By
    default it is a GPU if all workers are dask-cuda's or the data is on a GPU, and otherwise the
    CPU. The other options are those of ``xgboost.Booster.predict``.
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
    return Prediction(booster_of(model), options, missing, validate_features, device).lazily(
        client, data, None
    )


@also_by_position
@for_any_client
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
    device: str | None = None,
) -> Collection:
    """Return a model's values or margins for ``data`` as a lazy Dask collection.

    ``predict_type`` is ``"value"``, or ``"margin"`` for untransformed scores. ``base_margin`` is a
    Dask collection of initial margins, which is paired with ``data`` by row number. The other
    arguments and the type of the result are as in ``predict``.
    """
    if predict_type not in ("value", "margin"):
        raise ValueError(f"predict_type is {predict_type!r}. Choose 'value' or 'margin'.")
    options = {
        "output_margin": predict_type == "margin",
        "iteration_range": iteration_range,
        "strict_shape": strict_shape,
    }
    prediction = Prediction(booster_of(model), options, missing, validate_features, device)
    return prediction.lazily(client, data, base_margin)


def booster_of(model: Trained) -> xgboost.Booster:
    """Return the booster of a model as the user has given it."""
    found = model.result() if isinstance(model, Future) else model
    found = found.get("booster") if isinstance(found, Mapping) else found
    if not isinstance(found, xgboost.Booster):
        raise TypeError(
            f"model must be a Booster, the result of train, or a future of one, not "
            f"{type(model).__name__}."
        )
    return found
