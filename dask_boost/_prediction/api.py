"""The public ``predict`` and ``inplace_predict``."""

from __future__ import annotations

from dataclasses import replace

import dask.array as da
import dask.dataframe as dd
import numpy as np
from distributed import Client

from dask_boost._client.connection import for_any_client
from dask_boost._client.given_model import Trained, booster_of
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._input.source import Collection
from dask_boost._positional import also_by_position
from dask_boost._prediction.request import Prediction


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
    as_frame: bool = False,
) -> Collection:
    """Return a model's predictions for ``data`` as a lazy Dask collection, keeping row order.

    ``model`` is a ``Booster``, the dict that ``train`` returns, or a future of either. ``client``
    may be None for the default client.

    A DataFrame gives a Series or DataFrame with the same index. Its columns are matched to the
    model's by name, and any others are not read. An array or a matrix gives an array, and so does
    any result of more than two dimensions. With ``as_frame``, a DataFrame or a matrix of one always
    gives a Series or a frame, whose columns are named for the classes, outputs or features.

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
    prediction = Prediction(booster_of(model), options, missing, validate_features, device)
    return replace(prediction, as_frame=as_frame).lazily(client, data, None)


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
    as_frame: bool = False,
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
    return replace(prediction, as_frame=as_frame).lazily(client, data, base_margin)
